"""The key `auth` of `langgraph.json`."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from deerflow.config.files import ImportPath, Section
from deerflow.config.http import Token

#: Alternatives, each of which maps the names of security schemes to scopes.
Requirements = list[dict[str, list[str]]]


class OpenApiSecurity(Section):
    schemes: dict[str, dict[str, Any]] = Field(default={}, alias="securitySchemes")
    security: Requirements = []
    paths: dict[str, dict[str, Requirements]] = {}
    """The requirements of single routes, by path and method."""


class AuthCacheConfig(Section):
    cache_keys: list[Token] = Field(default=["authorization"], min_length=1)
    """The headers that tell callers apart."""
    ttl_seconds: float = Field(default=60, gt=0)
    max_size: int = Field(default=1000, ge=1)


class AuthConfig(Section):
    path: ImportPath
    """A `langgraph_sdk.Auth`."""
    disable_studio_auth: bool = True
    scope_graph_store: bool = True
    """Whether the handlers for the store also apply to what a user's runs do with it."""
    openapi: OpenApiSecurity | None = None
    cache: AuthCacheConfig | None = None

    def warnings(self) -> Iterator[str]:
        if not self.disable_studio_auth:
            yield (
                "auth.disable_studio_auth is false, but Studio's requests go through "
                "@auth.authenticate like any other"
            )
