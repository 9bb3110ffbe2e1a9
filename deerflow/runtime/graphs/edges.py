"""What a graph's conditional edges get when a state update, and not a run, calls them."""

from contextlib import suppress

from langchain_core.runnables import RunnableConfig

from deerflow.langgraph_private import RUNTIME_KEY, graph_runtime
from deerflow.persistence.thread_meta.base import ThreadRecord
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user, user_settings
from deerflow.runtime.channels import Graph
from deerflow.runtime.graphs.context import typed_context


def for_edges(config: RunnableConfig, graph: Graph, thread: ThreadRecord) -> RunnableConfig:
    """Add the caller and the last run's settings, so that an edge routes as it did in that run."""
    settings, user, context = thread.get("settings") or {}, current_user.get(), None
    given = settings.get("config", {}).get("configurable", {})
    if user:
        given = {"user_id": user.identity} | given | user_settings(user)
    with suppress(TypeError, ValueError):  # no run has given the fields that it requires
        context = typed_context(graph.context_schema, settings.get("context", {}))
    assistant_id, graph_id = thread["assistant_id"] or "", thread.get("graph_id") or ""
    store = graph.store and for_user(graph.store, user)
    runtime = graph_runtime(context, store, assistant_id, graph_id, user)
    return {**config, "configurable": given | config["configurable"] | {RUNTIME_KEY: runtime}}
