"""The counters of a run under `/api/threads`, which know of the messages that it added."""

from collections.abc import Iterable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.types import StateSnapshot

from deerflow.persistence.usage import Counts
from deerflow.persistence.values.tracking import identical_prefix
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.model import Run
from deerflow.runtime.usage.replies import is_from_cache


def counters_of(run: Run) -> dict[str, int]:
    """If the run has called no model through LangChain, its messages tell the tokens."""
    counters = run.usage or count()
    if not run.models:
        return counters
    counts = Counts.sum(run.models.values())
    return counters | {
        "total_input_tokens": counts.input_tokens,
        "total_output_tokens": counts.output_tokens,
        "total_tokens": counts.total_tokens,
        "llm_call_count": counts.calls,
    }


def count(messages: Iterable[BaseMessage] = ()) -> dict[str, int]:
    messages = list(messages)
    replies = [message for message in messages if isinstance(message, AIMessage)]
    replies = [reply for reply in replies if not is_from_cache(reply.usage_metadata)]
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
    lists: list[list[Any]] = []
    earlier: list[Any] = []
    while (state.metadata or {}).get("run_id") == run_id:
        lists.append(_list_in(state.values))
        if state.parent_config is None:
            break
        state = await reader.aget(state.parent_config)
    else:
        earlier = _list_in(state.values)
    # The states of one reader share their old messages, which then need no look.
    shared = min((identical_prefix(each, earlier) for each in lists), default=0)
    seen = {key: m for each in reversed(lists) for key, m in _messages(each, shared).items()}
    known = _messages(earlier, shared)
    return count(message for key, message in seen.items() if key not in known)


def _list_in(values: Any) -> list[Any]:
    found = values.get("messages") if isinstance(values, dict) else values
    return found if isinstance(found, list) else []


def _messages(items: list[Any], start: int) -> dict[str | int, BaseMessage]:
    """Return the messages by id or, where the reducer gives them none, by position."""
    return {
        message.id or position: message
        for position, message in enumerate(items[start:], start)
        if isinstance(message, BaseMessage)
    }
