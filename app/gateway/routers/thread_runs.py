"""Runs under `/api/threads`, in the shapes of DeerFlow's gateway."""

from app.gateway.routing import make_router

router = make_router("Gateway runs")
