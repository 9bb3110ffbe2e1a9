"""How much of a model's context messages take, and where they can be cut."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from deerflow.turns.messages import is_compaction_marker, is_prompt, marks_of

#: Compaction begins at this share of the context, which leaves room for the reply.
FULL_SHARE = 0.8
#: The newest messages stay as they are, up to this share.
KEPT_SHARE = 0.25
#: Bytes of UTF-8, since a letter of most other scripts takes more tokens than a Latin one.
BYTES_PER_TOKEN = 4

_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_ATTACHMENT = 85


def text_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // BYTES_PER_TOKEN)


def as_text(message: BaseMessage) -> str:
    """Return what a message says and which tools it calls."""
    calls = message.tool_calls if isinstance(message, AIMessage) else ()
    lines = (f"[calls {call['name']} with {_json(call['args'])}]" for call in calls)
    return "\n".join(filter(None, [message.text, *lines]))


def estimate(messages: Sequence[BaseMessage]) -> int:
    """Guess, since a tokenizer for an unknown model cannot be had."""
    return sum(
        text_tokens(as_text(message))
        + _TOKENS_PER_MESSAGE
        + _TOKENS_PER_ATTACHMENT * _attachments(message)
        for message in messages
    )


def tokens_used(messages: Sequence[BaseMessage]) -> int:
    """Return the provider's latest count with a guess for the rest, or a guess if that is more."""
    for index in reversed(range(first_since_compaction(messages), len(messages))):
        reply = messages[index]
        if isinstance(reply, AIMessage) and (usage := reply.usage_metadata):
            # The output's count includes reasoning, which few providers read again.
            return max(usage["input_tokens"] + estimate(messages[index:]), estimate(messages))
    return estimate(messages)


def head_length(messages: Sequence[BaseMessage]) -> int:
    """Count the system messages at the start, which are never summarised."""
    return next(
        (i for i, m in enumerate(messages) if not isinstance(m, SystemMessage)), len(messages)
    )


def first_since_compaction(messages: Sequence[BaseMessage]) -> int:
    """Return the index of the first message that came after the last compaction, else 0."""
    head = head_length(messages)
    if head < len(messages) and is_compaction_marker(messages[head]):
        kept = marks_of(messages[head]).get("kept")
        return head + 1 + (max(kept, 0) if isinstance(kept, int) else 0)
    return 0


def cuts(messages: Sequence[BaseMessage]) -> list[int]:
    """Return each index at which the kept messages may begin, so that no call loses its result."""
    found: list[int] = []
    awaited: set[Any] = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, ToolMessage):
            awaited.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            awaited.clear()
        if not awaited:
            found.append(index)
    return found[::-1]


def cut_for_tokens(messages: Sequence[BaseMessage], tokens: float) -> int:
    """Keep what fits in `tokens`, in whole turns if possible, and at least the newest step."""
    start, room = len(messages), tokens * estimate(messages) / max(tokens_used(messages), 1)
    while start and (room := room - estimate(messages[start - 1 : start])) >= 0:
        start -= 1
    possible = cuts(messages) or [0]
    fitting = [cut for cut in possible if cut >= start] or possible[-1:]
    return next((cut for cut in fitting if not start or is_prompt(messages[cut])), fitting[0])


def cut_for_count(messages: Sequence[BaseMessage], count: int) -> int:
    """Keep `count` messages, or as many more as make a call and its results whole."""
    return max((cut for cut in cuts(messages) if cut <= len(messages) - count), default=0)


def older(messages: Sequence[BaseMessage], cut: int) -> Sequence[BaseMessage]:
    """Return what a cut leaves to be summarised. An earlier summary alone is nothing."""
    found = messages[head_length(messages) : cut]
    return found if not all(map(is_compaction_marker, found)) else ()


def _attachments(message: BaseMessage) -> int:
    blocks = () if isinstance(message.content, str) else message.content
    return sum(isinstance(block, dict) and block.get("type") != "text" for block in blocks)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
