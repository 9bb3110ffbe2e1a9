"""The real application on real SQLite, without a process of its own, for tests of many requests."""

import json
import re
from contextlib import AsyncExitStack

import httpx
import structlog

from app.gateway.application import attach, create_app
from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.runtime.assembly import open_runtime
from deerflow.runtime.graphs.factories import as_factory
from deerflow.runtime.graphs.registry import GraphRegistry

_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b")


class Gateway:
    """Serves `graphs`, a dict by id."""

    def __init__(self, file, mode, graphs):
        self.file, self.mode, self.graphs = file, mode, graphs
        self._app = create_app()

    async def __aenter__(self):
        database = {"url": f"sqlite:///{self.file}", "checkpoint_channel_mode": self.mode}
        config = AppConfig.model_validate({"database": database, "server": {"drain_seconds": 0}})
        project = Project.model_validate(
            {"file": self.file, "graphs": dict.fromkeys(self.graphs, "graphs:graph")}
        )
        self._registry = GraphRegistry({k: as_factory(v) for k, v in self.graphs.items()})
        self._stack = AsyncExitStack()
        runtime = open_runtime(config, project, self._registry)
        attach(self._app, await self._stack.enter_async_context(runtime))
        transport = httpx.ASGITransport(self._app, raise_app_exceptions=False)
        client = httpx.AsyncClient(transport=transport, base_url="http://gateway")
        self._http = await self._stack.enter_async_context(client)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def restart(self, mode=None, graphs=None):
        await self.__aexit__()
        self.mode, self.graphs = mode or self.mode, graphs or self.graphs
        await self.__aenter__()

    async def send(self, path, body=None):
        """GET, or with a body POST."""
        return await self._http.request("GET" if body is None else "POST", path, json=body)

    async def json(self, path, body=None):
        response = await self.send(path, body)
        assert response.is_success, f"{path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    async def new_thread(self, graph_id):
        return (await self.json("/threads", {"metadata": {"graph_id": graph_id}}))["thread_id"]


def without_logs():
    """Unless it is configured, structlog takes most of a second to draw a traceback."""

    def drop(*_):
        raise structlog.DropEvent

    return structlog.testing.capture_logs([drop])


class Aliases:
    """Numbers random ids in the order of their first sight, so an id that changes stands out."""

    def __init__(self):
        self._numbers = {}

    def __call__(self, seen):
        text = json.dumps(seen, sort_keys=True)
        return json.loads(_RANDOM_ID.sub(self._alias, text))

    def _alias(self, match):
        return self._numbers.setdefault(match[0], f"#{len(self._numbers)}")
