"""What a run gives its graph: its `input`, its `command`, or the two merged.

LangGraph takes only one of them. Chat clients send their whole state again with a resume, so the
part of `input` that the thread does not have yet becomes a part of the command's update.
"""

from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import structlog
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.constants import START
from langgraph.types import Command, StateSnapshot
from pydantic import BaseModel, ValidationError

from deerflow.checkpoint.records import NULL_TASK_ID
from deerflow.errors import CANCELLATIONS, InvalidInputError, describe
from deerflow.langgraph_private import MISSING, DeltaChannel, holds_messages
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.messages import with_plain_messages
from deerflow.runtime.model import Run
from deerflow.runtime.worker.invocation import run_config
from deerflow.runtime.worker.resent import (
    Writes,
    appends,
    as_json,
    has_new_prompt,
    input_keys,
    listed,
    unsent_writes,
)

logger = structlog.get_logger(__name__)

_WITHOUT_REDUCER = (LastValue, EphemeralValue, UntrackedValue)


async def check_update(accessor: CheckpointStateAccessor, run: Run) -> None:
    """Raise if the state refuses the command's update, before anything is undone for its answer."""
    graph, command = accessor.graph, run.options.command
    if command and command.update and hasattr(graph, "builder"):
        update = with_plain_messages(command.build(), graph.channels).update
        state = await accessor.reading(run.thread_id).aget(_starting_point(run))
        _check_writes(graph, _writes(graph, update, "command.update"), _values(graph, state))


async def graph_input(accessor: CheckpointStateAccessor, run: Run) -> Any:
    options, graph = run.options, accessor.graph
    given = with_plain_messages(options.input, graph.channels)
    if options.command is None:
        return given
    command: Command[Any] = with_plain_messages(options.command.build(), graph.channels)
    if not (given or command.update):
        return command
    if not hasattr(graph, "builder"):
        if given:
            logger.warning("`input` beside `command` is unused, as the graph has no state keys")
        return command
    reader, config = accessor.reading(run.thread_id), _starting_point(run)
    state = await reader.aget(config)
    is_empty, values = _is_empty(state), _values(graph, state)
    update = _writes(graph, command.update or {}, "command.update")
    news = unsent_writes(graph, _writes(graph, given or {}, "input"), values)
    for key, _ in update:
        if isinstance(graph.channels.get(key), _WITHOUT_REDUCER):
            news.pop(key, None)
    if news and state.tasks:
        first = await _latest_input(reader, run.thread_id)
        sent = dict(_writes(graph, given, "input"))
        news = {key: new for key, new in news.items() if (key, sent[key]) not in first}
    goes_on = state.tasks or command.goto or options.strict_resume
    if given and (news or is_empty) and not goes_on:
        # Nothing waits for an answer, so the graph starts, unless this is an answer sent twice.
        if is_empty or command.resume is None or has_new_prompt(news, values):
            return _as_input(graph, news, update)
        logger.warning("`input` beside `resume` is unused, as nothing is interrupted")
        news = {}
    if given and is_empty and command.goto:
        # On an empty thread LangGraph would apply an update twice.
        await accessor.amerge(run_config(run), news, as_node="input")
        return command
    if not options.command.only_ends and (taken := await _taken(reader, config)):
        if twice := news.keys() & taken:
            logger.warning("`input` cannot set a key twice in one step", keys=sorted(twice))
            news = {key: value for key, value in news.items() if key not in twice}
        if not options.checkpoint:
            update = _without_repeats(update, taken, values)
    writes = [*news.items(), *update]
    _check_writes(graph, writes, values)
    is_void = not (writes or command.goto) and command.resume is None
    # On an empty thread the command is stored. Pairs come back as lists, which LangGraph skips.
    by_key = dict(writes)
    given = by_key if len(by_key) == len(writes) else writes
    return None if is_void else replace(command, update=given)


def _is_empty(state: StateSnapshot) -> bool:
    return not state.tasks and (state.metadata or {}).get("step", -1) < 0


def _values(graph: Graph, state: StateSnapshot) -> dict[str, Any]:
    has_root = ROOT_KEY in graph.channels and not _is_empty(state)
    return {ROOT_KEY: state.values} if has_root else state.values or {}


def _without_repeats(update: Writes, taken: set[str], values: dict[str, Any]) -> Writes:
    for key, value in update:
        if key in taken and as_json(value) != as_json(values.get(key)):
            raise InvalidInputError(
                f"command.update: an earlier command has set {key} in this step, and a key without "
                "a reducer takes one write in a step. Send a state update first."
            )
    return [(key, value) for key, value in update if key not in taken]


def _check_writes(graph: Any, writes: Writes, values: dict[str, Any]) -> None:
    """Try `writes` on a copy of the state.

    LangGraph stores a command's writes before it applies them, so one that a reducer or the state's
    schema refuses would fail every later read and run.
    """
    merged = dict(values)
    for key in dict.fromkeys(key for key, _ in writes):
        channel, written = graph.channels.get(key), [value for at, value in writes if at == key]
        if not isinstance(channel, LastValue | BinaryOperatorAggregate | DeltaChannel):
            continue
        try:
            # A reducer may edit what it is given. One for messages edits at most their list.
            copied = copy if holds_messages(channel) else deepcopy
            has_value = key in values and not isinstance(channel, LastValue)
            trial = channel.from_checkpoint(copied(values[key]) if has_value else MISSING)
            trial.update(deepcopy(written))
            merged[key] = trial.get()
        except CANCELLATIONS:
            raise
        except BaseException as error:  # the graph's own reducer may raise anything
            raise InvalidInputError(f"The state's {key} refuses this: {describe(error)}") from error
    schema = graph.builder.state_schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            schema(**merged)
        except ValidationError as error:
            problems = {each["loc"][:1]: each["msg"] for each in error.errors()}
            for key, _ in writes:
                if cause := problems.get((key,)):
                    raise InvalidInputError(f"The state's {key} refuses this: {cause}") from error


async def _latest_input(reader: CheckpointStateAccessor, thread_id: str) -> Writes:
    """Return the writes that the graph was last started with. Some clients send them again."""
    inputs = reader.checkpointer.alist(
        thread_config(thread_id), filter={"source": "input"}, limit=1
    )
    found = [as_json(saved.checkpoint["channel_values"].get(START)) async for saved in inputs]
    return [*found[0].items()] if found and isinstance(found[0], dict) else []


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


def _as_input(graph: Graph, news: dict[str, Any], update: Writes) -> Any:
    """Return one input that has the command's update too."""
    merged = dict(news)
    for key, value in update:
        channel = graph.channels.get(key)
        is_joinable = key not in merged or holds_messages(channel) or appends(channel, merged[key])
        if key not in input_keys(graph) or not is_joinable:
            raise InvalidInputError(
                f"command.update: nothing is interrupted, so the graph starts from `input`, and "
                f"{key} cannot be added to that. Send a state update first."
            )
        merged[key] = [*listed(merged[key]), *listed(value)] if key in merged else value
    return merged.get(ROOT_KEY, merged)
