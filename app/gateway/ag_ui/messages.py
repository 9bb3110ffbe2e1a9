"""Messages, between AG-UI's form and LangChain's."""

from collections.abc import Iterator, Mapping
from typing import Any

from ag_ui import core
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import ToolCall, tool_call

from deerflow import jsonio
from deerflow.errors import InvalidInputError

#: One of AG-UI's messages, as JSON.
Shown = dict[str, Any]

#: AG-UI's kinds of media, by LangChain's names for them.
_MEDIA = {"image": "image", "audio": "audio", "video": "video", "file": "document"}
_BLOCKS = {part: block for block, part in _MEDIA.items()}
#: AG-UI's kinds of source, by the key that holds one in LangChain's block.
_SOURCES = {"base64": "data", "url": "url", "file_id": "file"}
_KEYS = {source: key for key, source in _SOURCES.items()}


def reasoning_id(message_id: str) -> str:
    """AG-UI has the reasoning behind a reply as a message of its own."""
    return f"{message_id}:reasoning"


def result_id(call_id: str) -> str:
    """Return the id of a tool's result that has none yet."""
    return f"{call_id}:result"


def shown_as(message: BaseMessage, message_id: str) -> Iterator[Shown]:
    """Yield what a front end gets for a message of the graph's state."""
    base = {"id": message_id} | ({"name": message.name} if message.name else {})
    if isinstance(message, AIMessage):
        blocks = [block for block in message.content_blocks if block["type"] == "reasoning"]
        if thought := "".join(str(block.get("reasoning") or "") for block in blocks):
            yield {"id": reasoning_id(message_id), "role": "reasoning", "content": thought}
        calls = [
            shown_call(call["id"], call["name"] or "", call["args"])
            for call in (*message.tool_calls, *message.invalid_tool_calls)
            if call["id"]
        ]
        said = {"role": "assistant", "content": str(message.text)}
        yield base | said | ({"toolCalls": calls} if calls else {})
    elif isinstance(message, ToolMessage):
        result = {"role": "tool", "toolCallId": message.tool_call_id, "id": message_id}
        error = {"error": str(message.text)} if message.status == "error" else {}
        yield result | {"content": content_of(message)} | error
    elif isinstance(message, HumanMessage):
        yield base | {"role": "user", "content": content_of(message)}
    elif message.text:
        role = "system" if isinstance(message, SystemMessage) else "assistant"
        yield base | {"role": role, "content": str(message.text)}


def shown_call(call_id: str, name: str, args: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": as_text(args)}
    return {"id": call_id, "type": "function", "function": function}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsonio.dumps(value).decode()


def content_of(message: BaseMessage) -> str | list[dict[str, Any]]:
    """Return a message's text or, if it has media, its parts."""
    if isinstance(message.content, str):
        return message.content
    parts = [part for block in message.content_blocks if (part := _part(block))]
    return parts if any(part["type"] != "text" for part in parts) else str(message.text)


def from_client(message: core.Message) -> BaseMessage | None:
    """Return None for reasoning and activity, which are for the page alone."""
    match message:
        case core.UserMessage():
            return HumanMessage(_content(message.content), id=message.id, name=message.name)
        case core.SystemMessage() | core.DeveloperMessage():
            return SystemMessage(message.content, id=message.id, name=message.name)
        case core.AssistantMessage():
            calls = [call for sent in message.tool_calls or () if (call := _call(sent))]
            return AIMessage(
                message.content or "", id=message.id, name=message.name, tool_calls=calls
            )
        case core.ToolMessage():
            return ToolMessage(
                _content(message.content) or message.error or "",
                id=message.id,
                tool_call_id=message.tool_call_id,
                status="error" if message.error else "success",
            )
    return None


def plain(message: BaseMessage) -> dict[str, Any]:
    """Return a client's message as an SDK would send it."""
    role = {"human": "user", "ai": "assistant"}.get(message.type, message.type)
    fields = message.model_dump(exclude_defaults=True, exclude={"type"})
    return {"role": role} | fields


def _call(call: core.ToolCall) -> ToolCall | None:
    """No provider takes back a call whose arguments were cut off."""
    try:
        args = jsonio.loads(call.function.arguments or "{}")
    except InvalidInputError:
        return None
    is_whole = isinstance(args, dict)
    return tool_call(name=call.function.name, args=args, id=call.id) if is_whole else None


def _content(content: str | list[Any]) -> Any:
    return content if isinstance(content, str) else [_block(part) for part in content]


def _block(part: Any) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    block = {"type": _BLOCKS[part.type], _KEYS[part.source.type]: part.source.value}
    if part.source.mime_type:
        block["mime_type"] = part.source.mime_type
    if isinstance(part.metadata, dict) and isinstance(name := part.metadata.get("filename"), str):
        block["extras"] = {"filename": name}
    return block


def _part(block: Mapping[str, Any]) -> dict[str, Any] | None:
    if block["type"] == "text":
        return {"type": "text", "text": str(block.get("text", ""))}
    key = next((key for key in _SOURCES if block.get(key)), None)
    if block["type"] not in _MEDIA or key is None:
        return None
    source = {"type": _SOURCES[key], "value": as_text(block[key])}
    if block.get("mime_type") or key == "base64":
        source["mimeType"] = str(block.get("mime_type") or "application/octet-stream")
    extras = block.get("extras")
    name = extras.get("filename") if isinstance(extras, dict) else None
    about = {"metadata": {"filename": name}} if name else {}
    return {"type": _MEDIA[block["type"]], "source": source} | about
