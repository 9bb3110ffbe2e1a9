"""Runs on a schedule."""

from app.gateway.routing import make_router

router = make_router("Crons")
