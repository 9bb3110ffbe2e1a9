"""What a front end gives a graph beside messages: shared state, tools, context and properties.

The keys are those under which `ag-ui-langgraph` and CopilotKit pass them.
"""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ag_ui.core import RunAgentInput
from langgraph.channels import BinaryOperatorAggregate
from langgraph.types import Overwrite

from deerflow.langgraph_private import DeltaChannel, holds_messages
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.worker.resent import unsent_writes

#: Keys of a graph's state that are not a part of the shared state.
_NOT_SHARED = frozenset({"messages", "tools", "ag-ui", "copilotkit"})
#: By this description A2UI's middleware marks the entry of the context that holds its schema.
_A2UI_SCHEMA = "A2UI Component Schema"
_WORD_START = re.compile("(?<=.)(?=[A-Z])")


def shared(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {key: value for key, value in values.items() if key not in _NOT_SHARED}


def forwarded(body: RunAgentInput) -> dict[str, Any]:
    """Return `forwardedProps`, with its keys in snake case."""
    props = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
    return {_WORD_START.sub("_", key).lower(): value for key, value in props.items()}


def front_end(body: RunAgentInput) -> dict[str, Any]:
    """Return the keys of the input that describe the front end."""
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
    own = body.state.get("tools") if isinstance(body.state, dict) else None
    names = [tool["name"] for tool in tools]
    for tool in own if isinstance(own, list) else ():
        if not (isinstance(tool, dict) and tool.get("name") in names):
            tools.append(tool)
    context: list[dict[str, Any]] = []
    described: dict[str, Any] = {"tools": tools, "context": context}
    for entry in body.context or ():
        if entry.description.startswith(_A2UI_SCHEMA):
            described["a2ui_schema"] = entry.value
        else:
            context.append(entry.model_dump(exclude_none=True))
    if (injects := forwarded(body).get("inject_a2_u_i_tool")) is not None:
        described["inject_a2ui_tool"] = injects
    copilotkit = {"actions": tools, "context": context}
    return {"tools": tools, "ag-ui": described, "copilotkit": copilotkit}


def changed(graph: Graph, state: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the writes that turn `values` into a client's `state`. Equal keys are left alone."""
    writes = unsent_writes(graph, list(state.items()), dict(values))
    for key, write in writes.items():
        # Of a list that has only grown, `write` is the new part.
        if key in values and write is state[key] and _accumulates(graph.channels[key], values[key]):
            writes[key] = Overwrite(write)
    return writes


def _accumulates(channel: object, value: Any) -> bool:
    """Whether a reducer would add `value` to itself, as a sum does and a merge does not."""
    if holds_messages(channel) or not isinstance(channel, BinaryOperatorAggregate | DeltaChannel):
        return False
    try:
        trial = channel.from_checkpoint(deepcopy(value))
        trial.update([deepcopy(value)])
        return bool(trial.get() != value)
    except Exception:  # noqa: BLE001 - a reducer that takes no whole value may raise anything
        return True
