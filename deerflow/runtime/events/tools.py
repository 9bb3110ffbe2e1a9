"""The stream mode `tools`, for a LangGraph that lacks it. Its events travel as `custom` ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_stream_writer
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphInterrupt


@dataclass(frozen=True, slots=True)
class ToolEvent:
    #: In the form that LangGraph gives it, where it has the mode.
    data: dict[str, Any]


class ToolEventWriter(BaseCallbackHandler):
    """Writes the start and the end of each tool call to the stream of the graph that makes it."""

    run_inline = True

    def __init__(self) -> None:
        self._calls: dict[UUID, tuple[str, Callable[[Any], None]]] = {}

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        tags: list[str] | None = None,
        inputs: dict[str, Any] | None = None,
        **more: Any,
    ) -> None:
        if TAG_NOSTREAM in (tags or ()):
            return
        call_id, write = more.get("tool_call_id") or str(run_id), get_stream_writer()
        self._calls[run_id] = call_id, write
        data = {"event": "tool-started", "tool_call_id": call_id, "tool_name": serialized["name"]}
        write(ToolEvent(data if inputs is None else data | {"input": inputs}))

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, event="tool-finished", output=output)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if not isinstance(error, GraphInterrupt):  # it is paused, and will start again
            self._end(run_id, event="tool-error", message=str(error))

    def _end(self, run_id: UUID, **data: Any) -> None:
        if call := self._calls.pop(run_id, None):
            call_id, write = call
            write(ToolEvent({**data, "tool_call_id": call_id}))
