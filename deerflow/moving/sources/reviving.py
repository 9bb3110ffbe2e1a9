"""From a state's JSON back to the objects that a graph's nodes expect.

An object is kept only if it gives the JSON that it was made from. Classes come from the graph's
own type hints and from LangChain's messages. Nothing is imported by a name in the JSON.
"""

import base64
import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, get_type_hints

import orjson
from langchain_core import messages
from langchain_core.documents import Document
from pydantic import BaseModel, ConfigDict, TypeAdapter

from deerflow import jsonio
from deerflow.runtime.checkpoint_state.channels import Graph

_CLASSES: dict[str, type[BaseModel]] = {
    kind.model_fields["type"].default: kind
    for kind in (
        *(messages.HumanMessage, messages.AIMessage, messages.SystemMessage),
        *(messages.ToolMessage, messages.FunctionMessage, messages.ChatMessage),
        *(messages.HumanMessageChunk, messages.AIMessageChunk, messages.ToolMessageChunk),
        *(messages.RemoveMessage, Document),
    )
}
#: The kinds of pydantic's core schemas whose values are not what JSON gives.
_RICH = {"model", "dataclass", "call", "enum", "bytes", "decimal", "uuid", "url", "lax-or-strict"}
_RICH |= {"date", "time", "datetime", "timedelta", "tuple", "set", "frozenset"}


class _Declared(NamedTuple):
    adapter: TypeAdapter[Any]
    has_sets: bool


class Reviver:
    """It caches messages, which each state of a thread repeats."""

    def __init__(self, graph: Graph) -> None:
        self._declared = _declared_types(graph)
        self._objects: dict[bytes, Any] = {}
        #: The keys with a value that did not fit the type that the graph declares.
        self.misfits: set[str] = set()

    def revived(self, key: str, value: Any, *, is_update: bool = False) -> Any:
        """An update goes through a reducer, and so need not be of its key's type."""
        plain, declared = self._with_messages(value), self._declared.get(key)
        is_messages = isinstance(plain, list) and all(isinstance(x, BaseModel) for x in plain)
        if declared is None or value is None or is_messages:
            return plain
        with suppress(Exception):  # from the project's validators, which may raise anything
            typed = _with_bytes(declared.adapter.validate_python(plain), value)
            if self.covers(key, typed, value):
                return typed
        if not is_update:
            self.misfits.add(key)
        return plain

    def covers(self, key: str, ours: Any, theirs: Any) -> bool:
        """Whether `ours` gives the JSON `theirs`, apart from empty fields that it has besides."""
        return _covers(self._comparable(key, ours), self._comparable(key, theirs))

    def digest(self, key: str, value: Any) -> bytes:
        return hashlib.sha256(_canonical(self._comparable(key, value))).digest()

    def _comparable(self, key: str, value: Any) -> Any:
        plain = jsonio.loads(jsonio.dumps(value))
        return (
            _unordered(plain) if key in self._declared and self._declared[key].has_sets else plain
        )

    def _with_messages(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._with_messages, value)]
        if not isinstance(value, dict):
            return value
        kind = _CLASSES.get(value["type"]) if isinstance(value.get("type"), str) else None
        # A dict that a client has sent has few of the fields that an object's JSON has.
        if kind is None or not ("additional_kwargs" in value or "page_content" in value):
            return {key: self._with_messages(each) for key, each in value.items()}
        if (data := orjson.dumps(value)) not in self._objects:
            self._objects[data] = value
            with suppress(ValueError, TypeError, KeyError):
                made = kind(**orjson.loads(data))
                if _covers(jsonio.loads(jsonio.dumps(made)), value):
                    self._objects[data] = made
        return self._objects[data]


def _declared_types(graph: Graph) -> dict[str, _Declared]:
    hints: dict[str, Any] = {}
    for schema in getattr(getattr(graph, "builder", None), "schemas", ()):
        with suppress(NameError, TypeError):
            hints = get_type_hints(schema) | hints
    found = {}
    for key, hint in hints.items():
        for config in (None, ConfigDict(arbitrary_types_allowed=True)):
            with suppress(TypeError, RuntimeError, NameError):  # pydantic does not know every type
                adapter = TypeAdapter(hint, config=config)
                if (kinds := set(_kinds_in(adapter.core_schema))) & _RICH:
                    found[key] = _Declared(adapter, not kinds.isdisjoint({"set", "frozenset"}))
                break
    return found


def _kinds_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("type"), str):
        yield schema["type"]
    if isinstance(schema, dict | list | tuple):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from _kinds_in(part)


def _with_bytes(typed: Any, given: Any) -> Any:
    """The API gives bytes in base64, which pydantic takes for their text."""
    if isinstance(typed, bytes) and isinstance(given, str):
        return base64.b64decode(given)
    if type(typed) in (list, tuple) and isinstance(given, list):
        return type(typed)(map(_with_bytes, typed, given))
    if type(typed) is dict and isinstance(given, dict):
        return {key: _with_bytes(each, given.get(key)) for key, each in typed.items()}
    if isinstance(given, dict) and (
        isinstance(typed, BaseModel) or dataclasses.is_dataclass(typed)
    ):
        for name in given.keys() & getattr(typed, "__dict__", {}).keys():
            vars(typed)[name] = _with_bytes(vars(typed)[name], given[name])
    return typed


def _covers(ours: Any, theirs: Any) -> bool:
    """The source's libraries may be older, and its messages then have fewer fields."""
    if ours == theirs:
        return True
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return theirs.keys() <= ours.keys() and all(
            _covers(each, theirs[key]) if key in theirs else each in (None, [], {})
            for key, each in ours.items()
        )
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_covers, ours, theirs))
    return False


def _unordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unordered(each) for key, each in value.items()}
    return sorted(map(_unordered, value), key=_canonical) if isinstance(value, list) else value


def _canonical(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
