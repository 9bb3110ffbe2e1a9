"""What a run used, as told by the messages that it added to its thread."""

from collections.abc import Iterable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.types import StateSnapshot

from deerflow.runtime.checkpoint_state import CheckpointStateAccessor


def count(messages: Iterable[BaseMessage] = ()) -> dict[str, int]:
    messages = list(messages)
    replies = [message for message in messages if isinstance(message, AIMessage)]
    reported = [reply.usage_metadata for reply in replies if reply.usage_metadata]
    return {
        "total_input_tokens": sum(usage["input_tokens"] for usage in reported),
        "total_output_tokens": sum(usage["output_tokens"] for usage in reported),
        "total_tokens": sum(usage["total_tokens"] for usage in reported),
        "llm_call_count": len(replies),
        "message_count": len(messages),
    }


async def usage_of(
    reader: CheckpointStateAccessor, state: StateSnapshot, run_id: str
) -> dict[str, int]:
    """Count back from the run's last `state`, so that messages it removed again count too."""
    seen: dict[str | int, BaseMessage] = {}
    while (state.metadata or {}).get("run_id") == run_id:
        seen = _messages(state.values) | seen
        if state.parent_config is None:
            return count(seen.values())
        state = await reader.aget(state.parent_config)
    earlier = _messages(state.values)
    return count(message for key, message in seen.items() if key not in earlier)


def _messages(values: Any) -> dict[str | int, BaseMessage]:
    """Return a state's messages by id or, where the reducer gives them none, by position."""
    found = values.get("messages") if isinstance(values, dict) else values
    return {
        message.id or position: message
        for position, message in enumerate(found if isinstance(found, list) else ())
        if isinstance(message, BaseMessage)
    }
