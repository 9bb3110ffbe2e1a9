"""Assistants as agents of A2A. It needs the extra `a2a`."""
