"""What a graph lets an edit set."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.serde.types import TASKS
from langgraph.graph import END
from pydantic import BaseModel, ValidationError

from deerflow.errors import InvalidInputError
from deerflow.langgraph_private import DeltaChannel, holds_messages, is_control_channel
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.editing import hints
from deerflow.runtime.checkpoint_state.editing.parts import validated
from deerflow.runtime.checkpoint_state.editing.patch import refusals_at


def check_edit(
    graph: Graph,
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    changed: Sequence[str],
    as_node: str | None,
) -> None:
    """Refuse what the graph could not go on with."""
    if as_node and as_node not in nodes_of(graph):
        raise InvalidInputError(f"as_node: the graph has no node {as_node!r}")
    for name in changed:
        channel: Any = graph.channels[name]
        if name == TASKS:
            if (
                as_node
                or not isinstance(new.get(name), list)
                or len(new[name]) != len(old.get(name, ()))
            ):
                raise InvalidInputError(
                    "The input of a task can be changed only if the step's tasks stay the same."
                )
        elif name in new:
            with refusals_at((name,)):
                if not channel.from_checkpoint(new[name]).is_available():
                    raise ValueError(f"its {type(channel).__name__} would not keep this value")
        elif isinstance(channel, BinaryOperatorAggregate | DeltaChannel) or holds_messages(channel):
            raise InvalidInputError(f"{name}: a key with a reducer can be emptied, but not removed")
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    if hints.is_a(schema, BaseModel) or is_dataclass(schema):
        _check_schema(schema, old, new, changed)


def _check_schema(
    schema: Any, old: Mapping[str, Any], new: Mapping[str, Any], changed: Sequence[str]
) -> None:
    """Each node will build the schema. A fault that it had before, at another key, may stay."""
    fields = hints.fields_of(schema)

    def build(values: Mapping[str, Any]) -> None:
        given = {name: values[name] for name in fields if name in values}
        validated(schema, given) if issubclass(schema, BaseModel) else schema(**given)

    with refusals_at(()):
        try:
            build(new)
        except ValidationError as error:
            places = {problem["loc"][:1] for problem in error.errors()}
            if places & {(), *((name,) for name in changed)}:
                raise
        except Exception:
            try:
                build(old)
            except Exception:  # noqa: BLE001 - as at the checkpoint that only holds the input
                return
            raise


def nodes_of(graph: Graph) -> list[str]:
    """Return what `as_node` may be. Only the nodes of a `StateGraph` can return nothing."""
    return [*(graph.nodes if hasattr(graph, "builder") else ()), END]


def keys_of(graph: Graph) -> list[str]:
    return [name for name in graph.stream_channels_list if not is_steering(name)]


def is_steering(name: str) -> bool:
    return name != ROOT_KEY and is_control_channel(name)


def types_of(graph: Graph) -> dict[str, Any]:
    builder, declared = getattr(graph, "builder", None), dict[str, Any]()
    for schema in [*builder.schemas, builder.state_schema] if builder else ():
        declared |= hints.fields_of(schema)
    return {TASKS: Any} | {
        name: list[BaseMessage] if holds_messages(graph.channels[name]) else declared.get(name, Any)
        for name in keys_of(graph)
    }
