"""Compacting a thread on request, for any graph with a `messages` channel."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.types import StateSnapshot
from pydantic import Field, model_validator

from deerflow.agents import context
from deerflow.agents.compaction import Compaction, summary_or_exhausted
from deerflow.agents.models import chat_model, context_tokens_of, provider_of, require_model
from deerflow.agents.retrying import Retrier
from deerflow.agents.summarizing import Summarizer
from deerflow.config.model import ModelConfig
from deerflow.errors import NOT_A_MESSAGE, ConflictError, ImpossibleRequestError
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.savers import saver_for
from deerflow.runtime.options import Fields
from deerflow.runtime.threads import Thread, ThreadService
from deerflow.runtime.worker.context import emitted_event
from deerflow.turns.messages import is_prompt

Reason = Literal["not_enough_messages", "below_threshold"]


class Keep(Fields):
    """How much of the newest messages stays: a number of them, of tokens, or a share of context."""

    type: Literal["messages", "tokens", "fraction"]
    value: float = Field(gt=0, le=10**9)

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.type == "fraction" and self.value > 1:
            raise ValueError("a fraction is at most 1")
        if self.type != "fraction" and not self.value.is_integer():
            raise ValueError(f"a number of {self.type} is whole")
        return self


@dataclass(frozen=True, slots=True)
class Outcome:
    #: The thread's latest checkpoint, and its messages.
    checkpoint_id: str | None
    messages: Sequence[BaseMessage]
    compaction: Compaction | None = None
    #: Why there was none.
    reason: Reason | None = None


async def compact_thread(
    service: ThreadService,
    thread_id: str,
    settings: ModelConfig,
    *,
    keep: Keep | None = None,
    force: bool = True,
) -> Outcome:
    """Summarise all but `keep`, by default the last turn. Without `force`, only near the limit."""
    await service.get(thread_id)
    async with service.runs().hold(thread_id) as journal:
        thread = await service.get(thread_id)  # a run may have ended, or a delete won
        saver = saver_for(service.checkpointer, journal)
        if await saver.aget_tuple(thread_config(thread_id)) is None:
            return Outcome(None, [], reason="not_enough_messages")
        accessor = await service.writer(thread, saver)
        state = await accessor.aget(thread_config(thread_id))
        messages = _messages_of(thread, accessor, state)
        latest = state.config["configurable"].get("checkpoint_id")
        limit = await asyncio.to_thread(context_tokens_of, settings)
        if not force and context.tokens_used(messages) < limit * context.FULL_SHARE:
            return Outcome(latest, messages, reason="below_threshold")
        cut = _cut(messages, keep, limit)
        if not (older := context.older(messages, cut)):
            return Outcome(latest, messages, reason="not_enough_messages")
        with summary_or_exhausted(latest):
            summary = await (await _summarizer(settings)).asummarize(older)
        await accessor.reading(thread_id).amaterialize(thread_id)
        compaction = Compaction(messages, len(messages) - cut, summary, latest, "manual")
        values = _values(accessor, state.values["messages"], compaction)
        await accessor.areplace(thread_config(thread_id), values, as_node="manual_compaction")
        journal.add_event(emitted_event("compaction", compaction.event()))
        return Outcome(await service.publish(accessor, journal), compaction.messages, compaction)


def _messages_of(
    thread: Thread, accessor: CheckpointStateAccessor, state: StateSnapshot
) -> list[BaseMessage]:
    name = f"Thread {thread.thread_id}"
    if "messages" not in accessor.graph.stream_channels_list:
        raise ImpossibleRequestError(f"{name} cannot be compacted: its state has no `messages`.")
    if state.interrupts or (state.next and thread.record["status"] == "interrupted"):
        raise ConflictError(f"{name} is paused, and compacting would end that. Resume it first.")
    try:
        return convert_to_messages(state.values.get("messages") or [])
    except NOT_A_MESSAGE as error:
        raise ImpossibleRequestError(f"{name} has `messages` that are none: {error}") from None


def _cut(messages: Sequence[BaseMessage], keep: Keep | None, context_tokens: int) -> int:
    if keep is None:
        turn = max((i for i in context.cuts(messages) if is_prompt(messages[i])), default=0)
        return max(turn, context.cut_for_tokens(messages, context_tokens * context.KEPT_SHARE))
    if keep.type == "messages":
        return context.cut_for_count(messages, int(keep.value))
    unit = context_tokens if keep.type == "fraction" else 1
    return context.cut_for_tokens(messages, keep.value * unit)


async def _summarizer(settings: ModelConfig) -> Summarizer:
    require_model(settings)
    # Retry events belong to a run, and here is none.
    retrier = Retrier(settings.retry, provider_of(settings), announce=lambda *_: None)
    model = await asyncio.to_thread(chat_model, settings)
    return Summarizer(model, context_tokens_of(settings), retrier)


def _values(
    accessor: CheckpointStateAccessor, stored: Sequence[Any], compaction: Compaction
) -> dict[str, Any]:
    """The messages that stay keep their form. Among dicts, the marker is a dict too."""
    head = context.head_length(compaction.before)
    marker: Any = compaction.messages[head]
    if not isinstance(stored[-1], BaseMessage):
        marker = {
            "role": "user",
            **marker.model_dump(include={"content", "id", "additional_kwargs"}),
        }
    values: dict[str, Any] = {"messages": [*stored[:head], marker, *stored[-compaction.kept :]]}
    if "summary_text" in accessor.graph.stream_channels_list:
        values["summary_text"] = compaction.summary
    return values
