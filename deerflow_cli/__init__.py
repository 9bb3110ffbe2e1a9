"""The `deerflow` command."""
