"""Generative UI."""

from ..routing import make_router

router = make_router("Generative UI")
