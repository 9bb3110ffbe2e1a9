"""Accepting a message: one transaction, which has locked its sender and its recipient."""

import hashlib
import uuid
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.config.mailbox import MailboxConfig
from deerflow.errors import (
    ConflictError,
    HoldLostError,
    InvalidInputError,
    NotFoundError,
    TooManyError,
)
from deerflow.mailbox import mail, routes
from deerflow.mailbox.framing import framed
from deerflow.mailbox.mail import Mail
from deerflow.mailbox.readiness import when_released
from deerflow.mailbox.routes import Route
from deerflow.persistence.columns import now
from deerflow.persistence.tables import runs
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.runs.store.sql import SqlRunStore
from deerflow.runtime.worker.context import emitted_event


class HopLimitError(ConflictError):
    """A message would make a chain longer than it may be."""

    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The message is not sent: threads have passed this exchange on {limit:,} times, "
            "which is the limit (mailbox.max_hops). A user's turn starts the count again."
        )


@dataclass(frozen=True, slots=True)
class Outgoing:
    """What a sender asks for."""

    body: str
    key: str
    #: Without one it is a reply: to `reply_to`, or else to the message that last woke the sender.
    route_id: str | None = None
    reply_to: str | None = None
    expects_reply: bool = False

    def digest(self) -> bytes:
        return _hash(self.route_id, self.reply_to, self.expects_reply, self.body)


@dataclass(frozen=True, slots=True)
class Receipt:
    mail: Mail
    duplicate: bool

    def plain(self) -> dict[str, Any]:
        return {
            "accepted": True,
            "message_id": self.mail.message_id,
            "route_id": self.mail.route_id,
            "state": self.mail.state,
            "duplicate": self.duplicate,
            "execution_started": False,
        }


@dataclass(frozen=True, slots=True)
class Sending:
    store: SqlRunStore
    limits: MailboxConfig
    transaction: Transaction
    sender_id: str
    outgoing: Outgoing

    def accept(self, holder: str | None) -> Receipt | HopLimitError:
        """Store the message. A refusal for its hops is returned, so that its events are kept."""
        transaction, outgoing = self.transaction, self.outgoing
        message_id = self._message_id()
        route, reply_to = self._destination(message_id)
        sender, recipient = routes.lock_ends(transaction, route)
        if holder and sender.holder != holder:
            raise HoldLostError(self.sender_id)
        if earlier := mail.find(transaction, message_id):
            return self._repeat(earlier)
        hops = 1 + max(self._hops_of_wake(sender), self._hops_of_answered(route, reply_to))
        new = Mail(
            recipient_id=route.target_id,
            seq=recipient.last_seq + 1,
            message_id=message_id,
            request=outgoing.digest(),
            route_id=route.route_id,
            sender_id=self.sender_id,
            state="pending",
            created_at=now(),
            reply_to=reply_to,
            expects_reply=outgoing.expects_reply,
            hops=hops,
            length=len(outgoing.body),
        )
        if hops > self.limits.max_hops:
            facts = new.heading() | {"message_id": None, "max_hops": self.limits.max_hops}
            for thread in (sender, recipient):
                self._announce(thread, "mailbox.hop_limit", facts)
            return HopLimitError(self.limits.max_hops)
        self._check_room(recipient)
        self._announce(sender, "mailbox.registered", new.heading())
        self._announce(recipient, "mailbox.received", new.heading())
        letter = framed(new, outgoing.body, route.source_label)
        mail.insert(self.store.database, transaction, recipient, letter)
        self._call(recipient)
        return Receipt(new, duplicate=False)

    def _message_id(self) -> str:
        """A thread that is made again under its id does not inherit the old one's keys."""
        if not (row := thread_rows.get(self.transaction, self.sender_id)):
            raise NotFoundError("Thread", self.sender_id)
        digest = _hash(self.sender_id, row["created_at"], self.outgoing.key)
        return str(uuid.UUID(bytes=digest, version=4))

    def _destination(self, message_id: str) -> tuple[Route, str | None]:
        """Return the route, and the id of the message that is answered."""
        transaction, outgoing = self.transaction, self.outgoing
        if outgoing.route_id is not None:
            return self._own(outgoing.route_id), outgoing.reply_to
        if earlier := mail.find(transaction, message_id):  # other mail may have woken it since
            return self._own(earlier.route_id), earlier.reply_to
        answered = self._answered()
        if not (route := routes.between(transaction, self.sender_id, answered.sender_id)):
            raise NotFoundError("A route back to the sender of message", answered.message_id)
        return route, answered.message_id

    def _own(self, route_id: str) -> Route:
        route = routes.find(self.transaction, route_id)
        if not route or route.source_id != self.sender_id:
            raise NotFoundError("Route", route_id)
        return route

    def _answered(self) -> Mail:
        if (message_id := self.outgoing.reply_to) is not None:
            found = mail.find(self.transaction, message_id)
            if not found or found.recipient_id != self.sender_id:
                raise NotFoundError("Message", message_id)
            return found
        thread = find_thread(self.transaction, self.sender_id)
        if not (current := thread and mail.last_delivered(self.transaction, thread)):
            raise ConflictError("There is no message to answer: none has woken this thread yet")
        return current

    def _repeat(self, earlier: Mail) -> Receipt:
        if earlier.request != self.outgoing.digest():
            raise ConflictError(
                f"The idempotency key has been used for message {earlier.message_id}, which has "
                "another body, route or option. Use a new key for each new message."
            )
        return Receipt(earlier, duplicate=True)

    def _hops_of_answered(self, route: Route, reply_to: str | None) -> int:
        if reply_to is None:
            return 0
        found = mail.find(self.transaction, reply_to)
        if not found or {found.sender_id, found.recipient_id} != {route.source_id, route.target_id}:
            raise InvalidInputError(
                f"reply_to_message_id: {reply_to} is no message between these two threads"
            )
        if found.state == "cancelled":
            raise ConflictError(f"Message {reply_to} has been cancelled, and cannot be answered")
        return found.hops

    def _hops_of_wake(self, sender: ThreadKey) -> int:
        """Whatever a thread sends while mail has it running is sent because of that mail."""
        if not (last := mail.last_delivered(self.transaction, sender)):
            return 0
        is_live = sa.select(runs.c.due_at).filter_by(run_id=last.run_id)
        return (last.run_hops or 0) if self.transaction.execute(is_live).scalar() else 0

    def _check_room(self, recipient: ThreadKey) -> None:
        count, characters = mail.backlog(self.transaction, recipient)
        for amount, unit, setting in [
            (count + 1, "messages", "max_pending"),
            (characters + len(self.outgoing.body), "characters", "max_pending_characters"),
        ]:
            if amount > (limit := getattr(self.limits, setting)):
                raise TooManyError(
                    f"At most {limit:,} {unit} may wait for thread {recipient.thread_id} "
                    f"(mailbox.{setting}). Send this again once it has been woken."
                )

    def _call(self, recipient: ThreadKey) -> None:
        """Have the recipient woken. Mail counts as activity of both threads."""
        for thread_id in (self.sender_id, recipient.thread_id):
            if row := thread_rows.get(self.transaction, thread_id):
                thread_rows.update(self.transaction, row, {})
        if row and row["status"] == "busy":
            recipient.set_mail_due(self.transaction, when_released())
        else:
            self.store.set_mail_due(self.transaction, recipient, now())

    def _announce(self, thread: ThreadKey, type: str, data: dict[str, Any]) -> None:
        self.store.events.append(self.transaction, thread, [emitted_event(type, data)])


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(jsonio.dumps(parts)).digest()[:16]
