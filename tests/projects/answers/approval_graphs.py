"""Agents whose model calls `pay` and `b`, which need approval, and `free`, which does not."""

from answer_graphs import act
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph

NAMES = ["pay", "b", "free"]


class Replying(AgentMiddleware):
    async def awrap_model_call(self, request, handler):
        if request.messages[-1].type == "human":
            return AIMessage(
                "", tool_calls=[{"name": n, "args": {"to": n}, "id": n} for n in NAMES]
            )
        await act("tell")
        return AIMessage("Finished")


class Checking(AgentMiddleware):
    """A step between the question and the calls, as `TodoListMiddleware` adds one."""

    async def aafter_model(self, state, runtime):
        await act("check")


def tool(name):
    async def call(to: str) -> str:
        await act(name, to)
        return f"Done for {to}"

    return StructuredTool.from_function(coroutine=call, name=name, description=name)


def agent(*more, **options):
    asking = HumanInTheLoopMiddleware({"pay": True, "b": True}, **options)
    unused = FakeListChatModel(responses=[])
    return create_agent(unused, [*map(tool, NAMES)], middleware=[Replying(), *more, asking])


def inside(graph):
    return StateGraph(MessagesState).add_node("helper", graph).add_edge(START, "helper").compile()


batched = agent()
checked = agent(Checking())
nested_batched = inside(checked)


def nested_per_call():
    return inside(agent(interrupt_mode="per_call"))
