"""Projects that a test writes for itself."""

import json
from textwrap import dedent


def graph_source(answer, header=""):
    """Return a module whose `graph` adds the expression `answer` to its list of answers."""
    return dedent(header) + dedent(f"""
        import operator, os, time
        from typing import Annotated, TypedDict
        from langgraph.graph import StateGraph

        class State(TypedDict):
            answers: Annotated[list, operator.add]

        def respond(state):
            return {{"answers": [{answer}]}}

        graph = StateGraph(State).add_node(respond).add_edge("__start__", "respond")
    """)


def write_project(folder, files=None, **keys):
    """Write `files`, and a `langgraph.json` with `keys`. It has the graph `agent`."""
    manifest = {"graphs": {"agent": "./agent.py:graph"}} | keys
    files = {"agent.py": graph_source("'first'"), "langgraph.json": json.dumps(manifest)} | (
        files or {}
    )
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    return folder


def answers(server, thread_id=None):
    run = server.sdk.runs.wait(thread_id, "agent", input={"answers": []}, if_not_exists="create")
    return run["answers"]
