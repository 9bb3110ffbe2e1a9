"""A graph's JSON schemas, in a form that clients of tools accept and that a model can afford."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError

from .library import Json

_DEFS = "#/$defs/"
_MESSAGE = {"description": "A chat message"}
_UNIONS = ("anyOf", "oneOf")
_CONDITIONS = ("not", "if", "then", "else")
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", *_CONDITIONS)
_SCHEMA_LISTS = (*_UNIONS, "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
#: A title repeats its key, and the others are no part of JSON Schema.
_DROPPED = ("$defs", "title", "discriminator", "x-mcp-header")


def compact(schema: Json | None, *, formats: bool) -> tuple[Json, Json]:
    """Return a schema and its definitions, with one line in place of LangChain's messages.

    A schema that is missing or invalid admits anything.
    """
    defs = (schema or {}).get("$defs", {})

    def rewrite(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "$ref" in node and _name_in(node) not in defs:
            return {}
        if _is_message(defs[_name_in(node)] if "$ref" in node else node):
            return dict(_MESSAGE)
        new = {key: value for key, value in _mapped(node, rewrite).items() if key not in _DROPPED}
        if not formats:
            new.pop("format", None)
        for union in _UNIONS:
            if _MESSAGE in new.get(union, ()):  # which admits anything
                del new[union]
                new = _MESSAGE | new
        return new

    root, kept = rewrite(schema or {}), {name: rewrite(each) for name, each in defs.items()}
    if "$ref" in root:
        root = kept[_name_in(root)]
    try:
        Draft202012Validator.check_schema(with_defs(root, kept), format_checker=FormatChecker(()))
    except SchemaError:
        return {}, {}
    return root, kept


def with_defs(schema: Json, defs: Json) -> Json:
    """Return `schema` with those of `defs` that it uses."""
    used: Json = {}

    def visit(node: Any) -> None:
        if isinstance(node, dict):
            if "$ref" in node and (name := _name_in(node)) not in used:
                used[name] = defs[name]
                visit(used[name])
            _mapped(node, visit)

    visit(schema)
    return schema | {"$defs": used} if used else schema


def problems_in(value: Any, schema: Json) -> Iterator[ValidationError]:
    try:
        yield from Draft202012Validator(schema).iter_errors(value)
    except re.error:  # pydantic's patterns are not Python's, and it checks them itself
        return


def _mapped(node: Json, change: Callable[[Any], Any]) -> Json:
    """Apply `change` to the schemas directly within `node`, and not to data such as a default."""
    new = dict(node)
    for key, value in node.items():
        if key in _ONE_SCHEMA:
            new[key] = change(value)
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            new[key] = [change(each) for each in value]
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            new[key] = {name: change(each) for name, each in value.items()}
    return new


def _name_in(node: Json) -> str:
    return unquote(str(node["$ref"]).removeprefix(_DEFS))


def _is_message(node: Json) -> bool:
    return {"content", "additional_kwargs", "response_metadata"} <= set(node.get("properties", ()))
