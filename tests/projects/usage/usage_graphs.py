"""`caller` calls the model in the way that the first word of its prompt names."""

import asyncio
import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import RetryPolicy
from langgraph_sdk import get_client
from pydantic import BaseModel

CACHE = InMemoryCache()


class Answer(BaseModel):
    word: str


def model(name="scripted", **settings):
    url = os.environ["DEERFLOW_MODEL_BASE_URL"]
    close = {"Connection": "close"}  # a pooled connection would belong to one isolated loop
    settings = {"stream_usage": True, "max_retries": 0, "default_headers": close} | settings
    return ChatOpenAI(model=name, base_url=url, api_key="none", **settings)


class Wrapper(BaseChatModel):
    @property
    def _llm_type(self):
        return "openai-chat"

    def _generate(self, messages, *_, **__):
        return ChatResult(generations=[ChatGeneration(message=model().invoke(messages))])


def one_node(node, **options):
    return StateGraph(MessagesState).add_node("node", node, **options).add_edge(START, "node")


async def asks(state):
    return {"messages": [await model().ainvoke(state["messages"][-1].text)]}


inner = one_node(asks).compile()
retried = one_node(asks, retry_policy=RetryPolicy(0.01, jitter=False, retry_on=Exception)).compile()


@tool
def lookup(text: str) -> str:
    """Ask the model."""
    return model().invoke(text).text


async def call(state, config):
    text = state["messages"][-1].text
    match text.split()[0]:
        case "subgraph":
            await inner.ainvoke(state)
        case "retried":
            await retried.ainvoke(state)
        case "tool" | "sync":
            await lookup.ainvoke({"text": text})
        case "thread":  # which has the config, and none of the context
            with ThreadPoolExecutor(1) as pool:
                work = pool.submit(contextvars.Context().run, model().invoke, text, config)
                await asyncio.wrap_future(work)
        case "structured":
            with suppress(Exception):
                await model().with_structured_output(Answer).ainvoke(text)
        case "nostream":
            await model().ainvoke(text, {"tags": ["nostream"]})
        case "callbacks":
            await model().ainvoke(text, {"callbacks": [BaseCallbackHandler()]})
        case "astream":
            async for _ in model().astream(text):
                pass
        case "wrapped":
            await Wrapper().ainvoke(text)
        case "batch":
            await model().abatch([text, text])
        case "cached":
            for _ in range(3):
                await model(cache=CACHE).ainvoke(text)
        case "silent":
            await model(stream_usage=False, streaming=True).ainvoke(text)
        case "named":
            for name in text.split()[2:]:
                await model(name).ainvoke(text)
        case "twice":
            await asks(state)
            return await asks(state)
        case "child":
            given = {"messages": [text.replace("child", "plain")]}
            await get_client().runs.wait(None, "caller", input=given)
        case _:
            return await asks(state)
    return {}


async def route(state):
    await asks(state)
    return END


caller = one_node(call).compile()
routed = one_node(lambda state: {}).add_conditional_edges("node", route).compile()
