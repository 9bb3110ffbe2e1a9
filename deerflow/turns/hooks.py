"""Ending a turn honestly: what a stop keeps, what counts as an answer, and where failures go."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langgraph.graph import START
from langgraph.types import StateSnapshot

from deerflow import jsonio
from deerflow.errors import TurnError
from deerflow.persistence.failures import record_failure
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Kind, Node, items_of
from deerflow.persistence.values.templates import render
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor, thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.checkpoint_state.messages import with_plain_messages
from deerflow.runtime.events.translation import Translator
from deerflow.runtime.model import Ending, Run, RunError, error_of
from deerflow.runtime.worker.hooks import RunHooks
from deerflow.runtime.worker.invocation import run_config
from deerflow.turns.approvals import reopened
from deerflow.turns.closing import close_and_add
from deerflow.turns.messages import (
    cut_off_reply,
    is_compaction_marker,
    is_out_of_tokens,
    marked,
    marks_of,
)
from deerflow.turns.reading import CHANNEL, Entry, as_message, items_in
from deerflow.turns.text_protocol import CALL_OPEN


@dataclass(slots=True)
class _Reply:
    #: One object for all tokens of a model's call.
    metadata: Mapping[str, Any]
    id: str | None
    pieces: list[str] = field(default_factory=list)
    #: The chunks with `reasoning_content`, which some providers want back with the reply.
    reasoning: list[AIMessageChunk] = field(default_factory=list)

    def additional_kwargs(self) -> dict[str, Any]:
        if not self.reasoning:
            return {}
        text = "".join(chunk.additional_kwargs["reasoning_content"] for chunk in self.reasoning)
        return {"reasoning_content": text, **marked(**marks_of(self.reasoning[0]))}


class TurnHooks(RunHooks):
    def __init__(self, run: Run, journal: Journal) -> None:
        super().__init__(run, journal)
        #: The latest reply of each task, by its namespace.
        self._replies: dict[str, _Reply] = {}
        self._results: dict[str, ToolMessage] = {}
        self._discarded: set[str] = set()
        self._snapshots: list[str] = []
        self._failure: tuple[str, RunError] | None = None

    def on_start(self, graph: Graph, translator: Translator) -> None:
        if self._keeps_stopped(graph):
            translator.overhear({"messages": self._token, "tools": self._tool})

    def on_event(self, data: Mapping[str, Any]) -> None:
        if isinstance(ids := data.get("discard"), list):
            self._discarded.update(map(str, ids))
        if isinstance(snapshot_id := data.get("snapshot_checkpoint_id"), str):
            self._snapshots.append(snapshot_id)

    async def on_stop(self, ending: Ending, accessor: CheckpointStateAccessor) -> None:
        # A transcript reads the snapshots too, in slices, and also when the graph is broken.
        for snapshot_id in () if ending.rolled_back else self._snapshots:
            await accessor.reading(self.run.thread_id).amaterialize(self.run.thread_id, snapshot_id)
        is_stopped = ending.status in ("interrupted", "timeout") and not ending.rolled_back
        if not (is_stopped and self._keeps_stopped(accessor.graph)):
            return
        state = await accessor.aget(thread_config(self.run.thread_id))
        has_begun = (state.metadata or {}).get("run_id") == self.run.run_id
        asked = run_config(self.run, "" if has_begun else None)
        at = asked["configurable"].get("checkpoint_id")
        config = thread_config(self.run.thread_id, at)
        config["metadata"] = asked["metadata"]
        options, channels = self.run.options, accessor.graph.channels
        given = None if options.command else with_plain_messages(options.input, channels)
        if START in state.next or (given is not None and not has_begun):
            if isinstance(given, dict) and CHANNEL in given:  # the prompt has been acknowledged
                await accessor.amerge(config, {CHANNEL: given[CHANNEL]}, as_node="stop")
        elif state.tasks and not at and (has_begun or self._replies or self._results):
            replies = self._cut_off(state)
            may_ask_again = options.keep_stopped_question and not replies
            if may_ask_again and (state.interrupts or await reopened(accessor, state, self.run)):
                return
            results = self._unstored_results(state)
            await close_and_add(accessor, config, state, replies, as_node="stop", results=results)

    async def before_commit(self, ending: Ending, accessor: CheckpointStateAccessor) -> None:
        self._failure = None
        if ending.outcome == "success" and (lack := self._lack_of_answer(ending, accessor.graph)):
            problem = TurnError("no_final_answer", f"The turn ended with no final answer: {lack}")
            ending.status, ending.error = "error", error_of(problem)
        if ending.error and not (ending.harmless or ending.rolled_back):
            reader = accessor.reading(self.run.thread_id)
            state = await reader.aget(thread_config(self.run.thread_id))
            items = items_in(state.values)
            if items or not accessor.has_graph or CHANNEL in accessor.graph.channels:
                self._failure = _anchor_in(items), ending.error
                self.journal.at_close(self._store_failure)

    def _store_failure(self, transaction: Transaction, thread: ThreadKey) -> None:
        if self._failure:  # unless the run has been rolled back after all
            record_failure(transaction, thread, self._failure[0], self.run.run_id, self._failure[1])

    def _is_set(self, graph: Graph, key: str, default: bool = False) -> bool:
        own = (graph.config or {}).get("configurable", {}).get(key, default)
        return (
            bool(self.run.options.config.configurable.get(key, own)) and CHANNEL in graph.channels
        )

    def _keeps_stopped(self, graph: Graph) -> bool:
        return self._is_set(graph, "keep_stopped_turn", self.run.options.keep_stopped_turn)

    def _token(self, data: tuple[BaseMessage, Mapping[str, Any]]) -> None:
        chunk, metadata = data
        if isinstance(chunk, AIMessageChunk):
            task = metadata.get("langgraph_checkpoint_ns", "")
            reply = self._replies.get(task)
            if reply is None or reply.metadata is not metadata:
                reply = self._replies[task] = _Reply(metadata, chunk.id)
            if text := chunk.content if isinstance(chunk.content, str) else chunk.text:
                reply.id = reply.id if reply.pieces else chunk.id
                reply.pieces.append(text)
            if isinstance(chunk.additional_kwargs.get("reasoning_content"), str):
                reply.reasoning.append(chunk)

    def _tool(self, data: Mapping[str, Any]) -> None:
        """A node that runs several calls stores none of their results until it has them all."""
        if isinstance(result := data.get("output"), ToolMessage):
            self._results[result.tool_call_id] = result

    def _unstored_results(self, state: StateSnapshot) -> dict[str, ToolMessage]:
        """A stored one is that of an earlier call, whose id the model may have used again."""
        stored = {m.id for m in items_in(state.values) if isinstance(m, ToolMessage) and m.id}
        return {call: each for call, each in self._results.items() if each.id not in stored}

    def _cut_off(self, state: StateSnapshot) -> list[BaseMessage]:
        """Return what the unfinished tasks have said, apart from the models that tools call."""
        unfinished = {f"{task.name}:{task.id}" for task in state.tasks if task.name in state.next}
        unfinished -= {f"{task.name}:{task.id}" for task in state.tasks if task.result}
        latest = {
            path[0]: reply
            for task, reply in self._replies.items()
            if (path := task.split("|"))[0] in unfinished
            and not any(part.startswith("tools:") for part in path)
        }
        return [
            cut_off_reply(text, reply.id, **reply.additional_kwargs())
            for reply in latest.values()
            if reply.id not in self._discarded
            and (text := "".join(reply.pieces).partition(CALL_OPEN)[0]).strip()
        ]

    def _lack_of_answer(self, ending: Ending, graph: Graph) -> str | None:
        command = self.run.options.command
        if not self._is_set(graph, "require_final_answer") or (command and command.only_ends):
            return None
        values = (ending.summary and ending.summary.values) or {}
        template, serde = values.get(CHANNEL, [b"[]"]), self.journal.database.serde
        match [part for part in template if part != b""]:
            case [Node() as node] if node.parts[0] == Kind.LIST:
                last = [build(ref, serde) for ref in items_of(node)[-1:]]
            case _:
                last = items_in({CHANNEL: jsonio.loads(render(template, serde))})[-1:]
        return lack_of_answer(as_message(last[0])) if last else "there are no messages"


def lack_of_answer(last: BaseMessage) -> str | None:
    """Return why a turn that ends with this message has no answer, if it has none."""
    if is_compaction_marker(last):
        return "its last message is a compaction marker"
    if isinstance(last, ToolMessage):
        return "its last message is a tool result"
    if not isinstance(last, AIMessage):
        return "there is no reply"
    if last.tool_calls or last.invalid_tool_calls:
        return "its last message has tool calls"
    if is_out_of_tokens(last):
        return "the reply was cut off at the model's limit of tokens"
    return None if last.text.strip() or _has_media(last) else "the reply is empty"


def _has_media(reply: AIMessage) -> bool:
    return any(b["type"] in ("image", "audio", "video", "file") for b in reply.content_blocks)


def _anchor_in(items: list[Any]) -> str:
    """A tool's result may yet be pending, and go with the next input."""
    for index in reversed(range(len(items))):
        if not isinstance(message := as_message(items[index]), ToolMessage):
            return Entry(items[index], message, index).id
    return ""
