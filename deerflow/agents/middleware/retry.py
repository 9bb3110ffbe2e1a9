"""Bounded retries of an agent's model calls."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph.message import push_message

from deerflow.agents.finish_reasons import require_no_failure, shortfall
from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response, overheard
from deerflow.agents.retrying import Retrier, require_no_own_retries
from deerflow.config.model import RetryConfig
from deerflow.turns.messages import out_of_tokens


class RetryMiddleware(AgentMiddleware[Any, Any]):
    """Retries rate limits, timeouts, and failures of the server or the connection.

    A reply that ends with an error or a refusal is a failure too. One that ran out of tokens is
    marked as cut off. `provider` is a name for events and errors.
    """

    def __init__(
        self, policy: RetryConfig | None = None, *, provider: str = "the provider"
    ) -> None:
        self.retrier = Retrier(policy or RetryConfig(), provider)

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        streamed = _Streamed()
        watched = streamed.watch(request)
        return self.retrier.call(lambda: _checked(handler(watched)), streamed.retract)

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        streamed = _Streamed()
        watched = streamed.watch(request)

        async def send() -> Response:
            return _checked(await handler(watched))

        return await self.retrier.acall(send, streamed.retract)


def retract(ids: Iterable[str]) -> None:
    """Tell the `messages` stream to drop these replies. The state has never had them."""
    for message_id in ids:
        push_message(RemoveMessage(message_id), state_key=None)


def _checked(response: Response) -> Response:
    return replace(response, result=[*map(_checked_reply, response.result)])


def _checked_reply(reply: BaseMessage) -> BaseMessage:
    if not isinstance(reply, AIMessage):
        return reply
    require_no_failure(reply)
    return out_of_tokens(reply) if shortfall(reply) else reply


class _Streamed(BaseCallbackHandler):
    """Notes the ids under which a model has streamed tokens."""

    run_inline = True

    def __init__(self) -> None:
        self._ids: set[str] = set()

    def watch(self, request: Request) -> Request:
        require_no_own_retries(request.model)
        return overheard(request, self)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        if isinstance(chunk, ChatGenerationChunk) and chunk.message.id:
            self._ids.add(chunk.message.id)

    def retract(self) -> list[str]:
        ids, self._ids = sorted(self._ids), set()
        retract(ids)
        return ids
