"""Comparing two threads, apart from the ids and times that differ from one run to the next.

An id is known by its place, and not by its looks: a UUID in a graph's own state is data. Each id
of one thread is paired with one of the other, so what refers to an id must refer to its partner.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Snapshot = Mapping[str, Any]

_MESSAGE_TYPES = ("human", "ai", "system", "tool", "function", "chat", "remove", "AIMessageChunk")
_CALL_LISTS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks")
_CALL_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
#: The blocks of content that are calls or their results, or parts with a provider's id.
_BLOCK_WITH_ID = re.compile(r".*(_call|_call_chunk|tool_use|tool_result|_output)|text|reasoning")
#: A shorter id, such as "1", counts only in its own places. Elsewhere it may well be other data.
_SHORTEST_REFERENCE = 6
_SHOWN_DIFFERENCES = 20
_SHOWN_CHARACTERS = 160
_ABSENT = object()


class _Id(str):
    """A string in a place that holds an id."""

    __slots__ = ()


def assert_same_threads(left: Snapshot, right: Snapshot, *, ignore: Iterable[str] = ()) -> None:
    """Raise an `AssertionError` that lists the `thread_differences`, if there are any."""
    __tracebackhide__ = True
    if found := thread_differences(left, right, ignore=ignore):
        lines = found[:_SHOWN_DIFFERENCES]
        lines += [f"and {len(found) - len(lines)} more"] if len(found) > len(lines) else []
        raise AssertionError("\n  ".join(["The threads differ:", *lines]))


def thread_differences(left: Snapshot, right: Snapshot, *, ignore: Iterable[str] = ()) -> list[str]:
    """Describe each difference by its path. `ignore` has the ends of paths to pass over."""
    comparison = _Comparison([ignore] if isinstance(ignore, str) else ignore)
    marked = _marked(left), _marked(right)
    list(comparison.walk(*marked, ""))  # which pairs the ids, as a reference may come before its id
    return list(comparison.walk(*marked, ""))


class _Comparison:
    def __init__(self, ignore: Iterable[str]) -> None:
        ends = [re.escape(end).replace(r"\*", r"[^.\[\]]*") for end in ignore]
        self._ignored = re.compile(rf"(^|\.)({'|'.join(ends)})$") if ends else None
        self._left_of: dict[str, str] = {}
        self._right_of: dict[str, str] = {}

    def walk(self, left: Any, right: Any, path: str) -> Iterator[str]:
        if self._ignored and self._ignored.search(path):
            return
        if isinstance(left, dict) and isinstance(right, dict):
            right = {key if key in left else self._as_left(key): v for key, v in right.items()}
            for key in left | right:
                inner = f"{path}.{key}" if path else key
                yield from self.walk(left.get(key, _ABSENT), right.get(key, _ABSENT), inner)
        elif isinstance(left, list) and isinstance(right, list):
            for index in range(max(len(left), len(right))):
                pair = [side[index] if index < len(side) else _ABSENT for side in (left, right)]
                yield from self.walk(pair[0], pair[1], f"{path}[{index}]")
        elif isinstance(left, _Id) and isinstance(right, _Id):
            if left not in self._right_of and right not in self._left_of:
                self._right_of[left], self._left_of[right] = right, left
            if self._right_of.get(left) != right:
                yield f"{path}: {_shown(left)} and {_shown(right)} are ids of different things"
        elif isinstance(left, str) and isinstance(right, str):
            if left != right and left != self._as_left(right):
                yield f"{path}: {_contrasted(left, right)}"
        elif type(left) is not type(right) or left != right:
            yield f"{path}: {_shown(left)} != {_shown(right)}"

    def _as_left(self, text: str) -> str:
        """Replace the right thread's ids, also within a longer text such as a namespace."""
        ids = [each for each in self._left_of if len(each) >= _SHORTEST_REFERENCE and each in text]
        if not ids:
            return text
        pattern = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        return re.sub(f"({pattern})(?![0-9A-Za-z])", lambda found: self._left_of[found[0]], text)


def _marked(snapshot: Snapshot) -> dict[str, Any]:
    """Return a copy without times, and with each id as an `_Id`."""
    if not (isinstance(snapshot, Mapping) and {"state", "history"} <= snapshot.keys()):
        raise TypeError("Expected what snapshot(thread_id) returns, with `state` and `history`")
    marked = copy.deepcopy(dict(snapshot))
    for state in [marked["state"], *marked["history"]]:
        _mark_state(state)
    _mark_messages(marked)
    return marked


def _mark_state(state: dict[str, Any]) -> None:
    state.pop("created_at", None)
    _mark(state, "checkpoint_id", "parent_checkpoint_id")
    metadata = state.get("metadata") or {}
    _mark(metadata, "run_id", "thread_id", "checkpoint_id", "langgraph_request_id")
    _mark_values(metadata.get("parents"))
    tasks = _dicts(state.get("tasks"))
    for holder in [state, *tasks]:
        for address in _dicts([holder.get("checkpoint"), holder.get("parent_checkpoint")]):
            _mark(address, "thread_id", "checkpoint_id")
            _mark_values(address.get("checkpoint_map"))
        for interrupt in _dicts(holder.get("interrupts")):
            _mark(interrupt, "id")
    for task in tasks:
        _mark(task, "id")
        for inner in _dicts([task.get("state"), *task.get("history", ())]):
            _mark_state(inner)


def _mark_messages(value: Any) -> None:
    """Messages and tool calls may be anywhere: under any key, in a result or in an interrupt."""
    if isinstance(value, dict):
        kind = value.get("type")
        if "content" in value and (kind in _MESSAGE_TYPES or "role" in value):
            _mark_message(value)
        elif kind == "tool_call" and "args" in value:
            _mark(value, "id")
        elif kind == "ui" and "props" in value:
            _mark(value, "id")
            _mark(value.get("metadata"), "run_id")
    for item in value.values() if isinstance(value, dict) else _list(value):
        _mark_messages(item)


def _mark_message(message: dict[str, Any]) -> None:
    _mark(message, "id", "tool_call_id")
    for holder in _dicts([message, message.get("additional_kwargs")]):
        for call in (call for name in _CALL_LISTS for call in _dicts(holder.get(name))):
            _mark(call, "id")
    for block in _dicts(message["content"]):
        if _BLOCK_WITH_ID.fullmatch(str(block.get("type"))):
            _mark(block, *_CALL_IDS)
    for response in _dicts([message.get("response_metadata")]):
        _mark(response, "id")
        for name in ("created", "created_at"):
            response.pop(name, None)


def _mark(holder: Any, *keys: str) -> None:
    for key in keys if isinstance(holder, dict) else ():
        if isinstance(holder.get(key), str):
            holder[key] = _Id(holder[key])


def _mark_values(holder: Any) -> None:
    _mark(holder, *(holder or ()))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dicts(value: Any) -> list[dict[str, Any]]:
    return [item for item in _list(value) if isinstance(item, dict)]


def _contrasted(left: str, right: str) -> str:
    """Show long texts from just before where they part."""
    same = next((n for n, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), None)
    start = (min(len(left), len(right)) if same is None else same) - _SHOWN_CHARACTERS // 2
    return " != ".join(_shown(f"…{text[start:]}" if start > 0 else text) for text in (left, right))


def _shown(value: Any) -> str:
    text = "nothing" if value is _ABSENT else json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
