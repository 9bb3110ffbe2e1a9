"""Describing a graph to clients."""

import warnings
from collections.abc import Callable
from typing import Any

import structlog
from langgraph.pregel import Pregel
from pydantic import TypeAdapter

from deerflow.errors import describe
from deerflow.runtime.channels import Graph

logger = structlog.get_logger(__name__)


def schemas_of(graph: Graph, graph_id: str) -> dict[str, Any]:
    """Return the graph's JSON schemas, with None for any that its types do not allow."""

    def state() -> dict[str, Any]:
        builder = getattr(graph, "builder", None)
        if builder is None:
            return graph.get_output_jsonschema()
        return TypeAdapter(builder.state_schema).json_schema()

    def attempt(name: str, make: Callable[[], Any]) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return make()
        except Exception as error:  # noqa: BLE001 - a user's types may raise anything
            logger.info("no JSON schema", graph_id=graph_id, schema=name, cause=describe(error))
            return None

    context = attempt("context", graph.get_context_jsonschema)
    return {
        "graph_id": graph_id,
        "input_schema": attempt("input", graph.get_input_jsonschema),
        "output_schema": attempt("output", graph.get_output_jsonschema),
        "state_schema": attempt("state", state) or attempt("state", graph.get_output_jsonschema),
        "config_schema": context,
        "context_schema": context,
    }


def subgraphs_of(graph: Graph, *, recurse: bool) -> dict[str, Any]:
    return {
        name: schemas_of(subgraph, subgraph.get_name())
        for name, subgraph in graph.get_subgraphs(recurse=recurse)
        if isinstance(subgraph, Pregel)
    }


def drawing_of(graph: Graph, xray: int | bool) -> dict[str, Any]:
    drawing: dict[str, Any] = graph.get_graph(xray=xray).to_json()
    for node in drawing["nodes"]:
        if isinstance(node.get("data"), dict):
            node["data"].pop("id", None)  # the path of a class, which no client needs
    return drawing
