"""Tools for the `files` of a thread's state. A path is only a name, and no disk is touched."""

from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command


@tool
def read_file(path: str, runtime: ToolRuntime) -> ToolMessage:
    """Return the text of a file."""
    files = runtime.state.get("files") or {}
    if path not in files:
        return _result(runtime, f"There is no file {path}. Use list_files.", status="error")
    return _result(runtime, str(files[path]))


@tool
def write_file(path: str, content: str, runtime: ToolRuntime) -> Command[Any] | ToolMessage:
    """Create a file, or replace its whole text."""
    if not path.strip() or not path.isprintable():
        return _result(runtime, "A path is one line of text, and not empty.", status="error")
    done = _result(runtime, f"Wrote {len(content):,} characters to {path}.", name="write_file")
    return Command(update={"files": {path: content}, "messages": [done]})


@tool
def list_files(runtime: ToolRuntime) -> str:
    """Return the path of every file, one on each line."""
    return "\n".join(sorted(runtime.state.get("files") or {})) or "There are no files."


def _result(runtime: ToolRuntime, text: str, **fields: Any) -> ToolMessage:
    return ToolMessage(text, tool_call_id=runtime.tool_call_id, **fields)


FILE_TOOLS = (read_file, write_file, list_files)
