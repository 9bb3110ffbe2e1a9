"""A thread's mailbox, for scripts. It imports neither LangGraph nor the server."""

import json
import sys
import uuid
from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer

from deerflow.errors import DeerflowError, InvalidInputError
from deerflow.mailbox.limits import MAX_BODY_CHARACTERS, MAX_INBOX_PAGE, check_body, check_key
from deerflow_cli import stdin
from deerflow_cli.mail_client import MailClient, NoAnswerError
from deerflow_cli.options import one_of

chats = typer.Typer(
    no_args_is_help=True,
    help="Use a thread's mailbox. Set DEERFLOW_MAILBOX_CAPABILITY, and DEERFLOW_URL unless the "
    "server is at http://127.0.0.1:2024.",
)

Message = Annotated[str | None, typer.Option(help="The body. Default: what stdin has.")]
Route = Annotated[
    str | None, typer.Option(metavar="ROUTE_ID", help="Default: the thread's only route.")
]
Key = Annotated[
    str | None, typer.Option(help="With the same key, a retry sends nothing new. Default: random.")
]
ReplyTo = Annotated[
    str | None, typer.Option(metavar="MESSAGE_ID", help="The message that this answers.")
]


@chats.command()
def routes() -> None:
    """List the routes that the thread can send on."""
    _print(MailClient.from_environment().request("GET", "/routes"))


@chats.command()
def send(
    message: Message = None,
    route: Route = None,
    idempotency_key: Key = None,
    reply_to: ReplyTo = None,
) -> None:
    """Send a message, and print its receipt."""
    _send(message, idempotency_key, reply_to, route=route)


@chats.command()
def ask(
    message: Message = None,
    route: Route = None,
    idempotency_key: Key = None,
    reply_to: ReplyTo = None,
) -> None:
    """Send a message that expects a reply. It does not wait for one."""
    _send(message, idempotency_key, reply_to, route=route, expects_reply=True)


@chats.command()
def respond_current(
    message: Message = None, idempotency_key: Key = None, reply_to: ReplyTo = None
) -> None:
    """Answer the message that last woke the thread, or the one that --reply-to names."""
    _send(message, idempotency_key, reply_to, is_response=True)


@chats.command()
def inbox(
    state: Annotated[
        Literal["pending", "delivered"] | None, typer.Option(**one_of("pending", "delivered"))
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=MAX_INBOX_PAGE, help="Default: 50.")
    ] = None,
    before: Annotated[int | None, typer.Option(min=0, help="A message's `seq`.")] = None,
    message: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Print the newest messages to the thread, oldest first."""
    client = MailClient.from_environment()
    if message is not None or stdin.has_data():
        raise InvalidInputError("`inbox` takes no body, with --message or on stdin")
    query = {"state": state, "limit": limit, "before": before}
    _print(client.request("GET", "/inbox", query={k: v for k, v in query.items() if v is not None}))


@chats.command()
def cancel(message_id: Annotated[str, typer.Argument(metavar="MESSAGE_ID")]) -> None:
    """Take back a message that has not been delivered."""
    client = MailClient.from_environment()
    _print(client.request("POST", f"/messages/{_segment(message_id, 'MESSAGE_ID')}/cancel"))


def _send(
    message: str | None,
    key: str | None,
    reply_to: str | None,
    *,
    route: str | None = None,
    expects_reply: bool = False,
    is_response: bool = False,
) -> None:
    client = MailClient.from_environment()
    key = str(uuid.uuid4()) if key is None else key
    check_key(key)
    fields = {
        "body": _body(message),
        "idempotency_key": key,
        "reply_to_message_id": reply_to,
        "expects_reply": expects_reply,
    }
    if is_response:
        path = "/replies"
    else:
        route_id = _only_route(client) if route is None else route
        path = f"/routes/{_segment(route_id, '--route')}/messages"
    try:
        _print(client.request("POST", path, fields))
    except NoAnswerError as error:
        raise DeerflowError(
            f"{error} The message may have been stored. To be sure, send it again with "
            f"--idempotency-key {key}"
        ) from None


def _only_route(client: MailClient) -> str:
    found = client.request("GET", "/routes")["routes"]
    if len(found) != 1:
        advice = "Pick one of `deerflow chats routes` with --route." if found else "Pair it first."
        raise InvalidInputError(f"The thread has {len(found) or 'no'} routes. {advice}")
    return str(found[0]["route_id"])


def _segment(name: str, option: str) -> str:
    if not name.strip(" .") or "/" in name or not name.isprintable():
        raise InvalidInputError(f"{option}: {name!r} is no id")
    return quote(name, safe="")


def _body(message: str | None) -> str:
    if message is None:
        message = _read_body()
    elif stdin.has_data():
        raise InvalidInputError("Give the body with --message or on stdin, not both")
    check_body(message)
    return message


def _read_body() -> str:
    # A character has at most four bytes, so what is cut off here is too long in any case.
    if not (data := stdin.read(4 * (MAX_BODY_CHARACTERS + 2))):
        raise InvalidInputError("There is no body. Give it with --message or on stdin.")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InvalidInputError("The body is not valid UTF-8: it looks like UTF-16")
    return data.decode("utf-8-sig", "surrogateescape")


def _print(answer: Any) -> None:
    """JSON escapes the C0 controls. Those of C1 are escaped too, so that no terminal obeys one."""
    text = json.dumps(answer, ensure_ascii=False)
    escapes = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}
    sys.stdout.buffer.write(text.translate(escapes).encode() + b"\n")
