"""Notifications between processes, by LISTEN and NOTIFY.

A notification only says where to look in the tables, and whoever needs it also looks there now and
then. So one that is lost, late or repeated costs time and nothing else. The same must hold for a
message, which goes to one process, on a channel whose name only our own role can know.
"""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any, Literal

import psycopg
import structlog
from psycopg import sql

from deerflow.persistence.queue import Queue

logger = structlog.get_logger(__name__)

#: `jobs` comes from Postgres, and `missed` from the listener each time that it has connected.
Topic = (
    Literal["events", "reached", "deleted", "watch", "demand", "cancel", "crons", "webhooks"]
    | Literal["mail", "hello", "message", "jobs", "missed"]
)

#: Postgres takes less than 8,000 bytes.
_PAYLOAD_BYTES = 7900
#: While the connection is lost or slow, messages beyond this many parts are dropped.
_MAX_PARTS = 1000
_NOTIFY = "SELECT pg_notify(c, p) FROM unnest(%s::text[], %s::text[]) AS notice(c, p)"
_RETRY_SECONDS = 0.5
_ECHO_SECONDS = 1


class Notifications:
    def __init__(self, queue: Queue, conninfo: str, listen_conninfo: str) -> None:
        #: While it is set, nothing is sent. Any notification from another process clears it.
        self.alone = False
        #: How many notifications have come from other processes.
        self.heard = 0
        #: Called before anything is sent, so that messages can go with it.
        self.before_sending: Callable[[], None] = lambda: None
        self._queue = queue
        self._conninfo, self._listen_conninfo = conninfo, listen_conninfo
        self.name = secrets.token_hex(8)
        self._handlers: dict[str, list[Callable[[str], object]]] = {}
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._outbox: dict[str, None] = {}
        #: The parts of messages, each with its channel.
        self._parts: list[tuple[str, str]] = []
        self._has_outgoing, self._listening = asyncio.Event(), asyncio.Event()
        self._sent = asyncio.Event()

    def on(self, topic: Topic, handler: Callable[[str], object]) -> None:
        self._handlers.setdefault(topic, []).append(handler)

    def notify(self, topic: Topic, subject: str = "") -> None:
        """Send a notification soon, from any thread. `subject` has no line break.

        It goes outside any transaction, since Postgres commits those with a NOTIFY one by one.
        """
        if self.alone:
            return
        with self._lock:
            is_first = not self._outbox
            self._outbox[f"{topic} {subject}"] = None
        if is_first and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._has_outgoing.set)

    def send_to(self, process: str, message: str) -> None:
        """Send ASCII text of any length to the process of this `name`. Call it on the loop."""
        if len(self._parts) < _MAX_PARTS:
            starts = range(0, len(message), _PAYLOAD_BYTES)
            # Each part says where it starts and where the whole ends.
            self._parts += [
                (self._channel_of(process), f"{n} {len(message)} {message[n : n + _PAYLOAD_BYTES]}")
                for n in starts
            ]
            self._has_outgoing.set()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(_reconnecting(self._listen_conninfo, self._listen)),
            asyncio.create_task(_reconnecting(self._conninfo, self._send)),
        ]
        try:
            await _briefly(self._listening)
            yield
            if self._outbox:
                self._sent.clear()
            await _briefly(self._sent)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _listen(self, connection: psycopg.AsyncConnection[Any]) -> None:
        await self._await_echo(connection)
        own, parts = self._channel_of(self.name), list[str]()
        for channel in (self._queue.schema, self._queue.channel, own):
            await connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
        self._listening.set()
        self.alone = False
        self.notify("hello")
        self._handle("missed", "")
        async for notice in connection.notifies():
            sender, *lines = notice.payload.split("\n")
            if notice.channel == self._queue.channel:
                self._handle("jobs", "")
            elif notice.channel == own:  # the parts of one transaction come together, in order
                start, end, part = notice.payload.split(" ")
                parts.append(part)
                if int(start) + len(part) == int(end):
                    self._handle("message", "".join(parts))
                    parts = []
            elif sender != self.name:
                self.alone, self.heard = False, self.heard + 1
                for line in lines:
                    topic, _, subject = line.partition(" ")
                    self._handle(topic, subject)

    async def _await_echo(self, connection: psycopg.AsyncConnection[Any]) -> None:
        """Return once a notification has reached `connection`, which may be never.

        With transaction pooling, a LISTEN stays behind in a session that goes to other clients, and
        they would be sent every notification. So the first is on a channel that is used only once.
        """
        channel = f"deerflow_{secrets.token_hex(8)}"
        await connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
        async with await _connect(self._conninfo) as other:
            await other.execute("SELECT pg_notify(%s, '')", [channel])
        timer = self._loop.call_later(_ECHO_SECONDS, self._go_on_by_polling)
        try:
            async for _ in connection.notifies(stop_after=1):
                pass
        finally:
            timer.cancel()

    def _go_on_by_polling(self) -> None:
        if not self._listening.is_set():
            logger.warning(
                "notifications do not arrive, so what crosses processes waits for a poll. Behind "
                "a pooler, set database.listen_url to a direct connection to the same database."
            )
        self._listening.set()

    async def _send(self, connection: psycopg.AsyncConnection[Any]) -> None:
        while True:
            if not (self._outbox or self._parts):
                self._sent.set()
                await self._has_outgoing.wait()
            self.before_sending()
            self._has_outgoing.clear()
            self._sent.clear()
            with self._lock:
                lines, self._outbox = self._outbox, {}
            notices, self._parts = self._parts, []
            notices += [(self._queue.schema, payload) for payload in _payloads(self.name, lines)]
            try:
                if notices:
                    await connection.execute(_NOTIFY, [*map(list, zip(*notices, strict=True))])
            except psycopg.OperationalError:
                with self._lock:
                    self._outbox |= lines
                raise

    def _channel_of(self, process: str) -> str:
        """Any role may listen on any channel of the database, if it knows the name."""
        return f"{self._queue.secret}_{process}"

    def _handle(self, topic: str, subject: str) -> None:
        for handler in self._handlers.get(topic, ()):
            handler(subject)


async def _connect(conninfo: str) -> psycopg.AsyncConnection[Any]:
    return await psycopg.AsyncConnection.connect(conninfo, autocommit=True, prepare_threshold=None)


async def _reconnecting(
    conninfo: str, use: Callable[[psycopg.AsyncConnection[Any]], Awaitable[None]]
) -> None:
    is_reported = False
    while True:
        try:
            async with await _connect(conninfo) as connection:
                is_reported = False
                await use(connection)
        except psycopg.Error as error:
            if is_reported:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            is_reported = True
            cause = str(error).strip().partition("\n")[0]
            logger.warning("connection to other processes is lost", cause=cause)
            await asyncio.sleep(_RETRY_SECONDS / 10)


async def _briefly(event: asyncio.Event) -> None:
    waiting = asyncio.create_task(event.wait())
    await asyncio.wait([waiting], timeout=2)
    waiting.cancel()


def _payloads(sender: str, lines: Iterable[str]) -> Iterator[str]:
    payload, size = [sender], len(sender)
    for line in lines:
        length = len(line.encode()) + 1
        if size + length > _PAYLOAD_BYTES:
            yield "\n".join(payload)
            payload, size = [sender], len(sender)
        payload.append(line)
        size += length
    if len(payload) > 1:
        yield "\n".join(payload)
