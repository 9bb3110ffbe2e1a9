"""A paused graph as AG-UI's interrupts, and the answers to them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ag_ui import core
from langgraph.graph import END
from langgraph.types import Interrupt

from deerflow import jsonio
from deerflow.errors import ConflictError, InvalidInputError
from deerflow.runtime.options import RunCommand
from deerflow.runtime.worker.resent import as_json
from deerflow.turns.interrupts import answer_from, question_of

from .view import View


def interrupts_in(view: View, askers: Mapping[str, str]) -> list[core.Interrupt]:
    """Return what a paused thread waits for. `askers` has the subagent behind an interrupt."""
    if view.interrupts:
        return [_shown(interrupt, askers.get(interrupt.id)) for interrupt in view.interrupts]
    if not view.next:
        return []
    message = f"Paused before {', '.join(view.next)}"
    return [core.Interrupt(id=_breakpoint(view), reason="langgraph:breakpoint", message=message)]


def command_for(entries: Sequence[core.ResumeEntry], view: View) -> RunCommand:
    """Each answer names its interrupt, and so can never answer a later one."""
    waiting = {interrupt.id: interrupt for interrupt in view.answerable}
    if not waiting and view.next and [e.interrupt_id for e in entries] == [_breakpoint(view)]:
        return RunCommand(goto=[END] if entries[0].status == "cancelled" else [])
    answers = {}
    for entry in entries:
        if (interrupt := waiting.get(entry.interrupt_id)) is None:
            raise ConflictError(
                f"resume: interrupt {entry.interrupt_id[:100]!r} is unknown, or is answered"
            )
        if entry.status == "resolved":
            answers[interrupt.id] = answer_from(interrupt, entry.payload)
        else:
            answers[interrupt.id] = _refusal(interrupt)
    return RunCommand(resume=answers)


def with_parsed_answer(command: RunCommand) -> RunCommand:
    """Clients from before `resume` send their answer in `forwardedProps`, often as JSON text."""
    if isinstance(command.resume, str):
        with suppress(InvalidInputError):
            if (parsed := jsonio.loads(command.resume)) is not None:
                return command.model_copy(update={"resume": parsed})
    return command


def _refusal(interrupt: Interrupt) -> Any:
    """A cancelled question is answered with None, which no graph takes for consent."""
    with suppress(InvalidInputError):
        if isinstance(decision := answer_from(interrupt, "reject"), dict):
            return decision
    return None


def _breakpoint(view: View) -> str:
    return f"breakpoint:{view.checkpoint_id}"


def _shown(interrupt: Interrupt, asker: str | None) -> core.Interrupt:
    value = as_json(interrupt.value)

    def given(kind: type, *keys: str) -> Any:
        found = [value.get(key) for key in keys] if isinstance(value, dict) else []
        return next((each for each in found if isinstance(each, kind)), None)

    schema = as_json(getattr(interrupt, "response_schema", None))  # not in every LangGraph
    return core.Interrupt(
        id=interrupt.id,
        reason=given(str, "reason") or "langgraph:interrupt",
        message=given(str, "message") or question_of(interrupt),
        tool_call_id=given(str, "toolCallId", "tool_call_id"),
        response_schema=given(dict, "responseSchema", "response_schema") or schema or None,
        expires_at=given(str, "expiresAt", "expires_at"),
        subagent_run_id=asker,
        metadata={"langgraph": {"raw": value}},
    )
