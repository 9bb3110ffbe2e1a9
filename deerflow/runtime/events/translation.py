"""From what a graph streams, to the events of a run's stream."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, BaseMessageChunk, message_chunk_to_message
from langgraph.types import StateSnapshot

from deerflow import jsonio
from deerflow.runtime.events.payloads import checkpoint_payload
from deerflow.runtime.runs.model import Ending, Run

#: A name and a payload. One that is `bytes` is finished JSON; any other may hold state.
Outgoing = tuple[str, Any]
Namespace = tuple[str, ...]

_TOOL_EVENTS = {
    "tool-started": "on_tool_start",
    "tool-output-delta": "on_tool_event",
    "tool-finished": "on_tool_end",
    "tool-error": "on_tool_error",
}
_TOOL_FIELDS = {"input": "input", "delta": "data", "output": "output", "message": "error"}


def event_name(mode: str, namespace: Namespace) -> str:
    return "|".join([mode, *namespace]) if namespace else mode


def mode_of(name: str) -> set[str]:
    """Return the stream modes that ask for an event of this name."""
    mode = name.partition("|")[0]
    if mode == "messages":
        return {"messages-tuple"}
    return {mode.partition("/")[0]}


class Translator:
    """Translates one attempt of a run."""

    def __init__(self, run: Run) -> None:
        self._modes = modes = set(run.options.stream_mode)
        #: What to ask the graph for.
        self.subgraphs = run.options.stream_subgraphs
        self.graph_modes = sorted({mode.removesuffix("-tuple") for mode in modes} - {"events"})
        self._partial: dict[str | None, BaseMessageChunk] = {}
        self._announced: set[str | None] = set()
        self._tool_names: dict[str, str] = {}
        self._metadata: tuple[Mapping[str, Any] | None, bytes] = (None, b"")

    def translate(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Outgoing]:
        name = event_name(mode, namespace)
        if mode == "messages":
            yield from self._message(namespace, *data)
        elif mode == "checkpoints":
            yield name, checkpoint_payload(data)
        elif mode == "debug" and data["type"] == "checkpoint":
            yield name, {**data, "payload": checkpoint_payload(data["payload"])}
        elif mode == "tools":
            yield name, self._tool(data)
        elif mode == "custom":
            yield name, jsonio.dumps(data)
        else:
            yield name, data

    def finish(self, ending: Ending, state: StateSnapshot | None) -> Iterator[Outgoing]:
        """Yield the events that close the attempt. They are stored together with its ending."""
        yield from ()

    def _message(
        self, namespace: Namespace, message: BaseMessage, metadata: Mapping[str, Any]
    ) -> Iterator[Outgoing]:
        if "messages-tuple" in self._modes:
            if self._metadata[0] is not metadata:  # it is one object for all tokens of a reply
                self._metadata = metadata, jsonio.dumps(metadata)
            pair = b"[%b,%b]" % (jsonio.dumps(message), self._metadata[1])
            yield event_name("messages", namespace), pair
        if "messages" not in self._modes:
            return
        if message.id not in self._announced:
            self._announced.add(message.id)
            announcement = jsonio.dumps({message.id: {"metadata": metadata}})
            yield event_name("messages/metadata", namespace), announcement
        if isinstance(message, BaseMessageChunk):
            earlier = self._partial.get(message.id)
            so_far = self._partial[message.id] = earlier + message if earlier else message
            partial = jsonio.dumps([message_chunk_to_message(so_far)])
            yield event_name("messages/partial", namespace), partial
        else:
            yield event_name("messages/complete", namespace), jsonio.dumps([message])

    def _tool(self, data: Mapping[str, Any]) -> dict[str, Any]:
        call_id = data["tool_call_id"]
        name = self._tool_names.setdefault(call_id, data.get("tool_name", ""))
        fields = {ours: data[theirs] for theirs, ours in _TOOL_FIELDS.items() if theirs in data}
        return {"event": _TOOL_EVENTS[data["event"]], "toolCallId": call_id, "name": name, **fields}
