"""A run as a row."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.persistence.columns import now
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import thread_cipher
from deerflow.persistence.journal import Row
from deerflow.persistence.statements import Prepared
from deerflow.persistence.tables import runs
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.encoding import Encoder
from deerflow.persistence.values.objects import open_record
from deerflow.persistence.values.space import Record
from deerflow.runtime.model import Cancel, Run
from deerflow.runtime.options import RunOptions

_INSERT = Prepared(sa.insert(runs))
_THIS = runs.c.run_id == sa.bindparam("this")
_UPDATE = Prepared(sa.update(runs).where(_THIS))
_DELETE = Prepared(sa.delete(runs).where(_THIS))
_FIELDS = ("assistant_id", "graph_id", "stateless", "survives_rollback")
_STATE = (
    "status",
    "created_at",
    "updated_at",
    "attempt",
    "first_seq",
    "cancel",
    "error",
    "usage",
    "models",
)
_WHILE_LIVE = ("started_at", "handbacks", "traceparent", "caller", "user_key")


def encode(encoder: Encoder, run: Run) -> Record:
    """The input shares its text with the thread, and the rest is the same for most runs."""
    options = run.options.model_dump(exclude_defaults=True, exclude={"input"})
    command = options.pop("command", None)
    if run.context_keys:  # among the options, where a reader passes over keys that it lacks
        options["context_keys"] = run.context_keys
    if run.keeps_pause:
        options["keeps_pause"] = True
    usual = {name: getattr(run, name) for name in _FIELDS} | {"options": options}
    parts = {
        "options": jsonio.dumps(usual).decode(),
        "input": run.options.input,
        "command": command,
    }
    if run.task_request:
        parts["task_request"] = run.task_request
    return Record([encoder.encode(value, name) for name, value in parts.items()])


def to_row(run: Run, record: Record) -> Row:
    due_at = run.created_at + timedelta(seconds=run.options.after_seconds)
    columns = {name: getattr(run, name) for name in _STATE + _WHILE_LIVE}
    return Row(_INSERT, columns | {"run_id": run.run_id, "due_at": due_at}, record)


def decode(
    database: Database, transaction: Transaction, thread: ThreadKey, row: Mapping[Any, Any]
) -> Run:
    space = database.spaces[thread.thread_id]
    row = thread.cipher(transaction).open_row(runs, row)
    refs = open_record(transaction, thread, space, row["record"])
    usual, run_input, command, *more = (build(ref, database.serde) for ref in refs)
    usual = jsonio.loads(usual)
    usual["context_keys"] = usual["options"].pop("context_keys", [])
    usual["keeps_pause"] = usual["options"].pop("keeps_pause", False)
    usual["options"] = RunOptions(**usual["options"], input=run_input, command=command)
    usual["task_request"] = more[0] if more else None
    state = {name: row[name] for name in _STATE + _WHILE_LIVE}
    return Run(row["run_id"], thread.thread_id, **usual, **state, thread_key=thread.key)


def outline(thread: ThreadKey, row: Mapping[Any, Any]) -> Run:
    """Return as much of a run as a cancel needs, which takes no key."""
    state = {name: row[name] for name in ("status", "attempt", "cancel")}
    return Run(row["run_id"], thread.thread_id, "", "", RunOptions(after_seconds=0), **state)


def update(transaction: Transaction, run: Run, **changes: Any) -> None:
    changes["updated_at"] = now()
    for name, value in changes.items():
        setattr(run, name, value)
    ended = {} if run.is_live else dict.fromkeys(("due_at", *_WHILE_LIVE))
    if error := changes.get("error"):
        assert run.thread_key is not None
        cipher = thread_cipher(transaction, run.thread_key, run.thread_id)
        changes["error"] = cipher.seal(runs.c.error, error, run.run_id)
    transaction.run(_UPDATE, {"this": run.run_id, **changes, **ended})


def delete(transaction: Transaction, run: Run) -> None:
    transaction.run(_DELETE, {"this": run.run_id})


def mark_cancelled(transaction: Transaction, run: Run, cancel: Cancel) -> None:
    """The first cancel counts, unless a later one asks for a rollback."""
    if run.cancel is None or cancel["action"] == "rollback":
        update(transaction, run, cancel=cancel)
