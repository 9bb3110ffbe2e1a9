"""The page and its files. They hold nothing of any thread, so they are public.

Every URL in them is relative, so that they work under any prefix, a proxy's included.
"""

from functools import cache
from pathlib import Path
from string import Template

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from app.gateway.access import public
from app.gateway.services import runtime_of

_FOLDER = Path(__file__).parent
_FILES = StaticFiles(directory=_FOLDER / "static")
_LINKS = {".css": "stylesheet", ".js": "modulepreload"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these, the browser itself refuses to parse a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

router = APIRouter(prefix="/console", include_in_schema=False)


@router.get("")
@router.get("/threads/{thread_id}")
@public
async def page(request: Request) -> Response:
    sent = request.scope["raw_path"]  # the router has dropped any slashes from the end of `path`
    depth = 2 * len(request.path_params) + len(sent) - len(sent.rstrip(b"/"))
    access = "key" if runtime_of(request).config.server.api_keys else ""
    return HTMLResponse(_html("../" * depth + "console/static", access), headers=_HEADERS)


@router.get("/static/{name}")
@public
async def static_file(request: Request, name: str) -> Response:
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response


def _html(assets: str, access: str) -> str:
    template, files = _parts()
    links = "\n".join(f'<link rel="{_LINKS[f.suffix]}" href="{assets}/{f.name}">' for f in files)
    return template.substitute(assets=assets, links=links, access=access)


@cache
def _parts() -> tuple[Template, list[Path]]:
    """The page names every module, so that they load at once and not import by import."""
    files = sorted(file for file in (_FOLDER / "static").iterdir() if file.suffix in _LINKS)
    return Template((_FOLDER / "page.html").read_text("utf-8")), files
