"""The console: a page, its static files, and the routes that only it needs."""
