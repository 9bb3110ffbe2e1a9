"""A stand-in for a chat model. Replace it with any LangChain chat model."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult


def reply_to(messages: list[BaseMessage]) -> str:
    prompts = [message.text for message in messages if isinstance(message, HumanMessage)]
    if not prompts:
        return "I am a scripted model. Say something, and I will remember it."
    reply = f'I am a scripted model. This is turn {len(prompts)}, and you said "{prompts[-1]}".'
    return reply + (f' You began with "{prompts[0]}".' if len(prompts) > 1 else "")


class ScriptedModel(BaseChatModel):
    """Streams a fixed sentence about the conversation, word by word."""

    seconds_per_word: float = 0.02

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(reply_to(messages)))])

    async def _astream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for word in re.findall(r"\S+\s*", reply_to(messages)):
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
            await asyncio.sleep(self.seconds_per_word)
