"""Making the last answer to an interrupt the one that counts.

By itself, LangGraph replays the first answer that a task has taken. It also gives a stored answer
to the next question that comes, when a run goes on without one.
"""

from collections.abc import Collection, Set
from dataclasses import replace
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Command

from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.checkpoint.questions import Question, Step, Undoing
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.langgraph_private import HAS_STRICT_RESUME, REPLAYS_ANSWERS, UnknownInterruptError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.model import Run
from deerflow.runtime.options import CheckpointAddress
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.approved_calls import progress_in, progress_of
from deerflow.runtime.worker.inputs import check_update, graph_input
from deerflow.runtime.worker.invocation import Start
from deerflow.runtime.worker.last_answers import NO_OUTPUT, OUT_OF_REACH, LastAnswers, is_same
from deerflow.runtime.worker.resuming import AMBIGUOUS, check_resume, is_at_breakpoint
from deerflow.runtime.worker.updates import add_update, drop_updates

#: How many runs are searched for an answer. If it is not found, the graph asks again.
_MAX_TRIES = 20
_REFUSED = UnknownInterruptError.__name__
_UNKNOWN = "The resume names no interrupt that this step has last asked"
_TOO_LATE = (
    "The interrupt has had another answer, which has been acted on. To go on with that, send no "
    "`resume`. To change it, name a checkpoint from before."
)


class _Plan(NamedTuple):
    """What is left for LangGraph to do, when the stored step is prepared."""

    answer: Any
    #: In place of the run's own `checkpoint`. Empty for the thread's latest.
    checkpoint_id: str | None = None
    #: Whether the state has the command's update already.
    is_repeat: bool = False


class _Outline(NamedTuple):
    checkpoint_id: str
    parent_id: str | None
    run_id: str | None
    source: str | None
    step: int
    #: What has been written on it.
    channels: set[str]


