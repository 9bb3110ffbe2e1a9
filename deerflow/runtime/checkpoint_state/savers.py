"""The server's checkpointer, which may be the project's own, and what that one cannot do."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Literal

from langgraph.checkpoint.base import BaseCheckpointSaver

from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.config.project import Project
from deerflow.errors import ConfigError, ImpossibleRequestError, describe
from deerflow.persistence.database import Database
from deerflow.persistence.journal import Journal
from deerflow.persistence.values.workspace import Workspace
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.importing import open_object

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
            saver = await open_object(project, config.path, BaseCheckpointSaver, stack)
            # A saver with sync methods only fails here, and not in the first run.
            await saver.aget_tuple({"configurable": {"thread_id": "", "checkpoint_ns": ""}})
            require(saver, "delete")
            require(saver, config.ttl.strategy)
        except Exception as error:
            raise ConfigError(
                f"{project.file}: checkpointer.path: cannot use {config.path}: {describe(error)}"
            ) from error
        yield saver


def saver_for(checkpointer: Saver, journal: Journal, *, wait: bool = False) -> Saver:
    """Return the checkpointer through which the owner of `journal` writes."""
    if isinstance(checkpointer, SqlSaver) and checkpointer.database is journal.database:
        return JournaledSaver(checkpointer, journal, wait=wait)
    return checkpointer


def workspace_for(saver: Saver, journal: Journal) -> Workspace:
    """Return the workspace in which to encode, for `journal`, values that `saver` has read."""
    if isinstance(saver, JournaledSaver):
        return saver.workspace(journal.thread_id)
    return Workspace(journal.space, journal.database.serde)


def return_objects(saver: Saver) -> None:
    if isinstance(saver, JournaledSaver):
        saver.return_objects()


async def forget_run(saver: Saver, run_id: str) -> None:
    """Delete a run's writes. Another saver may lack the method, and keeps them."""
    if isinstance(saver, JournaledSaver):
        await saver.adelete_for_runs([run_id])
