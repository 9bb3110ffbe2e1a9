"""The least that a LangGraph server can do: take a request, run the graph, and answer.

It stores nothing, checks nothing, and serializes only what it sends. What it takes is therefore
LangGraph's time, the graph's, and that of HTTP.
"""

import gc
import importlib
import json
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import orjson
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple


class LatestOnly(BaseCheckpointSaver[int]):
    """Keeps the very objects of each thread's latest checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[str, CheckpointTuple] = {}

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        at = config["configurable"]
        return None if at.get("checkpoint_ns") else self._latest.get(at["thread_id"])

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        at = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
        stored: RunnableConfig = {"configurable": at | {"checkpoint_id": checkpoint["id"]}}
        if not at["checkpoint_ns"]:
            self._latest[at["thread_id"]] = CheckpointTuple(stored, checkpoint, metadata, None, [])
        return stored

    async def aput_writes(
        self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = ""
    ) -> None:
        pass


def _load_graphs() -> dict[str, Any]:
    graphs, saver = {}, LatestOnly()
    for file in Path(__file__).parent.glob("*.json"):
        for name, target in json.loads(file.read_text())["graphs"].items():
            module, attribute = target.removeprefix("./").split(".py:")
            graph = getattr(importlib.import_module(module), attribute)
            if not callable(graph):  # it calls no factory
                graphs[name] = graph.copy({"checkpointer": saver})
    return graphs


_GRAPHS = _load_graphs()
gc.collect()
gc.freeze()


async def app(
    scope: dict[str, Any],
    receive: Callable[[], Awaitable[dict[str, Any]]],
    send: Callable[[dict[str, Any]], Awaitable[None]],
) -> None:
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body", False)
    await send({"type": "http.response.start", "status": 200})
    answer = b"{}"
    match scope["path"].split("/")[1:]:
        case ["threads", thread_id, "runs", kind]:
            run = orjson.loads(body)
            graph = _GRAPHS[run["assistant_id"]]
            config = {"configurable": {"thread_id": thread_id}, "run_id": uuid.uuid4()}
            if kind == "wait":
                answer = orjson.dumps(await graph.ainvoke(run["input"], config), vars)
            else:
                answer, mode = b"", run["stream_mode"][0].removesuffix("-tuple")
                async for data in graph.astream(run["input"], config, stream_mode=mode):
                    frame = b"event: %b\ndata: %b\n\n" % (mode.encode(), orjson.dumps(data, vars))
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
    await send({"type": "http.response.body", "body": answer})
