"""Where a test's server differs from any other: `setup`, users on request, and resets."""

import asyncio
import hmac
import inspect
import json
import math
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from starlette.requests import Request

from deerflow.config.project import Project
from deerflow.errors import ConfigError, UnauthenticatedError, describe
from deerflow.langgraph_private import DELTA_MODE
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.users import User
from deerflow.runtime.importing import import_object
from deerflow_cli.listener import url_of
from deerflow_cli.serve import ServeHooks
from deerflow_testing.clients import USER_HEADER
from deerflow_testing.serving.parent import Parent
from deerflow_testing.serving.resetting import Baseline

if TYPE_CHECKING:  # which cannot follow the second name
    from app.gateway.auth.credentials import ProjectHandler
else:
    from deerflow_gateway.auth.credentials import ProjectHandler

logger = structlog.get_logger(__name__)


class _NamedUsers(ProjectHandler):
    """Believes whoever has the secret. Any other request goes to the project's `authenticate`."""

    secret: bytes

    async def __call__(self, request: Request, max_age: float = math.inf) -> User:
        secret, _, fields = request.headers.get(USER_HEADER, "").partition(" ")
        if not hmac.compare_digest(secret.encode(), self.secret):
            return await super().__call__(request, max_age)
        try:
            user = User.of(json.loads(fields))
        except (ValueError, TypeError) as error:
            raise UnauthenticatedError(f"as_user was given no valid user: {error}") from None
        if not user.is_authenticated:
            raise UnauthenticatedError("Unauthorized")
        return user


class Hooks(ServeHooks):
    def __init__(
        self, parent: Parent, project: Project, listener: socket.socket, configured_mode: str
    ) -> None:
        self._parent, self._launch, self._project = parent, parent.launch, project
        self._listener, self._configured_mode = listener, configured_mode

    def before_import(self) -> None:
        if not (path := self._launch["setup"]):
            return
        try:
            setup = import_object(self._project, path)
            if inspect.iscoroutinefunction(setup) or inspect.isgeneratorfunction(setup):
                raise TypeError("expected a plain function, without `async` or `yield`")
            setup()
        except Exception as error:
            logger.exception("setup failed")
            raise ConfigError(f"setup: {path}: {describe(error)}") from error

    def authenticator(self, runtime: Runtime) -> ProjectHandler | None:
        if not (runtime.authorizer and (auth := self._project.auth)):
            return None
        try:
            handler = _NamedUsers(runtime.authorizer.policy.authenticate, auth.cache)
        except TypeError:  # the usual handler fails too, and says why
            return None
        handler.secret = self._launch["secret"].encode()
        return handler

    def ready(self, runtime: Runtime) -> None:
        if failures := runtime.graphs.failures:
            causes = [f"graph {name} failed to import: {why}" for name, why in failures.items()]
            if len(failures) < len(runtime.graphs.ids):
                causes.append("To test the other graphs alone, name them in the option `graphs`.")
            return self._parent.answer(error="\n".join(causes))
        loop = asyncio.get_running_loop()
        baseline = Baseline(runtime, Path(self._launch["scratch"]) / "baseline")
        self._parent.on_command = lambda command: asyncio.run_coroutine_threadsafe(
            self._obey(command, runtime, baseline), loop
        )
        keys = runtime.config.server.api_keys
        return self._parent.answer(
            url=url_of(self._listener) + self._project.http.mount_prefix,
            port=self._listener.getsockname()[1],
            mode=runtime.threads.mode,
            configured_mode=self._configured_mode,
            why_no_delta=DELTA_MODE.problem,
            has_auth=runtime.authorizer is not None,
            headers={"x-api-key": keys[0].get_secret_value()} if keys else {},
        )

    async def _obey(self, command: str, runtime: Runtime, baseline: Baseline) -> None:
        if command == "skip_drain":
            runtime.config.server.drain_seconds = 0
            return self._parent.answer(is_done=True)
        try:
            is_done = await baseline.restore()
        except Exception:
            logger.exception("reset failed")
            is_done = False
        return self._parent.answer(is_done=is_done)
