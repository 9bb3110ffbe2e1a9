"""Agents of a project's own, with the mailbox's tools."""

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langgraph.graph import START, MessagesState, StateGraph
from mail_graphs import pause

from deerflow.agents.models import chat_model
from deerflow.config.app_config import get_app_config
from deerflow.mailbox.tools import MAILBOX_TOOLS


def in_a_thread(state):
    agent = create_agent(chat_model(get_app_config().model), MAILBOX_TOOLS)
    return {"messages": agent.invoke(state)["messages"]}


@wrap_tool_call
async def hesitate(request, handler):
    result = await handler(request)
    await pause(request.runtime.config, "sent")
    return result


def make_hesitant():
    return create_agent(chat_model(get_app_config().model), MAILBOX_TOOLS, middleware=[hesitate])


blocking = StateGraph(MessagesState).add_node(in_a_thread).add_edge(START, "in_a_thread")
