"""The chat as a subgraph node, and as a `create_agent`. The peers are not given these."""

from typing import Any

import corpus
from graphs import Chat, chat, single_node
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class ReplyModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "reply-model"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        reply = AIMessage(corpus.reply(messages[-1].text, len(messages)))
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return self._generate(messages)


subgraph = single_node(Chat, chat)
agent = create_agent(ReplyModel())
