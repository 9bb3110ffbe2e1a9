"""Making the last answer to an interrupt the one that counts.

By itself, LangGraph replays the first answer that a task has taken. It also gives a stored answer
to the next question that comes, when a run goes on without one.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Command

from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.checkpoint.questions import Question, Step, Undoing
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.errors import NotFoundError
from deerflow.langgraph_private import UnknownInterruptError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.model import Run
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.last_answers import NO_OUTPUT, OUT_OF_REACH, LastAnswers, is_same
from deerflow.runtime.worker.resuming import is_at_breakpoint

#: How many runs are searched for an answer. If it is not found, the graph asks again.
_MAX_TRIES = 20
_REFUSED = UnknownInterruptError.__name__
_TOO_LATE = (
    "The interrupt has had another answer, which has been acted on. To go on with that, send no "
    "`resume`. To change it, name a checkpoint from before."
)


class Start(NamedTuple):
    """What to call the graph with, and where."""

    given: Any
    #: In place of the run's own `checkpoint`. Empty for the thread's latest.
    checkpoint_id: str | None = None


class _Outline(NamedTuple):
    checkpoint_id: str
    parent_id: str | None
    run_id: str | None
    source: str | None
    #: What has been written on it.
    channels: set[str]


class Answering:
    """Prepares the stored step for a run that goes on, with an answer or without."""

    def __init__(
        self, saver: Saver, accessor: CheckpointStateAccessor, run: Run, runs: SqlRunStore
    ) -> None:
        self._saver, self._accessor, self._run, self._runs = saver, accessor, run, runs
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
        if self._has_answer and not self._run.options.strict_resume:
            return await self._unasked(latest, given)
        return Start(given) if self._has_answer else await self._go_on(latest, given)

    async def _go_on(self, latest: _Outline, given: Any) -> Start:
        """Run a step that has asked nothing, and give no answer that it has taken a second time."""
        if RESUME in latest.channels:
            here = await LastAnswers.read(self._saver, self._config(latest.checkpoint_id))
            if here.is_bare_taken or await self._may_have_run_subgraph():
                await here.drop_bare()
        return Start(_with_answer(given, None), "") if self._has_answer else Start(given)

    async def _unasked(self, latest: _Outline, given: Any) -> Start:
        """An answer has come, but the latest step has asked nothing."""
        if not await self._is_broken_off(latest):
            return Start(given)
        # A node takes an answer without asking when that is there first, as after an edit.
        here = await LastAnswers.read(self._saver, self._config(latest.checkpoint_id))
        if await here.take_back_unasked():
            return Start(given)
        *since, asked = await self._back_to_question(latest)
        if INTERRUPT not in asked.channels:
            return Start(given)
        earlier = here.bare, _resume_of(await self._maker(latest))
        if any(is_same([each], self._answer) for each in earlier):
            return await self._go_on(latest, given)
        if all(each.source != "loop" for each in since):  # so the node that asked is still to run
            if RESUME not in latest.channels or not await self._may_have_run_subgraph():
                return Start(given)
            raise UnknownInterruptError(OUT_OF_REACH, reason="not_pending")
        return await self._branch(asked, since, given) or await self._go_on(latest, given)

    async def _is_broken_off(self, latest: _Outline) -> bool:
        """Whether a step is left over from a run that failed or was stopped, even behind edits."""
        thread_id = self._run.thread_id
        if not (await self._accessor.reading(thread_id).aget(thread_config(thread_id))).tasks:
            return False
        at: _Outline | None = latest
        while at and not at.channels & {ERROR, RESUME}:
            if at.source not in ("update", "fork"):
                if maker := await self._maker(at):
                    return bool(maker.error or maker.cancel)
                return not await is_at_breakpoint(self._accessor, self._run)
            at = await self._outline(at.parent_id) if at.parent_id else None
        return at is not None

    async def _may_have_run_subgraph(self) -> bool:
        """Since the latest checkpoint. Not every saver lists all namespaces in order of time."""
        if not isinstance(self._saver, JournaledSaver):
            return True
        newest = self._saver.alist({"configurable": {"thread_id": self._run.thread_id}}, limit=1)
        return any([Place.of(saved.config).ns async for saved in newest])

    async def _branch(self, asked: _Outline, since: list[_Outline], given: Any) -> Start | None:
        """The step that asked is over, and a later one has failed. None for the same answer."""
        there = await LastAnswers.read(self._saver, self._config(asked.checkpoint_id))
        questions = there.questions(only_open=False)
        used = {name: there.used_by(task_id) for name, task_id in questions.items()}
        # The run's command is surer: `exit` stores no answer, and a subgraph keeps its own.
        if (maker := await self._maker(since[-1])) and (command := maker.options.command):
            used |= {name: [command.resume[name]] for name in command.answered_ids}
            if command.resume is not None and not command.answered_ids and len(questions) == 1:
                used = {name: [command.resume] for name in questions}
        answers = self._answers_to(questions)
        if answers and all(is_same(used.get(name, []), new) for name, new in answers.items()):
            return None
        is_next = sum(each.source != "fork" for each in since) == 1
        is_unused = is_next and all(each.channels <= NO_OUTPUT for each in since)
        is_alone = len(there.tasks) == 1  # a branch runs all tasks of the step again
        if not (is_unused and is_alone and answers and all(map(used.get, answers))):
            raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        await self._at(asked.checkpoint_id, given, is_latest=False)
        return Start(given, asked.checkpoint_id)

    async def _back_to_question(self, latest: _Outline) -> list[_Outline]:
        """Return `latest` and its ancestors, up to one that has asked or has taken an input."""
        found = [at := latest]
        while at.parent_id and at.source != "input" and INTERRUPT not in at.channels:
            if not (parent := await self._outline(at.parent_id)):
                break
            found.append(at := parent)
        return found

    async def _outline(self, checkpoint_id: str | None) -> _Outline | None:
        if isinstance(self._saver, JournaledSaver):  # which need not decode the state for this
            if not (stored := await self._saver.stored(checkpoint_id)):
                return None
            record, channels = stored.record, {write.channel for write in stored.writes()}
            source = record.step_metadata.get("source")
            return _Outline(str(record.place[2]), record.parent_id, record.run_id, source, channels)
        saved = await self._saver.aget_tuple(thread_config(self._run.thread_id, checkpoint_id))
        if saved is None:
            return None
        parent_id = Place.of(saved.parent_config).checkpoint_id if saved.parent_config else None
        channels = {channel for _, channel, _ in saved.pending_writes or ()}
        run_id, source = saved.metadata.get("run_id"), saved.metadata.get("source")
        return _Outline(saved.checkpoint["id"], parent_id, run_id, source, channels)

    async def _maker(self, outline: _Outline) -> Run | None:
        """Return the run that made a checkpoint. A copied or imported thread has none."""
        if outline.run_id:
            with suppress(NotFoundError):
                return (await self._runs.get(self._run.thread_id, outline.run_id))[0]
        return None

    def _config(self, checkpoint_id: str) -> RunnableConfig:
        config = thread_config(self._run.thread_id, checkpoint_id)
        config["metadata"] = {"run_id": self._run.run_id}  # by which a rollback finds its writes
        return config

    async def _at(self, checkpoint_id: str, given: Any, *, is_latest: bool) -> Start:
        saver, config = self._saver, self._config(checkpoint_id)
        if isinstance(saver, JournaledSaver) and (step := await saver.step(config)).is_known:
            return await self._take_back(saver, step, config, given, is_latest=is_latest)
        last = await LastAnswers.read(saver, config)
        answers = self._answers_to(last.questions(only_open=is_latest))
        await last.take_back(answers or {}, is_latest=is_latest)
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
            if (taken := step.questions[name].answer) and not is_same(taken, answers[name]):
                raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        undoing, to_give = Undoing(), {}
        for name, question in waiting.items():
            last = await self._last_answer(step, question) if is_latest else []
            # The same answer again is a retry, which must not repeat what has succeeded.
            if name in answers and not is_same(last, answers[name]):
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


def _resume_of(run: Run | None) -> Any:
    return run.options.command.resume if run and run.options.command else None


def _with_answer(given: Command[Any] | None, answer: Any) -> Command[Any] | None:
    command = replace(given or Command(), resume=answer)
    return command if answer is not None or command.update or command.goto else None
