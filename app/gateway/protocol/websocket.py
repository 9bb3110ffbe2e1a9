"""The thread protocol on a WebSocket: commands in, answers and events out."""

import asyncio
import base64
import uuid
from typing import Any

import structlog
from fastapi import WebSocket, WebSocketDisconnect, status
from pydantic import Field
from starlette.websockets import WebSocketState

from deerflow import jsonio
from deerflow.errors import DeerflowError, NotFoundError, TooLargeError
from deerflow.persistence.events import Event
from deerflow.persistence.numbering import UNUSED
from deerflow.runtime.events.log import Subscription
from deerflow.runtime.events.names import RUN_ENDED, THREAD_DELETED
from deerflow.runtime.ids import Id
from deerflow.runtime.options import Fields

from ..auth.middleware import guard_of
from ..auth.rules import UNTIL_REFUSED_KEY, access_of, stream_permission
from ..bodies import parse_json
from ..services import runtime_of
from .channels import ChannelReader, Selection
from .commands import CommandError, Commands, Params, execute, refusal

logger = structlog.get_logger(__name__)

MAX_SUBSCRIPTIONS = 1000


class Unsubscribe(Fields):
    subscription_id: str


class Reconnect(Fields):
    run_id: Id
    last_event_id: str | None = Field(None, pattern=r"^(.*:)?[0-9]{1,18}$")
    subscriptions: list[str] = Field([], max_length=MAX_SUBSCRIPTIONS)


