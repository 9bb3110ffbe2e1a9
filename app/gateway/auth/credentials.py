"""From a request's credentials to its user: by API key, or by a project's `authenticate`."""

import asyncio
import base64
import hashlib
import hmac
import inspect
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import SecretStr
from starlette.requests import Request

from deerflow.config.auth import AuthCacheConfig, OpenApiSecurity
from deerflow.config.http import is_credential
from deerflow.errors import ConfigError, RefusedByHandlerError, TooLargeError, UnauthenticatedError
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import refusal_of, report
from deerflow.runtime.auth.users import User, acting_as

from ..bodies import read_json

#: Returns the user, or None for a caller who may do anything. Raises for anyone else.
Authenticator = Callable[[Request], Awaitable[User | None]]

_ARGUMENTS: dict[str, Callable[[Request], Any]] = {
    "request": lambda request: request,
    "scope": lambda request: request.scope,
    "path": lambda request: request.scope["path"].removeprefix(request.scope.get("root_path", "")),
    "method": lambda request: request.method,
    "path_params": lambda request: request.path_params,
    "query_params": lambda request: request.query_params,
    "headers": lambda request: dict(request.scope["headers"]),
    "authorization": lambda request: request.headers.get("authorization"),
}
#: A shorter word of a credential, such as `Bearer`, is no secret.
_SHORTEST_SECRET = 8
#: A stream outlives its credentials by at most this long, or by the time of the cache.
_STREAM_SECONDS = 60
_KEY = {"ApiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"}}
_BEARER = {"Bearer": {"type": "http", "scheme": "bearer"}}


def authenticator_of(runtime: Runtime) -> Authenticator | None:
    if runtime.authorizer and (config := runtime.project.auth):
        try:
            return ProjectHandler(runtime.authorizer.policy.authenticate, config.cache)
        except TypeError as error:
            raise ConfigError(f"{runtime.project.file}: auth.path: {error}") from None
    keys = runtime.config.server.api_keys
    return ApiKeys(keys) if keys else None


def security_of(runtime: Runtime) -> OpenApiSecurity | None:
    """Return how callers are to show who they are, as OpenAPI says that."""
    auth = runtime.project.auth
    if auth and auth.openapi:
        return auth.openapi
    if not (auth or runtime.config.server.api_keys):
        return None
    schemes = _BEARER if auth else _KEY | _BEARER
    security: list[dict[str, list[str]]] = [{name: []} for name in schemes]
    return OpenApiSecurity.model_validate({"securitySchemes": schemes, "security": security})


class ApiKeys:
    def __init__(self, keys: Sequence[SecretStr]) -> None:
        self._digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def __call__(self, request: Request) -> None:
        # The SDKs send a LangSmith key of their own accord, so one wrong key spoils nothing.
        for key in _offered_keys(request):
            digest = hashlib.sha256(key).digest()
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return
        raise UnauthenticatedError(
            "A valid API key is needed, in the header X-Api-Key or as a bearer token",
            # A browser then asks for the key, and sends it with the page's further requests.
            'Basic realm="deerflow"'
            if "text/html" in request.headers.get("accept", "")
            else "Bearer",
        )


def _offered_keys(request: Request) -> Iterator[bytes]:
    yield request.headers.get("x-api-key", "").encode("latin-1")
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield given.strip().encode("latin-1")
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(given).partition(b":")[2]


class ProjectHandler:
    """Calls `@auth.authenticate` with the arguments that it names."""

    def __init__(self, handler: Callable[..., Any], cache: AuthCacheConfig | None) -> None:
        self._handler = handler
        self._names: list[str] = []
        for name, parameter in inspect.signature(handler).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name in (*_ARGUMENTS, "body"):
                self._names.append(name)
            elif parameter.default is parameter.empty and not is_variadic:
                known = ", ".join([*_ARGUMENTS, "body"])
                raise TypeError(f"authenticate may take {known}, but not {name}")
        if cache and "body" in self._names:
            raise TypeError("authenticate takes the body, so auth.cache cannot remember its answer")
        self._cache = cache
        self._remembered: OrderedDict[bytes, tuple[float, User]] = OrderedDict()
        #: How often a stream's credentials are checked, with an answer that is at most as old.
        self.recheck_seconds = max(
            min(cache.ttl_seconds if cache else math.inf, _STREAM_SECONDS) / 2, 0.25
        )

    async def __call__(self, request: Request, max_age: float = math.inf) -> User:
        if not self._cache or not any(name in request.headers for name in self._cache.cache_keys):
            return await self._ask(request)
        key = self._key(request, self._cache)
        since, user = self._remembered.get(key, (0, None))
        if user is None or time.monotonic() - since > min(self._cache.ttl_seconds, max_age):
            self._remembered.pop(key, None)
            user = await self._ask(request)
            self._remembered[key] = time.monotonic(), user
            if len(self._remembered) > self._cache.max_size:
                self._remembered.popitem(last=False)
        return user

    def _key(self, request: Request, cache: AuthCacheConfig) -> bytes:
        """Cover every credential, named or not, so that no caller is taken for another."""
        headers = [
            (name, value)
            for name, value in request.headers.items()
            if name in cache.cache_keys or is_credential(name)
        ]
        query = [pair for pair in request.query_params.multi_items() if is_credential(pair[0])]
        named = {"path", "method", "path_params", "query_params"}.intersection(self._names)
        arguments = [_ARGUMENTS[name](request) for name in sorted(named)]
        return hashlib.sha256(repr([headers, query, arguments]).encode()).digest()

    async def _ask(self, request: Request) -> User:
        arguments = {
            name: await read_json(request) if name == "body" else _ARGUMENTS[name](request)
            for name in self._names
        }
        try:
            with acting_as(None):
                returned = await self._call(arguments)
        except TooLargeError:
            raise
        except Exception as error:  # noqa: BLE001 - a missing or garbled token can raise anything
            raise _refusal(request, error) from None
        if not returned:
            raise UnauthenticatedError("Unauthorized")
        try:
            user = User.of(returned)
        except (ValueError, TypeError) as error:
            raise UnauthenticatedError(f"authenticate returned no valid user: {error}") from None
        if not user.is_authenticated:
            raise UnauthenticatedError("Unauthorized")
        return user

    async def _call(self, arguments: dict[str, Any]) -> Any:
        if inspect.iscoroutinefunction(self._handler):
            return await self._handler(**arguments)
        returned = await asyncio.to_thread(self._handler, **arguments)
        return await returned if inspect.isawaitable(returned) else returned


def _refusal(request: Request, error: Exception) -> Exception:
    if not isinstance(refusal := refusal_of(error), RefusedByHandlerError):
        return UnauthenticatedError(f"Unauthorized: {report('authenticate', error)}")
    detail = str(refusal)
    for name, value in [*request.headers.items(), *request.query_params.multi_items()]:
        for word in value.replace(";", " ").split() if is_credential(name) else ():
            for secret in (word, word.partition("=")[2]):
                if len(secret) >= _SHORTEST_SECRET:
                    detail = detail.replace(secret, "[credential]")
    return RefusedByHandlerError(detail, refusal.status, refusal.headers)
