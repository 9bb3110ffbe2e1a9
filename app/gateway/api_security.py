"""What the OpenAPI document says about authentication."""

from typing import Any

from fastapi import FastAPI

from app.gateway.access import Rule, rule_of
from app.gateway.routing import flat_routes
from deerflow.config.auth import OpenApiSecurity
from deerflow.runtime.assembly import Runtime

_KEY = {"ApiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"}}
_BEARER = {"Bearer": {"type": "http", "scheme": "bearer"}}


def with_security(schema: dict[str, Any], api: FastAPI) -> dict[str, Any]:
    """Return `schema` with its security schemes. An open route requires none of them."""
    runtime: Runtime | None = getattr(api.state, "runtime", None)
    if runtime is None or (settings := _settings(runtime)) is None:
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


def _settings(runtime: Runtime) -> OpenApiSecurity | None:
    auth = runtime.project.auth
    if auth and auth.openapi:
        return auth.openapi
    if not (auth or runtime.config.server.api_keys):
        return None
    schemes = _BEARER if auth else _KEY | _BEARER
    security: list[dict[str, list[str]]] = [{name: []} for name in schemes]
    return OpenApiSecurity.model_validate({"securitySchemes": schemes, "security": security})
