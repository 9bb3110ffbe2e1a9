"""A run's `context` in the type that a graph declares, and what its edges get outside a run."""

import dataclasses
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

import structlog
from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel, ValidationError
from pydantic.dataclasses import is_pydantic_dataclass

from deerflow.errors import InvalidInputError
from deerflow.langgraph_private import RUNTIME_KEY, graph_runtime
from deerflow.persistence.thread_meta.base import ThreadRecord
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.auth.users import current_user, user_settings
from deerflow.runtime.checkpoint_state.channels import Graph

logger = structlog.get_logger(__name__)

_EXTRA_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


def typed_context(schema: Any, context: dict[str, Any], given: Collection[str] = ()) -> Any:
    """Build `schema`, even from no keys, since nodes count on its defaults.

    Raises `InvalidInputError` if it forbids one of the keys that were `given` as context. The
    others only mirror `configurable`, where any key may be, and are left out if it has no place.
    """
    if not isinstance(schema, type):
        return context or None
    if issubclass(schema, BaseModel) or is_pydantic_dataclass(schema):
        return _validated(schema, context, given)
    if dataclasses.is_dataclass(schema):
        names = {field.name for field in dataclasses.fields(schema) if field.init}
        if unknown := [key for key in given if key not in names]:
            if _forbids_extra(schema):
                raise _refusal(schema, unknown)
            _warn_once(schema.__name__, ", ".join(unknown)[:200])
        return schema(**{key: value for key, value in context.items() if key in names})
    is_closed = issubclass(schema, dict) and _forbids_extra(schema)  # a TypedDict
    if is_closed and (unknown := [key for key in given if key not in schema.__annotations__]):
        raise _refusal(schema, unknown)
    return context or None


def _validated(schema: Any, context: dict[str, Any], given: Collection[str]) -> Any:
    """Let pydantic say which keys are extra, as it knows every kind of alias."""
    try:
        return schema(**context)
    except ValidationError as error:
        extra = [
            str(problem["loc"][0])
            for problem in error.errors()
            if problem["type"] in _EXTRA_KEY_ERRORS and len(problem["loc"]) == 1
        ]
        if not extra:
            raise
    if forbidden := [key for key in extra if key in given]:
        raise _refusal(schema, forbidden)
    return schema(**{key: value for key, value in context.items() if key not in extra})


def _forbids_extra(schema: type) -> bool:
    is_closed = bool(getattr(schema, "__closed__", False))
    return is_closed or getattr(schema, "__pydantic_config__", {}).get("extra") == "forbid"


def _refusal(schema: type, keys: list[str]) -> InvalidInputError:
    return InvalidInputError(f"context: {schema.__name__} does not allow {', '.join(keys)}")


@lru_cache(maxsize=256)
def _warn_once(schema: str, keys: str) -> None:
    logger.warning("context has keys that reach only `configurable`", schema=schema, keys=keys)


def for_edges(
    config: RunnableConfig, graph: Graph, thread: ThreadRecord, settings: dict[str, Any]
) -> RunnableConfig:
    """Add the caller and the last run's settings, so that an edge routes as it did in that run."""
    user, context = current_user.get(), None
    given = settings.get("config", {}).get("configurable", {})
    if user:
        given = {"user_id": user.identity} | given | user_settings(user)
    # A schema may require a secret that is gone. Its mask then lets an edge have the other fields.
    for each in (settings, thread.get("settings") or {}):
        with suppress(TypeError, ValueError):  # no run has given the fields that it requires
            context = typed_context(graph.context_schema, each.get("context", {}))
            break
    assistant_id, graph_id = thread["assistant_id"] or "", thread.get("graph_id") or ""
    store = graph.store and for_user(graph.store, user)
    runtime = graph_runtime(context, store, assistant_id, graph_id, user)
    return {**config, "configurable": given | config["configurable"] | {RUNTIME_KEY: runtime}}
