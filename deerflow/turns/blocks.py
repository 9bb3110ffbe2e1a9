"""What a message has besides its text, in one form for all providers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage

_MEDIA = ("image", "audio", "video", "file")


def blocks_of(message: BaseMessage) -> list[dict[str, Any]]:
    """Return `{type: "reasoning", text}`, and media as `{type, url}`. The URL may be None."""
    return [shown for block in _standard_blocks(message) if (shown := _shown(block))]


def with_text(content: str | list[Any], text: str) -> str | list[Any]:
    """Return `content` with `text` in place of all its text, and its other blocks as they are."""
    others = [] if isinstance(content, str) else [each for each in content if not _is_text(each)]
    if not others:
        return text
    at = next((index for index, block in enumerate(content) if _is_text(block)), 0)
    return [*others[:at], {"type": "text", "text": text}, *others[at:]]


def _is_text(block: Any) -> bool:
    return isinstance(block, str) or block.get("type") == "text"


def _standard_blocks(message: BaseMessage) -> list[Any]:
    """LangChain fails on a block that lacks what its type promises. The others are still read."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return message.content_blocks
    if isinstance(message.content, str) or len(message.content) < 2:
        return []
    parts = (message.model_copy(update={"content": [block]}) for block in message.content)
    return [block for part in parts for block in _standard_blocks(part)]


def _shown(block: Mapping[str, Any]) -> dict[str, Any] | None:
    match block:
        case {"type": "reasoning", "reasoning": str(text)} | {"value": {"thinking": str(text)}}:
            return {"type": "reasoning", "text": text} if text else None
        case {"type": "image", "base64": str(data), "mime_type": str(kind)}:
            return {"type": "image", "url": f"data:{kind};base64,{data}"}
        case {"type": kind} if kind in _MEDIA:
            return {"type": kind, "url": url if isinstance(url := block.get("url"), str) else None}
    return None
