"""What probes and scrapers ask, of a server or a worker."""

from fastapi import Request, Response
from starlette.types import Scope

from ..auth.rules import public, signed_in
from ..responses import json_response
from ..routing import make_router
from ..services import runtime_of

PATHS = ("/ok", "/ready", "/metrics")

router = make_router("Server")


def is_probe(scope: Scope) -> bool:
    return scope["path"].removeprefix(scope.get("root_path", "")) in PATHS


@router.head("/ok", include_in_schema=False)
@router.get("/ok")
@public
async def health(request: Request, check_db: bool = False) -> Response:
    """Say that the process is alive. With `check_db` this is `/ready`."""
    return await readiness(request) if check_db else json_response({"ok": True})


@router.head("/ready", include_in_schema=False)
@router.get("/ready")
@public
async def readiness(request: Request) -> Response:
    """Answer 503 while the database is away or full, or the process is stopping."""
    if problem := await runtime_of(request).health.problem():
        return json_response({"ok": False, "detail": problem}, 503)
    return json_response({"ok": True})


@router.get("/metrics")
@signed_in
async def metrics(request: Request) -> Response:
    """Return the metrics of this process, in Prometheus's text format."""
    text = await runtime_of(request).metrics.render()
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
