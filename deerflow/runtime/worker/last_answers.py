"""Reading and replacing answers with only the last writes of each task, which any saver has."""

import json
from collections.abc import Mapping
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from deerflow.checkpoint.records import NULL_TASK_ID
from deerflow.langgraph_private import UnknownInterruptError
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.worker.resent import as_json

NO_OUTPUT = frozenset(WRITES_IDX_MAP)
OUT_OF_REACH = (
    "A subgraph may have taken the last answer, and the server cannot take that back. To be asked "
    "again, run from this checkpoint without `resume`."
)


class LastAnswers:
    """A checkpoint of the root graph. What its subgraphs have stored is not seen."""

    def __init__(
        self, saver: Saver, config: RunnableConfig, tasks: dict[str, dict[str, Any]]
    ) -> None:
        self._saver, self._config = saver, config
        #: The stored answer without an id, or None.
        self.bare = tasks.pop(NULL_TASK_ID, {}).get(RESUME)
        #: By task, the value that it has last written to each channel.
        self.tasks = tasks

    @classmethod
    async def read(cls, saver: Saver, config: RunnableConfig) -> Self:
        saved, tasks = await saver.aget_tuple(config), dict[str, dict[str, Any]]()
        for task_id, channel, value in (saved and saved.pending_writes) or ():
            tasks.setdefault(task_id, {})[channel] = value
        return cls(saver, config, tasks)

    @property
    def is_bare_taken(self) -> bool:
        return any(is_same(own.get(RESUME, [])[-1:], self.bare) for own in self.tasks.values())

    def questions(self, *, only_open: bool) -> dict[str, str]:
        """Return the task of each interrupt, by the interrupt's id."""
        return {
            each.id: task_id
            for task_id, own in self.tasks.items()
            for each in own.get(INTERRUPT, ())
            if not only_open or own.keys() <= NO_OUTPUT
        }

    def asked(self, name: str) -> Any:
        """Return the value of an interrupt."""
        interrupts = (each for own in self.tasks.values() for each in own.get(INTERRUPT, ()))
        return next(each.value for each in interrupts if each.id == name)

    def used_by(self, task_id: str) -> list[Any]:
        """Return the last answer that a task has finished with, as the only item, or no item."""
        own = self.tasks[task_id]
        return [] if own.keys() <= NO_OUTPUT else own.get(RESUME, [])[-1:]

    async def take_back(self, answers: Mapping[str, Any], *, is_latest: bool) -> None:
        """Make room for `answers`, where a saver cannot delete what has been written."""
        waiting, bare = self.questions(only_open=is_latest), self.bare
        for name, answer in answers.items():
            own = self.tasks.get(waiting.get(name, ""), {})
            if not own or (is_latest and not own.get(ERROR)):
                continue
            if taken := own.get(RESUME):
                if bare is None or is_same(taken[-1:], bare):
                    await self._write(waiting[name], RESUME, taken[:-1])
            elif not (is_latest and is_same([bare], answer)):
                raise UnknownInterruptError(OUT_OF_REACH, reason="not_pending")
        for task_id in {*waiting.values()}:
            if self.tasks[task_id].get(ERROR):  # so that an error is always newer than the question
                await self._write(task_id, ERROR, None)
        if self.is_bare_taken:
            await self.drop_bare()

    async def take_back_unasked(self) -> bool:
        """Take the answers from unfinished tasks that have never asked. Returns whether any had."""
        takers = [
            at for at, own in self.tasks.items() if own.get(RESUME) and own.keys() <= NO_OUTPUT
        ]
        for task_id in takers:
            await self._write(task_id, RESUME, [])
        if takers:
            await self.drop_bare()
        return bool(takers)

    async def drop_bare(self) -> None:
        if self.bare is not None:
            await self._write(NULL_TASK_ID, RESUME, None)

    async def _write(self, task_id: str, channel: str, value: Any) -> None:
        await self._saver.aput_writes(self._config, [(channel, value)], task_id)


def is_same(taken: list[Any], answer: Any) -> bool:
    """Whether `answer` is the only item. They are compared as text, since `True == 1`."""
    old, new = (json.dumps(as_json(each), sort_keys=True) for each in (taken, [answer]))
    return old == new
