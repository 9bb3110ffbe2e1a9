"""A thread with its row, checkpoints and runs, in one transaction."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypedDict, cast

import sqlalchemy as sa

from deerflow import jsonio
from deerflow.errors import ConflictError, DamagedDataError
from deerflow.maintenance.changes import Outcome, Stamp, commit, stored_bytes
from deerflow.maintenance.history import History, Inventory
from deerflow.maintenance.importing import (
    import_thread,
    inventory_of,
    is_ahead,
    materialize,
    notes_on,
    replace_checkpoints,
)
from deerflow.maintenance.summary import describe_latest
from deerflow.moving.records import (
    BareThread,
    Checkpoints,
    SourceThread,
    ThreadContents,
    ThreadGraph,
)
from deerflow.moving.report import RUN, Omission
from deerflow.moving.runs import ended_runs, run_ids, write_runs
from deerflow.moving.target import Target
from deerflow.persistence import tables
from deerflow.persistence.columns import now
from deerflow.persistence.thread_keys import ThreadKey, find_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import NewThread, Summary, ThreadRecord, Ttl
from deerflow.persistence.thread_meta.rows import ThreadRow
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.objects import collect_garbage
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.auth.users import without_secrets
from deerflow.runtime.graphs.context import for_edges
from deerflow.runtime.model import Run
from deerflow.runtime.threads import Thread

#: Where a thread's `settings` have its `_Receipt`. Its first run here replaces them.
_RECEIPT = "imported"
_NO_OWNER = "it has no owner, so the project's auth may hide it from every user"
_UNCHANGED = "it is here already"


class _Receipt(TypedDict):
    """What the last import found and left."""

    #: A digest of the source's version of the thread, and of the command's options.
    source: str
    #: A digest of the thread as it was left here. None if it had changes of its own.
    left: str | None
    #: How many omissions another import may mend.
    omissions: int
    #: The fields of the others, which it reports again without reading the thread.
    lost: list[list[Any]]


@dataclass(frozen=True, slots=True)
class _Here:
    thread_id: str
    stamp: Stamp
    row: ThreadRow | None
    inventory: Inventory
    run_ids: set[str]

    @property
    def is_untouched(self) -> bool:
        """Whether it has nothing but what an import has brought."""
        if self.row is None:
            return not self.inventory
        receipt = _receipt_of(self.row)
        return bool(receipt and receipt["left"] == _fingerprint(self.row, self.inventory))


async def move_thread(target: Target, offered: SourceThread | BareThread) -> Outcome:
    """Bring in a thread, or what the source has added to it since it was last brought in."""
    if isinstance(offered, BareThread):
        return await _move_bare(target, offered)
    thread_id, database = offered.thread_id, target.database
    version = _version_of(target, offered)
    row = await database.aread(lambda transaction: thread_rows.get(transaction, thread_id))
    if (last := _receipt_of(row)) and last["source"] == version and not last["omissions"]:
        _report(target, thread_id, [Omission(*each) for each in last.get("lost", ())])
        return Outcome(False, note=_UNCHANGED)

    here = await database.aread(lambda transaction: _look(target, transaction, thread_id))
    contents = await offered.read_contents()
    graph_id = _graph_of(target, offered, contents)
    runs, omissions = ended_runs(contents.runs, thread_id, graph_id, target.secrets)
    columns = await _columns(target, offered, contents, graph_id, runs)
    graph = await _build_graph(target, thread_id, columns)
    history = History(thread_id, database.serde)
    checkpoints = await contents.read_checkpoints(history, graph)
    omissions += checkpoints.omissions
    inventory = history.inventory()

    receipt = _Receipt(
        source=version,
        left=_fingerprint(columns, inventory),
        omissions=sum(not each.is_final for each in omissions),
        lost=[[*each] for each in omissions if each.is_final],
    )
    is_older = here.row is not None and offered.updated_at < here.row["updated_at"]
    replaces = here.is_untouched and not is_older
    if replaces:
        is_new = receipt != last
    else:
        is_new = _merge(here, columns, inventory, runs, checkpoints)
        receipt["left"] = None
    outcome = Outcome(False, note=_UNCHANGED)
    if is_new:
        columns["settings"] |= {_RECEIPT: receipt}
        outcome = await _write(target, here, columns, history, graph, runs, replaces=replaces)
        outcome.bytes_before = checkpoints.source_bytes
        notes = [outcome.note, *checkpoints.notes]
        if graph_id and target.lacks_graph(graph_id):
            notes.append(f"the project has no graph {graph_id}, so it can only be read")
        if contents.is_anonymous and target.owners.policy:
            notes.append(_NO_OWNER)
        outcome.note = "; ".join(filter(None, notes))
        target.report.imported[RUN] += len({run.run_id for run in runs} - here.run_ids)
    _report(target, thread_id, omissions)
    return outcome


def _report(target: Target, thread_id: str, omissions: list[Omission]) -> None:
    for omission in omissions:
        target.report.omit(thread_id, omission)


async def _move_bare(target: Target, offered: BareThread) -> Outcome:
    outcome = await import_thread(
        offered.database,
        target.database,
        target.service,
        offered.thread_id,
        graph_id=target.graph_id,
        dry_run=target.dry_run,
        keys=target.keys,
        default_graph_id=target.graphs.default_id,
    )
    if outcome.changed and target.owners.policy:
        outcome.note = "; ".join(filter(None, [outcome.note, _NO_OWNER]))
    return outcome


def _look(target: Target, transaction: Transaction, thread_id: str) -> _Here:
    stamp, inventory = inventory_of(transaction, target.database, thread_id)
    if row := thread_rows.get(transaction, thread_id):
        thread_rows.require_readable(row)
    thread = find_thread(transaction, thread_id)
    return _Here(thread_id, stamp, row, inventory, run_ids(transaction, thread))


def _graph_of(target: Target, offered: SourceThread, contents: ThreadContents) -> str | None:
    names = (offered.metadata.get("graph_id"), *(run.graph_id for run in contents.runs[-1:]))
    return next((name for name in names if name and isinstance(name, str)), target.graph_id)


async def _columns(
    target: Target,
    offered: SourceThread,
    contents: ThreadContents,
    graph_id: str | None,
    runs: list[Run],
) -> dict[str, Any]:
    """Return the thread's row, without what describes its state."""
    metadata = offered.metadata | ({"graph_id": graph_id} if graph_id else {})
    metadata = await target.owners.of_thread(offered.owner, offered.thread_id, metadata)
    owner = offered.owner or contents.creator
    ttl, expires_at = contents.ttl, contents.expires_at
    default = target.project.checkpointer.ttl if target.project else None
    if ttl is None and default and default.default_ttl:
        ttl = Ttl(ttl=default.default_ttl, strategy=default.strategy)
    if ttl and not expires_at:  # from now, or the first sweep could delete what has just come
        expires_at = now() + timedelta(minutes=ttl["ttl"])
    return {
        "metadata": metadata,
        "graph_id": graph_id,
        "assistant_id": runs[-1].assistant_id
        if runs
        else graph_id and default_assistant_id(graph_id),
        "settings": runs[-1].settings if runs else {},
        "owner": without_secrets(owner) if owner else None,
        "status": offered.status,
        "error": contents.error,
        "ttl": ttl,
        "expires_at": expires_at,
        "created_at": offered.created_at,
        "updated_at": offered.updated_at,
        "state_updated_at": contents.state_updated_at or offered.updated_at,
    }


