"""The values of a thread that has nothing left to do, taken straight from its stored record.

That is how most runs end and most reads find it, and it spares them decoding the state only to
encode it again.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.channels import BinaryOperatorAggregate, EphemeralValue, LastValue
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import TASKS
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from deerflow import jsonio
from deerflow.checkpoint.records import Saved
from deerflow.langgraph_private import CURRENT_FORMAT, DeltaChannel
from deerflow.persistence.values.nodes import Node, unwrapped_ref
from deerflow.persistence.values.templates import Template, render
from deerflow.runtime.checkpoint_state.channels import FullValueChannel, Graph

#: The channels whose checkpoint, if it holds anything, is their value. A subclass may differ.
_PLAIN = (LastValue, EphemeralValue, BinaryOperatorAggregate, DeltaChannel)


def stored_values(graph: Graph, saved: Saved) -> dict[str, Template] | None:
    """Return what `get_state` would, or None if it takes LangGraph to tell."""
    record, keys = saved.record, graph.stream_channels_asis
    updated = record.fields.get("updated_channels")
    if saved.batches or record.deltas or updated is None or isinstance(keys, str):
        return None
    if type(graph).aget_state is not Pregel.aget_state or record.fields["v"] < CURRENT_FORMAT:
        return None
    if TASKS in updated or any(channel in record.values for channel in graph.trigger_to_nodes):
        return None
    values: dict[str, Template] = {}
    for key in keys:
        channel = graph.channels[key]
        if (
            type(channel.declared if isinstance(channel, FullValueChannel) else channel)
            not in _PLAIN
        ):
            return None
        if key in record.values:
            ref = unwrapped_ref(record.values[key])
            values[key] = [ref if isinstance(ref, Node) else jsonio.dumps(ref)]
        elif isinstance(channel, DeltaChannel):
            return None
        elif isinstance(channel, BinaryOperatorAggregate):
            if key in record.versions:
                return None
            if channel.is_available():
                values[key] = [jsonio.dumps(channel.get())]
    return values


def stored_state(graph: Graph, serde: SerializerProtocol, saved: Saved) -> StateSnapshot | None:
    """Like `stored_values`, for the whole state. Each value is JSON that is already rendered."""
    if (values := stored_values(graph, saved)) is None:
        return None
    record = saved.record
    return StateSnapshot(
        values={key: jsonio.Rendered(render(value, serde)) for key, value in values.items()},
        next=(),
        config=record.place.config(),
        metadata=record.metadata(serde),
        created_at=record.fields["ts"],
        parent_config=record.place.at(record.parent_id).config() if record.parent_id else None,
        tasks=(),
        interrupts=(),
    )


def stored_output(graph: Graph, values: Mapping[str, Template]) -> Template:
    """Return the JSON of the graph's output channels."""
    keys = graph.output_channels
    if isinstance(keys, str):
        return values.get(keys, [b"null"])
    parts: Template = []
    for key in keys:
        if key in values:
            parts += [(b"," if parts else b"{") + jsonio.dumps(key) + b":", *values[key]]
    return [*parts, b"}" if parts else b"{}"]


def output_of(graph: Graph | None, state: StateSnapshot) -> Any:
    """Return what `invoke` would: the output channels of `state`, and any pending interrupts."""
    values = state.values
    if (
        graph is not None
        and isinstance(values, dict)
        and graph.stream_channels_asis != graph.output_channels
    ):
        keys = graph.output_channels
        values = (
            values.get(keys)
            if isinstance(keys, str)
            else {k: values[k] for k in keys if k in values}
        )
    if not state.interrupts:
        return values
    return (values if isinstance(values, dict) else {}) | {"__interrupt__": list(state.interrupts)}
