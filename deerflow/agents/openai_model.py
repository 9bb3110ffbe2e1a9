"""The client of an OpenAI-compatible API. Importing it takes about a second.

`ChatOpenAI` keeps to what OpenAI itself sends. This adds what the others send under its protocol.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import urlsplit
from uuid import uuid4

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import UsageMetadata
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI

from deerflow.agents.failures import ResponseError
from deerflow.agents.loops import on_client_loop
from deerflow.agents.masking import masking_keys
from deerflow.turns.messages import marked, marks_of

#: What a provider wants back with its message. `extra_content` holds Gemini's `thought_signature`.
REASONING_KEYS = ("reasoning_content", "reasoning_details", "extra_content")
#: The `extra_content` of each of a message's tool calls, by the call's id.
_CALL_EXTRAS = "tool_call_extra_content"
#: Carries a chunk's `delta` to the `_Reply` that it is part of.
_DELTA = "deerflow_delta"


class MaskingChatOpenAI(ChatOpenAI):
    def _stream(self, *arguments: Any, **options: Any) -> Iterator[ChatGenerationChunk]:
        reply = _Reply(self._host)
        with masking_keys(self), self._raising_listed_errors():
            yield from map(reply.add, super()._stream(*arguments, **options))
        yield from reply.finish()

    async def _astream(self, *arguments: Any, **options: Any) -> AsyncIterator[ChatGenerationChunk]:
        reply = _Reply(self._host)
        with masking_keys(self), self._raising_listed_errors():
            async for chunk in on_client_loop(super()._astream(*arguments, **options)):
                yield reply.add(chunk)
        for chunk in reply.finish():
            yield chunk

    def _convert_chunk_to_generation_chunk(
        self, chunk: dict[str, Any], *arguments: Any, **options: Any
    ) -> ChatGenerationChunk | None:
        choice = (chunk.get("choices") or [{}])[0]
        if usage := chunk.get("usage") or choice.get("usage"):  # Kimi's is in the choice
            chunk = chunk | {"usage": _as_openai_counts(usage)}
        converted = super()._convert_chunk_to_generation_chunk(chunk, *arguments, **options)
        if converted is not None:
            converted.message.additional_kwargs[_DELTA] = choice.get("delta") or {}
        return converted

    def _get_request_payload(self, input_: LanguageModelInput, **options: Any) -> dict[str, Any]:
        payload = super()._get_request_payload(input_, **options)
        messages = self._convert_input(input_).to_messages()
        for message, sent in zip(messages, payload["messages"], strict=True):
            # Another provider would refuse these keys, or the signatures in them.
            if marks_of(message).get("reasoned_at") == self._host:
                _add_reasoning(message, sent)
        replies = [sent for sent in payload["messages"] if sent["role"] == "assistant"]
        if any("reasoning_content" in sent for sent in replies):
            for sent in replies:  # DeepSeek asks for the key even where there was no reasoning
                sent.setdefault("reasoning_content", "")
        return payload

    @property
    def _host(self) -> str:
        return urlsplit(self.openai_api_base or "").netloc

    @contextmanager
    def _raising_listed_errors(self) -> Iterator[None]:
        """The client takes an error in a list for a chunk, and then fails to read it as one."""
        try:
            yield
        except AttributeError as error:
            if not isinstance(error.obj, list):
                raise
            raise ResponseError([item.model_dump() for item in error.obj]) from None


def _add_reasoning(message: BaseMessage, sent: dict[str, Any]) -> None:
    stored = message.additional_kwargs
    sent.update({key: stored[key] for key in REASONING_KEYS if key in stored})
    for call in sent.get("tool_calls") or ():
        if extra := stored.get(_CALL_EXTRAS, {}).get(call["id"]):
            call["extra_content"] = extra


def _as_openai_counts(usage: dict[str, Any]) -> dict[str, Any]:
    """Gemini and xAI count reasoning in the total alone. Kimi and DeepSeek rename cached tokens."""
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    read = dict(usage.get("prompt_tokens_details") or {})
    written = dict(usage.get("completion_tokens_details") or {})
    if cached := usage.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"):
        read["cached_tokens"] = cached
    if prompt and (unlisted := (usage.get("total_tokens") or 0) - prompt - completion) > 0:
        completion += unlisted
        written["reasoning_tokens"] = written.get("reasoning_tokens") or unlisted
    return usage | {
        "completion_tokens": completion,
        "prompt_tokens_details": read,
        "completion_tokens_details": written,
    }


class _Reply:
    """LangChain adds up whatever chunks hold. This leaves in each only what is new."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._counted: dict[str, Any] = {}
        self._has_finished = False
        self._is_marked = False
        self._call_ids: dict[int | None, str] = {}
        #: What is of use only when it is whole, and so waits for the last chunk.
        self._held: dict[str, Any] = {}

    def add(self, chunk: ChatGenerationChunk) -> ChatGenerationChunk:
        message = cast(AIMessageChunk, chunk.message)
        delta = message.additional_kwargs.pop(_DELTA)
        if usage := getattr(message, "usage_metadata", None):
            message.usage_metadata = cast(UsageMetadata, _increase(self._counted, usage))
        if "finish_reason" in (chunk.generation_info or ()):
            if self._has_finished:  # OpenRouter says it again, with the usage
                chunk.generation_info = None
            self._has_finished = True
        if refusal := delta.get("refusal"):
            message.additional_kwargs["refusal"] = refusal
        if reasoning := delta.get("reasoning_content"):
            message.additional_kwargs |= {"reasoning_content": reasoning, **self._mark()}
        for piece in delta.get("reasoning_details") or ():
            _add_detail(self._held.setdefault("reasoning_details", []), piece)
        if extra := delta.get("extra_content"):
            self._held["extra_content"] = extra
        if calls := delta.get("tool_calls"):
            self._add_calls(message, calls)
        return chunk

    def finish(self) -> Iterator[ChatGenerationChunk]:
        if self._held:
            whole = self._held | self._mark()
            yield ChatGenerationChunk(message=AIMessageChunk(content="", additional_kwargs=whole))

    def _add_calls(self, message: AIMessageChunk, calls: list[dict[str, Any]]) -> None:
        for call, piece in zip(calls, message.tool_call_chunks, strict=False):
            index = piece["index"]
            if not piece["id"] and piece["name"] and (index is None or index not in self._call_ids):
                piece["id"] = f"call_{uuid4().hex[:24]}"  # Gemini may send neither id nor index
            if piece["id"]:
                self._call_ids[index] = piece["id"]
            if (extra := call.get("extra_content")) and index in self._call_ids:
                self._held.setdefault(_CALL_EXTRAS, {})[self._call_ids[index]] = extra

    def _mark(self) -> dict[str, Any]:
        was_marked, self._is_marked = self._is_marked, True
        return {} if was_marked else marked(reasoned_at=self._host)


def _increase(counted: dict[str, Any], counts: Mapping[str, Any]) -> dict[str, Any]:
    """Return by how much the running totals `counts` exceed `counted`, and update that."""
    increase: dict[str, Any] = {}
    for key, count in counts.items():
        if isinstance(count, Mapping):
            increase[key] = _increase(counted.setdefault(key, {}), count)
        else:
            before = counted.get(key, 0)
            counted[key] = count or before
            increase[key] = counted[key] - before
    return increase


def _add_detail(details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
    """OpenRouter streams a block of reasoning in pieces, and its signature is for the whole."""
    last = details[-1] if details else None
    is_same = last and all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if last is None or not is_same or "data" in piece or last.get("signature"):
        details.append(dict(piece))
        return
    for key, value in piece.items():
        if value:
            last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
