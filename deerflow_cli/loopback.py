"""Serving `get_client()` without a URL, with which a project's code calls its own server."""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from deerflow.langgraph_private import SDK_APP_MODULE, SDK_ROOT_PATH
from deerflow.runtime.auth.users import IN_PROCESS_KEY, current_user

T = TypeVar("T")


class Loopback:
    """An application that passes requests from any thread or loop on to the server's."""

    def __init__(self, loop: asyncio.AbstractEventLoop, prefix: str) -> None:
        self._loop, self._prefix = loop, prefix
        self._target: asyncio.Future[tuple[ASGIApp, dict[str, Any]]] = loop.create_future()
        #: Done once a request has come. It waits until `open` is called.
        self.wanted: asyncio.Future[None] = loop.create_future()

    def offer_to_sdk(self) -> None:
        sys.modules[SDK_APP_MODULE] = module = ModuleType(SDK_APP_MODULE)
        vars(module)["app"] = self

    def open(self, app: ASGIApp, state: dict[str, Any]) -> None:
        self._target.set_result((app, state))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._loop.is_running():
            raise RuntimeError("get_client() cannot reach the server while it imports the project")
        caller = asyncio.get_running_loop()
        if scope.get("root_path") == SDK_ROOT_PATH:  # a webhook, with a client's path, lacks it
            scope = {**scope, IN_PROCESS_KEY: current_user.get()}

        async def serve() -> None:
            if not self.wanted.done():
                self.wanted.set_result(None)
            app, state = await asyncio.shield(self._target)
            await app(
                {
                    **scope,
                    "path": self._prefix + scope["path"],
                    "root_path": "",
                    "state": {**state},
                },
                lambda: _on(caller, receive),
                lambda message: _on(caller, lambda: send(message)),
            )

        # In an empty context: a run that a node starts must not inherit that node's config.
        await contextvars.Context().run(_on, self._loop, serve)


def _on(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    async def run() -> T:
        return await call()

    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
