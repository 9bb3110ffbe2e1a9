"""Tool calls that must not run, since the model has not written them properly."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    ToolMessage,
)
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.messages.tool import tool_call

from deerflow.agents.finish_reasons import shortfall
from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response, overheard
from deerflow.turns import TurnError
from deerflow.turns.messages import marked, marks_of

_CUT_SHORT = "The call did not run: your reply reached its limit before the arguments ended."
_NOT_JSON = "The call did not run: its arguments are no valid JSON object."
_MAX_IN_A_TURN = 3


class MalformedCallMiddleware(AgentMiddleware[Any, Any]):
    """Answers such a call with an error, so that the model can try again, a few times in a turn.

    LangChain would end the turn at arguments that are not JSON. Of streamed ones it keeps as much
    as makes sense, up to a cut or a stray quote, so that a tool might write half a file.
    """

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        written = _Written()
        return _checked(request, handler(overheard(request, written)), written)

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        written = _Written()
        return _checked(request, await handler(overheard(request, written)), written)


class _Written(BaseCallbackHandler):
    """Keeps the calls of the model's latest attempt as they were streamed."""

    run_inline = True

    def __init__(self) -> None:
        self._chunks: list[AIMessageChunk] = []

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self._chunks = []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        message = getattr(chunk, "message", None)
        if isinstance(message, AIMessageChunk) and message.tool_call_chunks:
            self._chunks.append(message)

    def malformed_ids(self) -> set[str | None]:
        calls = add_ai_message_chunks(*self._chunks).tool_call_chunks if self._chunks else ()
        return {call["id"] for call in calls if not _is_json(call["args"] or "{}")}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _checked(request: Request, response: Response, written: _Written) -> Response:
    reply, *rest = response.result
    if rest or not isinstance(reply, AIMessage):
        return response
    invalid = [
        tool_call(name=call["name"] or "unknown", args={}, id=call["id"])
        for call in reply.invalid_tool_calls
        if call["id"]
    ]
    malformed, problem = written.malformed_ids(), _NOT_JSON
    refused = [*(call for call in reply.tool_calls if call["id"] in malformed), *invalid]
    if shortfall(reply):
        refused, problem = refused or reply.tool_calls[-1:], _CUT_SHORT
    if not refused:
        return response
    if _refused_in_turn(request.messages) >= _MAX_IN_A_TURN:
        message = f"The model keeps writing malformed tool calls. {problem}"
        raise TurnError("malformed_tool_call", message)
    errors = [
        ToolMessage(
            problem,
            tool_call_id=call["id"],
            name=call["name"],
            status="error",
            additional_kwargs=marked(malformed=True),
        )
        for call in refused
    ]
    calls = {"tool_calls": [*reply.tool_calls, *invalid], "invalid_tool_calls": []}
    return replace(response, result=[reply.model_copy(update=calls), *errors])


def _refused_in_turn(messages: Sequence[BaseMessage]) -> int:
    turn = itertools.takewhile(lambda m: not isinstance(m, HumanMessage), reversed(messages))
    return sum(bool(marks_of(message).get("malformed")) for message in turn)
