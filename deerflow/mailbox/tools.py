"""The mailbox as tools for `create_agent`. They act for the thread that the agent runs on."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langgraph.prebuilt import ToolRuntime

from deerflow import jsonio
from deerflow.config.app_config import get_app_config
from deerflow.errors import (
    ConflictError,
    HoldLostError,
    InvalidInputError,
    NotFoundError,
    TooManyError,
)
from deerflow.mailbox.sending import Outgoing
from deerflow.mailbox.service import Mailbox
from deerflow.persistence.retrying import until_stored
from deerflow.runtime.worker.context import RunContext, current_attempt

_INBOX_SIZE = 10
_REFUSALS = (ConflictError, InvalidInputError, NotFoundError, TooManyError)


def _tool(work: Callable[..., Coroutine[Any, Any, object]]) -> BaseTool:
    """Make a tool for async and sync graphs, whose result is JSON or a refusal."""

    @wraps(work)
    async def call(**arguments: Any) -> str:
        try:
            return jsonio.dumps(await work(**arguments)).decode()
        except HoldLostError:
            raise
        except _REFUSALS as error:
            raise ToolException(str(error)) from None

    @wraps(work)
    def call_and_wait(**arguments: Any) -> str:
        loop = _attempt().loop
        return asyncio.run_coroutine_threadsafe(call(**arguments), loop).result()

    return StructuredTool.from_function(call_and_wait, call, handle_tool_error=True)


@_tool
async def mailbox_routes() -> object:
    """List the other threads that you may send mail to, each with its route_id."""
    attempt = _attempt()
    found = await _mailbox(attempt).routes_of(attempt.run.thread_id)
    return {"routes": [route.plain() for route in found]}


@_tool
async def mailbox_send(route_id: str, body: str, runtime: ToolRuntime) -> object:
    """Send mail to the agent of another thread. Get route_id from mailbox_routes."""
    return await _send(runtime, body, route_id=route_id)


@_tool
async def mailbox_ask(route_id: str, body: str, runtime: ToolRuntime) -> object:
    """Ask the agent of another thread. End your turn afterwards: its answer will wake you."""
    return await _send(runtime, body, route_id=route_id, expects_reply=True)


@_tool
async def mailbox_reply(body: str, runtime: ToolRuntime, message_id: str | None = None) -> object:
    """Answer mail, by default the newest. Its sender sees nothing else that you write."""
    return await _send(runtime, body, reply_to=message_id or None)


@_tool
async def mailbox_inbox() -> object:
    """Read again the last mail that you got. Mail that waits comes once you end your turn."""
    attempt = _attempt()
    # Showing what waits would give it to the model twice, and past its sender's cancel.
    inbox = await _mailbox(attempt).inbox(attempt.run.thread_id, ["delivered"], _INBOX_SIZE)
    messages = [letter.mail.heading() | {"body": letter.body} for letter in inbox.letters]
    return {"messages": messages, "waiting": inbox.pending}


MAILBOX_TOOLS = (mailbox_routes, mailbox_send, mailbox_ask, mailbox_reply, mailbox_inbox)


async def _send(runtime: ToolRuntime, body: str, **options: Any) -> object:
    attempt = _attempt()
    for name in ("route_id", "reply_to"):
        if not (options.get(name) or "").isprintable():
            raise InvalidInputError(f"{options[name]!r} is no id")
    # Or a crash could lose the call, and the model would make another, with another key.
    await attempt.secure_step(runtime.config)
    outgoing = Outgoing(body, _key_of(runtime), **options)
    run, mailbox = attempt.run, _mailbox(attempt)
    # An outage leaves it open whether the message is stored, and only this key can find out.
    receipt = await until_stored(lambda: mailbox.send(run.thread_id, outgoing, run.holder))
    return receipt.plain()


def _key_of(runtime: ToolRuntime) -> str:
    """Some models number their calls anew in each message, so the message is a part of the key."""
    state, call_id = runtime.state, runtime.tool_call_id
    messages = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", ())
    callers = (
        message.id
        for message in reversed(messages or ())
        if any(call["id"] == call_id for call in getattr(message, "tool_calls", ()))
    )
    place = next(callers, None) or runtime.config["configurable"].get("checkpoint_ns")
    return "tool:" + hashlib.sha256(jsonio.dumps([place, call_id])).hexdigest()


def _attempt() -> RunContext:
    if attempt := current_attempt.get():
        return attempt
    raise ToolException("There is no mailbox here. It works only in a run of deerflow-threads.")


def _mailbox(attempt: RunContext) -> Mailbox:
    return Mailbox(attempt.store, get_app_config().mailbox)
