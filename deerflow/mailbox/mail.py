"""A message, and its row. Changes need the lock of the recipient, whose row it is."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import Cipher, thread_cipher
from deerflow.persistence.tables import mail as table
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import objects
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.space import Record
from deerflow.persistence.values.workspace import Workspace

State = Literal["pending", "delivered", "cancelled"]


@dataclass(slots=True)
class Mail:
    """The fields are those of `tables.mail`."""

    recipient_id: str
    seq: int
    message_id: str
    request: bytes
    route_id: str
    sender_id: str
    state: State
    created_at: datetime
    reply_to: str | None
    expects_reply: bool
    hops: int
    length: int
    failures: int = 0
    run_id: str | None = None
    run_hops: int | None = None
    record: bytes | None = None

    def heading(self) -> dict[str, Any]:
        """What events and the inbox tell of it. The text is in no event."""
        return {
            "message_id": self.message_id,
            "route_id": self.route_id,
            "source_thread_id": self.sender_id,
            "target_thread_id": self.recipient_id,
            "reply_to_message_id": self.reply_to,
            "expects_reply": self.expects_reply,
            "hops": self.hops,
        }


@dataclass(frozen=True, slots=True)
class Letter:
    """A message with its text."""

    mail: Mail
    #: The body in its frame, as a model sees it.
    text: str
    #: Where in `text` the body begins.
    start: int
    #: What the recipient calls the sender.
    label: str | None

    @property
    def end(self) -> int:
        return self.start + self.mail.length

    @property
    def body(self) -> str:
        return self.text[self.start : self.end]


_STORED = [field.name for field in fields(Mail)][1:]
_ALL = sa.select(thread_keys.c.thread_id, *(table.c[name] for name in _STORED)).join(
    thread_keys, thread_keys.c.key == table.c.thread_key
)
_OF_THREAD = table.c.thread_key == sa.bindparam("thread")
_others = table.alias()
_LAST_DELIVERED = (
    sa.select(_others.c.seq)
    .where(_others.c.thread_key == sa.bindparam("thread"), _others.c.state == "delivered")
    .order_by(_others.c.seq.desc())
    .limit(1)
    .scalar_subquery()
)
# Mail is delivered in order, so what waits is found from the end, however much came before.
_WAITS = sa.and_(
    _OF_THREAD, table.c.seq > sa.func.coalesce(_LAST_DELIVERED, 0), table.c.state == "pending"
)


def find(transaction: Transaction, message_id: str) -> Mail | None:
    query = _ALL.add_columns(table.c.thread_key).where(table.c.message_id == message_id)
    if (row := transaction.execute(query).first()) is None:
        return None
    return _decrypted(thread_cipher(transaction, row[-1], row[0]), Mail(*row[:-1]))


def waiting(transaction: Transaction, thread: ThreadKey) -> list[Mail]:
    """Return the thread's pending mail, oldest first."""
    return _select(transaction, thread, _ALL.where(_WAITS).order_by(table.c.seq))


def backlog(transaction: Transaction, thread: ThreadKey) -> tuple[int, int]:
    """Return how many messages and characters wait."""
    query = sa.select(sa.func.count(), sa.func.sum(table.c.length)).where(_WAITS)
    count, characters = transaction.execute(query, {"thread": thread.key}).one()
    return count, characters or 0


def last_delivered(transaction: Transaction, thread: ThreadKey) -> Mail | None:
    found = _select(transaction, thread, _ALL.where(_OF_THREAD, table.c.seq == _LAST_DELIVERED))
    return found[0] if found else None


def delivered_to(transaction: Transaction, thread: ThreadKey, run_id: str) -> list[Mail]:
    return _select(transaction, thread, _ALL.where(_OF_THREAD, table.c.run_id == run_id))


def page(
    transaction: Transaction,
    thread: ThreadKey,
    states: Sequence[State],
    limit: int,
    before: int | None,
) -> list[Mail]:
    """Return the newest `limit` messages, oldest first."""
    query = _ALL.where(_OF_THREAD, table.c.state.in_(states))
    if before is not None:
        query = query.where(table.c.seq < before)
    return _select(transaction, thread, query.order_by(table.c.seq.desc()).limit(limit))[::-1]


def insert(database: Database, transaction: Transaction, thread: ThreadKey, letter: Letter) -> None:
    """The text becomes the node that the run's input and the state will refer to."""
    space = database.spaces[thread.thread_id]
    text = Encoder(Workspace(space, database.serde)).encode(letter.text, "mail")
    record = Record([text, letter.start, letter.label])
    objects.store(transaction, thread, space, record.nodes)
    row = {name: getattr(letter.mail, name) for name in _STORED}
    row |= {"thread_key": thread.key, "record": record.data()}
    transaction.execute(sa.insert(table), thread.cipher(transaction).seal_row(table, row))


def update(
    transaction: Transaction, thread: ThreadKey, these: Sequence[Mail], **changes: Any
) -> None:
    which = table.c.thread_key == thread.key, table.c.seq.in_([each.seq for each in these])
    transaction.execute(sa.update(table).where(*which).values(changes))
    for each in these:
        for name, value in changes.items():
            setattr(each, name, value)


def opened(database: Database, transaction: Transaction, thread: ThreadKey, mail: Mail) -> Letter:
    assert mail.record, "a cancelled message has no text"
    space = database.spaces[thread.thread_id]
    text, start, label = objects.open_record(transaction, thread, space, mail.record)
    return Letter(mail, build(text, database.serde), start, label)


def _select(transaction: Transaction, thread: ThreadKey, query: sa.Executable) -> list[Mail]:
    found = transaction.execute(query, {"thread": thread.key}).all()
    return [_decrypted(thread.cipher(transaction), Mail(*row)) for row in found]


def _decrypted(cipher: Cipher, mail: Mail) -> Mail:
    mail.request = cipher.open(table.c.request, mail.request, mail.seq)
    mail.record = cipher.open(table.c.record, mail.record, mail.seq)
    return mail
