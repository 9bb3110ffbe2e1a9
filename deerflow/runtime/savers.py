"""The server's checkpointer, which may be the project's own, and what that one cannot do."""

import inspect
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any, Literal

from langgraph.checkpoint.base import BaseCheckpointSaver

from deerflow.checkpoint import SqlSaver
from deerflow.config.project import Project
from deerflow.errors import ConfigError, ImpossibleRequestError, describe
from deerflow.persistence.database import Database
from deerflow.runtime.gate import Saver
from deerflow.runtime.graphs.importing import import_object

Ability = Literal["rollback", "copy", "keep_latest", "delete"]

_METHODS: dict[Ability, str] = {
    "rollback": "adelete_for_runs",
    "copy": "acopy_thread",
    "keep_latest": "aprune",
    "delete": "adelete_thread",
}


def require(saver: Saver, ability: Ability) -> None:
    """Refuse, before anything is changed, what takes a method that `saver` has left out."""
    method = _METHODS[ability]
    if getattr(type(saver), method, None) is getattr(BaseCheckpointSaver, method, None):
        raise ImpossibleRequestError(
            f"`{ability}` needs the checkpointer's `{method}`, "
            f"which {type(saver).__name__} does not implement"
        )


@asynccontextmanager
async def open_checkpointer(project: Project, database: Database) -> AsyncIterator[Saver]:
    config = project.checkpointer
    if config.path is None:
        yield SqlSaver(database)
        return
    async with AsyncExitStack() as stack:
        try:
            saver = await _enter(import_object(project, config.path), stack)
            # A saver with sync methods only fails here, and not in the first run.
            await saver.aget_tuple({"configurable": {"thread_id": "", "checkpoint_ns": ""}})
            require(saver, "delete")
            require(saver, config.ttl.strategy)
        except Exception as error:
            raise ConfigError(
                f"{project.file}: checkpointer.path: cannot use {config.path}: {describe(error)}"
            ) from error
        yield saver


async def _enter(found: Any, stack: AsyncExitStack) -> Saver:
    if callable(found) and not isinstance(found, AbstractAsyncContextManager):
        found = found()
    if inspect.isawaitable(found):
        found = await found
    if not isinstance(found, BaseCheckpointSaver) and isinstance(
        found, AbstractAsyncContextManager
    ):
        found = await stack.enter_async_context(found)
    if not isinstance(found, BaseCheckpointSaver):
        raise TypeError(
            "expected a BaseCheckpointSaver, or a function or an async context manager that "
            f"gives one, not {type(found).__name__}"
        )
    return found
