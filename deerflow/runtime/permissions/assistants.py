"""What a user may do with assistants."""

from collections.abc import Mapping
from typing import Any

from deerflow.errors import ConflictError
from deerflow.persistence.assistants import Assistant, Definition
from deerflow.runtime.assistants import AssistantQuery
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.permissions.access import Access, claimed, metadata_in, patched, require

#: What a handler sees of a definition, and may change, besides its metadata.
_FIELDS = ("graph_id", "name", "config", "context")


async def claim_assistant(
    access: Access, assistant_id: str, definition: Definition, if_exists: str
) -> None:
    """Make `definition` the user's."""
    value = {name: getattr(definition, name) for name in (*_FIELDS, "metadata")}
    value |= {"assistant_id": as_uuid(assistant_id), "if_exists": if_exists}
    definition.metadata = claimed(await access.ask("assistants", "create", value), value)
    for name in _FIELDS:
        setattr(definition, name, value.get(name) or type(getattr(definition, name))())


async def check_existing(access: Access, assistant: Assistant) -> None:
    """Creating an assistant that exists shows it, so that takes the right to read it."""
    value = {"assistant_id": as_uuid(assistant.assistant_id)}
    scope = await access.ask("assistants", "read", value)
    if scope and not scope.admits(assistant.definition.metadata):
        raise ConflictError(f"Assistant {assistant.assistant_id} exists already")


async def assistant_patch(
    access: Access, assistant: Assistant, name: str, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the changes to make."""
    asked = changes.get("metadata", {})
    value: dict[str, Any] = {"graph_id": None, "name": None, "config": {}, "context": {}}
    value |= {**changes, "assistant_id": as_uuid(assistant.assistant_id), "metadata": dict(asked)}
    scope = await access.ask("assistants", "update", value)
    current = require(scope, assistant.definition.metadata, "Assistant", name)
    left = {field: value[field] for field in _FIELDS if value.get(field)}
    return {**changes, **left, "metadata": patched(scope, current, asked, value)}


async def narrow_assistants(access: Access, query: AssistantQuery, limit: int, offset: int) -> None:
    page = {"limit": limit, "offset": offset}
    value = {"graph_id": query.graph_id, "metadata": dict(query.metadata), **page}
    query.scope = await access.ask("assistants", "search", value)
    query.metadata = metadata_in(value)
