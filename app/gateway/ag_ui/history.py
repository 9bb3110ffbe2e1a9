"""What a client's history says that the thread's does not: new messages, an edit, or a cut.

A stored message is never replaced by the client's copy, which lacks its usage and signatures.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from ag_ui import core
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from deerflow.turns.closing import missing_results
from deerflow.turns.messages import is_prompt
from deerflow.turns.reading import Entry, as_message

from .messages import content_of, from_client

#: In the metadata of what is streamed. A snapshot replaces the message with one that has no mark.
STREAMED = {"deerflow": {"streamed": True}}


@dataclass(frozen=True, slots=True)
class Change:
    #: The messages to add. Those that the thread has had before are entries.
    added: list[BaseMessage | Entry]
    #: The place of the prompt that they replace, together with all after it.
    fork_at: int | None = None
    #: Results of the front end's tools, for calls that the graph has gone on from.
    late: list[ToolMessage] = field(default_factory=list)


def change_in(history: Sequence[core.Message], stored: Sequence[Entry]) -> Change:
    sent = _for_the_graph(history, {entry.id for entry in stored})
    places = _places(sent, stored)
    if not places:
        # The graph may have summed up all that the client has. Only what follows a reply is new.
        replies = [i for i, message in enumerate(sent) if isinstance(message, AIMessage)]
        return Change([*sent[replies[-1] + 1 if stored and replies else 0 :]])
    last = max(places.values())
    # A front end may put the result of its own tool ahead of those of the graph's.
    anchor = max((i for i in places if not isinstance(sent[i], ToolMessage)), default=-1)
    new = [sent[i] for i in range(anchor + 1, len(sent)) if i not in places]
    edited = [i for i, at in places.items() if _is_edited(sent[i], stored[at].message)]
    if edited:
        # With nothing new at the end, the replies after the last edit are to be made again.
        kept = range(edited[0], len(sent) if new else edited[-1] + 1)
        added = [sent[i] if i in edited or i not in places else stored[places[i]] for i in kept]
        return Change(added, places[edited[0]])
    prompts = [at for at, entry in enumerate(stored) if is_prompt(entry.message)]
    following = bisect_right(prompts, last)
    if new and following < len(prompts):  # one that only lacks the end of a turn has cut nothing
        return Change([*new], prompts[following])
    late = _late_results([sent[i] for i in range(anchor) if i not in places], stored)
    if new or late:
        return Change([*new], late=late)
    end = stored[last].message
    wants_reply = is_prompt(end) or (isinstance(end, ToolMessage) and last + 1 < len(stored))
    if wants_reply and following:
        return Change([*stored[prompts[following - 1] : last + 1]], prompts[following - 1])
    return Change([])


def paired(before: Sequence[Entry], added: Sequence[BaseMessage | Entry]) -> list[Any]:
    """Return `added` as a model takes it: each call has a result, and each result has a call."""
    start = len(before)
    while start and isinstance(before[start - 1].message, ToolMessage):
        start -= 1
    items = [entry.item for entry in before[max(start - 1, 0) :]]
    known = len(items)
    for each in added:
        item = deepcopy(each.item) if isinstance(each, Entry) else each
        waiting = missing_results(items, invalid=True)
        if not isinstance(message := as_message(item), ToolMessage):
            items += [*waiting, item]
        elif any(getattr(w, "tool_call_id", None) == message.tool_call_id for w in waiting):
            items.append(item)
    return [*items[known:], *missing_results(items, invalid=True)] if items[known:] else []


def with_results(items: list[Any], results: Sequence[ToolMessage]) -> list[Any]:
    """Return `items` with each result right after the last call that has its id."""
    by_call = {result.tool_call_id: result for result in results}
    merged: list[Any] = []
    for item in reversed(items):
        calls = reversed(getattr(as_message(item), "tool_calls", ()))
        merged += [*(by_call.pop(call["id"]) for call in calls if call["id"] in by_call), item]
    return merged[::-1]


def _late_results(unknown: Sequence[BaseMessage], stored: Sequence[Entry]) -> list[ToolMessage]:
    waiting: set[str] = set()
    for entry in stored:
        if isinstance(entry.message, ToolMessage):
            waiting.discard(entry.message.tool_call_id)
        elif entry.snapshot_id is None:
            waiting.update(call["id"] for call in getattr(entry.message, "tool_calls", ()))
    return [m for m in unknown if isinstance(m, ToolMessage) and m.tool_call_id in waiting]


def _for_the_graph(history: Sequence[core.Message], stored_ids: set[str]) -> list[BaseMessage]:
    """Leave out what subagents said, and what was streamed and never became a part of the state."""
    unique = {sent.id: sent for sent in history if not sent.subagent_run_id}
    messages = [
        message
        for sent in unique.values()
        if (sent.id in stored_ids or _is_given(sent)) and (message := from_client(sent))
    ]
    # As in `ag-ui-langgraph`, the graph's own system prompt is used in place of the front end's.
    return messages[1:] if messages and isinstance(messages[0], SystemMessage) else messages


def last_given(history: Sequence[core.Message]) -> core.Message | None:
    """Return the last message that is the client's own: a prompt, or the result of its tool."""
    given = (sent for sent in reversed(history) if sent.role in ("user", "tool"))
    return next((sent for sent in given if _is_given(sent)), None)


def _is_given(message: core.Message) -> bool:
    return not (was_streamed(message) or holder_of(message))


def held_by(task_id: str) -> dict[str, Any]:
    """Return the metadata of a message that a paused subgraph has yet to return."""
    return {"deerflow": {"heldBy": task_id}}


def holder_of(message: core.Message) -> str | None:
    match message.metadata:
        case {"deerflow": {"heldBy": str(task_id)}}:
            return task_id
    return None


def was_streamed(message: core.Message) -> bool:
    parts = [message, *(getattr(message, "tool_calls", None) or ())]
    return any(STREAMED.items() <= (part.metadata or {}).items() for part in parts)


def _places(sent: Sequence[BaseMessage], stored: Sequence[Entry]) -> Mapping[int, int]:
    """Return where the thread has each message. A client may have its own id for a reply."""
    by_id = {entry.id: at for at, entry in enumerate(stored)}
    places: dict[int, int] = {}
    reached = None
    for index, message in enumerate(sent):
        at = by_id.get(message.id or "")
        if at is None and reached is not None and not isinstance(message, HumanMessage):
            at = _same_in_turn(message, stored, reached)
        if at is not None:
            places[index] = at
            # The results of one reply's calls may come in any order.
            reached = reached if isinstance(message, ToolMessage) and reached is not None else at
    return places


def _same_in_turn(message: BaseMessage, stored: Sequence[Entry], after: int) -> int | None:
    for at in range(after + 1, len(stored)):
        if is_prompt(other := stored[at].message):
            break
        if _gist(other) == _gist(message):
            return at
    return None


def _gist(message: BaseMessage) -> tuple[Any, ...]:
    if isinstance(message, ToolMessage):
        return message.type, message.tool_call_id
    return message.type, message.text, [call["id"] for call in getattr(message, "tool_calls", ())]


def _is_edited(sent: BaseMessage, stored: BaseMessage) -> bool:
    return is_prompt(stored) and is_prompt(sent) and content_of(sent) != content_of(stored)
