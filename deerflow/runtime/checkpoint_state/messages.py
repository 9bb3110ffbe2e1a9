"""Messages in the form that LangChain's `toJSON` and `dumpd` give them.

They are rewritten as plain message dicts. Nothing is imported or built by a name in a request.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langgraph.types import Command, Send

from deerflow.langgraph_private import holds_messages, is_overwrite
from deerflow.persistence.thread_meta.base import ROOT_KEY

_TYPES = {
    "HumanMessage": "human",
    "AIMessage": "ai",
    "SystemMessage": "system",
    "ToolMessage": "tool",
    "FunctionMessage": "function",
    "ChatMessage": "chat",
    "RemoveMessage": "remove",
}


def with_plain_messages(values: Any, channels: Mapping[str, object]) -> Any:
    """Rewrite the messages of an input, a state update or a `Command`. Other keys are data."""

    def plain(key: Any, value: Any) -> Any:
        is_for_messages = isinstance(key, str) and (
            "message" in key.lower() or holds_messages(channels.get(key))
        )
        return _plain(value) if is_for_messages else value

    if isinstance(values, Command):
        goto = [
            Send(to.node, with_plain_messages(to.arg, channels)) if isinstance(to, Send) else to
            for to in (values.goto if isinstance(values.goto, list | tuple) else [values.goto])
        ]
        return replace(values, goto=goto, update=with_plain_messages(values.update, channels))
    if isinstance(values, list) and all(isinstance(pair, tuple) for pair in values):
        return [(key, plain(key, value)) for key, value in values]
    if ROOT_KEY in channels:
        return plain(ROOT_KEY, values)
    if isinstance(values, dict):
        return {key: plain(key, value) for key, value in values.items()}
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_message(item) for item in value]
    if isinstance(value, dict) and is_overwrite(value):
        return {key: _plain(inner) for key, inner in value.items()}
    return _message(value)


def _message(item: Any) -> Any:
    match item:
        case {"lc": 1, "type": "constructor", "id": [*_, str(name)], "kwargs": dict(fields)}:
            if kind := _TYPES.get(name.removesuffix("Chunk")):
                fields = fields | {"type": kind}
                blocks = fields.pop("content_blocks", None)
                return fields | {"content": fields.get("content") or blocks or ""}
    return item
