"""Interrupts, for clients that show text to a person or a model, and get text back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langgraph.types import Interrupt

from deerflow import jsonio
from deerflow.errors import InvalidInputError

_DECISIONS = ("approve", "edit", "reject", "respond")
#: The keys under which graphs commonly put the words of their question.
_QUESTION_KEYS = ("question", "message", "prompt")


def question_of(interrupt: Interrupt) -> str:
    value = jsonio.loads(jsonio.dumps(interrupt.value))
    if isinstance(value, str):
        return value
    if calls := _calls_in(value):
        lines = [f"May {call['name']} be called with {_json(call.get('args'))}?" for call in calls]
        words = [word for word in ("approve", "reject") if word in _allowed(interrupt)]
        return "\n".join([*lines, *([f"Answer {' or '.join(words)}."] if words else [])])
    if isinstance(value, dict):
        for key in _QUESTION_KEYS:
            if isinstance(question := value.get(key), str):
                rest = {name: each for name, each in value.items() if name != key}
                return f"{question}\n{_json(rest)}" if rest else question
    return _json(value)


def answer_from(interrupt: Interrupt, given: Any) -> Any:
    """Return what to resume with. Text is read as JSON only if the interrupt asks for more."""
    if calls := _calls_in(interrupt.value):
        return _decisions(interrupt, _parsed(given), len(calls))
    schema = getattr(interrupt, "response_schema", None)
    if isinstance(schema, dict) and isinstance(given, str) and not _takes_text(schema):
        if isinstance(parsed := _parsed(given), str):
            raise InvalidInputError(f"The answer must be JSON of this schema: {_json(schema)}")
        return parsed
    return given


def resume_for(interrupts: Sequence[Interrupt], given: Any) -> dict[str, Any]:
    """Return a `resume` that names its interrupts, so that it can never answer a later one."""
    waiting = {interrupt.id: interrupt for interrupt in interrupts}
    by_id = _parsed(given)
    if isinstance(by_id, dict) and by_id and by_id.keys() <= waiting.keys():
        return {key: answer_from(waiting[key], answer) for key, answer in by_id.items()}
    if len(waiting) != 1:
        raise InvalidInputError(
            f"{len(waiting)} questions are waiting. Answer with an object whose keys are among "
            f"their ids: {', '.join(waiting)}"
            if waiting
            else "No question is waiting for an answer"
        )
    return {key: answer_from(interrupt, given) for key, interrupt in waiting.items()}


def _calls_in(value: Any) -> list[Mapping[str, Any]]:
    """Return the tool calls that `HumanInTheLoopMiddleware` asks about, in either of its modes."""
    match value:
        case {"action_requests": [*calls], "review_configs": [*_]}:
            return calls if all(isinstance(c, Mapping) and "name" in c for c in calls) else []
        case {"type": "tool_approval", "name": _}:
            return [value]
    return []


def _allowed(interrupt: Interrupt) -> list[str]:
    """Return the decisions that every call allows."""
    if "review_configs" in interrupt.value:
        lists = [each.get("allowed_decisions", ()) for each in interrupt.value["review_configs"]]
        return [word for word in _DECISIONS if all(word in allowed for allowed in lists)]
    schema = _json(getattr(interrupt, "response_schema", None))
    return [word for word in _DECISIONS if f'"const":"{word}"' in schema] or [*_DECISIONS]


def _decisions(interrupt: Interrupt, given: Any, count: int) -> Any:
    """A wrong answer is refused here, since the middleware would fail the run for it."""
    is_batch, allowed = "review_configs" in interrupt.value, _allowed(interrupt)
    if isinstance(given, str):
        word, _, reason = (part.strip() for part in given.partition(":"))
        word = word.rstrip(".!").lower()
        word = {"yes": "approve", "no": "reject"}.get(word, word)
        if word == "approve" and not reason:
            given = {"type": word}
        elif word == "reject":
            given = {"type": word} | ({"message": reason} if reason else {})
        elif allowed == ["respond"] or (word == "respond" and reason):
            given = {"type": "respond", "message": reason if word == "respond" else given}
    match given:
        case {"decisions": [*decisions]} if is_batch and len(decisions) == count:
            return given
        case {"type": str(kind)} if kind in allowed:
            return {"decisions": [given] * count} if is_batch else given
    whole = f', or {{"decisions": [...]}} with {count} in the list' if is_batch else ""
    raise InvalidInputError(
        f"The answer must be one of the decisions {', '.join(allowed)}: as a word, as in "
        f'"reject: the reason", as {{"type": ...}}{whole}'
    )


def _takes_text(schema: Mapping[str, Any]) -> bool:
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return any(isinstance(each, dict) and _takes_text(each) for each in alternatives)
    return "$ref" not in schema and "string" in schema.get("type", "string")


def _parsed(given: Any) -> Any:
    if isinstance(given, str):
        with suppress(InvalidInputError):
            return jsonio.loads(given)
    return given


def _json(value: Any) -> str:
    return jsonio.dumps(value).decode()
