"""The callback that sees each model call begin and end."""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from deerflow.persistence.columns import now
from deerflow.persistence.usage import Counts
from deerflow.runtime.usage.replies import BROKEN_OFF, counts_in, counts_of, name_of


@dataclass(slots=True)
class _Call:
    #: The model that was asked for, and the name of its class.
    model: object
    kind: object
    #: The call of another class that was under way, in the same context, when this one began.
    outer: "_Call | None"
    began: datetime = field(default_factory=now)
    inner: list["_Call"] = field(default_factory=list)
    #: None until it has ended.
    counts: Counts | None = None
    #: Whether it has outlasted its run, and is recorded as broken off.
    is_written_off: bool = False
    #: The input tokens on the last chunk that had usage.
    streamed_input: int = 0
    #: The latest usage of a stream that has running totals, which LangChain wrongly adds up.
    running_total: Mapping[str, Any] | None = None
    #: The tokens that its reply claims, with that mistake.
    claimed_tokens: int = 0

    def note_chunk(self, usage: Mapping[str, Any]) -> None:
        """Increments have the prompt once. Running totals have it on one chunk after another."""
        before, self.streamed_input = self.streamed_input, usage.get("input_tokens", 0)
        if self.streamed_input and (self.running_total or self.streamed_input == before):
            self.running_total = usage

    def only_passes_on(self, counts: Counts) -> bool:
        """Whether its model only wraps others, whose calls are counted themselves."""
        made = [call.counts.total_tokens for call in self.inner if call.counts]
        if counts.failed_calls and len(made) < len(self.inner):  # its reader has left
            return True
        claimed = [call.claimed_tokens for call in self.inner]
        passed_on = 0, sum(made), sum(claimed), *made, *claimed
        return bool(self.inner) and counts.total_tokens in passed_on


#: LangChain adds it to every call in this context, also to one that has callbacks of its own.
current_meter: ContextVar["Meter | None"] = ContextVar("current_meter", default=None)
register_configure_hook(current_meter, inheritable=True)

_latest_call: ContextVar[_Call | None] = ContextVar("latest_call", default=None)


class Meter(BaseCallbackHandler):
    """It is called on any thread. It hears the chunks of a stream, but makes no model stream."""

    run_inline = True
    ignore_llm = False  # LangChain asks at each token, and this is quicker than its property
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, record: Callable[[datetime, str, Counts], None]) -> None:
        """`record` gets the time at which a call began, its model and its counts."""
        self._record = record
        self._open: dict[UUID, _Call] = {}
        self._ending = threading.Lock()

    def on_chat_model_start(self, serialized: Any, messages: Any, **call: Any) -> None:
        self._start(serialized, call)

    def on_llm_start(self, serialized: Any, prompts: Any, **call: Any) -> None:
        self._start(serialized, call)

    def on_llm_new_token(
        self,
        token: Any,
        *,
        chunk: Any = None,
        run_id: UUID,
        parent_run_id: UUID | None = None,  # named, since that is quicker than to collect them
        tags: list[str] | None = None,
        **_: Any,
    ) -> None:
        try:
            usage = chunk.message.usage_metadata
        except AttributeError:  # it is no part of a chat model's reply
            return
        if usage and (call := self._open.get(run_id)):
            call.note_chunk(usage)

    def on_llm_end(self, response: LLMResult, **call: Any) -> None:
        self._end(call["run_id"], response, None)

    def on_llm_error(self, error: BaseException, **call: Any) -> None:
        self._end(call["run_id"], call.get("response"), error)

    def write_off(self) -> None:
        """Record the calls under way as broken off. One that still ends is corrected then."""
        with self._ending:
            for call in self._open.copy().values():
                if not (call.inner or call.is_written_off):
                    call.is_written_off = True
                    self._record(call.began, name_of(call.model), BROKEN_OFF)

    def _start(self, serialized: Any, about: dict[str, Any]) -> None:
        if current_meter.get() not in (self, None):  # a run that this one has started counts it
            return
        parameters = about.get("invocation_params") or {}
        model = (about.get("metadata") or {}).get("ls_model_name") or parameters.get("model")
        kind, outer = (serialized or {}).get("id"), _latest_call.get()
        while outer and (outer.counts is not None or outer.kind == kind):
            outer = outer.outer
        call = self._open[about["run_id"]] = _Call(model or parameters.get("_type"), kind, outer)
        if outer:
            outer.inner.append(call)
        _latest_call.set(call)

    def _end(self, run_id: UUID, reply: LLMResult | None, error: BaseException | None) -> None:
        with self._ending:
            call = self._open.pop(run_id, None)
        if call is None:
            return
        counts = counts_of(reply, error)
        call.claimed_tokens = counts.total_tokens
        if call.running_total:
            counts = counts_in(call.running_total)._replace(failed_calls=int(error is not None))
        call.counts = counts
        if call.is_written_off:
            if counts == BROKEN_OFF:
                return
            self._record(call.began, name_of(call.model), Counts(*(-n for n in BROKEN_OFF)))
        if counts.calls and not call.only_passes_on(counts):
            self._record(call.began, name_of(call.model, reply), counts)
