"""From a message's parts to what a graph takes, and from what it leaves to parts."""

import base64
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from mimetypes import guess_type
from typing import Any

from a2a.types import Part
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message as Proto

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.runtime.graphs.inspection import Interface
from deerflow.turns.outcomes import Outcome
from deerflow.turns.reading import CHANNEL

from ..chat_answers import ChatAnswer, answer_of

JSON = "application/json"
TEXT = "text/plain"
#: A part as JSON has it.
Given = Mapping[str, Any]

_MEDIA = ("image", "audio", "video")
_BINARY = "application/octet-stream"
#: How the media types of text end that are not under `text/`.
_TEXT_FORMATS = ("json", "/xml", "yaml", "/toml", "/sql", "/javascript")
_EXACT_INTEGERS = 2**53


def as_json(message: Proto) -> Any:
    return _with_integers(MessageToDict(message))


def chat_input(parts: Sequence[Given], interface: Interface) -> tuple[list[Any], dict[str, Any]]:
    """Return the messages to add, and the other keys of the input.

    Data whose keys are all the graph's sets those. Any other data is shown to the model.
    """
    keys, others, blocks = _properties(interface).keys(), dict[str, Any](), []
    for part in parts:
        if isinstance(data := part.get("data"), dict) and data and data.keys() <= keys:
            others |= data
        else:
            blocks.append(_block(part))
    earlier = others.pop(CHANNEL, [])
    messages = earlier if isinstance(earlier, list) else [earlier]
    if blocks:
        is_plain = len(blocks) == 1 and blocks[0]["type"] == "text"
        content = blocks[0]["text"] if is_plain else blocks
        messages = [*messages, {"role": "user", "content": content, "id": str(uuid.uuid4())}]
    return messages, others


def plain_input(parts: Sequence[Given], interface: Interface) -> Any:
    """Return the input of a graph that has no messages."""
    given: list[Any] = [part["data"] for part in parts if "data" in part]
    if text := _text_in(parts):
        given.append(_from_text(text, interface))
    if len(given) == 1:
        return given[0]
    if not given or not all(isinstance(each, dict) for each in given):
        raise InvalidInputError("message.parts: send the graph's input as one data part")
    return {key: value for each in given for key, value in each.items()}


def answer_in(parts: Sequence[Given]) -> Any:
    text = _text_in(parts)
    match [part["data"] for part in parts if "data" in part]:
        case []:
            return text
        case [{"resume": answer, **rest}] if not rest and not text:  # as the Agent Server takes it
            return answer
        case [answer] if not text and answer is not None:
            return answer
    raise InvalidInputError("message.parts: an answer is either text or one data part")


def parts_of(outcome: Outcome, accepted: Sequence[str]) -> list[Part]:
    """Return a chat's reply, or another graph's output. `accepted` are a client's media types."""
    values = outcome.values
    if not (isinstance(values, dict) and CHANNEL in values):
        return [] if outcome.is_paused else [data_part(values, accepted)]
    answer = answer_of(outcome)
    data = [] if answer.data is None else [data_part(answer.data, accepted)]
    return [*_reply_parts(answer), *data]


def data_part(value: Any, accepted: Sequence[str] = ()) -> Part:
    text = jsonio.dumps(value).decode()
    if not accepted or {JSON, "application/*", "*/*"}.intersection(accepted):
        with suppress(ParseError):  # protobuf takes no deep nesting
            return ParseDict({"data": jsonio.loads(text), "mediaType": JSON}, Part())
    return Part(text=text)


def text_part(text: str) -> Part:
    return Part(text=text.encode(errors="replace").decode())  # protobuf takes no lone surrogate


def _reply_parts(answer: ChatAnswer) -> Iterator[Part]:
    if text := answer.text:
        yield text_part(text)
    for block in answer.blocks:
        if block["type"] != "text" and ("base64" in block or "url" in block):
            name = block.get("filename") or block.get("extras", {}).get("filename")
            content = {"raw": block["base64"]} if "base64" in block else {"url": block["url"]}
            yield ParseDict(content, Part(media_type=block.get("mime_type"), filename=name))


def _block(part: Given) -> dict[str, Any]:
    """Return one of LangChain's standard content blocks. The server fetches no URL."""
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if "data" in part:
        return {"type": "text", "text": jsonio.dumps(part["data"]).decode()}
    name = part.get("filename", "")
    media_type = _media_type(part)
    kind = media_type.partition("/")[0]
    is_text = kind == "text" or media_type.endswith(_TEXT_FORMATS)
    if "raw" in part and is_text:  # few models take it as a file
        with suppress(UnicodeDecodeError):
            text = base64.b64decode(part["raw"]).decode("utf-8-sig")
            return {"type": "text", "text": f"{name}:\n{text}" if name else text}
    block = {"type": kind if kind in _MEDIA else "file", "mime_type": media_type}
    source = {"base64": part["raw"]} if "raw" in part else {"url": part["url"]}
    return block | source | ({"extras": {"filename": name}} if name else {})


def _media_type(part: Given) -> str:
    """A type that says nothing gives way to the file's name, or the URL's without its query."""
    given: str = part.get("mediaType", "").partition(";")[0].strip().lower()
    if given not in ("", _BINARY):
        return given
    name, address = part.get("filename", ""), re.split("[?#]", part.get("url", ""))[0]
    with suppress(ValueError):  # it parses both as URLs
        return guess_type(name)[0] or guess_type(address)[0] or _BINARY
    return _BINARY


def _text_in(parts: Sequence[Given]) -> str:
    if any("raw" in part or "url" in part for part in parts):
        raise ContentTypeNotSupportedError("Only the prompt of a chat may have a file")
    return "\n".join(part["text"] for part in parts if "text" in part)


def _from_text(text: str, interface: Interface) -> Any:
    """Text is the input's JSON or, where that leaves no doubt, its one string."""
    schema, properties = interface.input_schema or {}, _properties(interface)
    if schema.get("type") == "string":
        return text
    with suppress(InvalidInputError):
        if isinstance(parsed := jsonio.loads(text), dict) or not properties:
            return parsed
    if not properties:
        return text
    wanted = schema.get("required") or properties
    if len(strings := [key for key in wanted if properties[key].get("type") == "string"]) == 1:
        return {strings[0]: text}
    raise ContentTypeNotSupportedError(
        f"This agent takes no plain text. Send a data part with its input: {', '.join(properties)}"
    )


def _properties(interface: Interface) -> dict[str, Any]:
    return dict((interface.input_schema or {}).get("properties", {}))


def _with_integers(value: Any) -> Any:
    """Protobuf has made a float of every number, which a graph could not count or index with."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_INTEGERS
    return int(value) if is_whole else value
