"""A run's `context`, in the type that a graph or its factory declares."""

import dataclasses
from typing import Any

from pydantic import BaseModel


def typed_context(schema: Any, context: dict[str, Any]) -> Any:
    """Build `schema` from the keys that it has: `context` also mirrors all of `configurable`.

    A class is built even from no keys, since nodes count on its defaults.
    """
    if not isinstance(schema, type):
        return context or None
    if dataclasses.is_dataclass(schema):
        names = {field.name for field in dataclasses.fields(schema) if field.init}
    elif not issubclass(schema, BaseModel):
        return context or None
    elif schema.model_config.get("extra") == "forbid":
        names = {field.alias or name for name, field in schema.model_fields.items()}
    else:
        names = set(context)
    return schema(**{key: value for key, value in context.items() if key in names})
