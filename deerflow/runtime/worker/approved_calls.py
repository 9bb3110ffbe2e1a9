"""Which of the calls that `HumanInTheLoopMiddleware` has asked about have run since.

One answer decides several calls, and each call is a task of a later step. So an answer may be
replaced when some of its calls have finished. Those must neither run again nor count as rejected.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS

from deerflow.checkpoint.questions import Question, Step
from deerflow.checkpoint.records import NULL_TASK_ID, Place
from deerflow.langgraph_private import UnknownInterruptError, is_control_channel
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.runtime.checkpoint_state.outcomes import outcomes_at
from deerflow.runtime.worker.last_answers import is_same

Call = Mapping[str, Any]


@dataclass(slots=True)
class Progress:
    """What has become of an answer. For a question that is no approval, nothing is known."""

    requests: Sequence[Call] = ()
    decisions: Sequence[Call] = ()
    #: The indexes of the requests whose calls have finished.
    finished: list[int] = field(default_factory=list)
    #: What the finished calls have written to the state, also those that needed no approval.
    results: list[tuple[str, Any]] = field(default_factory=list)
    #: Whether the agent is still in the step that runs the calls, or has left that behind.
    is_at_calls: bool = False
    is_over: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether no decision is left to change."""
        return self.is_over or 0 < len(self.finished) == len(self.requests)

    def as_run(self, index: int) -> Call:
        """Return the name and the arguments with which a request has run."""
        call = edited_action(self.decisions[index]) or self.requests[index]
        return {"name": call.get("name"), "args": call.get("args")}

    def settled(self, answer: Any) -> Any:
        """Return `answer` with the decisions by which the finished calls have run."""
        new = _decisions_in(answer, len(self.requests))
        if not (new and self.finished):
            return answer
        for index in self.finished:
            if new[index].get("type") != "approve" and new[index] != self.decisions[index]:
                raise UnknownInterruptError(
                    f"{self.requests[index].get('name')} has already run, so its decision cannot "
                    "be changed. Approve it again to keep its result. It will not run again.",
                    reason="not_pending",
                )
            new[index] = self.decisions[index]
        return {**answer, "decisions": new}


async def progress_of(
    saver: Saver, value: Any, answer: Any, asked: Place, later: Sequence[str]
) -> Progress:
    """`later` are the checkpoints that have followed the interrupt's, oldest first."""
    requests = value.get("action_requests") if isinstance(value, dict) else None
    decisions = _decisions_in(answer, len(requests)) if _are_objects(requests) else []
    if not (requests and decisions and later):
        return Progress()
    first, latest = [await saver.aget_tuple(asked.at(at).config()) for at in (asked[2], later[-1])]
    if not (first and latest):
        return Progress()
    approved = [index for index, each in enumerate(decisions) if _lets_run(each)]
    calls = _calls_at(latest)
    started = {index: _take(calls, requests[index], decisions[index]) for index in approved}
    steps = latest.metadata["step"] - first.metadata["step"]
    progress = Progress(requests, decisions)
    if any(started.values()) or (calls and steps == 1):
        done = [o for o in (await outcomes_at(saver, latest)).values() if o.status == "done"]
        progress.results = [
            write for each in done for write in each.output if not is_control_channel(write[0])
        ]
        answered = _answered_calls(value for _, value in progress.results)
        # A call is not started if it has a result, which an earlier answer has led to.
        progress.finished = [i for i, call in started.items() if not call or call["id"] in answered]
        progress.is_at_calls = True
    elif approved:
        kept = (write[2] for write in first.pending_writes or () if write[0] == NULL_TASK_ID)
        has_gaps = steps > len(later)  # as with `exit`
        progress.is_over = (
            has_gaps or bool(_answered_calls(kept)) or await _has_called(saver, asked, later[:-1])
        )
    return progress


async def progress_in(saver: Saver, step: Step, question: Question, answer: Any) -> Progress:
    """For a question that the state still shows, which a subgraph may have left far behind."""
    match question.value, answer:
        case {"type": "tool_approval"}, dict():  # `per_call`: the task that asks runs the call
            return Progress(is_over=question.has_finished and _lets_run(answer))
    asked = question.pauses[-1].place
    return await progress_of(saver, question.value, answer, asked, step.later(asked))


def edited_action(decision: Any) -> dict[str, Any] | None:
    match decision:
        case {"type": "edit", "edited_action": {"name": name, "args": args}}:
            return {"name": name, "args": args}
    return None


def _lets_run(decision: Call) -> bool:
    return decision.get("type") in ("approve", "edit")


def _are_objects(items: Any) -> TypeGuard[list[Call]]:
    return isinstance(items, list) and all(isinstance(each, dict) for each in items)


def _decisions_in(answer: Any, count: int) -> list[Call]:
    decisions = answer.get("decisions") if isinstance(answer, dict) else None
    return [*decisions] if decisions and _are_objects(decisions) and len(decisions) == count else []


def _calls_at(saved: CheckpointTuple) -> list[Call]:
    """LangChain sends each call to the tools in a list, or in older versions with the state."""
    given = [send.arg for send in saved.checkpoint["channel_values"].get(TASKS) or ()]
    lists: list[Any] = [
        [each.get("tool_call")] if isinstance(each, dict) else each for each in given
    ]
    return [call for each in lists if _are_objects(each) for call in each if "id" in call]


def _take(calls: list[Call], request: Call, decision: Call) -> Call | None:
    """A request has no id. Older versions put an edit into the call, and newer ones do not."""
    forms = [each for each in (request, decision.get("edited_action")) if isinstance(each, dict)]
    for index, call in enumerate(calls):
        if any(is_same([_action(call)], _action(form)) for form in forms):
            return calls.pop(index)
    return None


def _action(call: Call) -> list[Any]:
    return [call.get("name"), call.get("args")]


def _answered_calls(written: Iterable[Any]) -> set[str]:
    items = (item for each in written for item in (each if isinstance(each, list) else [each]))
    return {item.tool_call_id for item in items if isinstance(item, ToolMessage)}


async def _has_called(saver: Saver, place: Place, checkpoint_ids: Sequence[str]) -> bool:
    for checkpoint_id in checkpoint_ids:
        saved = await saver.aget_tuple(place.at(checkpoint_id).config())
        if saved and _answered_calls(write[2] for write in saved.pending_writes or ()):
            return True
    return False
