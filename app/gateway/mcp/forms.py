"""An interrupt as the form of an elicitation, and a filled form as its answer."""

from typing import Any

from langgraph.types import Interrupt

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.turns.interrupts import answer_from, question_of

from .library import Json

_ANSWER = "answer"
_NUMBER = ("minimum", "maximum")
#: The types that a form has, with the keywords of each. An array is a choice of several.
_KEYWORDS = {
    "string": ("enum", "enumNames", "oneOf", "minLength", "maxLength"),
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": (),
    "array": ("items", "minItems", "maxItems"),
}


def elicitation_of(interrupt: Interrupt) -> Json:
    """Return the request, without its id."""
    schema, question = _schema_of(interrupt), question_of(interrupt)
    if fields := _fields_of(schema):
        required = schema.get("required", [])
    else:
        field = _field(schema, schema)
        if not field:
            hint = f"Text, or JSON of this schema: {jsonio.dumps(schema).decode()}"
            field = {"type": "string"} | ({"description": hint} if schema else {})
        fields, required = {_ANSWER: {"title": "Answer"} | field}, [_ANSWER]
    form = {"type": "object", "properties": fields, "required": required}
    params = {"message": question, "requestedSchema": form}
    return {"method": "elicitation/create", "params": params}


def answer_in(interrupt: Interrupt, content: Json) -> Any:
    if _fields_of(_schema_of(interrupt)):
        return answer_from(interrupt, content)
    if content.get(_ANSWER) is None:
        raise InvalidInputError(f"The form came back without its field {_ANSWER}")
    return answer_from(interrupt, content[_ANSWER])


def _schema_of(interrupt: Interrupt) -> Json:
    schema = getattr(interrupt, "response_schema", None)  # not in every LangGraph
    return schema if isinstance(schema, dict) else {}


def _fields_of(schema: Json) -> Json | None:
    """Return an object's properties as fields, if a form can show them all."""
    fields = {name: _field(each, schema) for name, each in schema.get("properties", {}).items()}
    return fields if all(fields.values()) else None


def _field(schema: Any, root: Json) -> Json | None:
    match schema:
        case {"anyOf": [dict(inner), {"type": "null"}], **rest}:
            return _field(inner | rest, root)
        case {"$ref": str(ref), **rest}:
            return _field(root.get("$defs", {}).get(ref.rpartition("/")[2], {}) | rest, {})
        case {"type": "array", "items": {"$ref": _} as items}:
            return _field(schema | {"items": _field(items, root)}, root)
        case {"type": str(kind)} if kind in _KEYWORDS:
            if kind == "array" and not _is_choice(schema.get("items")):
                return None
            keywords = ("type", "title", "description", "default", *_KEYWORDS[kind])
            return {key: schema[key] for key in keywords if schema.get(key) is not None}
    return None


def _is_choice(items: Any) -> bool:
    match items:
        case {"type": "string", "enum": _} | {"anyOf": [{"const": str(), "title": _}, *_]}:
            return True
    return False
