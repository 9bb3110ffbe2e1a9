"""Tools for the `files` of a thread's state. A path is only a name, and no disk is touched."""

from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command


@tool
def read_file(path: str, runtime: ToolRuntime) -> str:
    """Return the text of a file."""
    files = runtime.state.get("files") or {}
    if path not in files:
        raise ToolException(f"There is no file {path}. Use list_files.")
    return str(files[path])


@tool
def write_file(path: str, content: str, runtime: ToolRuntime) -> Command[Any]:
    """Create a file, or replace its whole text."""
    if not path.strip() or not path.isprintable():
        raise ToolException("A path is one line of text, and not empty.")
    done = ToolMessage(f"Wrote {path}.", tool_call_id=runtime.tool_call_id)
    return Command(update={"files": {path: content}, "messages": [done]})


@tool
def list_files(runtime: ToolRuntime) -> str:
    """Return the path of every file, one on each line."""
    return "\n".join(sorted(runtime.state.get("files") or {})) or "There are no files."


read_file.handle_tool_error = write_file.handle_tool_error = True
FILE_TOOLS = (read_file, write_file, list_files)
