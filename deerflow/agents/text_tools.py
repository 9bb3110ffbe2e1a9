"""Tool calling for a model that has none."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    merge_message_runs,
)
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool

from deerflow.agents.retrying import own_retries
from deerflow.agents.wrapping import StreamingWrapper
from deerflow.turns.text_protocol import (
    CALL_OPEN,
    RESULT_OPEN,
    format_call,
    format_result,
    split_broken_calls,
    split_calls,
)

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write this and stop:
{example}

Its result comes in the next message, after {result}. When you need no tool, just answer."""
#: The arguments of a call that cannot be read. LangChain makes an invalid call of it.
_NO_JSON = "malformed"
#: Where a client may find calls in `additional_kwargs`. The rest, such as reasoning, goes back.
_NATIVE_CALLS = ("function_call", "tool_calls")


class TextToolsModel(StreamingWrapper):
    """Wraps `model`, which then reads and writes calls and results as plain text.

    Its callers see ordinary tool calls, so a thread can change between the protocols.
    """

    @property
    def max_retries(self) -> int:
        return own_retries(self.model)

    @property
    def _llm_type(self) -> str:
        return "text-tools"

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | None = None, **settings: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice not in (None, "auto"):
            raise ValueError("The text protocol cannot force a model to call a tool")
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **settings)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = _Reply(more.get("tools") or ())
        for chunk in self.model.stream(**_request(messages, stop, **more)):
            yield reply.add(chunk)
        yield reply.finish()

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        reply = _Reply(more.get("tools") or ())
        async for chunk in self.model.astream(**_request(messages, stop, **more)):
            yield reply.add(chunk)
        yield reply.finish()


def _request(
    messages: list[BaseMessage], stop: Any, tools: Sequence[Any] = (), **settings: Any
) -> dict[str, Any]:
    plain = [_as_text(message) for message in messages]
    if tools:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=format_call("tool_name", {"argument": "value"}),
            result=RESULT_OPEN,
        )
        plain.insert(int(isinstance(plain[0], SystemMessage)), SystemMessage(instructions))
        stop = [*(stop or ()), RESULT_OPEN]  # or a model may go on to make the result up
    # Many chat templates insist that roles alternate. Without callbacks, no client sees the tags.
    merged = merge_message_runs(plain, chunk_separator="\n\n")
    return {"input": merged, "config": {"callbacks": []}, "stop": stop, **settings}


def _as_text(message: BaseMessage) -> BaseMessage:
    if isinstance(message, ToolMessage):
        return HumanMessage(format_result(message.text))
    if isinstance(message, AIMessage):
        calls = [format_call(call["name"], call["args"]) for call in message.tool_calls]
        kept = {k: v for k, v in message.additional_kwargs.items() if k not in _NATIVE_CALLS}
        return AIMessage("\n".join(filter(None, [message.text, *calls])), additional_kwargs=kept)
    return HumanMessage(message.content) if isinstance(message, HumanMessage) else message


class _Reply:
    """Passes prose on as it comes, and holds back all from where a call may begin."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self._tools = {tool["function"]["name"] for tool in tools}
        self._text = ""
        self._sent = 0

    def add(self, chunk: AIMessage) -> ChatGenerationChunk:
        self._text = (self._text + chunk.text).lstrip()
        unsent = self._text[self._sent :]
        prose = _before_call(unsent).rstrip() if self._tools else unsent
        self._sent += len(prose)
        piece = AIMessageChunk(
            content=prose,
            additional_kwargs=chunk.additional_kwargs,
            usage_metadata=chunk.usage_metadata,
            response_metadata=chunk.response_metadata,
        )
        return ChatGenerationChunk(message=piece)

    def finish(self) -> ChatGenerationChunk:
        prose, calls = split_calls(self._text) if self._tools else (self._text, [])
        prose, broken = split_broken_calls(prose, self._tools)
        written = [(call.name, json.dumps(call.args, ensure_ascii=False)) for call in calls]
        written += [(name, _NO_JSON) for name in broken]
        chunks = [
            tool_call_chunk(name=name, args=args, id=f"call_{uuid.uuid4().hex[:24]}", index=index)
            for index, (name, args) in enumerate(written)
        ]
        rest = AIMessageChunk(
            content=prose[self._sent :], tool_call_chunks=chunks, chunk_position="last"
        )
        return ChatGenerationChunk(message=rest)


def _before_call(text: str) -> str:
    before, opening, _ = text.partition(CALL_OPEN)
    start = before.rfind("<")
    may_open = not opening and start >= 0 and CALL_OPEN.startswith(before[start:])
    return before[:start] if may_open else before
