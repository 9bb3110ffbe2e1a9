"""A graph's messages as AG-UI streams them: text, reasoning, tool calls and their results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ag_ui import core
from langchain_core.messages import ToolMessage

from .history import STREAMED
from .messages import Shown, as_text, content_of, reasoning_id, result_id, shown_call
from .page import Page

Events = Iterator[core.BaseEvent]

_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call")


@dataclass(slots=True)
class _Reply:
    id: str
    #: That of the model's call. With it a graph says what a front end is to see.
    metadata: Mapping[str, Any]
    subagent_id: str | None
    #: The messages that are open on the page.
    text: Shown | None = None
    reasoning: Shown | None = None
    #: The calls that have started, by the index of their block.
    calls: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def tag(self) -> dict[str, Any]:
        return {"subagent_run_id": self.subagent_id}

    @property
    def task_id(self) -> str:
        return str(self.metadata.get("langgraph_checkpoint_ns", "")).rpartition(":")[2]

    def setting(self, name: str) -> Any:
        return self.metadata.get(f"copilotkit:{name}", self.metadata.get(name, True))

    def shows_call(self, name: str) -> bool:
        wanted = self.setting("emit-tool-calls")
        return name in wanted if isinstance(wanted, list) else wanted in (True, name)


class ReplyStream:
    """Any event may be missing, after a crash or because it has expired."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._open: dict[str, _Reply] = {}
        #: Who has made each call that the client knows.
        self._callers: dict[str, str | None] = {
            call["id"]: message.get("subagentRunId")
            for message in page.messages.values()
            if message["role"] == "assistant"
            for call in message.get("toolCalls", ())
        }
        self._open_calls: set[str] = set()
        self._usage: dict[tuple[str | None, str | None], dict[str, int]] = {}

    @property
    def usage(self) -> list[core.TokenUsage] | None:
        return [
            core.TokenUsage.model_validate({"provider": provider, "model": model, **counts})
            for (provider, model), counts in self._usage.items()
        ] or None

    def knows_call(self, call_id: str | None) -> bool:
        return call_id in self._callers

    def add(self, data: Mapping[str, Any], subagent_id: str | None) -> Events:
        """Take an event of `outline/messages`."""
        kind, reply = data["event"], self._open.get(data["id"])
        if kind == "message-start":
            # A node may return again what a subgraph has said, or what the client has sent.
            if data["role"] == "ai" and not reply and data["id"] not in self._page.messages:
                yield from self._page.correction()
                self._open[data["id"]] = _Reply(data["id"], data["metadata"], subagent_id)
        elif kind == "error":  # it may come after the finish
            yield from self._end(reply) if reply else ()
            self._page.withdraw(data["id"], reasoning_id(data["id"]))
        elif reply is None:
            return
        elif kind == "content-block-delta":
            yield from self._piece(reply, data["index"], data["delta"])
        elif kind == "content-block-start" and data["content"]["type"] in _CALLS:
            yield from self._start_call(reply, data["index"], data["content"])
        elif kind == "content-block-finish" and data["content"]["type"] in _CALLS:
            yield from self._end_call(reply, data["index"], data["content"])
        elif kind == "message-finish":
            self._count(reply, data.get("usage") or {})
            yield from self._end(reply)

    def say(self, message_id: str, text: str, subagent_id: str | None) -> Events:
        if message_id not in self._open and message_id not in self._page.messages:
            reply = self._open[message_id] = _Reply(message_id, {}, subagent_id)
            yield from self._text(reply, text)
            yield from self._end(reply)

    def call(self, call: Mapping[str, Any], subagent_id: str | None) -> Events:
        if call["id"] not in self._open and call["id"] not in self._page.messages:
            yield from self._end_call(_Reply(call["id"], {}, subagent_id), 0, call)

    def result(self, message: ToolMessage, subagent_id: str | None) -> Events:
        call_id, content = message.tool_call_id, content_of(message)
        message_id = message.id or result_id(call_id)
        is_own = call_id in self._callers and self._callers[call_id] == subagent_id
        if is_own and message_id not in self._page.messages:
            shown = {"id": message_id, "role": "tool", "toolCallId": call_id, "content": content}
            self._page.add(shown, subagent_id)
            yield core.ToolCallResultEvent.model_validate(
                {"message_id": message_id, "tool_call_id": call_id, "content": content}
                | {"role": "tool", "subagent_run_id": subagent_id, "metadata": STREAMED}
            )

    def close(self) -> Events:
        for reply in list(self._open.values()):
            yield from self._end(reply)

    def _piece(self, reply: _Reply, index: int, delta: Mapping[str, Any]) -> Events:
        if delta["type"] == "tool-call-delta":
            if call := reply.calls.get(index):
                yield from self._arguments(reply, call, delta["args"])
        elif reply.setting("emit-messages") is False:
            return
        elif delta["type"] == "text-delta":
            yield from self._text(reply, delta["text"])
        else:
            yield from self._reasoning(reply, delta["reasoning"])

    def _shown(self, reply: _Reply) -> Shown:
        blank = {"id": reply.id, "role": "assistant", "content": "", "metadata": STREAMED}
        return self._page.add(blank, reply.subagent_id, reply.task_id)

    def _text(self, reply: _Reply, piece: str) -> Events:
        yield from self._end_reasoning(reply)
        if reply.text is None:
            reply.text = self._shown(reply)
            yield core.TextMessageStartEvent(
                message_id=reply.id, role="assistant", metadata=STREAMED, **reply.tag
            )
        reply.text["content"] += piece
        yield core.TextMessageContentEvent(message_id=reply.id, delta=piece, **reply.tag)

    def _reasoning(self, reply: _Reply, piece: str) -> Events:
        about = {"message_id": reasoning_id(reply.id), **reply.tag}
        if reply.reasoning is None:
            blank = {"id": about["message_id"], "role": "reasoning", "content": ""}
            reply.reasoning = self._page.add(blank, reply.subagent_id, reply.task_id)
            yield core.ReasoningStartEvent(**about)
            yield core.ReasoningMessageStartEvent(role="reasoning", **about)
        reply.reasoning["content"] += piece
        yield core.ReasoningMessageContentEvent(delta=piece, **about)

    def _end_reasoning(self, reply: _Reply) -> Events:
        if reply.reasoning:
            about, reply.reasoning = {"message_id": reply.reasoning["id"], **reply.tag}, None
            yield core.ReasoningMessageEndEvent(**about)
            yield core.ReasoningEndEvent(**about)

    def _start_call(self, reply: _Reply, index: int, block: Mapping[str, Any]) -> Events:
        call_id, name = block.get("id"), block.get("name")
        if not (call_id and name and reply.shows_call(name)) or call_id in self._open_calls:
            return
        if self._callers.setdefault(call_id, reply.subagent_id) != reply.subagent_id:
            return  # some providers number their calls anew in each reply
        yield from self._end_reasoning(reply)
        metadata = reply.metadata
        predicted = metadata.get(
            "copilotkit:emit-intermediate-state", metadata.get("predict_state")
        )
        if isinstance(predicted, list) and any(
            isinstance(each, dict) and each.get("tool") == name for each in predicted
        ):
            yield core.CustomEvent(name="PredictState", value=predicted, **reply.tag)
        self._open_calls.add(call_id)
        reply.calls[index] = shown_call(call_id, name, "")
        self._shown(reply).setdefault("toolCalls", []).append(reply.calls[index])
        yield core.ToolCallStartEvent(
            tool_call_id=call_id,
            tool_call_name=name,
            parent_message_id=reply.id,
            metadata=STREAMED,
            **reply.tag,
        )

    def _arguments(self, reply: _Reply, call: dict[str, Any], piece: str) -> Events:
        call["function"]["arguments"] += piece
        yield core.ToolCallArgsEvent(tool_call_id=call["id"], delta=piece, **reply.tag)

    def _end_call(self, reply: _Reply, index: int, block: Mapping[str, Any]) -> Events:
        if index not in reply.calls:  # its id or its name may have come late
            yield from self._start_call(reply, index, block)
        if call := reply.calls.pop(index, None):
            if not call["function"]["arguments"]:
                yield from self._arguments(reply, call, as_text(block.get("args") or {}))
            self._open_calls.remove(call["id"])
            yield core.ToolCallEndEvent(tool_call_id=call["id"], **reply.tag)

    def _end(self, reply: _Reply) -> Events:
        del self._open[reply.id]
        yield from self._end_reasoning(reply)
        if reply.text:
            yield core.TextMessageEndEvent(message_id=reply.id, **reply.tag)
        for index in list(reply.calls):
            yield from self._end_call(reply, index, {})

    def _count(self, reply: _Reply, usage: Mapping[str, Any]) -> None:
        read, written = (usage.get(f"{side}_token_details") or {} for side in ("input", "output"))
        counts = {key: usage.get(key) for key in ("input_tokens", "output_tokens", "total_tokens")}
        counts["reasoning_tokens"] = written.get("reasoning")
        counts["cached_input_tokens"] = read.get("cache_read")
        counts["cache_write_input_tokens"] = read.get("cache_creation")
        model = reply.metadata.get("provider"), reply.metadata.get("model")
        for key, count in counts.items():
            if isinstance(count, int) and count >= 0:
                sums = self._usage.setdefault(model, {})
                sums[key] = sums.get(key, 0) + count
