"""The HTTP layer: it parses, calls `deerflow`, and renders."""
