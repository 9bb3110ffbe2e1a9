"""MCP."""

from ..routing import make_router

router = make_router("MCP")
