"""Whether a database is encrypted, and giving its transactions the keys that it needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import sqlalchemy as sa

from deerflow.errors import ConfigError, MissingExtraError
from deerflow.persistence import tables
from deerflow.persistence.encryption.ciphers import KEYS
from deerflow.persistence.encryption.keys import ContextSource, Keys, current_context
from deerflow.persistence.transaction import Transaction

if TYPE_CHECKING:
    from deerflow.persistence.encryption.ring import KeyRing

T = TypeVar("T")
Phase = Literal["clear", "encrypting", "encrypted", "decrypting"]

_table = tables.encryption


class State(NamedTuple):
    phase: Phase
    #: In the midst of a change: those of the tables without threads that are encrypted.
    done: list[str]


def state_of(transaction: Transaction) -> State:
    if not sa.inspect(transaction.connection).has_table(_table.name):  # in format 0001
        return State("clear", [])
    row = transaction.execute(sa.select(_table.c.phase, _table.c.done)).first()
    return State(*row) if row else State("clear", [])


def set_state(transaction: Transaction, state: State) -> None:
    transaction.execute(sa.delete(_table))
    if state.phase != "clear":
        transaction.execute(sa.insert(_table), state._asdict())


def new_ring(keys: Keys) -> "KeyRing":
    try:
        from deerflow.persistence.encryption.ring import KeyRing
    except ImportError as error:
        raise MissingExtraError("Encryption at rest", "encryption", error) from None
    return KeyRing(keys)


def give_keys(
    transaction: Transaction, ring: "KeyRing", context: ContextSource | None, *, may_wait: bool
) -> None:
    from deerflow.persistence.encryption.sealing import TransactionKeys

    transaction.notes[KEYS] = TransactionKeys(ring, transaction, context, may_wait=may_wait)


def with_keys(
    work: Callable[[Transaction], T], ring: "KeyRing", *, may_wait: bool
) -> Callable[[Transaction], T]:
    """Return `work` for another thread, where it writes for the tenant of this one."""
    context = current_context.get()

    def keyed(transaction: Transaction) -> T:
        give_keys(transaction, ring, context, may_wait=may_wait)
        try:
            return work(transaction)
        finally:
            del transaction.notes[KEYS]  # the two refer to each other

    return keyed


def open_ring(transaction: Transaction, keys: Keys, name: str) -> "KeyRing | None":
    """Return the keys of the database `name`, or None if it is in the clear."""
    phase = state_of(transaction).phase
    if phase == "clear":
        return None
    if phase != "encrypted":
        raise ConfigError(
            f"Database {name} is partly encrypted, since `deerflow {phase.removesuffix('ing')}` "
            "has not finished. Run `deerflow encrypt` or `deerflow decrypt`."
        )
    return load_ring(transaction, keys, name)


def load_ring(transaction: Transaction, keys: Keys, name: str) -> "KeyRing":
    if not keys:
        raise ConfigError(
            f"Database {name} is encrypted, and its key is missing. Set LANGGRAPH_AES_KEY or "
            "encryption.key_file, or name the project that has its `encryption`."
        )
    ring = new_ring(keys)
    ring.load(transaction, name)
    return ring


def begin_if_new(transaction: Transaction, keys: Keys, name: str) -> None:
    """Make a database that has no content an encrypted one. Any other that is clear is refused."""
    if transaction.connection.dialect.name == "postgresql":  # of those that start at once
        transaction.execute(sa.text(f"LOCK TABLE {_table.name} IN EXCLUSIVE MODE"))
    if state_of(transaction).phase != "clear":
        return
    if _has_content(transaction):
        raise ConfigError(
            f"A key is set, but database {name} is not encrypted, so it would stay in the clear. "
            "Stop its servers and run `deerflow encrypt`, or take the key away."
        )
    set_state(transaction, State("encrypted", []))
    add_first_key(transaction, new_ring(keys))


def add_first_key(transaction: Transaction, ring: "KeyRing") -> None:
    """From then on another master key is known to be wrong."""
    if not ring.keys.handlers.encrypt_blob:
        ring.current_key(transaction, {}, may_wait=True)


def _has_content(transaction: Transaction) -> bool:
    """A graph's own assistant has only what `langgraph.json` says."""
    own = (
        tables.thread_keys,
        tables.store_items,
        tables.crons,
        tables.deliveries,
        tables.usage_users,
    )
    if any(transaction.execute(sa.select(sa.exists().select_from(t))).scalar() for t in own):
        return True
    transaction.execute(sa.delete(tables.idempotency_keys))  # whose runs are gone
    versions = tables.assistant_versions.c
    found = transaction.execute(sa.select(versions.version, versions.definition)).all()
    return not all(is_from_manifest(*row) for row in found)


def is_from_manifest(version: int, definition: dict[str, object]) -> bool:
    """Whether an assistant's definition is stored in the clear. No tenant's key would suit it."""
    is_bare = version == 1 and not (definition.get("config") or definition.get("context"))
    is_own = definition.get("metadata") == {"created_by": "system"}
    return is_bare and is_own and definition.get("name") == definition.get("graph_id")
