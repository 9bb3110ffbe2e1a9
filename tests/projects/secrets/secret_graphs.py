"""Each part writes the settings that it gets to the file `seen`, and nowhere else."""

import json
import os
import signal
from pathlib import Path

from langchain_core.language_models import FakeListChatModel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph_sdk import Auth
from pydantic import BaseModel

KEYS = ("apiKeys", "github_token", "mcp_config", "passphrase", "tone")
FOLDER = Path(os.environ["SEEN_IN"])
auth = Auth()


def note(who, settings):
    settings = {key: value for key, value in (settings or {}).items() if key in KEYS}
    if who in ("node", "context"):
        print(who, settings, flush=True)
    with (FOLDER / "seen").open("a") as file:
        file.write(json.dumps([who, settings]) + "\n")


@auth.authenticate
def authenticate():
    return "ada"


@auth.on
async def anything(ctx, value):
    if ctx.action == "create_run" or (ctx.resource, ctx.action) == ("assistants", "update"):
        note("handler", value.get("kwargs", value)["context"])


def answer(state, config, runtime):
    if state["messages"][-1].text == "crash" and not (FOLDER / "crashed").exists():
        (FOLDER / "crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    note("node", config["configurable"])
    note("context", runtime.context)
    return {"messages": [FakeListChatModel(responses=["ok"]).invoke("hi")]}


def around(node, **options):
    return StateGraph(MessagesState, **options).add_node("step", node).add_edge(START, "step")


def make_agent(config):
    note("factory" if "run_id" in config["configurable"] else "read", config["configurable"])
    return around(around(answer).compile()).compile()


class Typed(BaseModel):
    passphrase: str
    tone: str


def route(state, runtime):
    note("edge", dict(runtime.context))
    return END


typed = around(lambda _: {}, context_schema=Typed).add_conditional_edges("step", route).compile()
