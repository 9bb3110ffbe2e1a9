"""The OpenAPI document, and a page for it that needs no network.

Every URL in them is relative, so that they work under any prefix, a proxy's included.
"""

from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse

from deerflow.runtime.assembly import Runtime

from ..auth.credentials import security_of
from ..auth.rules import Rule, flat_routes, public, rule_of
from ..responses import json_response

_ASSETS = ("swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png")

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
@public
async def home(request: Request) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse(request.app.state.home)
    return json_response({"ok": True})


@router.get("/docs")
@public
async def page(request: Request) -> Response:
    script, style, icon = (f"docs/assets/{name}" for name in _ASSETS)
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title=f"{request.app.title} API",
        swagger_js_url=script,
        swagger_css_url=style,
        swagger_favicon_url=icon,
        # The validator's badge would call out to the internet.
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )


@router.get("/docs/assets/{name}")
@public
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        return json_response({"detail": "Not Found"}, 404)
    return FileResponse(str(files("fastapi_swagger.resources") / name))


@router.get("/openapi.json")
@public
def document(request: Request) -> Response:  # not async: the first one takes a while to make
    schema = request.app.openapi()
    custom = getattr(request.app.state, "custom_app", None)
    if isinstance(custom, FastAPI) and custom.openapi_url:
        schema = _merged(schema, custom.openapi())
    return json_response(with_security(schema, request.app) | {"servers": [{"url": "."}]})


def _merged(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """Add a project's routes. A model of theirs that differs from ours of its name is renamed."""
    models = ours["components"]["schemas"]
    their_models = theirs.get("components", {}).get("schemas", {})
    names = {
        name: name if models.get(name, model) == model else f"Project{name}"
        for name, model in their_models.items()
    }

    def renamed(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: renamed(value) for key, value in part.items()}
        if isinstance(part, list):
            return [renamed(item) for item in part]
        if isinstance(part, str) and part.startswith(prefix := "#/components/schemas/"):
            return prefix + names.get(name := part.removeprefix(prefix), name)
        return part

    paths = dict(ours["paths"])
    for path, operations in renamed(theirs.get("paths", {})).items():
        paths[path] = paths.get(path, {}) | operations
    models = models | {names[name]: renamed(model) for name, model in their_models.items()}
    components = theirs.get("components", {}) | ours["components"] | {"schemas": models}
    return ours | {"paths": paths, "components": components}


def with_security(schema: dict[str, Any], api: FastAPI) -> dict[str, Any]:
    """Return `schema` with its security schemes. An open route requires none of them."""
    runtime: Runtime | None = getattr(api.state, "runtime", None)
    if runtime is None or (settings := security_of(runtime)) is None:
        return schema
    is_open = {
        (route.path_format, method.lower()): rule_of(route.endpoint) is Rule.PUBLIC
        for route in flat_routes(api.routes)
        for method in getattr(route, "methods", None) or ()  # a WebSocket has none
    }

    def secured(path: str, method: str, operation: dict[str, Any]) -> dict[str, Any]:
        given = {name.lower(): each for name, each in settings.paths.get(path, {}).items()}
        if method in given:
            return operation | {"security": given[method]}
        if is_open.get((path, method), not runtime.project.http.enable_custom_route_auth):
            return {"security": []} | operation
        return operation

    paths = {
        path: {method: secured(path, method, each) for method, each in operations.items()}
        for path, operations in schema["paths"].items()
    }
    components = dict(schema["components"])
    components["securitySchemes"] = components.get("securitySchemes", {}) | settings.schemes
    return schema | {"paths": paths, "components": components, "security": settings.security}
