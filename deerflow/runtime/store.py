"""The long-term store as a project's `store` key describes it."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.machinery import PathFinder
from typing import Any

from langchain_core.embeddings import Embeddings
from langgraph.store.base import (
    BaseStore,
    ListNamespacesOp,
    Op,
    Result,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
)
from langgraph.store.base.embed import AEmbeddingsFunc

from deerflow.config.project import Project
from deerflow.errors import ConfigError, describe
from deerflow.persistence.database import Database
from deerflow.persistence.store import SqlStore
from deerflow.persistence.store.vectors import SemanticIndex
from deerflow.runtime.importing import import_object, open_object
from deerflow.runtime.periodic import interval, repeating


@asynccontextmanager
async def open_store(
    project: Project, database: Database, sweep_seconds: float
) -> AsyncIterator[BaseStore]:
    if project.store.path:
        async with _open_custom(project, project.store.path) as custom:
            yield _WithinPrefix(custom) if project.auth else custom
        return
    ttl = project.store.ttl
    store = SqlStore(
        database,
        index=semantic_index(project),
        ttl=TTLConfig(default_ttl=ttl.default_ttl, refresh_on_read=ttl.refresh_on_read),
    )
    async with repeating(store.sweep_ttl, interval(ttl.sweep_interval_minutes, sweep_seconds)):
        yield store


@asynccontextmanager
async def _open_custom(project: Project, path: str) -> AsyncIterator[BaseStore]:
    async with AsyncExitStack() as stack:
        try:
            store = await open_object(project, path, BaseStore, stack)  # type: ignore[type-abstract]
            # A store with sync methods only fails here, and not in the first request.
            await store.aget(("deerflow",), "probe")
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{project.file}: store.path: cannot use {path}: {describe(error)}"
            ) from error
        yield store


class _WithinPrefix(BaseStore):
    """Drops what a store finds outside the namespace that was asked for.

    Users are kept apart by a namespace's prefix. Some stores compare that as text, and so would
    show `ann` the items of `anna`.
    """

    def __init__(self, store: BaseStore) -> None:
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self._store = store

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        return list(map(_within_prefix, ops, self._store.batch(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        return list(map(_within_prefix, ops, await self._store.abatch(ops)))


def _within_prefix(op: Op, result: Any) -> Any:
    if isinstance(op, SearchOp):
        prefix = tuple(op.namespace_prefix)
        return [item for item in result if tuple(item.namespace[: len(prefix)]) == prefix]
    if isinstance(op, ListNamespacesOp):
        prefixes = [each.path for each in op.match_conditions or () if each.match_type == "prefix"]
        return [found for found in result if all(_matches(found, path) for path in prefixes)]
    return result


def _matches(namespace: Iterable[str], prefix: Iterable[str]) -> bool:
    """`max_depth` may have cut the namespace shorter than the prefix."""
    return all(wanted in ("*", label) for label, wanted in zip(namespace, prefix, strict=False))


def semantic_index(project: Project) -> SemanticIndex | None:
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
