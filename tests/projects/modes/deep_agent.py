"""A deep agent that hands its work to a clerk, who has to ask before sending anything."""

from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.types import interrupt


class ScriptedModel(BaseChatModel):
    """After each prompt, makes its tool calls in turn, and then repeats the last result."""

    calls: list[tuple[str, dict]]

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, *_, **__):
        return self

    def _generate(self, messages, *_, **__):
        prompt = max(i for i, message in enumerate(messages) if isinstance(message, HumanMessage))
        done = (len(messages) - prompt) // 2
        reply = AIMessage(messages[-1].text)
        if done < len(self.calls):
            name, arguments = self.calls[done]
            call = {"name": name, "args": arguments, "id": f"call-{len(messages)}"}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def send() -> str:
    """Send the letter."""
    return f"sent: {interrupt('send it?')}"


def write(path):
    return "write_file", {"file_path": path, "content": f"the text of {path}"}


clerk = {
    "name": "clerk",
    "description": "Writes and sends letters.",
    "system_prompt": "You are a clerk.",
    "model": ScriptedModel(calls=[write("/letter.txt"), ("send", {})]),
    "tools": [send],
}
delegate = "task", {"description": "Send a letter.", "subagent_type": "clerk"}
agent = create_deep_agent(ScriptedModel(calls=[write("/plan.txt"), delegate]), subagents=[clerk])
