"""What a chat's turn has come to, for a caller that gets one answer and no conversation."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from langchain_core.messages import ToolMessage

from deerflow.turns.outcomes import Outcome
from deerflow.turns.reading import CHANNEL, as_message, items_in

_MEDIA = ("image", "audio", "video", "file")


@dataclass(frozen=True, slots=True)
class ChatAnswer:
    #: Standard content blocks of text and media, in order.
    blocks: list[Any]
    #: An agent's structured response or, if the graph has said nothing, the rest of its output.
    data: Any = None
    #: Whether `data` is a structured response.
    is_structured: bool = False

    @property
    def text(self) -> str:
        return "".join(block["text"] for block in self.blocks if block["type"] == "text")


def answer_of(outcome: Outcome) -> ChatAnswer:
    """Results of tools with which the turn has ended, as with `return_direct`, follow the reply."""
    blocks = _shown(outcome.reply.content_blocks) if outcome.reply else []
    if outcome.is_paused or not isinstance(values := outcome.values, Mapping):
        return ChatAnswer(blocks)
    if (structured := values.get("structured_response")) is not None:
        return ChatAnswer(blocks, structured, is_structured=True)  # its tool's result repeats it
    backward = map(as_message, reversed(items_in(values)))
    for result in reversed([*takewhile(lambda each: isinstance(each, ToolMessage), backward)]):
        if shown := _shown(result.content_blocks):
            is_joined = blocks and blocks[-1]["type"] == shown[0]["type"] == "text"
            blocks += [{"type": "text", "text": "\n\n"}, *shown] if is_joined else shown
    rest = {key: value for key, value in values.items() if key != CHANNEL}
    return ChatAnswer(blocks, rest if rest and not blocks else None)


def _shown(blocks: list[Any]) -> list[Any]:
    """Reasoning and tool calls are left out."""
    return [b for b in blocks if b["type"] in _MEDIA or (b["type"] == "text" and b.get("text"))]
