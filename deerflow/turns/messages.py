"""What a message is to a conversation.

A message that is more than it seems says so in `additional_kwargs["deerflow"]`. LangChain's
clients send that to no model, and it goes with the message into forks, copies and exports.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

MARK = "deerflow"

#: Give it to `graph.with_config(configurable=...)`, to an assistant or to a run.
HONEST_TURNS: Mapping[str, bool] = {"require_final_answer": True, "keep_stopped_turn": True}


def marks_of(message: BaseMessage) -> Mapping[str, Any]:
    marks = message.additional_kwargs.get(MARK)
    return marks if isinstance(marks, dict) else {}


def marked(**marks: Any) -> dict[str, Any]:
    """Return the `additional_kwargs` that carry `marks`."""
    return {MARK: marks}


def prompt(text: str) -> HumanMessage:
    return HumanMessage(text, id=str(uuid4()))


def note(text: str) -> HumanMessage:
    """Return something that the model sees, and that is no prompt."""
    return HumanMessage(text, id=str(uuid4()), additional_kwargs=marked(kind="note"))


def mail(text: str, sender: str, **details: Any) -> HumanMessage:
    """Return a message from the thread `sender`. It is a note, since no user has typed it."""
    marks = marked(kind="mail", sender=sender, **details)
    return HumanMessage(text, id=str(uuid4()), additional_kwargs=marks)


def compaction_marker(summary: str, snapshot_checkpoint_id: str, cut: int) -> HumanMessage:
    """Return what stands for the first `cut` messages of the snapshot's `messages`.

    The list must become the marker and then `messages[cut:]`. Only system messages, which `cut`
    counts too, may stay ahead of the marker.
    """
    marks = marked(kind="compaction", snapshot_checkpoint_id=snapshot_checkpoint_id, cut=cut)
    return HumanMessage(summary, id=str(uuid4()), additional_kwargs=marks)


def cut_off_reply(text: str, message_id: str | None, **additional_kwargs: Any) -> AIMessage:
    reply = AIMessage(text, id=message_id or str(uuid4()), additional_kwargs=additional_kwargs)
    return _with_marks(reply, cut_off=True)


def out_of_tokens(reply: AIMessage) -> AIMessage:
    """Return the reply, marked as one that the model has ended at its limit of tokens."""
    return _with_marks(reply, cut_off=True, out_of_tokens=True)


def _with_marks(reply: AIMessage, **marks: Any) -> AIMessage:
    kwargs = reply.additional_kwargs | marked(**{**marks_of(reply), **marks})
    return reply.model_copy(update={"additional_kwargs": kwargs})


def unanswered(call: Mapping[str, Any]) -> ToolMessage:
    """Return the result of a tool call that was stopped before it had one."""
    return ToolMessage(
        "The call was stopped before it returned. It may or may not have taken effect.",
        tool_call_id=call["id"],
        name=call.get("name"),
        status="error",
        id=str(uuid4()),
        additional_kwargs=marked(cut_off=True),
    )


def is_note(message: BaseMessage) -> bool:
    return marks_of(message).get("kind") in ("note", "mail")


def is_compaction_marker(message: BaseMessage) -> bool:
    return marks_of(message).get("kind") == "compaction"


def is_cut_off(message: BaseMessage) -> bool:
    return marks_of(message).get("cut_off") is True


def is_out_of_tokens(message: BaseMessage) -> bool:
    return marks_of(message).get("out_of_tokens") is True


def is_prompt(message: BaseMessage) -> bool:
    """Whether a user has said this, so that it begins a turn."""
    return isinstance(message, HumanMessage) and "kind" not in marks_of(message)


@dataclass(frozen=True, slots=True)
class ToolOutcome:
    out: str
    exit: int
    truncated: bool


def outcome_of(result: ToolMessage) -> ToolOutcome:
    """A tool may give any of the three as its message's `artifact`, which no model sees."""
    given = result.artifact if isinstance(result.artifact, dict) else {}
    out, code = given.get("out"), given.get("exit")
    return ToolOutcome(
        out if isinstance(out, str) else str(result.text),
        code if type(code) is int else int(result.status == "error"),
        given.get("truncated") is True,
    )
