"""Making a history acceptable to a provider, in the request and not in the state."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage

from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response
from deerflow.turns.messages import unanswered


class ToolCallRepairMiddleware(AgentMiddleware[Any, Any]):
    """Gives every tool call one result, right after it. Providers refuse anything else.

    A result that answers no call is left out, and so is an empty reply.
    """

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        return handler(request.override(messages=repaired(request.messages)))

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        return await handler(request.override(messages=repaired(request.messages)))


def repaired(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    return [*_backwards(messages)][::-1]


def _backwards(messages: Sequence[AnyMessage]) -> Iterator[AnyMessage]:
    """A result goes to the nearest call before it, since some servers use an id again."""
    results: dict[str | None, ToolMessage] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results.setdefault(message.tool_call_id, message)
        elif not isinstance(message, AIMessage):
            yield message
        elif (calls := [*message.tool_calls, *message.invalid_tool_calls]) or message.content:
            for call in reversed(calls):
                if call["id"] is not None:
                    yield results.pop(call["id"]) if call["id"] in results else unanswered(call)
            yield message
