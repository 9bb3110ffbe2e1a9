"""Making the last answer to an interrupt the one that counts.

By itself, LangGraph replays the first answer that a task has taken. It also gives a stored answer
to the next question that comes, when a run goes on without one.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Command

from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.checkpoint.questions import Question, Step, Undoing
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.errors import NotFoundError
from deerflow.langgraph_private import UnknownInterruptError
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.resent import as_json

#: How many runs are searched for an answer. If it is not found, the graph asks again.
_MAX_TRIES = 20
_REFUSED = UnknownInterruptError.__name__
_TOO_LATE = (
    "The interrupt has had another answer, which has been acted on. To go on with that, send no "
    "`resume`. To change it, name a checkpoint from before."
)
_NO_OUTPUT = frozenset(WRITES_IDX_MAP)


class Start(NamedTuple):
    """What to call the graph with, and where."""

    given: Any
    #: In place of the run's own `checkpoint`. Empty for the thread's latest.
    checkpoint_id: str | None = None


class _Outline(NamedTuple):
    checkpoint_id: str
    parent_id: str | None
    run_id: str | None
    #: What has been written on it.
    channels: set[str]


class Answering:
    """Prepares the stored step for a run that goes on, with an answer or without."""

    def __init__(self, saver: Saver, run: Run, runs: SqlRunStore) -> None:
        self._saver, self._run, self._runs = saver, run, runs
        command = run.options.command
        self._answer: Any = command.resume if command else None
        self._ids = command.answered_ids if command else []
        self._has_answer = self._answer is not None

    async def prepare(self, given: Any) -> Start:
        at = self._run.options.checkpoint
        named = at.checkpoint_id if at else None
        is_new_input = given is not None and not isinstance(given, Command)
        # At a subgraph's checkpoint, or at a named one without an answer, LangGraph asks anew.
        asks_anew = (at and at.checkpoint_ns) or (named and not self._has_answer)
        if is_new_input or asks_anew or not (latest := await self._outline(None)):
            return Start(given)
        if named and named != latest.checkpoint_id:
            return await self._at(named, given, is_latest=False)
        if INTERRUPT in latest.channels:
            return await self._at(latest.checkpoint_id, given, is_latest=True)
        if not (latest.parent_id and (earlier := await self._failed_answer(latest))):
            return Start(given)
        if _is_same(earlier, self._answer):
            return Start(_with_answer(given, None), "")
        # The step that asked is over, and one that acts on the answer has failed.
        parent = await self._outline(latest.parent_id)
        if not (parent and INTERRUPT in parent.channels and latest.channels <= _NO_OUTPUT):
            raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        await self._at(parent.checkpoint_id, given, is_latest=False)
        return Start(given, parent.checkpoint_id)

    async def _outline(self, checkpoint_id: str | None) -> _Outline | None:
        if isinstance(self._saver, JournaledSaver):  # which need not decode the state for this
            if not (stored := await self._saver.stored(checkpoint_id)):
                return None
            record, channels = stored.record, {write.channel for write in stored.writes()}
            return _Outline(str(record.place[2]), record.parent_id, record.run_id, channels)
        saved = await self._saver.aget_tuple(thread_config(self._run.thread_id, checkpoint_id))
        if saved is None:
            return None
        parent_id = Place.of(saved.parent_config).checkpoint_id if saved.parent_config else None
        channels = {channel for _, channel, _ in saved.pending_writes or ()}
        run_id = saved.metadata.get("run_id")
        return _Outline(saved.checkpoint["id"], parent_id, run_id, channels)

    async def _failed_answer(self, latest: _Outline) -> list[Any]:
        """Return the answer of the run that made `latest`, if that has failed or been stopped."""
        if self._has_answer and latest.run_id and not self._run.options.strict_resume:
            with suppress(NotFoundError):
                earlier, _ = await self._runs.get(self._run.thread_id, latest.run_id)
                command, is_broken_off = earlier.options.command, earlier.error or earlier.cancel
                if command and command.resume is not None and is_broken_off:
                    return [command.resume]
        return []

    async def _at(self, checkpoint_id: str, given: Any, *, is_latest: bool) -> Start:
        saver, config = self._saver, thread_config(self._run.thread_id, checkpoint_id)
        config["metadata"] = {"run_id": self._run.run_id}  # by which a rollback finds its writes
        if isinstance(saver, JournaledSaver) and (step := await saver.step(config)).is_known:
            return await self._take_back(saver, step, config, given, is_latest=is_latest)
        await self._replace_last(config, is_latest=is_latest)
        return Start(given)

    async def _take_back(
        self,
        saver: JournaledSaver,
        step: Step,
        config: RunnableConfig,
        given: Any,
        *,
        is_latest: bool,
    ) -> Start:
        waiting = {name: q for name, q in step.questions.items() if q.is_open or not is_latest}
        is_strict = self._run.options.strict_resume
        if (answers := self._answers_to(waiting or (() if is_strict else step.questions))) is None:
            return Start(given)  # which LangGraph refuses
        for name in answers.keys() & step.questions.keys() - waiting.keys():
            if (taken := step.questions[name].answer) and not _is_same(taken, answers[name]):
                raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        undoing, to_give = Undoing(), {}
        for name, question in waiting.items():
            last = await self._last_answer(step, question) if is_latest else []
            # The same answer again is a retry, which must not repeat what has succeeded.
            if name in answers and not _is_same(last, answers[name]):
                step.take_back(question, undoing)
                to_give[name] = answers[name]
                continue
            step.keep(question, undoing)
            if last and not question.is_answered:
                to_give[name] = last[0]
        if undoing:
            await (saver.undo(undoing) if is_latest else saver.overlook(undoing))
        if to_give and not self._ids and (self._has_answer or step.has_new_answer):
            return Start(given)
        if step.bare_answer is not None:
            await saver.aput_writes(config, [(RESUME, None)], NULL_TASK_ID)
        return Start(_with_answer(given, to_give or None), "") if is_latest else Start(given)

    async def _last_answer(self, step: Step, question: Question) -> list[Any]:
        """Return the answer that an earlier run has given since the question, if one has."""
        if question.answer:
            return question.answer
        if step.has_new_answer:
            return [step.bare_answer]
        # LangGraph stores no answer by id at a stop, and with `exit` none that a subgraph has used.
        found: list[Any] = []
        for run in await self._runs.page(self._run.thread_id, limit=_MAX_TRIES):
            if run.run_id == question.asked_by:
                return found[:1]
            command, error = run.options.command, run.error and run.error["error"]
            was_run = run.attempt and not run.is_live and error != _REFUSED
            if command and was_run and question.id in command.answered_ids:
                found.append(command.resume[question.id])
            elif command and was_run and question.is_passed and not command.answered_ids:
                found += [] if command.resume is None else [command.resume]
        return []

    def _answers_to(self, waiting: Collection[str]) -> dict[str, Any] | None:
        """Return None if the answer does not fit the questions."""
        if self._answer == {} or (self._has_answer and not self._ids and len(waiting) > 1):
            return None
        if not self._ids:
            return dict.fromkeys(waiting, self._answer) if self._has_answer else {}
        is_stale = any(name not in waiting for name in self._ids)
        return None if is_stale and self._run.options.strict_resume else dict(self._answer)

    async def _replace_last(self, config: RunnableConfig, *, is_latest: bool) -> None:
        """For a saver that has only a task's last writes, and cannot delete any."""
        saver, tasks = self._saver, dict[str, dict[str, Any]]()
        saved = await saver.aget_tuple(config)
        for task_id, channel, value in (saved and saved.pending_writes) or ():
            tasks.setdefault(task_id, {})[channel] = value
        bare = tasks.pop(NULL_TASK_ID, {}).get(RESUME)
        waiting = {
            each.id: task_id
            for task_id, own in tasks.items()
            for each in own.get(INTERRUPT, ())
            if not is_latest or own.keys() <= _NO_OUTPUT
        }
        for name, answer in (self._answers_to(waiting) or {}).items():
            own = tasks.get(waiting.get(name, ""), {})
            if not own or (is_latest and not own.get(ERROR)):
                continue
            if taken := own.get(RESUME):
                if bare is None or _is_same(taken[-1:], bare):
                    await saver.aput_writes(config, [(RESUME, taken[:-1])], waiting[name])
            elif not (is_latest and _is_same([bare], answer)):
                raise UnknownInterruptError(
                    "A subgraph may have taken the last answer, and this checkpointer cannot take "
                    "that back. To be asked again, run from this checkpoint without `resume`.",
                    reason="not_pending",
                )
        for task_id in {*waiting.values()}:
            if tasks[task_id].get(ERROR):  # so that an error is always newer than the question
                await saver.aput_writes(config, [(ERROR, None)], task_id)
        if bare is not None and any(
            _is_same(own.get(RESUME, [])[-1:], bare) for own in tasks.values()
        ):
            await saver.aput_writes(config, [(RESUME, None)], NULL_TASK_ID)


def _is_same(taken: list[Any], answer: Any) -> bool:
    return bool(as_json(taken) == as_json([answer]))


def _with_answer(given: Command[Any] | None, answer: Any) -> Command[Any] | None:
    command = replace(given or Command(), resume=answer)
    return command if answer is not None or command.update or command.goto else None
