"""Bounded retries of an agent's model calls."""

from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import RemoveMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph.message import push_message

from deerflow.agents.middleware.handlers import AsyncHandler, Handler, Request, Response, overheard
from deerflow.agents.retrying import Retrier, require_no_own_retries
from deerflow.config.model import RetryConfig


class RetryMiddleware(AgentMiddleware[Any, Any]):
    """Retries rate limits, timeouts, and failures of the server or the connection.

    `provider` is a name for events and errors.
    """

    def __init__(
        self, policy: RetryConfig | None = None, *, provider: str = "the provider"
    ) -> None:
        self.retrier = Retrier(policy or RetryConfig(), provider)

    def wrap_model_call(self, request: Request, handler: Handler) -> Response:
        streamed = _Streamed()
        watched = streamed.watch(request)
        return self.retrier.call(lambda: handler(watched), streamed.retract)

    async def awrap_model_call(self, request: Request, handler: AsyncHandler) -> Response:
        streamed = _Streamed()
        watched = streamed.watch(request)
        return await self.retrier.acall(lambda: handler(watched), streamed.retract)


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
        """Tell the `messages` stream to drop them. The state has never had them."""
        ids, self._ids = sorted(self._ids), set()
        for message_id in ids:
            push_message(RemoveMessage(message_id), state_key=None)
        return ids
