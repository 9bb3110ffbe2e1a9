"""Tool calls and their results as plain text, in the form that most open models are trained on."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

_OPENING = re.compile(rf"{CALL_OPEN}\s*(?=\{{)")
_CLOSING = re.compile(rf"\s*(?:{CALL_CLOSE}|\Z)")
_BROKEN = re.compile(
    rf'{CALL_OPEN}\s*\{{\s*"name"\s*:\s*"([^"]*)".*?(?:{CALL_CLOSE}|\Z)', re.DOTALL
)


@dataclass(frozen=True, slots=True)
class TextCall:
    name: str
    args: dict[str, Any]


def format_call(name: str, args: dict[str, Any]) -> str:
    call = json.dumps({"name": name, "arguments": args}, ensure_ascii=False)
    return f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}"


def format_result(text: str) -> str:
    return f"{RESULT_OPEN}\n{text}\n{RESULT_CLOSE}"


def split_calls(text: str) -> tuple[str, list[TextCall]]:
    """Return a reply's prose and its calls. A block that is no call stays in the prose."""
    prose, calls, done = [], [], 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done and (found := _call_at(text, opening.end())):
            prose.append(text[done : opening.start()].strip())
            calls.append(found[0])
            done = found[1]
    if not calls:
        return text, []
    return "\n\n".join(filter(None, [*prose, text[done:].strip()])), calls


def split_broken_calls(prose: str, tools: Collection[str]) -> tuple[str, list[str]]:
    """Take out of what `split_calls` has left the blocks that name a tool, and return the names."""
    names = [name for name in _BROKEN.findall(prose) if name in tools]
    if not names:
        return prose, []
    return _BROKEN.sub(lambda block: "" if block[1] in tools else block[0], prose).strip(), names


def _call_at(text: str, start: int) -> tuple[TextCall, int] | None:
    """The JSON itself says where it ends, since an argument may hold the closing tag."""
    try:
        call, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    name, args = call.get("name"), call.get("arguments", {})
    closing = _CLOSING.match(text, end)
    if closing and isinstance(name, str) and isinstance(args, dict):
        return TextCall(name, args), closing.end()
    return None
