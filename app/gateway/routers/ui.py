"""Generative UI: what the SDK's `LoadExternalComponent` asks for."""

import json
from contextlib import suppress
from html import escape
from os.path import splitext
from typing import Annotated, cast
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from deerflow.errors import NotFoundError
from deerflow.runtime.options import Fields
from deerflow.ui.bundle import Namespace
from deerflow.ui.components import Components

from ..assistants import runnable_assistant
from ..auth.rules import checks_itself, public
from ..public_url import public_url
from ..routing import make_router
from ..services import runtime_of

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}
_ASSET_HEADERS = _NO_SNIFFING | {"Cache-Control": "max-age=31536000, immutable", "Vary": "Origin"}
#: The SDK puts an element's id in place of the first occurrence of this text.
_SHADOW_ROOT = "{{shadowRootId}}"
#: For a name that the module lacks, the SDK would have React draw `undefined`, which takes down the
#: page. With no element to draw in, it shows the page's `fallback`.
_DRAW = (
    "(bundle, name, id) => { bundle.render(name, id);"
    " const store = window[Symbol.for('LGUI_EXT_STORE')];"
    " const drawn = store.getBoundStore?.(id).getSnapshot();"
    " if (drawn && !drawn.comp) { store.respond(id, null, null);"
    " console.warn('The module in `ui` exports no component named', name); } }"
)

router = make_router("Generative UI", "/ui")


class ComponentBody(Fields):
    name: Annotated[str, Field(min_length=1, max_length=1000, description="The component's name.")]


@router.post("/{namespace}", response_class=HTMLResponse)
@checks_itself
async def load_component(request: Request, namespace: str, body: ComponentBody) -> Response:
    """Return the tags that draw a component. `namespace` is a key of `ui`, or an assistant's id."""
    namespace = await _key_in_ui(request, namespace)
    bundle = await _components(request).current()
    folder = f"{public_url(request)}/ui/{quote(namespace, safe='')}"
    tags = _tags(bundle.namespaces[namespace], folder, body.name)
    return HTMLResponse(tags, headers=_NO_SNIFFING | {"Cache-Control": "no-store"})


@router.get("/{namespace}/{name}", include_in_schema=False)
@public
async def asset(request: Request, namespace: str, name: str) -> Response:
    """A tag sends no credentials. The hash in `name` is known to those who may load a component."""
    is_known = namespace in runtime_of(request).project.ui
    text = await _components(request).asset(namespace, name) if is_known else None
    if text is None:
        raise NotFoundError("UI asset", name)
    media_type = _MEDIA_TYPES.get(splitext(name)[1], "application/octet-stream")
    return Response(text, media_type=media_type, headers=_ASSET_HEADERS)


def _components(request: Request) -> Components:
    """`deerflow serve` has started on the bundle. Any other application starts here."""
    state, runtime = request.app.state, runtime_of(request)
    if not hasattr(state, "ui"):
        state.ui = Components(runtime.config, runtime.project)
    return cast(Components, state.ui)


async def _key_in_ui(request: Request, name: str) -> str:
    """The SDK sends whatever the page calls its assistant, unless the page names a namespace."""
    entry_points = runtime_of(request).project.ui
    if name in entry_points:
        return name
    with suppress(NotFoundError):
        graph_id = (await runnable_assistant(request, name)).definition.graph_id
        if graph_id in entry_points:
            return graph_id
    raise NotFoundError("UI namespace", f"{name} (a key of `ui` in langgraph.json)")


def _tags(namespace: Namespace, folder: str, component: str) -> str:
    """With `crossorigin` the browser names the page's origin, whatever its referrer policy."""
    urls = [_attribute(f"{folder}/{quote(name)}") for name in namespace.assets]
    draw = f"({_DRAW})({namespace.variable}, {json.dumps(component)}, "
    onload = f"{_attribute(draw)}'{_SHADOW_ROOT}')"
    links = [
        f'<link rel="stylesheet" href="{url}" crossorigin>' for url in urls if url.endswith(".css")
    ]
    scripts = [
        f'<script src="{url}" crossorigin onload="{onload}"></script>'
        for url in urls
        if url.endswith(".js")
    ]
    return "\n".join([*links, *scripts])


def _attribute(text: str) -> str:
    return escape(text).replace("{", "&#123;")
