"""Keeping an agent's messages within its model's context."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.config import get_config
from langgraph.types import Command, Overwrite

from deerflow.agents import context
from deerflow.agents.compaction import Compaction, exhausted, summary_or_exhausted
from deerflow.agents.failures import Failure, classify
from deerflow.agents.finish_reasons import shortfall
from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response
from deerflow.agents.middleware.retry import RetryMiddleware, retract
from deerflow.agents.probing import ais_answering, is_answering
from deerflow.agents.retrying import require_no_own_retries
from deerflow.agents.summarizing import Summarizer
from deerflow.langgraph_private import ContextOverflowError, stored_checkpoint_id
from deerflow.turns import TurnError, emit
from deerflow.turns.messages import is_compaction_marker, marks_of

Result = Response | ExtendedModelResponse[Any]

#: Fewer tokens than these are too many for no model.
_MIN_OVERFLOW_TOKENS = 500
#: A reply that ran out of tokens beyond this share of the context was ended by the context.
_FILLED_SHARE = 0.95


class CompactionMiddleware(AgentMiddleware[Any, Any]):
    """Summarises the older messages near `context_tokens`, and when the provider refuses them.

    The agent's model writes the summary, unless `model` is given, and `retry` says how its
    requests are retried. The compaction is stored with the reply that it made room for. With
    `own_step` it is stored at once, and so outlasts a reply that fails; that takes an agent with
    tools and without `after_model` hooks. Either way no node is added, so no other step costs more.

    A refusal in unknown words may be about the length too. The messages are then compacted on
    trial, and the compaction is stored only if the model answers. So may what looks like an outage
    or a rate limit, if the turn before has failed too, a short request is answered, and the whole
    one then fails again.
    """

    def __init__(
        self,
        context_tokens: int,
        *,
        model: BaseChatModel | None = None,
        retry: RetryMiddleware | None = None,
        own_step: bool = False,
    ) -> None:
        self._context_tokens = context_tokens
        self._model = model
        self._retrier = (retry or RetryMiddleware()).retrier
        self._own_step = own_step

    def wrap_model_call(self, request: Request, handler: Handler) -> Result:
        call = _Call(request, self._context_tokens)
        while not (self._own_step and call.has_compacted):
            if older := call.to_summarize():
                with call.summarizing():
                    call.compact(older, self._summarizer(request).summarize(older))
                continue
            with call.noting_overflow():
                return call.result(call.with_room(handler(call.request)))
            if failure := call.to_probe():
                call.go_on_if(is_answering(request.model))
                with self._retrier.outlasting(failure) as seconds:
                    time.sleep(seconds)
        return call.result(ModelResponse([]), jump_to="model")

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Result:
        call = _Call(request, self._context_tokens)
        while not (self._own_step and call.has_compacted):
            if older := call.to_summarize():
                with call.summarizing():
                    call.compact(older, await self._summarizer(request).asummarize(older))
                continue
            with call.noting_overflow():
                return call.result(call.with_room(await handler(call.request)))
            if failure := call.to_probe():
                call.go_on_if(await ais_answering(request.model))
                with self._retrier.outlasting(failure) as seconds:
                    await asyncio.sleep(seconds)
        return call.result(ModelResponse([]), jump_to="model")

    def _summarizer(self, request: Request) -> Summarizer:
        require_no_own_retries(model := self._model or request.model)
        return Summarizer(model, self._context_tokens, self._retrier)


class _Call:
    """One model call, and the compaction that it has needed so far."""

    def __init__(self, request: Request, context_tokens: int) -> None:
        self.request = request
        self.compaction: Compaction | None = None
        self._limit = context_tokens
        self._stored: Sequence[BaseMessage] = request.state["messages"]
        self._checkpoint_id = stored_checkpoint_id(get_config())
        self._overflow: str | None = None
        #: The error that may have been an overflow. It is the call's, unless compacting helps.
        self._refusal: Exception | None = None
        #: An error that looks like an outage, until a short request has got through.
        self._outage: Exception | None = None
        self._is_answering = False

    @property
    def has_compacted(self) -> bool:
        """Whether there is a compaction that is not on trial."""
        return self.compaction is not None and self._refusal is None

    @property
    def _messages(self) -> Sequence[BaseMessage]:
        return self.compaction.messages if self.compaction else self._stored

    @property
    def _is_fresh(self) -> bool:
        """Whether no message has been added since the last compaction."""
        return 0 < context.first_since_compaction(self._messages) == len(self._messages)

    @property
    def _follows_failure(self) -> bool:
        """Whether this call begins a turn, and the turn before has got no reply."""
        match self._stored:
            case [*_, HumanMessage() | ToolMessage() as before, HumanMessage()]:
                return not is_compaction_marker(before)
        return False

    @property
    def snapshot_id(self) -> str | None:
        """The checkpoint with the messages as they were before this call."""
        if not self._is_fresh:
            return self._checkpoint_id
        marker = self._messages[context.head_length(self._messages)]
        return marks_of(marker).get("snapshot_checkpoint_id") or None

    def to_summarize(self) -> Sequence[BaseMessage]:
        """Return nothing if the model can be called. Raise if it cannot, and nothing would help."""
        messages, limit = self._messages, self._limit
        used = context.tokens_used(messages)
        if self._overflow is None and used < limit * context.FULL_SHARE:
            return ()
        newest = context.cut_for_tokens(messages, 0)
        if (needed := context.estimate(messages[newest:])) > limit:
            cause = f"the newest step alone has about {needed:,} tokens, and {limit:,} fit."
            raise self._refusal or exhausted(cause, self.snapshot_id)
        if not self._is_fresh:
            cut = context.cut_for_tokens(messages, min(used, limit) * context.KEPT_SHARE)
            if older := context.older(messages, cut):
                return older
        if self._overflow is None:
            return ()
        if older := context.older(messages, newest):
            return older
        cause = f"the model refuses even the newest step. {self._overflow}"
        raise self._refusal or exhausted(cause, self.snapshot_id)

    @contextmanager
    def summarizing(self) -> Iterator[None]:
        try:
            with summary_or_exhausted(self.snapshot_id):
                yield
        except TurnError as error:
            raise self._refusal or error from None

    def compact(self, older: Sequence[BaseMessage], summary: str) -> None:
        kept = len(self._messages) - context.head_length(self._messages) - len(older)
        self.compaction = Compaction(
            self._stored,
            kept,
            summary,
            self._checkpoint_id,
            "limit" if self._overflow is None else "overflow",
        )
        self.request = self.request.override(messages=cast(list[AnyMessage], self._messages))
        self._overflow = None

    @contextmanager
    def noting_overflow(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (failure := classify(error)) is None:
                raise
            if failure.code != "OVERFLOW":
                is_long = context.tokens_used(self._stored) >= _MIN_OVERFLOW_TOKENS
                is_stuck = failure.may_hide_overflow and self._follows_failure
                if not (is_long and (failure.may_be_overflow or is_stuck)):
                    raise
                if is_stuck and not self._is_answering:
                    self._outage = error
                    return
                self._refusal = error
            self._overflow = str(error)

    def to_probe(self) -> Failure | None:
        """Return the failure that only a short request can tell from an outage."""
        return classify(self._outage) if self._outage else None

    def go_on_if(self, is_answering: bool) -> None:
        outage, self._outage, self._is_answering = self._outage, None, is_answering
        if outage and not is_answering:
            raise outage

    def with_room(self, response: Response) -> Response:
        """Withdraw a reply that the context has cut off, if compacting would make room for it."""
        reply, messages = next(iter(response.result), None), self._messages
        if not isinstance(reply, AIMessage) or shortfall(reply) != "LENGTH" or self._is_fresh:
            return response
        usage = reply.usage_metadata
        is_full = usage is not None and usage["total_tokens"] >= self._limit * _FILLED_SHARE
        older = context.older(messages, context.cut_for_tokens(messages, 0))
        if not is_full or context.estimate(older) < _MIN_OVERFLOW_TOKENS:
            return response
        if reply.id:
            retract([reply.id])
            emit("model.discard", {"discard": [reply.id]})
        raise ContextOverflowError("The context had no room for the reply.")

    def result(self, response: Response, **more: Any) -> Result:
        if self.compaction is None:
            return response
        emit("compaction", self.compaction.event())
        # An `Overwrite` passes any reducer, and the `messages` stream shows nothing of it.
        messages = Overwrite([*self.compaction.messages, *response.result])
        update = {"messages": messages, "summary_text": self.compaction.summary, **more}
        return ExtendedModelResponse(response, Command(update=update))
