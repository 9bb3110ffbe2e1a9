"""The events that a run writes for the thread protocol alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.types import StateSnapshot

from deerflow import jsonio
from deerflow.errors import message_of
from deerflow.runtime.events.names import Namespace, Outgoing, protocol_name
from deerflow.runtime.events.payloads import checkpoint_address
from deerflow.runtime.events.replies import Replies
from deerflow.runtime.events.subgraphs import Change
from deerflow.runtime.model import Ending, Run

#: Channels that carry what the stream mode of their name does. Such an event is stored once.
SHARED_MODES = frozenset({"values", "updates", "custom", "tasks"})
PROTOCOL_MODES = SHARED_MODES | {"messages", "tools", "checkpoints"}
INPUT_ANSWERED = protocol_name("input.answered")
_VALUES = protocol_name("values")


class ProtocolWriter:
    def __init__(self, run: Run) -> None:
        self._replies = Replies()
        self._held: dict[Namespace, Outgoing] = {}
        self._forks = run.options.checkpoint is not None
        self._latest_values: Any = None
        #: Where each interrupt was raised.
        self.asked_in: dict[str, Namespace] = {}

    def write(
        self, namespace: Namespace, mode: str, data: Any, shared: Outgoing | None
    ) -> Iterator[Outgoing]:
        """Yield the events for one part of the stream. `shared` is its event, for a shared mode."""
        if mode == "checkpoints":
            yield protocol_name(mode, namespace), jsonio.dumps(_checkpoint(data))
        yield from self._release(namespace)
        if mode == "messages":
            cut_off = len(self._replies.cut_off)
            yield from self._replies.add(namespace, *data)
            if len(self._replies.cut_off) > cut_off:  # it was withdrawn, and must leave the page
                yield from self._closing_values(None)
                del self._replies.cut_off[cut_off:]
        elif mode == "tools":
            yield protocol_name(mode, namespace), data
        elif mode == "tasks" and "result" in data:
            yield from self._task_ended(namespace, data)
        if shared and mode == "values":
            # Clients pair values with the checkpoint before them, which LangGraph emits after.
            self._held[namespace] = shared
        elif shared:
            yield shared

    def lifecycle(self, change: Change) -> Iterator[Outgoing]:
        yield from self._release(change.namespace)
        data: dict[str, Any] = {"event": change.status, "graph_name": change.graph_name}
        if change.tool_call_id:
            data["cause"] = {"type": "toolCall", "tool_call_id": change.tool_call_id}
        if change.error:
            data["error"] = change.error["message"]
        yield protocol_name("lifecycle", change.namespace), jsonio.dumps(data)

    def finish(
        self, ending: Ending, state: StateSnapshot | None, tool_calls: Mapping[str, Namespace]
    ) -> Iterator[Outgoing]:
        """Close whatever the attempt has left open."""
        for namespace in list(self._held):
            yield from self._release(namespace)
        error = ending.error["message"] if ending.error else None
        if ending.status == "pending":
            error = "The server stopped, and will run this step again"
        yield from self._replies.close(error=error, stopped=ending.status == "interrupted")
        if ending.status != "success":  # else they wait at an interrupt
            for call_id, namespace in tool_calls.items():
                message = error or "The run was stopped"
                data = {"event": "tool-error", "tool_call_id": call_id, "message": message}
                yield protocol_name("tools", namespace), data
        if ending.status != "pending":
            # The last values are out of date if the run was undone, or a stop has closed its turn.
            is_closed = state and (state.metadata or {}).get("source") == "update"
            yield from self._closing_values(state if ending.rolled_back or is_closed else None)

    def _release(self, namespace: Namespace) -> Iterator[Outgoing]:
        if (values := self._held.pop(namespace, None)) is None:
            return
        yield values
        if not namespace:
            if self._forks and self._latest_values is None:
                yield _VALUES, values[1]  # takes the abandoned branch off the page at once
            self._latest_values = values[1]

    def _closing_values(self, restored: StateSnapshot | None) -> Iterator[Outgoing]:
        """Repeat the last values without a checkpoint, so that a page ends up showing just them.

        The React hook drops a message only if it was in the last such values and is not in the
        next: values paired with a step below the highest that it has seen can only add.
        """
        values = self._latest_values
        if not (isinstance(values, dict) and isinstance(values.get("messages"), list)):
            return
        if cut_off := self._replies.cut_off:
            yield _VALUES, values | {"messages": [*values["messages"], *cut_off]}
        if restored:
            values = {key: restored.values[key] for key in values if key in restored.values}
        yield _VALUES, values

    def _task_ended(self, namespace: Namespace, result: Mapping[str, Any]) -> Iterator[Outgoing]:
        for interrupt in result["interrupts"]:
            self.asked_in.setdefault(interrupt["id"], namespace)
        failure = result["error"]
        error = message_of(failure) if isinstance(failure, Exception) else None
        yield from self._replies.close(result["id"], error=error, stopped=bool(failure))


def input_answered(run: Run) -> Iterator[Outgoing]:
    if run.options.command and (ids := run.options.command.answered_ids):
        yield INPUT_ANSWERED, jsonio.dumps({"interrupt_ids": ids})


def input_requested(state: StateSnapshot, asked_in: Mapping[str, Namespace]) -> Iterator[Outgoing]:
    for interrupt in state.interrupts:
        # The JS SDK reads `payload`, and the Python SDK `value`.
        data = {"interrupt_id": interrupt.id, "payload": interrupt.value, "value": interrupt.value}
        yield protocol_name("input.requested", asked_in.get(interrupt.id, ())), data


def _checkpoint(event: Mapping[str, Any]) -> dict[str, Any]:
    metadata, parent = event["metadata"], checkpoint_address(event["parent_config"]) or {}
    checkpoint = {
        "id": event["config"]["configurable"]["checkpoint_id"],
        "step": metadata.get("step"),
        "source": metadata.get("source"),
    }
    return checkpoint | ({"parent_id": at} if (at := parent.get("checkpoint_id")) else {})
