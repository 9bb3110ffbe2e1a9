"""A2A."""

from ..routing import make_router

router = make_router("A2A")
