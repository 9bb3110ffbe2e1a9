"""What a tool call answers with."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from deerflow import jsonio
from deerflow.turns.interrupts import question_of
from deerflow.turns.outcomes import Outcome

from ..chat_answers import answer_of
from .library import Json
from .signatures import Signature

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)
_HAS_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:\S+")
#: The first revisions of the protocol that have these kinds of content.
_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def failure(cause: str) -> Json:
    return {"content": [_text(cause)], "isError": True}


def finished(signature: Signature, thread_id: str, outcome: Outcome, version: str) -> Json:
    thread = {signature.thread_id: thread_id} if signature.is_chat else {}
    if not signature.replies:
        output = _plain(outcome.values)
        shown = output if isinstance(output, str) else _json(output)
        if signature.wraps_output:
            output = {"result": output}
        fitting = signature.fitting(output) if isinstance(output, dict) else {}
        return _success([_text(shown)], fitting | thread)
    answer = answer_of(outcome)
    content, output = [*_content_of(answer.blocks, version)], {"reply": _plain(answer.text)}
    if answer.data is not None:
        content = content or [_text(_json(answer.data))]
        if answer.is_structured:
            output["structured_response"] = _plain(answer.data)
        else:  # some clients show a model only the structured result
            output["reply"] = content[0]["text"]
    return _success(content or [_text("")], signature.fitting(output) | thread)


def paused(signature: Signature, thread_id: str, outcome: Outcome, remark: str = "") -> Json:
    """Say what is asked and how to answer, in the text too, which is all that many models see."""
    again = f'all this tool again with {signature.thread_id} "{thread_id}" and {signature.resume}'
    match outcome.interrupts:
        case []:
            lines = [f"Paused before {', '.join(outcome.next)}.", f"To go on, c{again} true."]
        case [one]:
            lines = [question_of(one), f"To answer, c{again} set to the answer."]
            if schema := getattr(one, "response_schema", None):
                lines.append(f"The answer has this JSON schema: {_json(schema)}")
        case several:
            lines = [f"{each.id}: {question_of(each)}" for each in several]
            lines.append(f"To answer, c{again} set to an object from these ids to their answers.")
    output = {signature.thread_id: thread_id, signature.interrupts: _plain(outcome.interrupts)}
    said = outcome.text if signature.replies else ""
    text = "\n\n".join(filter(None, [remark, said, *lines]))
    return _success([_text(text)], output | ({"reply": said} if said else {}))


def _success(content: list[Json], output: Json) -> Json:
    return {"content": content, "structuredContent": output, "isError": False}


def _content_of(blocks: list[Any], version: str) -> Iterator[Json]:
    text = ""
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            text += block["text"]
        else:
            if text:
                yield _text(text)
            text = ""
            yield _media(block, f"urn:deerflow:content:{index}", version)
    if text:
        yield _text(text)


def _media(block: Mapping[str, Any], uri: str, version: str) -> Json:
    kind, data, url = block["type"], block.get("base64"), block.get("url") or ""
    mime_type = block.get("mime_type")
    if inline := _DATA_URL.fullmatch(url):
        mime_type, data = inline.groups()
    typed = {"mimeType": mime_type} if mime_type else {}
    if data and typed and kind in ("image", "audio") and version >= _SINCE.get(kind, ""):
        return {"type": kind, "data": data, **typed}
    if data:
        return {"type": "resource", "resource": {"uri": uri, "blob": data, **typed}}
    if _HAS_SCHEME.fullmatch(url) and version >= _SINCE["resource_link"]:
        return {"type": "resource_link", "uri": url, "name": kind, **typed}
    return _text(f"[{kind}: {url or block.get('file_id')}]")


def _text(text: str) -> Json:
    return {"type": "text", "text": _plain(text)}


def _plain(value: Any) -> Any:
    return jsonio.loads(jsonio.dumps(value))


def _json(value: Any) -> str:
    return jsonio.dumps(value).decode()
