"""From a `RunAgentInput` and the thread as it is, to the options of a run."""

from copy import deepcopy
from typing import Any

from ag_ui.core import RunAgentInput
from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.types import Overwrite

from deerflow.errors import InvalidInputError
from deerflow.langgraph_private import holds_messages
from deerflow.persistence.thread_meta.base import ROOT_KEY
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs.inspection import Interface
from deerflow.runtime.options import Fields, GraphConfig, RunCommand
from deerflow.runtime.worker.resent import input_keys
from deerflow.turns.closing import appends, missing_results
from deerflow.turns.prompting import plan_fork, unstored_results
from deerflow.turns.reading import CHANNEL, items_in

from . import state
from .history import Change, change_in, paired, with_results
from .interrupts import command_for, interrupts_in, with_parsed_answer
from .messages import plain
from .view import View


class Properties(Fields):
    """The keys of `forwardedProps` that are for the server."""

    command: RunCommand | None = None
    config: GraphConfig = GraphConfig()


class Planner:
    def __init__(
        self, body: RunAgentInput, view: View, graph: Graph | None, interface: Interface | None
    ) -> None:
        """`graph` is None if it cannot be built outside a run."""
        self._body, self._view, self._graph = body, view, graph
        self._is_chat = bool(
            interface and interface.is_chat and graph and CHANNEL in graph.channels
        )
        has_keys = graph and hasattr(graph, "builder") and ROOT_KEY not in graph.channels
        self._keys = set(input_keys(graph)) if has_keys else None
        # Nothing would turn dicts into the objects that such a graph says it takes.
        types = ((interface and interface.input_schema) or {}).get("$defs", {})
        self._takes_objects = bool(
            graph
            and not holds_messages(graph.channels.get(CHANNEL))
            and {"BaseMessage", "HumanMessage"} & types.keys()
        )

    async def options(self, properties: Properties) -> dict[str, Any] | None:
        """Return None if the request leaves the thread as it is."""
        body, view = self._body, self._view
        change = change_in(body.messages, view.entries)
        has_prompt = any(isinstance(message, HumanMessage) for message in change.added)
        is_declined = all(entry.status == "cancelled" for entry in body.resume or ())
        command = properties.command
        if body.resume and not (is_declined and has_prompt):
            waiting = {each.id for each in interrupts_in(view, {})}
            waiting |= {each.id for each in view.answerable}
            if is_declined and waiting.isdisjoint(entry.interrupt_id for entry in body.resume):
                return None  # so a client gets rid of a question that has been answered elsewhere
            options = self._resuming(command_for(body.resume, view), change)
        elif command and not command.is_empty:
            options = self._resuming(with_parsed_answer(command), change)
        elif view.interrupts and not self._moves_on(change):
            return None
        else:
            options = await self._starting(change)
        config = properties.config.plain()
        if body.tools or body.context:
            # CopilotKit's middleware looks here in a subagent, whose state lacks them.
            described = {"copilotkit": state.front_end(body)["copilotkit"]}
            config["configurable"] = config.get("configurable", {}) | described
        return options | {"config": config}

    def _moves_on(self, change: Change) -> bool:
        """Whether the history is more than the one with which the thread has paused."""
        is_new = any(isinstance(each, BaseMessage) for each in change.added)
        return is_new or change.added not in ([], self._view.entries[change.fork_at :])

    def _resuming(self, command: RunCommand, change: Change) -> dict[str, Any]:
        if command.is_empty or command.only_ends:
            return {"command": command}
        given = self._state() if self._keys is not None else {}
        # Nothing may come between a call that waits and its result.
        waits = missing_results([entry.item for entry in self._view.entries])
        may_add = self._is_chat and change.fork_at is None and not waits
        if may_add and (added := paired(self._view.entries, change.added)):
            given[CHANNEL] = self._addition(self._in_form(added, change))
        return {"command": command, "input": given or None, "strict_resume": True}

    async def _starting(self, change: Change) -> dict[str, Any]:
        body, view = self._body, self._view
        if self._graph and self._keys is None:
            return {"input": self._whole_input()}
        given = state.forwarded(body) | state.front_end(body)
        given.pop(CHANNEL, None)
        if self._keys is not None:
            given = {key: value for key, value in given.items() if key in self._keys}
        given |= self._state()
        if self._graph and not self._is_chat:
            return {"input": given}
        added = self._in_form(paired(view.entries[: change.fork_at], change.added), change)
        if view.reader and change.fork_at is not None:
            old, *later = view.entries[change.fork_at :]
            plan = await plan_fork(
                view.reader, self._graph, old, added, later={entry.id for entry in later}
            )
            given = plan.others | given | {CHANNEL: plan.write}
            return {"input": given, "checkpoint_id": plan.checkpoint_id}
        if change.late:
            items = [*with_results(deepcopy(items_in(view.values)), change.late), *added]
            return {"input": given | {CHANNEL: items if self._replaces() else Overwrite(items)}}
        if view.reader and not self._replaces():
            added[:0] = await unstored_results(view.reader)
        return {"input": given | {CHANNEL: self._addition(added)}}

    def _whole_input(self) -> Any:
        """A graph without keys has no reducers either, and so gets all that the client has."""
        body = self._body
        if not body.messages:
            return {} if body.state is None else body.state
        history = [
            plain(m) for m in change_in(body.messages, []).added if isinstance(m, BaseMessage)
        ]
        return self._shared() | {CHANNEL: history}

    def _shared(self) -> dict[str, Any]:
        given = state.shared(self._body.state) or {}
        if not isinstance(given, dict):
            raise InvalidInputError("state: must be an object with keys of the graph's state")
        return given

    def _state(self) -> dict[str, Any]:
        if self._graph is None:
            return self._shared()
        return state.changed(self._graph, self._shared(), self._view.values)

    def _replaces(self) -> bool:
        return self._graph is not None and not appends(self._graph)

    def _addition(self, added: list[Any]) -> list[Any]:
        kept = items_in(self._view.values) if self._replaces() else []
        return [*deepcopy(kept), *added]

    def _in_form(self, items: list[Any], change: Change) -> list[Any]:
        """The graph, and an authorization handler, get a client's messages as from an SDK."""
        # A list that is written anew may pass its reducer by, and must be in the stored form.
        is_rewritten = change.late or change.fork_at is not None
        has_objects = any(isinstance(entry.item, BaseMessage) for entry in self._view.entries)
        if self._takes_objects or (is_rewritten and has_objects):
            return items
        sent = set(map(id, change.added))
        return [plain(item) if id(item) in sent else item for item in items]