class ProtocolSocket:
    """All subscriptions share one reader, so that live events come once each and in order."""

    def __init__(self, socket: WebSocket, thread_id: str) -> None:
        self._socket = socket
        self._thread_id = thread_id
        self._runtime = runtime_of(socket)
        self._permission = stream_permission(socket, thread_id)
        self._reader = ChannelReader(self._runtime.runs, thread_id)
        self._selections: dict[str, Selection] = {}
        #: Subscriptions that are granted, and begin once their command is answered.
        self._joining: dict[str, Selection] = {}
        #: The number of the last event that `_selections` were offered.
        self._offered = 0
        #: For subscriptions whose cursor no process has stored yet, the newest event at the time.
        self._claims: dict[str, int] = {}
        self._sending = asyncio.Lock()
        self._handlers = Commands(socket, thread_id).handlers | {
            "subscription.subscribe": self._subscribe,
            "subscription.unsubscribe": self._unsubscribe,
            "subscription.reconnect": self._reconnect,
        }

    async def serve(self) -> None:
        runs = self._runtime.runs
        with runs.log.subscribe(self._thread_id) as log:
            self._log = log
            self._offered, _, log.thread_key = await runs.store.events.head(self._thread_id)
            log.seek(self._offered, self._offered)
            await self._socket.accept()
            try:
                async with asyncio.TaskGroup() as tasks:
                    helpers = [
                        tasks.create_task(self._relay(log)),
                        tasks.create_task(self._expire()),
                    ]
                    await self._converse()
                    for helper in helpers:
                        helper.cancel()
            except* WebSocketDisconnect:
                pass

    async def _expire(self) -> None:
        if until_refused := self._socket.scope.get(UNTIL_REFUSED_KEY):
            await until_refused()
            if self._socket.application_state is WebSocketState.CONNECTED:
                await self._socket.close(status.WS_1008_POLICY_VIOLATION, "Unauthorized")
            raise WebSocketDisconnect

    async def _converse(self) -> None:
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            answer = await self._answer(
                message.get("bytes") or (message.get("text") or "").encode()
            )
            async with self._sending:
                await self._send(jsonio.dumps(answer))
                await self._catch_up()

    async def _answer(self, frame: bytes) -> dict[str, Any]:
        document = None
        try:
            document = parse_json(frame)
            await self._check_caller()
            return await execute(document, self._handlers)
        except DeerflowError as error:
            return refusal(document, error)
        except Exception as error:
            logger.exception("command failed", thread_id=self._thread_id)
            cause = f"Internal error ({type(error).__name__}); see the log"
            return refusal(document, DeerflowError(cause))

    async def _check_caller(self) -> None:
        """Since the handshake, credentials may have run out, or the thread changed hands."""
        if guard := guard_of(self._socket.app):
            await guard.sign_in_again(self._socket)
        if access := access_of(self._socket):
            await access.thread(self._thread_id, "read", may_be_new=True)

    async def _relay(self, log: Subscription) -> None:
        async for events in log.batches():
            async with self._sending:
                for event in events:
                    await self._offer(event, self._selections)
                    self._offered = event.seq
                    if event.name == THREAD_DELETED:
                        for selection in self._selections.values():
                            selection.since = 0
        async with self._sending:
            await self._socket.close(status.WS_1012_SERVICE_RESTART)

    async def _catch_up(self) -> None:
        joining, self._joining = self._joining, {}
        start = min((selection.since or 0 for selection in joining.values()), default=self._offered)
        async for event in self._reader.stored(start, self._offered, self._log.thread_key):
            await self._offer(event, joining)
        self._selections |= joining

    async def _offer(self, event: Event, selections: dict[str, Selection]) -> None:
        verdict = await self._permission.check(event) if self._permission else "send"
        if verdict == "stop" and self._socket.application_state is WebSocketState.CONNECTED:
            await self._socket.close(status.WS_1008_POLICY_VIOLATION)
            raise WebSocketDisconnect
        if verdict != "send":
            return
        if event.name in (RUN_ENDED, UNUSED):
            self._settle_claims(event, selections)
        due = [selection for selection in selections.values() if event.seq > (selection.since or 0)]
        if envelope := await self._reader.envelope(event, due):
            await self._send(envelope.json)

    def _settle_claims(self, event: Event, selections: dict[str, Selection]) -> None:
        """A client cannot have had an end that is new, so its cursor was of another log."""
        for name, selection in selections.items():
            if event.seq > self._claims.get(name, event.seq):
                del self._claims[name]
                if event.name == RUN_ENDED:
                    selection.since = min(selection.since or 0, event.previous)

    async def _send(self, data: bytes) -> None:
        if self._socket.application_state is not WebSocketState.CONNECTED:
            raise WebSocketDisconnect
        await self._socket.send_text(data.decode())

    async def _subscribe(self, params: Params) -> dict[str, Any]:
        selection = Selection.model_validate(params)
        # The id spells out the selection, so that any process can restore it.
        spelled = selection.model_dump_json(exclude={"since"}, exclude_defaults=True).encode()
        name = f"{uuid.uuid4().hex[:12]}.{base64.urlsafe_b64encode(spelled).decode()}"
        await self._grant({name: selection}, selection.since)
        return {"result": {"subscription_id": name}}

    async def _unsubscribe(self, params: Params) -> dict[str, Any]:
        name = Unsubscribe.model_validate(params).subscription_id
        if self._selections.pop(name, None) is None:
            raise _no_such_subscription(name)
        self._claims.pop(name, None)
        return {"result": {}}

    async def _reconnect(self, params: Params) -> dict[str, Any]:
        request = Reconnect.model_validate(params)
        try:
            run, newest = await self._runtime.runs.store.get(self._thread_id, request.run_id)
        except NotFoundError as error:
            raise CommandError("no_such_run", str(error)) from None
        since = run.first_seq - 1 if run.first_seq else newest
        if request.last_event_id:
            since = int(request.last_event_id.rpartition(":")[2])
        await self._grant({name: _selection_of(name) for name in request.subscriptions}, since)
        return {"result": {"restored": bool(request.subscriptions)}}

    async def _grant(self, selections: dict[str, Selection], since: int | None) -> None:
        if len(self._selections) + len(selections) > MAX_SUBSCRIPTIONS:
            raise TooLargeError(f"A connection has at most {MAX_SUBSCRIPTIONS:,} subscriptions")
        await self._runtime.threads.gate(self._thread_id)
        head = await self._runtime.events.head(self._thread_id)
        start = await self._reader.replay_start(since, head)
        for selection in selections.values():
            selection.since = start
        self._claims |= dict.fromkeys(selections if start > head.newest else (), head.newest)
        self._joining = selections


def _selection_of(name: str) -> Selection:
    try:
        return Selection.model_validate_json(base64.urlsafe_b64decode(name.partition(".")[2]))
    except ValueError:
        raise _no_such_subscription(name) from None


def _no_such_subscription(name: str) -> CommandError:
    return CommandError("no_such_subscription", f"Subscription {name} not found")
