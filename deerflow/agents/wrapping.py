"""What the models that wrap another have in common."""

from typing import Any

from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult


class StreamingWrapper(BaseChatModel):
    """Traces show it as `model`, and it makes even a whole reply from its own stream."""

    model: BaseChatModel

    def _get_ls_params(self, stop: list[str] | None = None, **more: Any) -> LangSmithParams:
        return self.model._get_ls_params(stop, **more)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, **more))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, **more))
