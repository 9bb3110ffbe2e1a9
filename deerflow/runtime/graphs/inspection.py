"""Describing a graph to clients."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import structlog
from langgraph.pregel import Pregel
from pydantic import BaseModel, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from deerflow.errors import ImpossibleRequestError, NotFoundError, describe
from deerflow.runtime.checkpoint_state.channels import Graph

logger = structlog.get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Interface:
    """What a graph takes and gives, as JSON schemas. One that its types do not allow is None."""

    input_schema: dict[str, Any] | None
    output_schema: dict[str, Any] | None
    #: Whether it takes a conversation, as `messages`.
    is_chat: bool


def interface_of(graph: Graph, graph_id: str) -> Interface:
    builder = getattr(graph, "builder", None)
    takes = _inlined(_schema(builder, graph_id, "input", graph.get_input_jsonschema))
    gives = _inlined(_schema(builder, graph_id, "output", graph.get_output_jsonschema))
    keys = builder.schemas[builder.input_schema] if builder else (takes or {}).get("properties", ())
    return Interface(takes, gives, "messages" in keys)


def _inlined(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """An entrypoint's schema only refers to the type of its argument, or of its result."""
    match schema:
        case {"$ref": str(ref), "$defs": dict(types), **rest}:
            if isinstance(named := types.get(ref.removeprefix("#/$defs/")), dict):
                return {"$defs": types, **named, **rest}
    return schema


def schemas_of(graph: Graph, graph_id: str) -> dict[str, Any]:
    """Return the graph's JSON schemas, with None for any that its types do not allow."""
    builder: Any = getattr(graph, "builder", None)
    schema = partial(_schema, builder, graph_id)
    output = schema("output", graph.get_output_jsonschema)
    state = builder and schema("state", lambda: TypeAdapter(builder.state_schema).json_schema())
    context = schema("context", graph.get_context_jsonschema)
    return {
        "graph_id": graph_id,
        "input_schema": schema("input", graph.get_input_jsonschema),
        "output_schema": output,
        "state_schema": state or output,
        "config_schema": context,
        "context_schema": context,
    }


def _schema(builder: Any, graph_id: str, name: str, make: Callable[[], Any]) -> Any:
    causes = []
    for way in (make, lambda: _by_fields(getattr(builder, f"{name}_schema"))):
        try:
            with warnings.catch_warnings(action="ignore"):
                return way()
        except Exception as error:  # noqa: BLE001 - a user's types may raise anything
            causes.append(describe(error))
    logger.info("no JSON schema", graph_id=graph_id, schema=name, cause=causes[0])
    return None


def _by_fields(kind: Any) -> dict[str, Any]:
    """Describe what pydantic refuses whole: a type with a field that has no JSON form, and before
    Python 3.12 `typing.TypedDict`, which most graphs use."""
    if issubclass(kind, BaseModel):
        return dict(kind.model_json_schema(schema_generator=_Lenient))
    required = getattr(kind, "__required_keys__", ())
    fields: dict[str, Any] = {
        name: (hint if _is_describable(hint) else Any, ... if name in required else None)
        for name, hint in get_type_hints(kind).items()
    }
    return dict(create_model(kind.__name__, **fields).model_json_schema(schema_generator=_Lenient))


def _is_describable(hint: Any) -> bool:
    try:
        TypeAdapter(hint)
    except PydanticUserError:
        return False
    return True


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def subgraphs_of(graph: Graph, *, recurse: bool) -> dict[str, Any]:
    return {
        name: schemas_of(subgraph, subgraph.get_name())
        for name, subgraph in graph.get_subgraphs(recurse=recurse)
        if isinstance(subgraph, Pregel)
    }


def drawing_of(graph: Graph, xray: int | bool) -> dict[str, Any]:
    try:
        drawing: dict[str, Any] = graph.get_graph(xray=xray).to_json()
    except Exception as error:  # LangGraph draws by a dry run, which calls a root reducer
        raise ImpossibleRequestError(f"The graph cannot be drawn: {describe(error)}") from error
    for node in drawing["nodes"]:
        if isinstance(node.get("data"), dict):
            node["data"].pop("id", None)  # the path of a class, which no client needs
    return drawing


def drawing_with_subgraphs(graph: Graph, path: str) -> dict[str, Any]:
    """Draw the subgraph at `path`, or with none `graph`, and name its nodes that have one."""
    for name in path.split("|") if path else ():
        if not isinstance(inner := dict(graph.get_subgraphs()).get(name), Pregel):
            raise NotFoundError("Subgraph", path)
        graph = inner
    names = [name for name, inner in graph.get_subgraphs() if isinstance(inner, Pregel)]
    return drawing_of(graph, xray=False) | {"subgraphs": names}
