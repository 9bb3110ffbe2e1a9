"""Assistants as tools of the Model Context Protocol. It needs the extra `mcp`."""
