"""Making a history acceptable to a provider, in the request and not in the state."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, SystemMessage, ToolMessage

from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response
from deerflow.turns.messages import unanswered

#: What stands in for a role that has said nothing. Mistral refuses an empty message.
_NO_REPLY = "(No reply yet.)"
_NO_PROMPT = "(Go on.)"


class ToolCallRepairMiddleware(AgentMiddleware[Any, Any]):
    """Gives every tool call one result, right after it. Providers refuse anything else.

    A result that answers no call is left out, and so is an empty reply. The user and the assistant
    then take turns, as Mistral and many chat templates demand.
    """

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        return handler(request.override(messages=repaired(request.messages)))

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        return await handler(request.override(messages=repaired(request.messages)))


def repaired(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    ordered: list[AnyMessage] = []
    last: AnyMessage | None = None
    for message in reversed([*_backwards(messages)]):
        if isinstance(message, HumanMessage):
            if isinstance(last, HumanMessage) and last is ordered[-1] and last.name == message.name:
                message = _joined(ordered.pop(), message)
            elif isinstance(last, HumanMessage | ToolMessage):
                ordered.append(AIMessage(_NO_REPLY))
        elif isinstance(message, AIMessage) and isinstance(last, AIMessage | None):
            ordered.append(HumanMessage(_NO_PROMPT))
        ordered.append(message)
        last = last if isinstance(message, SystemMessage) else message
    return ordered


def _joined(first: AnyMessage, second: AnyMessage) -> AnyMessage:
    if isinstance(first.content, str) and isinstance(second.content, str):
        return second.model_copy(update={"content": f"{first.content}\n\n{second.content}"})
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else part
        for content in (first.content, second.content)
        for part in ([content] if isinstance(content, str) else content)
        if part
    ]
    return second.model_copy(update={"content": parts})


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
