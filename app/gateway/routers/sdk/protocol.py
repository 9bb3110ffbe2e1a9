"""The thread protocol: commands, and channels of events."""

from app.gateway.routing import make_router

router = make_router("Thread protocol")
