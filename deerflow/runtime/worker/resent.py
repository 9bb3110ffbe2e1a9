"""Telling what is new in an input from what a client has only sent again."""

from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages

from deerflow import jsonio
from deerflow.errors import NOT_A_MESSAGE
from deerflow.runtime.checkpoint_state.channels import Graph

Writes = list[tuple[str, Any]]


def as_json(value: Any) -> Any:
    return jsonio.loads(jsonio.dumps(value))


def has_new_prompt(news: dict[str, Any], values: dict[str, Any]) -> bool:
    """Whether `news` ends a conversation in `values` with a user's message that it lacks."""
    for key, value in news.items():
        stored = [item for item in listed(values.get(key)) if isinstance(item, BaseMessage)]
        try:
            (last,) = convert_to_messages(listed(value)[-1:])
        except NOT_A_MESSAGE:
            continue
        if (
            stored
            and last.type == "human"
            and (not last.id or all(m.id != last.id for m in stored))
        ):
            return True
    return False


def input_keys(graph: Any) -> Any:
    return graph.builder.schemas[graph.builder.input_schema]


def unsent_writes(graph: Graph, writes: Writes, values: dict[str, Any]) -> dict[str, Any]:
    """Return what would change `values`. As in any input, only the input schema's keys count."""
    news: dict[str, Any] = {}
    for key, value in writes:
        if key not in input_keys(graph):
            continue
        if key not in values:
            news[key] = value
        elif value != (stored := as_json(values[key])):
            if not (stored and appends(graph.channels[key], values[key])):
                news[key] = value
            elif rest := _unsent(value, values[key], stored):
                news[key] = rest
    return news


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def appends(channel: Any, items: Any) -> bool:
    """Whether `channel` keeps the list `items` when it is written to."""
    if not isinstance(items, list):
        return False
    try:
        trial = channel.from_checkpoint(list(items))
        trial.update([[]])
        return len(trial.get()) == len(items)
    except Exception:  # noqa: BLE001 - a reducer that takes no list may raise anything
        return False


def _unsent(value: Any, items: list[Any], plain: list[Any]) -> Any:
    """Return the part of a write that is not a repetition of the stored `items`."""
    if isinstance(value, list) and value[: len(plain)] == plain:
        return value[len(plain) :]
    if isinstance(value, list) and value == plain[: len(value)]:
        return []
    if not any(isinstance(item, BaseMessage) for item in items):
        return value
    try:
        stored, sent = convert_to_messages(items), convert_to_messages(listed(value))
    except NOT_A_MESSAGE:
        return value  # for the reducer to judge
    by_id = {message.id: message for message in stored if message.id}
    repeated = _repeated(sent, stored)
    return [
        item
        for index, (item, message) in enumerate(zip(listed(value), sent, strict=True))
        if not (
            message.id in by_id and _gist(message) == _gist(by_id[message.id])
            if message.id
            else index < repeated
        )
    ]


def _repeated(sent: list[BaseMessage], stored: list[BaseMessage]) -> int:
    """Count the first messages that retell the conversation from its start, or repeat its end.

    That tells a resent message without an id from a new one that says the same, such as "yes".
    A retelling may leave out messages, as a client that shows no tool calls does.
    """
    told, known = list(map(_gist, sent)), list(map(_gist, stored))
    sizes = range(min(len(told), len(known)), 0, -1)
    count = next((size for size in sizes if told[:size] == known[-size:]), 0)
    opening = next((gist for gist in known if gist[0] != "system"), None)
    if told[0] in (known[0], opening):
        ahead = iter(known)
        count = max(count, next((i for i, gist in enumerate(told) if gist not in ahead), len(told)))
    return count


def _gist(message: BaseMessage) -> tuple[Any, ...]:
    """What survives a client's own message format, which drops reasoning and metadata."""
    calls = [(call["name"], call["args"]) for call in getattr(message, "tool_calls", ())]
    said = message.text if message.type == "ai" else message.content_blocks
    return message.type, said, calls
