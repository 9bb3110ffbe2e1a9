"""Replies in the forms of three APIs. Each reason is as that API words it."""

import json

from support.fake_model import Fail, Stream

CALL = ("write_file", {"path": "größe.txt", "content": "die erste Hälfte"})


def chunk(reason=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": reason}
    return {"id": "chatcmpl-1", "model": "m", "choices": [choice], "usage": usage}


def openai_call(id="call_1", **more):
    function = {"name": CALL[0], "arguments": json.dumps(CALL[1])}
    return {"id": id, "type": "function", "function": function, **more}


def openai(text, reason="stop", call=False):
    events = [chunk(role="assistant", content=text)]
    events += [chunk(tool_calls=[openai_call(index=0)])] if call else []
    return Stream(_with_own_id([*events, chunk(reason)]))


def openai_chunks(*events):
    return Stream(_with_own_id(events))


def _with_own_id(events):
    """LangChain then gives each reply an id, so that one can be used for several requests."""
    return [event | {"id": None} if isinstance(event, dict) else event for event in events]


def anthropic(text, reason="end_turn", call=False, thinking=None, usage=None, **ending):
    """`call` may be the part of its arguments that is sent."""
    usage = usage or {"input_tokens": 10, "output_tokens": 2}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude"}
    message |= {"content": [], "usage": usage | {"output_tokens": 1}}
    blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})]
    if thinking:
        thought = {"type": "thinking_delta", "thinking": "Mal sehen."}
        signature = {"type": "signature_delta", "signature": thinking}
        blocks.insert(0, ({"type": "thinking", "thinking": ""}, thought, signature))
    if call:
        start = {"type": "tool_use", "id": "toolu_1", "name": CALL[0], "input": {}}
        written = json.dumps(CALL[1]) if call is True else call
        blocks.append((start, {"type": "input_json_delta", "partial_json": written}))
    events = [{"type": "message_start", "message": message}]
    for index, (start, *deltas) in enumerate(blocks):
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    if reason:
        delta = {"stop_reason": reason, "stop_sequence": None, **ending}
        events += [{"type": "message_delta", "delta": delta, "usage": usage}]
        events += [{"type": "message_stop"}]
    return Stream(events)


def anthropic_error(kind, message):
    return {"type": "error", "error": {"type": kind, "message": message}}


def gemini(text, reason="STOP", call=False, signature=None, usage=None):
    parts = [{"text": text}, {"text": ""}]
    if call:
        parts[1] = {"functionCall": {"name": CALL[0], "args": CALL[1]}}
    if signature:
        parts[1]["thoughtSignature"] = signature
    usage = usage or {"promptTokenCount": 10, "candidatesTokenCount": 2, "totalTokenCount": 12}
    about = {"usageMetadata": usage, "modelVersion": "gemini-3-flash-preview"}
    events = [{"candidates": [{"content": {"role": "model", "parts": [p]}}]} | about for p in parts]
    if reason:
        events[-1]["candidates"][0]["finishReason"] = reason
    return Stream(events)


def gemini_error(status, message, *details):
    return {"error": {"code": status, "message": message, "status": "X", "details": details}}


def gemini_limit(span):
    """The error for a used-up `Minute` or `Day`. Both ask for a short wait."""
    violation = {"quotaId": f"GenerateRequestsPer{span}PerProjectPerModel-FreeTier"}
    return gemini_error(
        429,
        "You exceeded your current quota. See your plan.",
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.05s"},
    )


def refusing(body):
    """Return the response with the status that a body of Gemini's has."""
    return Fail((body[0] if isinstance(body, list) else body)["error"]["code"], body=body)


def then(stream, *events):
    return Stream([*stream.events, *events])
