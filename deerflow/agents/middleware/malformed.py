"""Tool calls that must not run, since the model has not written them properly."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.messages.tool import tool_call

from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response
from deerflow.turns import TurnError
from deerflow.turns.messages import marked, marks_of

_CUT_SHORT = "The call did not run: your reply reached its limit before the arguments ended."
_NOT_JSON = "The call did not run: its arguments are no valid JSON object."
_MAX_IN_A_TURN = 3


class MalformedCallMiddleware(AgentMiddleware[Any, Any]):
    """Answers such a call with an error, so that the model can try again, a few times in a turn.

    LangChain would end the turn at arguments that are not JSON, and would complete those that
    were cut short, so that a tool might write half a file.
    """

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        return _checked(request, handler(request))

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        return _checked(request, await handler(request))


def _checked(request: Request, response: Response) -> Response:
    reply, *rest = response.result
    if rest or not isinstance(reply, AIMessage):
        return response
    invalid = [
        tool_call(name=call["name"] or "unknown", args={}, id=call["id"])
        for call in reply.invalid_tool_calls
        if call["id"]
    ]
    refused = [(call, _NOT_JSON) for call in invalid]
    if reply.response_metadata.get("finish_reason") == "length":
        refused += [(call, _CUT_SHORT) for call in reply.tool_calls[-1:]]
    if not refused:
        return response
    if _refused_in_turn(request.messages) >= _MAX_IN_A_TURN:
        message = f"The model keeps writing malformed tool calls. {refused[0][1]}"
        raise TurnError("malformed_tool_call", message)
    errors = [
        ToolMessage(
            text,
            tool_call_id=call["id"],
            name=call["name"],
            status="error",
            additional_kwargs=marked(malformed=True),
        )
        for call, text in refused
    ]
    calls = {"tool_calls": [*reply.tool_calls, *invalid], "invalid_tool_calls": []}
    return replace(response, result=[reply.model_copy(update=calls), *errors])


def _refused_in_turn(messages: Sequence[BaseMessage]) -> int:
    turn = itertools.takewhile(lambda m: not isinstance(m, HumanMessage), reversed(messages))
    return sum(bool(marks_of(message).get("malformed")) for message in turn)
