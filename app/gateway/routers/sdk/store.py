"""The long-term store."""

from app.gateway.routing import make_router

router = make_router("Store")
