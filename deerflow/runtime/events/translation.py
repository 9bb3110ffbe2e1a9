"""From what a graph streams, to the events of a run's stream."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessageChunk,
    BaseMessage,
    BaseMessageChunk,
    convert_to_messages,
    message_chunk_to_message,
)
from langgraph.types import StateSnapshot
from pydantic import BaseModel

from deerflow import jsonio
from deerflow.langgraph_private import HAS_TOOLS_STREAM
from deerflow.runtime.auth.users import MASK, with_caller
from deerflow.runtime.checkpoint_mode import without_marker
from deerflow.runtime.context_secrets import real_configurable
from deerflow.runtime.events import outline, protocol
from deerflow.runtime.events.names import Namespace, Outgoing, event_name, protocol_name
from deerflow.runtime.events.payloads import checkpoint_payload
from deerflow.runtime.events.subgraphs import TRACKED_MODES, Change, SubgraphTracker
from deerflow.runtime.events.tools import ToolEvent, ToolEventWriter
from deerflow.runtime.model import Ending, Run, error_of

_NOT_FROM_THE_GRAPH = {"events", "lifecycle", "outline"}
_TOOL_EVENTS = {
    "tool-started": "on_tool_start",
    "tool-output-delta": "on_tool_event",
    "tool-finished": "on_tool_end",
    "tool-error": "on_tool_error",
}
_TOOL_FIELDS = {"input": "input", "delta": "data", "output": "output", "message": "error"}


def mode_of(name: str) -> set[str]:
    """Return the stream modes that ask for an event of this name."""
    mode = name.partition("|")[0]
    if mode == "messages":
        return {"messages-tuple"}
    return {mode.partition("/")[0]}


class Translator:
    """Translates one attempt of a run."""

    def __init__(self, run: Run) -> None:
        options = run.options
        self._run = run
        self._settings = with_caller(real_configurable(options, run.caller), run.caller or {})
        self._modes = modes = set(options.stream_mode)
        self._asked = {mode.removesuffix("-tuple") for mode in modes} - _NOT_FROM_THE_GRAPH
        self._protocol = protocol.ProtocolWriter(run) if options.stream_protocol else None
        self._outline = outline.OutlineWriter(self._public) if "outline" in modes else None
        is_tracked = self._protocol or self._outline or "lifecycle" in modes
        self._tracker = SubgraphTracker() if is_tracked else None
        self._tells_of_input = options.stream_protocol or options.stream_resumable
        self._answers = list(protocol.input_answered(run)) if self._tells_of_input else []
        needed = protocol.PROTOCOL_MODES if self._protocol else TRACKED_MODES
        if self._outline:
            needed |= outline.OUTLINE_MODES
        #: What to ask the graph for.
        self.subgraphs = options.stream_subgraphs or self._tracker is not None
        self.graph_modes = sorted(self._asked | needed if self._tracker else self._asked)
        self._partial: dict[str | None, BaseMessageChunk] = {}
        self._announced: set[str | None] = set()
        self._unshown: set[str | None] = set()
        self._task_metadata: dict[str, Mapping[str, Any]] = {}
        self._tool_names: dict[str, str] = {}
        self._metadata: tuple[Mapping[str, Any] | None, bytes] = (None, b"")
        self._listeners: Mapping[str, Callable[[Any], None]] = {}
        self._only_overheard: set[str] = set()

    def overhear(self, listeners: Mapping[str, Callable[[Any], None]]) -> None:
        """Give each listener what the graph streams in its mode, whether a client asks or not."""
        self._listeners = listeners
        self._only_overheard |= set(listeners) - set(self.graph_modes)
        self.graph_modes = sorted({*self.graph_modes, *listeners})

    def callbacks(self) -> list[BaseCallbackHandler]:
        """Return the handlers that the graph needs to stream every mode in `graph_modes`."""
        handlers: list[BaseCallbackHandler] = [outline.DispatchWriter()] if self._outline else []
        if HAS_TOOLS_STREAM or "tools" not in self.graph_modes:
            return handlers
        self.overhear({"custom": lambda _: None, **self._listeners})
        return [*handlers, ToolEventWriter()]

    def translate(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Outgoing]:
        if type(data) is ToolEvent:
            mode, data = "tools", data.data
        elif type(data) is outline.Dispatched:
            mode = outline.DISPATCHED
        if mode in self._listeners:
            self._listeners[mode](data)
            if mode in self._only_overheard:
                return
        if self._answers:  # not before the graph has accepted them
            yield self._answers.pop()
        if mode == "messages" and isinstance(data[0], dict):
            data = _from_remote_graph(data[0]), data[1]
        if self._tracker is None:
            yield from self._for_run_stream(namespace, mode, data)
            return
        for part in self._tracker.admit((namespace, mode, data)):
            yield from self._tracked(self._tracker, *part)

    def _tracked(
        self, tracker: SubgraphTracker, namespace: Namespace, mode: str, data: Any
    ) -> Iterator[Outgoing]:
        for change in tracker.observe(namespace, mode, data):
            yield from self._lifecycle(change)
        if not self._run.options.stream_subgraphs and "messages" in self._asked:
            yield from self._returned_by_subgraphs(namespace, mode, data)
        is_shown = mode in self._asked and (self._run.options.stream_subgraphs or not namespace)
        shared = None
        if self._protocol and mode in protocol.SHARED_MODES:
            name = (event_name if is_shown else protocol_name)(mode, namespace)
            shared = name, self._payload(mode, data)
        elif is_shown:
            yield from self._for_run_stream(namespace, mode, data)
        if self._protocol:
            yield from self._protocol.write(namespace, mode, data, shared)
        if self._outline and (self._run.options.stream_subgraphs or not namespace):
            yield from self._outline.write(namespace, mode, data)

    def callback(self, event: Mapping[str, Any]) -> Outgoing:
        """Translate one of LangChain's events, for the mode `events`."""
        data = {key: _as_dict(value) for key, value in event["data"].items()}
        return "events", {**event, "data": data, "metadata": self._public(event["metadata"])}

    def finish(self, ending: Ending, state: StateSnapshot | None) -> Iterator[Outgoing]:
        """Yield the events that close the attempt. They are stored together with its ending."""
        if self._tracker:
            for part in self._tracker.release():
                yield from self._tracked(self._tracker, *part)
            if self._protocol:
                yield from self._protocol.finish(ending, state, self._tracker.tool_calls)
            for change in self._tracker.finish(ending):
                yield from self._lifecycle(change)
        if state and self._tells_of_input:
            asked_in = self._protocol.asked_in if self._protocol else {}
            yield from protocol.input_requested(state, asked_in)

    def _for_run_stream(self, namespace: Namespace, mode: str, data: Any) -> Iterator[Outgoing]:
        if mode == "messages":
            yield from self._message(namespace, *data)
        else:
            yield event_name(mode, namespace), self._payload(mode, data)

    def _payload(self, mode: str, data: Any) -> Any:
        match mode:
            case "custom":
                return jsonio.dumps(data)
            case "tools":
                return self._tool(data)
            case "checkpoints":
                return checkpoint_payload({**data, "metadata": self._public(data["metadata"])})
            case "debug":
                inner = "checkpoints" if data["type"] == "checkpoint" else "tasks"
                return {**data, "payload": self._payload(inner, data["payload"])}
            case "tasks" if "input" in data:
                metadata = self._public(data.get("metadata", {}))
                return {**data, "input": _as_dict(data["input"]), "metadata": metadata}
            case "tasks" if isinstance(data.get("error"), BaseExceptionGroup):
                return {**data, "error": error_of(data["error"])}
        return data

    def _public(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Drop the checkpoint mode, and the settings that were copied into `metadata`."""
        given, settings = self._run.options.metadata, self._settings
        return {
            key: value
            for key, value in without_marker(metadata).items()
            if key not in settings or key in given or value not in (settings[key], MASK)
        }

    def _lifecycle(self, change: Change) -> Iterator[Outgoing]:
        if self._protocol:
            yield from self._protocol.lifecycle(change)
        if "lifecycle" in self._modes:
            data = {"event": change.status, "namespace": change.namespace}
            known = {
                "graph_name": change.agent_name,
                "tool_call_id": change.tool_call_id,
                "error": change.error,
            }
            extra = {key: value for key, value in known.items() if value}
            yield event_name("lifecycle", change.namespace), jsonio.dumps(data | extra)

    def _returned_by_subgraphs(
        self, namespace: Namespace, mode: str, data: Any
    ) -> Iterator[Outgoing]:
        """Yield a subgraph's messages as its node returns them, as if it were not followed."""
        if namespace:
            if mode == "messages":
                self._unshown.add(data[0].id)
        elif mode == "tasks" and "input" in data:
            self._task_metadata[data["id"]] = data.get("metadata", {})
        elif mode == "tasks":
            metadata = {**self._task_metadata.pop(data["id"], {}), "langgraph_node": data["name"]}
            for value in data["result"].values() if self._unshown else ():
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, BaseMessage) and item.id in self._unshown:
                        self._unshown.remove(item.id)
                        yield from self._message((), item, metadata)

    def _message(
        self, namespace: Namespace, message: BaseMessage, metadata: Mapping[str, Any]
    ) -> Iterator[Outgoing]:
        if "messages-tuple" in self._modes:
            if self._metadata[0] is not metadata:  # it is one object for all tokens of a reply
                self._metadata = metadata, jsonio.dumps(self._public(metadata))
            pair = b"[%b,%b]" % (jsonio.dumps(_fields_of(message)), self._metadata[1])
            yield event_name("messages", namespace), pair
        if "messages" not in self._modes:
            return
        # Clients expect the names of these three without a namespace, from subgraphs too.
        if message.id not in self._announced:
            self._announced.add(message.id)
            announcement = jsonio.dumps({message.id: {"metadata": self._public(metadata)}})
            yield "messages/metadata", announcement
        if isinstance(message, BaseMessageChunk):
            earlier = self._partial.get(message.id)
            so_far = self._partial[message.id] = earlier + message if earlier else message
            partial = jsonio.dumps([message_chunk_to_message(so_far)])
            yield "messages/partial", partial
        else:
            yield "messages/complete", jsonio.dumps([message])

    def _tool(self, data: Mapping[str, Any]) -> dict[str, Any]:
        call_id = data["tool_call_id"]
        name = self._tool_names.setdefault(call_id, data.get("tool_name", ""))
        fields = {ours: data[theirs] for theirs, ours in _TOOL_FIELDS.items() if theirs in data}
        return {"event": _TOOL_EVENTS[data["event"]], "toolCallId": call_id, "name": name, **fields}


def _fields_of(message: BaseMessage) -> Any:
    """A plain chunk's fields are what `model_dump` would return, at a third of the cost."""
    is_plain = type(message) is AIMessageChunk and not message.__pydantic_extra__
    return vars(message) if is_plain else message


def _as_dict(state: Any) -> Any:
    """Return a state object's fields, since only in a dict are messages stored as references."""
    if isinstance(state, BaseModel) and not isinstance(state, BaseMessage):
        return {key: value for key, value in state if not _is_excluded(state, key)}
    if dataclasses.is_dataclass(state) and type(state).__module__ != "langgraph.types":
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return state


def _is_excluded(model: BaseModel, key: str) -> bool:
    field = type(model).model_fields.get(key)
    return bool(field and field.exclude)


def _from_remote_graph(message: dict[str, Any]) -> BaseMessage:
    """A `RemoteGraph` passes on the messages of its server as JSON."""
    if message.get("type") == "AIMessageChunk":
        return AIMessageChunk(**message)
    return convert_to_messages([message])[0]
