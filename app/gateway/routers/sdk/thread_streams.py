"""Following a whole thread."""

from app.gateway.routing import make_router

router = make_router("Thread streams")
