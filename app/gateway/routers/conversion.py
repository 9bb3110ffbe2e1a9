"""Moving a thread between the checkpoint modes."""

from app.gateway.routing import make_router

router = make_router("Gateway threads")
