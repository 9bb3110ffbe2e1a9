"""The page and its files. They hold nothing of any thread, so they are public.

Every URL in them is relative, so that they work under any prefix, a proxy's included.
"""

from functools import cache
from hashlib import sha256
from pathlib import Path
from string import Template

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from ..auth.rules import public
from ..services import runtime_of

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
    runtime = runtime_of(request)
    access = "user" if runtime.authorizer else "key" if runtime.config.server.api_keys else "open"
    assets = "../" * depth + f"console/static/{_version()}"
    # The page names every module, so that they load at once and not import by import.
    links = [
        f'<link rel="{_LINKS[file.suffix]}" href="{assets}/{file.name}">'
        for file in _static_files()
        if file.suffix in _LINKS
    ]
    html = _template().substitute(assets=assets, links="\n".join(links), access=access)
    return HTMLResponse(html, headers=_HEADERS)


@router.get("/static/{version}/{name}")
@public
async def static_file(request: Request, version: str, name: str) -> Response:
    if not name.isprintable():  # an older Starlette fails on a NUL
        raise HTTPException(404)
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    if version == _version():  # during an upgrade, another process may have served the page
        response.headers["Cache-Control"] = "max-age=31536000, immutable"
    return response


@cache
def _template() -> Template:
    return Template((_FOLDER / "page.html").read_text("utf-8"))


@cache
def _static_files() -> list[Path]:
    return sorted(file for file in (_FOLDER / "static").iterdir() if file.is_file())


@cache
def _version() -> str:
    return sha256(b"".join(map(Path.read_bytes, _static_files()))).hexdigest()[:12]