async def _build_graph(target: Target, thread_id: str, columns: Mapping[str, Any]) -> ThreadGraph:
    record = cast(ThreadRecord, {**columns, "thread_id": thread_id})
    return ThreadGraph(
        await target.service.reader(Thread(record)),
        lambda config, graph: for_edges(config, graph, record, columns["settings"]),
        target.modules,
    )


def _merge(
    here: _Here,
    columns: dict[str, Any],
    offered: Inventory,
    runs: list[Run],
    checkpoints: Checkpoints,
) -> bool:
    """Add to `columns` what was done here. Returns whether the source has anything new."""
    thread_id, row, present = here.thread_id, here.row, here.inventory
    if checkpoints.are_rebuilt:
        offered, present = _without_writes(offered), _without_writes(present)
    has_more = is_ahead(offered, present, thread_id)
    if row is None:  # another program has written it with `SqlSaver`
        return present <= offered
    ours, theirs = row["metadata"], columns["metadata"]
    is_later = columns["updated_at"] > row["updated_at"]
    has_runs = any(run.run_id not in here.run_ids for run in runs)
    if not present <= offered or here.run_ids - {run.run_id for run in runs}:  # it has gone on here
        if has_more or has_runs or (is_later and ours | theirs != ours):
            raise ConflictError(
                f"Thread {thread_id} has changed both here and in the source. To take the "
                "source's, delete the one here first."
            )
        return False
    columns["metadata"] = ours | theirs if is_later else theirs | ours
    columns["updated_at"] = max(columns["updated_at"], row["updated_at"])
    if row["ttl"] and not is_later:
        columns |= {"ttl": row["ttl"], "expires_at": row["expires_at"]}
    return has_more or has_runs or columns["metadata"] != ours


