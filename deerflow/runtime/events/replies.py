"""Messages as the thread protocol streams them: content blocks that start, grow and finish."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, RemoveMessage
from langchain_core.messages.ai import UsageMetadata, add_usage

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.runtime.events.names import Namespace, Outgoing, protocol_name

Block = dict[str, Any]

#: For each kind of block that grows: the field that does, and the type of its deltas.
_GROWING = {
    "text": ("text", "text-delta"),
    "reasoning": ("reasoning", "reasoning-delta"),
    "tool_call_chunk": ("args", "tool-call-delta"),
    "server_tool_call_chunk": ("args", "tool-call-delta"),
}
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call")
#: A tool's result is on the channel `tools`.
_ROLES = {"ai": "ai", "human": "human", "system": "system"}


@dataclass(slots=True)
class _OpenBlock:
    index: int
    fields: Block
    pieces: list[str] = field(default_factory=list)

    def finished(self) -> Block:
        kind = self.fields["type"]
        if kind not in _GROWING:
            return self.fields
        whole = "".join(self.pieces)
        block = self.fields | {_GROWING[kind][0]: whole}
        if not kind.endswith("_chunk"):
            return block
        try:
            return block | {
                "type": kind.removesuffix("_chunk"),
                "args": jsonio.loads(whole or "{}"),
            }
        except InvalidInputError as error:
            return block | {"type": "invalid_tool_call", "error": str(error)}


class Reply:
    """One message on its way."""

    def __init__(self, event_name: str, first: BaseMessage, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.id = first.id
        self._name = event_name
        self._blocks: dict[Hashable, _OpenBlock] = {}
        self._usage: UsageMetadata | None = None
        self._about: dict[str, Any] = {}

    def start(self, role: str, about: Mapping[str, Any], more: Mapping[str, Any]) -> Outgoing:
        metadata = {
            **more,
            "langgraph_node": self.metadata.get("langgraph_node"),
            "provider": about.get("model_provider") or self.metadata.get("ls_provider"),
            "model": about.get("model_name") or self.metadata.get("ls_model_name"),
        }
        return self._event("message-start", role=role, metadata=_without_none(metadata))

    def add(self, message: BaseMessage) -> Iterator[Outgoing]:
        self._about |= message.response_metadata
        if isinstance(message, AIMessage) and message.usage_metadata:
            self._usage = add_usage(self._usage, message.usage_metadata)
        is_chunk = isinstance(message, AIMessageChunk)
        for block in _blocks_of(message):
            yield from self._grow(self._key(block) if is_chunk else len(self._blocks), block)

    def finish(self, reason: str | None = None) -> Iterator[Outgoing]:
        for block in self._blocks.values():
            yield self._event("content-block-finish", index=block.index, content=block.finished())
        about = self._about
        reason = reason or about.get("finish_reason") or about.get("stop_reason")
        fields = {"usage": self._usage, "finish_reason": reason, "metadata": about or None}
        yield self._event("message-finish", **_without_none(fields))

    def is_of(self, task_id: str) -> bool:
        return task_id in self.metadata.get("langgraph_checkpoint_ns", "")

    def so_far(self) -> AIMessage:
        return AIMessage([block.finished() for block in self._blocks.values()], id=self.id)

    def fail(self, message: str) -> Outgoing:
        return self._event("error", message=message)

    def _key(self, block: Block) -> Hashable:
        """Return what the pieces of one block have in common."""
        kind, index = block["type"], block.get("index")
        if index is not None or kind in ("text", "reasoning"):
            return kind, index
        if kind in _GROWING and not (block.get("id") or block.get("name")) and self._blocks:
            return next(reversed(self._blocks))
        return len(self._blocks)

    def _grow(self, key: Hashable, block: Block) -> Iterator[Outgoing]:
        name, delta_type = _GROWING.get(block["type"], (None, None))
        fields = {k: v for k, v in block.items() if v and k not in (name, "index")}
        if (known := self._blocks.get(key)) is None:
            known = self._blocks[key] = _OpenBlock(len(self._blocks), fields if name else block)
            content = fields | {name: ""} if name else block
            yield self._event("content-block-start", index=known.index, content=content)
        else:
            known.fields |= fields
        if name and (piece := block.get(name)):
            known.pieces.append(piece)
            delta = {"type": delta_type, name: piece}
            yield self._event("content-block-delta", index=known.index, delta=delta)

    def _event(self, event: str, **fields: Any) -> Outgoing:
        # Replies may interleave. The Python SDK tells them apart by `id`, the JS SDK by `run_id`.
        return self._name, jsonio.dumps(
            {"event": event, **fields, "id": self.id, "run_id": self.id}
        )


def _channel_name(namespace: Namespace, node: str | None) -> str:
    return protocol_name("messages", namespace, node)


class Replies:
    """The messages of one attempt."""

    def __init__(
        self,
        name: Callable[[Namespace, str | None], str] = _channel_name,
        shown: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _: {},
        *,
        fails_finished: bool = False,
    ) -> None:
        """`name` names the events of a node. `shown` picks more of a call's metadata to send.

        With `fails_finished`, a reply that is withdrawn after its finish gets an `error` too. The
        thread protocol has no event for a message after its finish.
        """
        self._name, self._shown, self._fails_finished = name, shown, fails_finished
        self._open: dict[str | None, Reply] = {}
        self._finished: set[str | None] = set()
        #: The finished replies that their tasks may yet withdraw, as after a refusal.
        self._unsettled: dict[str | None, Reply] = {}
        #: What was streamed of the replies that a stop or an error has ended.
        self.cut_off: list[AIMessage] = []

    def add(
        self, namespace: Namespace, message: BaseMessage, metadata: Mapping[str, Any]
    ) -> Iterator[Outgoing]:
        if isinstance(message, RemoveMessage):
            yield from self._withdraw(message.id)
        if not isinstance(message, AIMessageChunk):
            if role := _ROLES.get(message.type):
                whole = self._reply(namespace, message, metadata)
                yield whole.start(role, message.response_metadata, self._shown(metadata))
                yield from whole.add(message)
                yield from whole.finish()
            return
        # Some providers give only the first chunk their id. The metadata is one object per call.
        reply = self._open.get(message.id) or next(
            (reply for reply in self._open.values() if reply.metadata is metadata), None
        )
        if reply is None:
            if not _blocks_of(message) and (
                message.id in self._finished or message.chunk_position == "last"
            ):
                return
            reply = self._open[message.id] = self._reply(namespace, message, metadata)
            yield reply.start("ai", message.response_metadata, self._shown(metadata))
        yield from reply.add(message)
        if message.chunk_position == "last":
            self._finished.add(message.id)
            self._unsettled[reply.id] = self._open.pop(reply.id)
            yield from reply.finish()

    def close(
        self, task_id: str = "", *, error: str | None = None, stopped: bool = False
    ) -> Iterator[Outgoing]:
        """End the replies that a task, or else the whole attempt, has left open."""
        self._unsettled = {
            reply.id: reply for reply in self._unsettled.values() if not reply.is_of(task_id)
        }
        for reply in list(self._open.values()):
            if reply.is_of(task_id):
                del self._open[reply.id]
                if stopped or error is not None:
                    self.cut_off.append(reply.so_far())
                if error is None:
                    yield from reply.finish("cancelled" if stopped else None)
                else:
                    yield reply.fail(error)

    def _withdraw(self, message_id: str | None) -> Iterator[Outgoing]:
        is_open = message_id in self._open
        if reply := (self._open if is_open else self._unsettled).pop(message_id, None):
            self.cut_off.append(reply.so_far())
            if is_open or self._fails_finished:
                yield reply.fail("The reply failed and was withdrawn")

    def _reply(
        self, namespace: Namespace, first: BaseMessage, metadata: Mapping[str, Any]
    ) -> Reply:
        return Reply(self._name(namespace, metadata.get("langgraph_node")), first, metadata)


def _blocks_of(message: BaseMessage) -> list[Block]:
    if not isinstance(message, AIMessageChunk):
        invalid = getattr(message, "invalid_tool_calls", [])
        return [dict(block) for block in (*message.content_blocks, *invalid)]
    if isinstance(message.content, str) and not message.additional_kwargs:
        blocks = [{"type": "text", "text": message.content}] if message.content else []
    else:
        # `content_blocks` may parse a piece of a call's arguments as if it were the whole.
        blocks = [dict(b) for b in cast(Any, message.content_blocks) if b["type"] not in _CALLS]
    return blocks + [{**cast(Any, c), "type": "tool_call_chunk"} for c in message.tool_call_chunks]


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
