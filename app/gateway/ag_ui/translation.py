"""From the events in a run's log to AG-UI's, in an order that its clients accept."""

from collections.abc import Mapping
from typing import Any

from ag_ui import core
from langchain_core.messages import ToolMessage

from deerflow.runtime.events import names, outline
from deerflow.runtime.model import RunError
from deerflow.runtime.worker.resent import as_json

from .interrupts import interrupts_in
from .messages import as_text, result_id
from .page import Page
from .replies import Events, ReplyStream
from .state import shared
from .steps import StepStream
from .view import View

#: What a run has to stream for a `Translator`.
STREAM_OPTIONS = {"stream_mode": ["outline", "lifecycle", "custom"], "stream_subgraphs": True}


class Translator:
    def __init__(self, body: core.RunAgentInput) -> None:
        self._body = body
        self._ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
        self._page = Page(body.messages)
        self._replies = ReplyStream(self._page)
        self._steps = StepStream()
        #: The shared state as the client has it, if that is known.
        self._state: dict[str, Any] | None = None

    def start(self) -> Events:
        yield core.RunStartedEvent(
            protocol_version=core.PROTOCOL_VERSION,
            parent_run_id=self._body.parent_run_id,
            **self._ids,
        )

    def translate(self, name: str, data: Any) -> Events:
        mode, *path = name.split("|")
        subagent_id = self._steps.subagent_at(namespace := tuple(path))
        if path and not subagent_id and mode in (outline.MESSAGES, outline.RESULTS):
            message_id = data["id"] or result_id(data["tool_call_id"])
            self._page.hold(message_id, path[0].rpartition(":")[2])
        match mode:
            case outline.MESSAGES:
                yield from self._replies.add(data, subagent_id)
            case outline.RESULTS:
                result = ToolMessage(
                    data["content"], id=data["id"], tool_call_id=data["tool_call_id"]
                )
                yield from self._replies.result(result, subagent_id)
            case outline.TASKS:
                if data.get("failed") is False and not data["interrupt_ids"]:
                    self._page.settle(data["id"])
                yield from self._steps.task(namespace, data)
            case outline.STATE:
                yield from self._changes(shared(data))
            case outline.DISPATCHED:
                yield from self._dispatched(data["name"], data["data"], subagent_id)
            case "custom":
                yield core.CustomEvent(name="custom", value=data, subagent_run_id=subagent_id)
            case "lifecycle":
                is_known = self._replies.knows_call(data.get("tool_call_id"))
                yield from self._steps.subgraph(data, is_call_known=is_known)
            case names.RUN_STARTED:  # an attempt runs again what the one before has left unfinished
                yield from self._close("The server stopped, and runs this step again")
                self._page.withdraw_unsettled()
                yield from self._page.correction()

    def finish(self, ending: Mapping[str, Any], view: View) -> Events:
        """End with the thread as it is. `ending` is the data of the run's last event."""
        is_stopped = ending["status"] == "interrupted"
        yield from self._close("The run has ended")
        if (output := as_json(shared(view.output))) is not None:
            yield core.StateSnapshotEvent(snapshot=output)
        yield from self._page.closing(
            view.entries,
            has_failed=ending["status"] != "success",
            is_paused=bool(ending.get("paused") and (view.interrupts or view.next)),
        )
        if not is_stopped and (error := ending.get("error")):
            yield from self.fail(error)
            return
        outcome: Any = core.RunFinishedCancelledOutcome() if is_stopped else None
        if ending.get("paused") and (interrupts := interrupts_in(view, self._steps.askers)):
            outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
            for asked in view.interrupts:  # for clients from before `outcome`
                yield core.CustomEvent(name="on_interrupt", value=as_text(as_json(asked.value)))
        yield core.RunFinishedEvent(outcome=outcome, usage=self._replies.usage, **self._ids)

    def fail(self, error: RunError) -> Events:
        yield from self._close(error["message"])
        yield core.RunErrorEvent(
            message=error["message"] or error["error"],
            code=error["error"],
            usage=self._replies.usage,
        )

    def _close(self, reason: str) -> Events:
        yield from self._replies.close()
        yield from self._steps.close(reason)

    def _changes(self, state: dict[str, Any]) -> Events:
        """Keys that have not changed are left out, and so keep what a client has predicted."""
        before, self._state = self._state, state
        if before is None or before.keys() - state.keys():
            yield core.StateSnapshotEvent(snapshot=state)
        elif changed := [key for key in state if key not in before or before[key] != state[key]]:
            delta = [{"op": "add", "path": _pointer(key), "value": state[key]} for key in changed]
            yield core.StateDeltaEvent.model_validate({"delta": delta})

    def _dispatched(self, name: str, data: Any, subagent_id: str | None) -> Events:
        """With these events, `ag-ui-langgraph` and CopilotKit let a node speak to the page."""
        match name.removeprefix("copilotkit_"), data:
            case "manually_emit_message", {"message_id": str(key), "message": str(text)} if text:
                yield from self._replies.say(key, text, subagent_id)
            case "manually_emit_tool_call", {"id": str(), "name": str()}:
                yield from self._replies.call(data, subagent_id)
            case "manually_emit_state" | "manually_emit_intermediate_state", dict():
                self._state = None
                yield core.StateSnapshotEvent(snapshot=shared(data), subagent_run_id=subagent_id)
            case "exit", _ if name == "copilotkit_exit":
                name, data = "Exit", True
        yield core.CustomEvent(name=name, value=data, subagent_run_id=subagent_id)


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
