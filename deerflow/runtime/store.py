"""The long-term store as a project's `store` key describes it."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.machinery import PathFinder

from langchain_core.embeddings import Embeddings
from langgraph.store.base import TTLConfig, ensure_embeddings
from langgraph.store.base.embed import AEmbeddingsFunc

from deerflow.config.project import Project
from deerflow.errors import ConfigError, describe
from deerflow.persistence.database import Database
from deerflow.persistence.store import SqlStore
from deerflow.persistence.store.vectors import SemanticIndex
from deerflow.runtime.chores import interval, repeating
from deerflow.runtime.graphs.importing import import_object


@asynccontextmanager
async def open_store(
    project: Project, database: Database, sweep_seconds: float
) -> AsyncIterator[SqlStore]:
    ttl = project.store.ttl
    store = SqlStore(
        database,
        index=_index(project),
        ttl=TTLConfig(default_ttl=ttl.default_ttl, refresh_on_read=ttl.refresh_on_read),
    )
    async with repeating(store.sweep_ttl, interval(ttl.sweep_interval_minutes, sweep_seconds)):
        yield store


def _index(project: Project) -> SemanticIndex | None:
    if (index := project.store.index) is None:
        return None
    return SemanticIndex(_model(project, index.embed), index.dims, index.fields)


def _model(project: Project, name: str) -> Embeddings:
    is_path = _is_path(project, name)
    try:
        embed = import_object(project, name) if is_path else name
        if is_path and not (isinstance(embed, Embeddings) or callable(embed)):
            raise TypeError("it is neither a function nor an Embeddings object")
        if inspect.iscoroutinefunction(embed):
            return _AsyncFunction(embed)
        return ensure_embeddings(embed)
    except Exception as error:
        raise ConfigError(
            f"{project.file}: store.index.embed: cannot load {name}: {describe(error)}"
        ) from error


def _is_path(project: Project, name: str) -> bool:
    """Tell `module:variable` from `provider:model`. No provider has a dot in its name."""
    module, colon, _ = name.partition(":")
    spec = PathFinder.find_spec(module, [str(folder) for folder in project.import_paths()])
    return bool(colon and ("." in module or (spec and spec.origin)))


class _AsyncFunction(Embeddings):
    """Lets sync nodes use an async function too, by running it on the server's event loop."""

    def __init__(self, embed: AEmbeddingsFunc) -> None:
        self._embed = embed
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return await self._embed(texts)

    async def aembed_query(self, text: str) -> list[float]:
        return (await self._embed([text]))[0]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        if threading.current_thread() is self._thread:
            raise RuntimeError("it is async, so async code must call `aput` and `asearch`")
        return asyncio.run_coroutine_threadsafe(self.aembed_documents(texts), self._loop).result()

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]