def _without_writes(inventory: Inventory) -> Inventory:
    return {at for at in inventory if not at[2:]}


async def _write(
    target: Target,
    here: _Here,
    columns: dict[str, Any],
    history: History,
    built: ThreadGraph,
    runs: list[Run],
    *,
    replaces: bool,
) -> Outcome:
    graph = built.reader.graph if built.reader.has_graph else None
    await materialize(history, graph)
    summary = await describe_latest(history, graph)
    outcome = Outcome(True, len(history.saved), note=notes_on(history, summary, graph))

    def write(transaction: Transaction, thread: ThreadKey) -> None:
        row = thread_rows.get(transaction, thread.thread_id)
        if row != here.row:
            raise ConflictError(f"Thread {thread.thread_id} was changed here meanwhile")
        replace_checkpoints(transaction, thread, history)
        if replaces and here.run_ids:
            transaction.execute(sa.delete(tables.runs).filter_by(thread_key=thread.key))
        new = runs if replaces else [run for run in runs if run.run_id not in here.run_ids]
        write_runs(target.database, transaction, thread, history, new)
        _write_row(transaction, thread, row, columns, history, summary)
        if here.stamp:
            collect_garbage(transaction, thread)
        history.check_stored(transaction, thread)
        outcome.bytes_after = stored_bytes(transaction, thread)

    await commit(target.database, history.thread_id, here.stamp, write, dry_run=target.dry_run)
    return outcome


def _write_row(
    transaction: Transaction,
    thread: ThreadKey,
    row: ThreadRow | None,
    columns: dict[str, Any],
    history: History,
    summary: Summary,
) -> None:
    status = columns["status"]
    if status not in ("idle", "interrupted", "error") or (
        status == "interrupted" and history.saved and summary.status == "idle"
    ):
        status = summary.status
    columns = columns | {"status": status, "rest_status": status}
    row = row or thread_rows.insert(
        transaction, thread, NewThread(thread.thread_id, columns["metadata"])
    )
    described = thread_rows.summary_changes(transaction, thread, history.space, summary)
    thread_rows.update(transaction, row, described | columns, touch=False)
    stored = thread_rows.get(transaction, thread.thread_id) or {}
    if jsonio.dumps({name: stored.get(name) for name in columns}) != jsonio.dumps(columns):
        raise DamagedDataError(f"The copy of thread {thread.thread_id} differs from the original")


def _receipt_of(row: ThreadRow | None) -> _Receipt | None:
    return cast(_Receipt | None, (row["settings"] or {}).get(_RECEIPT)) if row else None


def _version_of(target: Target, offered: SourceThread) -> str:
    """A thread is brought again when the project has got `auth`, or its graph."""
    theirs = (
        offered.thread_id,
        offered.metadata,
        offered.status,
        offered.updated_at,
        offered.version,
    )
    named = offered.metadata.get("graph_id")
    has_graph = isinstance(named, str) and named in target.graphs
    ours = target.graph_id, has_graph, target.owners.key, target.owners.policy is not None
    return _digest([theirs, offered.owner and offered.owner.identity, ours])


def _fingerprint(row: Mapping[str, Any], inventory: Inventory) -> str:
    return _digest([row["updated_at"], row["metadata"], sorted(map(repr, inventory))])


def _digest(value: Any) -> str:
    return hashlib.sha256(jsonio.dumps(value)).hexdigest()[:24]
