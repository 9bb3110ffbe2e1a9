"""What a run gives its graph: its `input`, its `command`, or the two merged.

LangGraph takes only one of them. Chat clients send their whole state again with a resume, so the
part of `input` that the thread does not have yet becomes a part of the command's update.
"""

from dataclasses import replace
from typing import Any

import structlog
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.channels import EphemeralValue, LastValue, UntrackedValue
from langgraph.types import Command

from deerflow import jsonio
from deerflow.checkpoint.records import NULL_TASK_ID
from deerflow.errors import NOT_A_MESSAGE, InvalidInputError
from deerflow.langgraph_private import holds_messages
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.messages import with_plain_messages
from deerflow.runtime.model import Run
from deerflow.runtime.worker.invocation import run_config

logger = structlog.get_logger(__name__)

Writes = list[tuple[str, Any]]

_WITHOUT_REDUCER = (LastValue, EphemeralValue, UntrackedValue)


async def graph_input(accessor: CheckpointStateAccessor, run: Run) -> Any:
    options, graph = run.options, accessor.graph
    given = with_plain_messages(options.input, graph.channels)
    if options.command is None:
        return given
    command: Command[Any] = with_plain_messages(options.command.build(), graph.channels)
    if not given:
        return command
    if not hasattr(graph, "builder"):
        logger.warning("`input` beside `command` is unused, as the graph has no state keys")
        return command
    reader, config = accessor.reading(run.thread_id), _starting_point(run)
    state = await reader.aget(config)
    values = {ROOT_KEY: state.values} if ROOT_KEY in graph.channels else state.values
    news = _news(graph, _writes(graph, given, "input"), values)
    is_empty = not state.tasks and (state.metadata or {}).get("step", -1) < 0
    if not (news or is_empty):
        return command
    update = _writes(graph, command.update or {}, "command.update")
    for key, _ in update:
        if isinstance(graph.channels.get(key), _WITHOUT_REDUCER):
            news.pop(key, None)
    if not (state.tasks or command.goto or options.strict_resume):
        return _as_input(graph, news, update)  # nothing waits for an answer, so the graph starts
    if is_empty and command.goto:
        # On an empty thread LangGraph would apply an update twice.
        await accessor.amerge(run_config(run), news, as_node="input")
        return command
    if not options.command.only_ends and (taken := news.keys() & await _taken(reader, config)):
        logger.warning("`input` cannot set a key twice in one step", keys=sorted(taken))
        news = {key: value for key, value in news.items() if key not in taken}
    return replace(command, update=[*news.items(), *update])


def _starting_point(run: Run) -> RunnableConfig:
    checkpoint_id = None
    if at := run.options.checkpoint:
        checkpoint_id = (at.checkpoint_map or {}).get("") if at.checkpoint_ns else at.checkpoint_id
    return thread_config(run.thread_id, checkpoint_id)


async def _taken(reader: CheckpointStateAccessor, config: RunnableConfig) -> set[str]:
    """Return the keys without a reducer that an earlier command has set in this step.

    LangGraph would store a second write and refuse the two, on this resume and every later one.
    """
    saved = await reader.checkpointer.aget_tuple(config)
    return {
        key
        for task_id, key, _ in (saved and saved.pending_writes) or ()
        if task_id == NULL_TASK_ID and isinstance(reader.graph.channels.get(key), _WITHOUT_REDUCER)
    }


def _writes(graph: Graph, values: Any, field: str) -> Writes:
    if isinstance(values, list) and all(isinstance(pair, tuple) for pair in values):
        return values
    if ROOT_KEY in graph.channels:
        return [(ROOT_KEY, values)] if values else []
    if not isinstance(values, dict):
        raise InvalidInputError(f"{field}: must be an object with keys of the state")
    return list(values.items())


def _input_keys(graph: Any) -> Any:
    return graph.builder.schemas[graph.builder.input_schema]


def _as_input(graph: Graph, news: dict[str, Any], update: Writes) -> Any:
    """Return one input that has the command's update too."""
    merged = dict(news)
    for key, value in update:
        channel = graph.channels.get(key)
        is_joinable = key not in merged or holds_messages(channel) or _appends(channel, merged[key])
        if key not in _input_keys(graph) or not is_joinable:
            raise InvalidInputError(
                f"command.update: nothing is interrupted, so the graph starts from `input`, and "
                f"{key} cannot be added to that. Send a state update first."
            )
        merged[key] = [*_listed(merged[key]), *_listed(value)] if key in merged else value
    return merged.get(ROOT_KEY, merged)


def _news(graph: Graph, writes: Writes, values: dict[str, Any]) -> dict[str, Any]:
    """Return what would change `values`. As in any input, only the input schema's keys count."""
    news: dict[str, Any] = {}
    for key, value in writes:
        if key not in _input_keys(graph):
            continue
        if key not in values:
            news[key] = value
        elif value != (stored := jsonio.loads(jsonio.dumps(values[key]))):
            if not (stored and _appends(graph.channels[key], values[key])):
                news[key] = value
            elif rest := _unsent(value, values[key], stored):
                news[key] = rest
    return news


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _appends(channel: Any, items: Any) -> bool:
    """Whether `channel` keeps the list `items` when it is written to."""
    if not isinstance(items, list):
        return False
    try:
        trial = channel.from_checkpoint(list(items))
        trial.update([[]])
        return len(trial.get()) == len(items)
    except Exception:  # noqa: BLE001 - a reducer that takes no list may raise anything
        return False


def _unsent(value: Any, items: list[Any], as_json: list[Any]) -> Any:
    """Return the part of a write that is not a repetition of the stored `items`."""
    if isinstance(value, list) and value[: len(as_json)] == as_json:
        return value[len(as_json) :]
    if isinstance(value, list) and value == as_json[: len(value)]:
        return []
    if not any(isinstance(item, BaseMessage) for item in items):
        return value
    try:
        stored, sent = convert_to_messages(items), convert_to_messages(_listed(value))
    except NOT_A_MESSAGE:
        return value  # for the reducer to judge
    by_id = {message.id: message for message in stored if message.id}
    repeated = _repeated(sent, stored)
    return [
        item
        for index, (item, message) in enumerate(zip(_listed(value), sent, strict=True))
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
