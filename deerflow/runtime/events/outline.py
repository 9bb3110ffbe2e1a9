"""The stream mode `outline`: all that a run does, in events that never repeat the conversation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langgraph.config import get_stream_writer

from deerflow import jsonio
from deerflow.errors import message_of
from deerflow.runtime.events.names import Namespace, Outgoing, event_name
from deerflow.runtime.events.replies import Replies

#: What the graph has to stream for it.
OUTLINE_MODES = frozenset({"values", "tasks", "messages", "custom"})
#: The events of the thread protocol's channel `messages`. A start has all of the call's metadata.
MESSAGES = "outline/messages"
#: A tool's message.
RESULTS = "outline/results"
#: `{id, name}` as a task starts, and with `failed` and `interrupt_ids` as it ends.
TASKS = "outline/tasks"
#: The root graph's values, without `messages`.
STATE = "outline/state"
#: `{name, data}`, from LangChain's `dispatch_custom_event`.
DISPATCHED = "outline/dispatched"


@dataclass(frozen=True, slots=True)
class Dispatched:
    name: str
    data: Any


class DispatchWriter(BaseCallbackHandler):
    """Puts custom events into the graph's stream, at none of the cost of the mode `events`."""

    run_inline = True

    def on_custom_event(self, name: str, data: Any, **_: Any) -> None:
        get_stream_writer()(Dispatched(name, jsonio.Rendered(jsonio.dumps(data))))


class OutlineWriter:
    def __init__(self, public: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> None:
        """`public` returns the part of a call's metadata that clients may see."""
        self._replies = Replies(
            lambda namespace, _: event_name(MESSAGES, namespace), public, fails_finished=True
        )

    def write(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Outgoing]:
        if mode == "messages" and isinstance(data[0], ToolMessage):
            yield event_name(RESULTS, namespace), data[0]
        elif mode == "messages":
            yield from self._replies.add(namespace, *data)
        elif mode == DISPATCHED:
            yield event_name(DISPATCHED, namespace), jsonio.dumps(data)
        elif mode == "tasks":
            yield from self._task(namespace, data)
        elif mode == "values" and not namespace and _is_state(data):
            yield STATE, {key: value for key, value in data.items() if key != "messages"}

    def _task(self, namespace: Namespace, task: Mapping[str, Any]) -> Iterator[Outgoing]:
        data = {"id": task["id"], "name": task["name"]}
        if "result" in task:
            failure = task["error"]
            error = message_of(failure) if isinstance(failure, Exception) else None
            yield from self._replies.close(task["id"], error=error, stopped=bool(failure))
            asked = [interrupt["id"] for interrupt in task["interrupts"]]
            data |= {"failed": bool(failure), "interrupt_ids": asked}
        yield event_name(TASKS, namespace), jsonio.dumps(data)


def _is_state(values: Any) -> bool:
    """With an interrupt, an older LangGraph streams no other values."""
    return isinstance(values, dict) and "__interrupt__" not in values
