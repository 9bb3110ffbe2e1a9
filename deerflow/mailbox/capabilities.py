"""Tokens with which a script uses one thread's mailbox."""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from deerflow.errors import ConflictError, NotFoundError, UnauthenticatedError
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.tables import mail_capabilities as table
from deerflow.persistence.tables import thread_keys
from deerflow.persistence.thread_keys import lock_required_thread
from deerflow.persistence.transaction import Transaction

MAX_CAPABILITIES = 1000

#: It names its thread, so that the table needs no index beside its key.
_TOKEN = re.compile(r"dfm\.([\w-]{2,1400})\.[\w-]{43}", re.ASCII)
_ID_BYTES = 8
_HOLDER = sa.select(table.c.expires_at).join(thread_keys, thread_keys.c.key == table.c.thread_key)


@dataclass(frozen=True, slots=True)
class Capability:
    token: str
    #: The start of the token's hash, which is no secret.
    capability_id: str
    expires_at: datetime


async def issue(database: Database, thread_id: str, seconds: float) -> Capability:
    name = base64.urlsafe_b64encode(thread_id.encode()).decode().rstrip("=")
    token = f"dfm.{name}.{secrets.token_urlsafe(32)}"
    digest, expires_at = _hash(token), now() + timedelta(seconds=seconds)

    def work(transaction: Transaction) -> None:
        thread = lock_required_thread(transaction, thread_id)
        own = table.c.thread_key == thread.key
        transaction.execute(sa.delete(table).where(own, table.c.expires_at <= now()))
        live = transaction.execute(sa.select(sa.func.count()).where(own)).scalar_one()
        if live >= MAX_CAPABILITIES:
            raise ConflictError(
                f"Thread {thread_id} has {MAX_CAPABILITIES:,} capabilities, which is the limit. "
                "Revoke some, or let them expire."
            )
        row = {"thread_key": thread.key, "digest": digest, "expires_at": expires_at}
        transaction.execute(sa.insert(table), row)

    await database.awrite(work)
    return Capability(token, digest[:_ID_BYTES].hex(), expires_at)


async def revoke(database: Database, thread_id: str, capability_id: str | None) -> None:
    """Revoke one of the thread's capabilities, or all of them."""

    def work(transaction: Transaction) -> None:
        own = table.c.thread_key == lock_required_thread(transaction, thread_id).key
        digests = transaction.execute(sa.select(table.c.digest).where(own)).scalars()
        doomed = [d for d in digests if capability_id in (None, d[:_ID_BYTES].hex())]
        if capability_id is not None and not doomed:
            raise NotFoundError("Capability", capability_id)
        transaction.execute(sa.delete(table).where(own, table.c.digest.in_(doomed)))

    await database.awrite(work)


async def thread_of(database: Database, token: str) -> str:
    """Return the id of the thread whose mailbox `token` opens."""
    expires_at = None
    if thread_id := _named_in(token):
        query = _HOLDER.where(thread_keys.c.thread_id == thread_id, table.c.digest == _hash(token))
        expires_at = await database.alookup(lambda t: t.execute(query).scalar())
    if expires_at is None or expires_at <= now():
        raise UnauthenticatedError(
            "X-Mailbox-Capability: the capability is missing, unknown, expired or revoked. "
            "Get one with POST /api/threads/{thread_id}/mailbox/capability.",
            "Mailbox-Capability",
        )
    return thread_id


def _named_in(token: str) -> str:
    if not (parts := _TOKEN.fullmatch(token)):
        return ""
    try:
        return base64.urlsafe_b64decode(parts[1] + "==").decode().replace("\0", "")
    except ValueError:
        return ""


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
