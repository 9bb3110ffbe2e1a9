"""What each message of a client leads to."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import types
from starlette.requests import Request
from starlette.responses import Response

from deerflow import jsonio
from deerflow.errors import DeerflowError, InvalidInputError, NotFoundError, TooLargeError
from deerflow.persistence.assistants import Assistant

from ..bodies import read_json
from ..errors import error_response
from ..responses import json_response
from ..services import runtime_of
from . import results
from .calls import Call, response_to
from .clients import SESSION_HEADER, Client, new_session
from .library import Json, exchange, has_handshake
from .places import Place
from .runs import Runs
from .streaming import stream_call
from .tools import find_tool, list_tools, signature_of

_NOT_ANSWERED = "The user has not answered."


async def receive(request: Request) -> Response:
    try:
        message = await read_json(request)
    except TooLargeError as error:
        return _error(None, types.INVALID_REQUEST, str(error), 413)
    except InvalidInputError as error:
        return _error(None, types.PARSE_ERROR, str(error), 400)
    is_call = False

    async def on_list() -> Any:
        cursor = (message.get("params") or {}).get("cursor")
        try:
            return types.ListToolsResult.model_validate(await list_tools(request, cursor))
        except InvalidInputError as error:
            return types.ErrorData(code=types.INVALID_PARAMS, message=str(error))
        except DeerflowError as error:
            return types.ErrorData(code=types.INTERNAL_ERROR, message=str(error))

    async def on_call() -> Any:
        nonlocal is_call
        is_call = True
        return types.CallToolResult(content=[])

    checked = await exchange(request, _envelope(message), list_tools=on_list, call_tool=on_call)
    if is_call:
        return await _call(request, message["id"], message["params"])
    if checked.status_code >= 300:
        return checked
    try:
        match message:
            case {"method": "initialize", "params": {"capabilities": capabilities}}:
                if "result" in jsonio.loads(bytes(checked.body)):
                    checked.headers[SESSION_HEADER] = new_session(capabilities)
            case {
                "method": "notifications/cancelled",
                "params": {"requestId": int() | str() as of},
            }:
                with suppress(NotFoundError):  # its thread is gone
                    await Runs(request, Client.of(request), of).cancel()
            case {"id": place} if "method" not in message:
                await _answer(request, Place.decode(place, "id"), message.get("result"))
    except DeerflowError as error:
        return _refusal(error)
    return checked


async def rejoin(request: Request, last_event_id: str) -> Response:
    """Go on with a call whose stream has broken."""

    async def begin() -> Call:
        place, client = Place.decode(last_event_id, "Last-Event-ID"), Client.of(request)
        if not has_handshake(client.version):
            raise InvalidInputError(f"MCP-Protocol-Version: {client.version} has no such streams")
        runs = _runs_at(request, client, place)
        run = await runs.find(place.run_id)
        assistant = await runtime_of(request).assistants.get(run.assistant_id)
        signature = await signature_of(request, assistant)
        return Call(runs, signature, await runs.join(run, place.seq), place)

    try:
        return await stream_call(request, begin)
    except DeerflowError as error:
        return _refusal(error)


def _envelope(message: Any) -> Any:
    """The arguments may be large, and are checked against the tool's schema later."""
    match message:
        case {"method": "tools/call", "params": {"arguments": dict()} as params}:
            return message | {"params": params | {"arguments": {}}}
    return message


async def _call(request: Request, request_id: str | int, params: Json) -> Response:
    meta = params.get("_meta") or {}
    client, token = Client.of(request, meta), meta.get("progressToken")
    place = Place.model_construct(
        run_id="",
        request_id=request_id,
        progress_token=token if type(token) in (int, str) else None,
    )
    runs, state = _runs_at(request, client, place), params.get("requestState")
    if state is not None and not has_handshake(client.version):
        try:
            place.run_id = Place.decode(state, "requestState").run_id
        except InvalidInputError as error:  # the client's fault, which no model can put right
            return _error(request_id, types.INVALID_PARAMS, str(error))
    try:
        if not (assistant := await find_tool(request, params["name"])):
            return _error(request_id, types.INVALID_PARAMS, f"Unknown tool: {params['name']}")
        return await stream_call(request, partial(_begin, runs, assistant, params, place))
    except DeerflowError as error:
        return json_response(response_to(runs, results.failure(str(error))))


async def _begin(runs: Runs, assistant: Assistant, params: Json, place: Place) -> Call:
    """`place` has a run if the call comes back with the answers to that run's questions."""
    signature, remark = await signature_of(runs.request, assistant), ""
    if not place.run_id:
        given = await asyncio.to_thread(signature.read, params.get("arguments") or {})
        follower = await runs.begin(assistant, given, is_chat=signature.is_chat)
    else:
        run = await runs.find(place.run_id)
        if run.graph_id != assistant.definition.graph_id:
            raise InvalidInputError("requestState: belongs to a call of another tool")
        replies = params.get("inputResponses") or {}
        if asked := await runs.questions(run):  # MCP has a server ignore what it has not asked for
            replies = {name: reply for name, reply in replies.items() if name in asked}
        forms = {name: form for name in replies if (form := _filled(replies[name])) is not None}
        try:
            follower = await (runs.answer(run, asked, forms) if forms else runs.join(run))
            remark = _NOT_ANSWERED if len(forms) < len(replies) else ""
        except InvalidInputError as error:
            follower, remark = await runs.join(run), f"The answer does not fit. {error}"
    place.run_id = follower.run.run_id
    return Call(runs, signature, follower, place, remark)


async def _answer(request: Request, place: Place, reply: Any) -> None:
    """Take the reply to an elicitation. The call's own stream learns of it from the thread."""
    runs = _runs_at(request, Client.of(request), place)
    run = await runs.find(place.run_id)
    if (form := _filled(reply)) is None:
        return await runs.leave_unanswered(run, _NOT_ANSWERED)
    try:
        follower = await runs.answer(run, await runs.questions(run), {str(place.asked): form})
    except InvalidInputError as error:
        return await runs.leave_unanswered(run, f"The answer does not fit. {error}")
    except DeerflowError as error:  # if the thread has gone on, the stream is following it
        return await runs.leave_unanswered(run, f"The answer was not taken. {error}")
    return follower.close()


def _filled(reply: Any) -> Json | None:
    match reply:
        case {"action": "accept", "content": dict(form)}:
            return form
        case {"action": "accept"}:
            return {}
    return None


def _runs_at(request: Request, client: Client, place: Place) -> Runs:
    reports = client.streams and place.progress_token is not None
    return Runs(request, client, place.request_id, reports)


def _refusal(error: DeerflowError) -> Response:
    """The status and the headers of any other route, with a body that an MCP client can read."""
    usual = error_response(error)
    code = types.INTERNAL_ERROR if usual.status_code >= 500 else types.INVALID_REQUEST
    response = _error(None, code, str(error), usual.status_code)
    for name, value in usual.headers.items():
        response.headers.setdefault(name, value)
    return response


def _error(request_id: str | int | None, code: int, message: str, status: int = 200) -> Response:
    error = {"code": code, "message": message}
    return json_response({"jsonrpc": "2.0", "id": request_id, "error": error}, status)