class Answering:
    """Prepares the stored step for a run that goes on, with an answer or without."""

    def __init__(
        self, saver: Saver, accessor: CheckpointStateAccessor, run: Run, runs: SqlRunStore
    ) -> None:
        self._saver, self._accessor, self._run, self._runs = saver, accessor, run, runs
        command = run.options.command
        self._given: Any = command.resume if command else None
        #: As it counts: a call that has finished keeps its decision.
        self._answer: Any = self._given
        self._ids = command.answered_ids if command else []
        self._has_answer = self._answer is not None

    async def prepare(self) -> Start:
        run, plan = self._run, await self._plan()
        is_unchecked = run.options.strict_resume and not HAS_STRICT_RESUME
        if is_unchecked and plan.answer is not None and plan.checkpoint_id is None:
            await check_resume(self._accessor, run)
        # Only now, as the state may have lost the update that came with a replaced answer.
        given = await graph_input(self._accessor, _as_planned(run, plan))
        if isinstance(given, Command | None) and plan.answer is not self._given:
            given = replace(given or Command(), resume=plan.answer)
            given = given if plan.answer is not None or given.update or given.goto else None
        return Start(given, plan.checkpoint_id)

    async def _plan(self) -> _Plan:
        options, as_given = self._run.options, _Plan(self._answer)
        at = options.checkpoint
        named = at.checkpoint_id if at else None
        is_new_input = options.input is not None and options.command is None
        if is_new_input or (at and at.checkpoint_ns):
            return as_given
        if named and not self._has_answer:
            return await self._ask_anew(named) if REPLAYS_ANSWERS else as_given
        if not (latest := await self._outline(None)):
            return as_given
        if self._has_answer:
            await check_update(self._accessor, self._run)
        if named and named != latest.checkpoint_id:
            return await self._at(named, is_latest=False)
        if INTERRUPT in latest.channels:
            return await self._at(latest.checkpoint_id, is_latest=True)
        if self._has_answer:
            return await self._unasked(latest) or as_given
        return await self._go_on(latest)

    async def _ask_anew(self, checkpoint_id: str) -> _Plan:
        """Run a step without the answers that it has taken, as a newer LangGraph does by itself."""
        saver = self._saver
        if not (isinstance(saver, JournaledSaver) and await self._outline(checkpoint_id)):
            return _Plan(None)
        step = await saver.step(self._config(checkpoint_id))
        if not (step.is_known and any(each.is_answered for each in step.questions.values())):
            return _Plan(None)
        at = await self._reopen(saver, step, step.questions.keys())
        return _Plan(None, "" if at else None)

    async def _go_on(self, latest: _Outline, maker: Run | None = None) -> _Plan:
        """Run a step that has asked nothing, and give no answer that it has taken a second time."""
        if RESUME in latest.channels:
            here = await LastAnswers.read(self._saver, self._config(latest.checkpoint_id))
            if here.is_bare_taken or await self._may_have_run_subgraph():
                await here.drop_bare()
        old, new = maker and maker.options.command, self._run.options.command
        is_repeat = bool(old and new and is_same([old.update], new.update))
        return _Plan(None, "", is_repeat) if self._has_answer else _Plan(None)

    async def _unasked(self, latest: _Outline) -> _Plan | None:
        """An answer has come, but the latest step has asked nothing."""
        if not await self._is_broken_off(latest):
            return None
        is_strict = self._run.options.strict_resume
        # A node takes an answer without asking when that is there first, as after an edit.
        here = await LastAnswers.read(self._saver, self._config(latest.checkpoint_id))
        if not (is_strict and self._ids) and await here.take_back_unasked():
            return None
        *since, asked = await self._back_to_question(latest)
        if INTERRUPT not in asked.channels:
            return None
        maker = await self._maker(latest)
        if any(is_same([each], self._answer) for each in (here.bare, _resume_of(maker))):
            return await self._go_on(latest, maker)
        if all(each.source != "loop" for each in since):  # so the node that asked is still to run
            if RESUME not in latest.channels or not await self._may_have_run_subgraph():
                return None
            raise UnknownInterruptError(OUT_OF_REACH, reason="not_pending")
        maker = await self._maker(since[-1])
        return await self._branch(asked, since, maker) or await self._go_on(latest, maker)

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

    async def _branch(
        self, asked: _Outline, since: list[_Outline], maker: Run | None
    ) -> _Plan | None:
        """The step that asked is over, and a later one has failed. None for the same answer."""
        place = Place(self._run.thread_id, "", asked.checkpoint_id)
        there = await LastAnswers.read(self._saver, place.config())
        questions = there.questions(only_open=False)
        stored = used = {name: there.used_by(task_id) for name, task_id in questions.items()}
        # The run's command is surer: `exit` stores no answer, and a subgraph keeps its own.
        if maker and (command := maker.options.command):
            used = used | {name: [command.resume[name]] for name in command.answered_ids}
            if command.resume is not None and not command.answered_ids and len(questions) == 1:
                used = {name: [command.resume] for name in questions}
        answers = self._answers_to(questions)
        if answers and all(is_same(used.get(name, []), new) for name, new in answers.items()):
            return None
        # The node that asked would run again, and beside others it has probably acted too.
        is_alone = len(there.tasks) == 1 and all(each.source != "update" for each in since)
        if not (is_alone and answers and answers.keys() <= questions.keys()):
            raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        name, new = next(iter(answers.items()))
        old, later = stored[name] or used[name], [each.checkpoint_id for each in reversed(since)]
        progress = await progress_of(
            self._saver, there.asked(name), next(iter(old), None), place, later
        )
        if progress.finished:
            new = progress.settled(new)
            self._answer = {name: new} if self._ids else new
            if is_same(old, new):
                return None
        forks = sum(each.source == "fork" for each in since)
        is_next = since[0].step - asked.step - forks == 1
        is_unused = is_next and all(each.channels <= NO_OUTPUT for each in since)
        is_open = progress.is_at_calls or (is_unused and not progress.is_over)
        if not (is_open and all(map(used.get, answers))):
            raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        plan = await self._at(asked.checkpoint_id, is_latest=False)
        at = asked.checkpoint_id if plan.checkpoint_id is None else plan.checkpoint_id
        await add_update(self._saver, place.at(at or None), progress.results)
        return _Plan(plan.answer, at)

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
            ids = str(record.place.checkpoint_id), record.parent_id, record.run_id
            metadata = record.step_metadata
            return _Outline(*ids, metadata.get("source"), metadata.get("step", -1), channels)
        saved = await self._saver.aget_tuple(thread_config(self._run.thread_id, checkpoint_id))
        if saved is None:
            return None
        parent_id = Place.of(saved.parent_config).checkpoint_id if saved.parent_config else None
        channels = {channel for _, channel, _ in saved.pending_writes or ()}
        run_id, source = saved.metadata.get("run_id"), saved.metadata.get("source")
        step = saved.metadata.get("step", -1)
        return _Outline(saved.checkpoint["id"], parent_id, run_id, source, step, channels)

    async def _maker(self, outline: _Outline) -> Run | None:
        return await self._runs.find(self._run.thread_id, outline.run_id)

    def _config(self, checkpoint_id: str) -> RunnableConfig:
        config = thread_config(self._run.thread_id, checkpoint_id)
        config["metadata"] = {"run_id": self._run.run_id}  # by which a rollback finds its writes
        return config

    async def _at(self, checkpoint_id: str, *, is_latest: bool) -> _Plan:
        saver, config = self._saver, self._config(checkpoint_id)
        if isinstance(saver, JournaledSaver) and (step := await saver.step(config)).is_known:
            return await (self._take_back if is_latest else self._fork)(saver, step)
        last = await LastAnswers.read(saver, config)
        waiting = last.questions(only_open=is_latest)
        answers = self._answers_to(waiting) if is_latest else self._answers_anew(waiting)
        await last.take_back(answers or {}, is_latest=is_latest)
        return _Plan(self._answer)

    async def _fork(self, saver: JournaledSaver, step: Step) -> _Plan:
        """Answer at a checkpoint that the thread has left behind, and leave its rows alone."""
        answers = self._answers_anew(step.questions)
        if at := await self._reopen(saver, step, answers.keys()):
            questions = (await saver.step(self._config(at))).questions
            for name, answer in answers.items():
                await self._hand_over(questions[name], answer)
            return _Plan(None, "")
        if self._ids or not answers:
            await self._drop_bare(step)
        return _Plan(self._answer)

    async def _reopen(self, saver: JournaledSaver, step: Step, names: Set[str]) -> str | None:
        """Have the run find these questions unanswered. Return the step's copy, if one is made."""
        undoing = Undoing()
        for name, question in step.questions.items():
            (step.take_back if name in names else step.keep)(question, undoing)
        kept = await drop_updates(saver, self._runs, step, names, undoing)
        at = await saver.fork(step, undoing, self._run.run_id) if names else None
        if undoing and not at:
            await saver.overlook(undoing)
        await add_update(saver, step.place.at(at) if at else step.place, kept)
        return at

    async def _take_back(self, saver: JournaledSaver, step: Step) -> _Plan:
        waiting = {name: q for name, q in step.questions.items() if q.is_open}
        is_strict = self._run.options.strict_resume
        if (answers := self._answers_to(waiting or (() if is_strict else step.questions))) is None:
            return _Plan(self._answer)  # which LangGraph refuses
        for name in answers.keys() & step.questions.keys() - waiting.keys():
            if (taken := step.questions[name].answer) and not is_same(taken, answers[name]):
                raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
        undoing, to_give, results, replaced = Undoing(), {}, {}, set()
        for name, question in waiting.items():
            last = await self._last_answer(step, question)
            if last and self._ids and answers.keys().isdisjoint(step.questions):
                raise UnknownInterruptError(_UNKNOWN, reason="not_pending")
            if name in answers and last and not is_same(last, answers[name]):
                progress = await progress_in(saver, step, question, *last)
                if progress.is_over:
                    raise UnknownInterruptError(_TOO_LATE, reason="not_pending")
                answers[name] = progress.settled(answers[name])
                results[name] = progress.results
            # The same answer again is a retry, which must not repeat what has succeeded.
            if name in answers and not is_same(last, answers[name]):
                step.take_back(question, undoing)
                to_give[name] = answers[name]
                replaced.add(name)
                continue
            step.keep(question, undoing)
            if last and not question.is_answered:
                to_give[name] = last[0]
        command = self._run.options.command
        renewed = answers.keys() & waiting.keys() if command and command.update else replaced
        kept = await drop_updates(saver, self._runs, step, renewed, undoing)
        if undoing:
            await saver.undo(undoing)
        await add_update(saver, step.place, kept)
        for name in replaced & results.keys():
            await add_update(saver, waiting[name].pauses[-1].place, results[name])
        for name in [name for name in to_give if waiting[name].is_copy]:
            await self._hand_over(waiting[name], to_give.pop(name))
        if to_give and not self._ids and (self._has_answer or step.has_new_answer):
            return _Plan(next(iter(to_give.values())) if self._has_answer else None)
        await self._drop_bare(step)
        return _Plan(to_give or None, "")

    async def _hand_over(self, question: Question, answer: Any) -> None:
        """Store an answer as taken. LangGraph would not find its task by the id of a copy."""
        place, pause, _ = question.pauses[-1]
        config: RunnableConfig = {**place.config(), "metadata": {"run_id": self._run.run_id}}
        taken = [*(pause.answers or ()), answer]
        await self._saver.aput_writes(config, [(RESUME, taken)], pause.task_id, pause.path)

    async def _drop_bare(self, step: Step) -> None:
        if step.bare_answer is not None:
            config = self._config(str(step.place.checkpoint_id))
            await self._saver.aput_writes(config, [(RESUME, None)], NULL_TASK_ID)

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

    def _answers_anew(self, asked: Collection[str]) -> dict[str, Any]:
        """At an older checkpoint LangGraph refuses nothing, and replays the answers that it has."""
        answers = self._answers_to(asked)
        if asked and answers is None and not self._ids:
            raise UnknownInterruptError(AMBIGUOUS, reason="ambiguous")
        answers = {name: answer for name, answer in (answers or {}).items() if name in asked}
        if asked and not answers:
            raise UnknownInterruptError(_UNKNOWN, reason="not_pending")
        return answers


def _resume_of(run: Run | None) -> Any:
    return run.options.command.resume if run and run.options.command else None


def _as_planned(run: Run, plan: _Plan) -> Run:
    changes: dict[str, Any] = {}
    if (at := plan.checkpoint_id) is not None:
        changes["checkpoint"] = CheckpointAddress(checkpoint_id=at) if at else None
    if plan.is_repeat and (command := run.options.command):
        changes["command"] = command.model_copy(update={"update": None})
    return replace(run, options=run.options.model_copy(update=changes)) if changes else run
