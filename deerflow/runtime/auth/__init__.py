"""Who the caller is, and the project's `auth` handlers."""
