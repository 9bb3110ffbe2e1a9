"""A graph whose model reasons, in the forms of three providers, and never gets to an answer."""

import asyncio

from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph


class Thinker(FakeListChatModel):
    async def _astream(self, *_, **__):
        for chunk in [
            AIMessageChunk([{"type": "thinking", "thinking": "One "}]),
            AIMessageChunk([{"type": "reasoning", "summary": [{"text": "two "}]}]),
            AIMessageChunk("", additional_kwargs={"reasoning_content": "three"}),
        ]:
            yield ChatGenerationChunk(message=chunk)
        await asyncio.Event().wait()


async def think(state):
    return {"messages": [await Thinker(responses=[]).ainvoke(state["messages"])]}


graph = StateGraph(MessagesState).add_node(think).add_edge(START, "think").compile()
