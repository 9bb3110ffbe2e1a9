"""The tables that Aegra has beside those of the stock saver and store."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

from deerflow.maintenance.history import History
from deerflow.maintenance.importing import read_stock
from deerflow.maintenance.stock import StockThread
from deerflow.moving.records import (
    Checkpoints,
    SourceAssistant,
    SourceCron,
    SourceItem,
    SourceRun,
    SourceThread,
    ThreadContents,
    ThreadGraph,
)
from deerflow.moving.sources.tables import Row, Tables
from deerflow.persistence.assistants import Assistant, Definition
from deerflow.persistence.crons import Cron
from deerflow.persistence.thread_meta.base import Ttl
from deerflow.runtime.auth.users import User

TABLES = ("thread", "runs", "assistant", "assistant_versions", "crons", "thread_ttl")

#: The owner of the graphs' own assistants, and of everything on a server without `auth`.
_SYSTEM, _ANONYMOUS = "system", "anonymous"
#: Aegra's routes put this and the user's id before a namespace. Its graphs add nothing.
_USERS = "users"
#: Aegra's first names for the statuses of runs.
_STATUSES = {"completed": "success", "failed": "error", "cancelled": "interrupted"}
_OWN = "WHERE thread_id = thread.thread_id"
#: A state update leaves the thread's row as it is.
_THREAD = f"""*,
    (SELECT count(*) || ' ' || max(checkpoint_id) FROM checkpoints {_OWN}) AS checkpoints,
    (SELECT count(*) FROM checkpoint_writes {_OWN}) AS writes,
    (SELECT count(*) || ' ' || extract(epoch FROM max(updated_at)) FROM runs {_OWN}) AS runs"""


def has_tables(tables: Tables) -> bool:
    return (
        not tables.database.is_sqlite
        and tables.has("thread", "thread_id", "metadata_json", "user_id")
        and tables.has("runs")
        and tables.has("assistant")
    )


class Aegra:
    def __init__(self, tables: Tables, keys: Sequence[bytes]) -> None:
        self._tables, self._keys = tables, keys
        self._user = lru_cache(1024)(self._read_user)
        self._has_parameters = tables.has("runs", "execution_params")

    def threads(self) -> Iterator[SourceThread]:
        return map(self._thread, self._tables.rows("thread", "thread_id", columns=_THREAD))

    def thread(self, thread_id: str) -> SourceThread | None:
        query = f"SELECT {_THREAD} FROM thread WHERE thread_id = :id"
        return next(map(self._thread, self._tables.select(query, id=thread_id)), None)

    def deleted_thread_ids(self) -> list[str]:
        query = "SELECT thread_id FROM checkpoints EXCEPT SELECT thread_id FROM thread ORDER BY 1"
        return [row["thread_id"] for row in self._tables.select(query)]

    def assistants(self) -> Iterator[SourceAssistant]:
        async def versions(assistant_id: str) -> list[Assistant]:
            query = "SELECT * FROM assistant_versions WHERE assistant_id = :id"
            has_any = self._tables.has("assistant_versions")
            return [
                *map(_assistant, self._tables.select(query, id=assistant_id) if has_any else ())
            ]

        for row in self._tables.rows("assistant", "assistant_id"):
            read = partial(versions, row["assistant_id"])
            yield SourceAssistant(_assistant(row), read, self._user(row["user_id"]))

    def crons(self) -> Iterator[SourceCron]:
        for row in self._tables.rows("crons", "cron_id") if self._tables.has("crons") else ():
            payload, fields = row["payload"] or {}, row["schedule"].split()
            cron = Cron(
                row["cron_id"],
                row["assistant_id"],
                row["thread_id"],
                # Aegra has the seconds first, and we have them last.
                " ".join([*fields[1:], fields[0]]) if len(fields) == 6 else row["schedule"],
                payload | {"metadata": row["metadata"] or None},
                timezone=payload.get("timezone"),
                end_time=row["end_time"],
                on_run_completed=row["on_run_completed"],
                enabled=row["enabled"],
                created_at=row["created_at"],
                updated_at=row["updated_at"],
            )
            yield SourceCron(cron, self._user(row["user_id"]))

    def with_owner(self, item: SourceItem) -> SourceItem:
        """An item that a graph has put is taken for a user's if its namespace names just one."""
        match item.namespace:
            case (first, identity, *asked) if first == _USERS:
                owner = self._user(identity)
                return replace(item, owner=owner, asked=tuple(asked) or item.namespace)
        named = self._identities.intersection(item.namespace)
        return replace(item, owner=self._user(*named)) if len(named) == 1 else item

    @cached_property
    def _identities(self) -> set[str]:
        found = self._tables.select("SELECT DISTINCT user_id FROM thread")
        return {row["user_id"] for row in found} - {_ANONYMOUS, _SYSTEM}

    def _read_user(self, identity: str) -> User | None:
        """Aegra keeps all of a user's fields with each of their runs."""
        if identity in (_SYSTEM, _ANONYMOUS):
            return None
        query = """
            SELECT execution_params -> 'user' AS fields FROM runs
            WHERE user_id = :id AND execution_params -> 'user' IS NOT NULL
            ORDER BY created_at DESC LIMIT 1"""
        found = self._tables.select(query, id=identity) if self._has_parameters else []
        return User.of((found[0]["fields"] if found else {}) | {"identity": identity})

    def _thread(self, row: Row) -> SourceThread:
        return SourceThread(
            row["thread_id"],
            row["metadata_json"] or {},
            row["status"],
            row["created_at"],
            row["updated_at"],
            partial(self._contents, row["thread_id"], row["user_id"]),
            [row["checkpoints"], row["writes"], row["runs"]],
            self._user(row["user_id"]),
        )

    async def _contents(self, thread_id: str, identity: str) -> ThreadContents:
        # Each run has the whole state as its `output`, which the checkpoints hold too.
        query = """
            SELECT created_at, updated_at, to_jsonb(runs) - 'output' AS fields
            FROM runs WHERE thread_id = :id ORDER BY created_at"""
        runs = [*map(_run, self._tables.select(query, id=thread_id))]
        contents = ThreadContents(runs, self._checkpoints, runs[-1].error if runs else None)
        contents.is_anonymous = identity == _ANONYMOUS
        if self._tables.has("thread_ttl"):
            query = "SELECT * FROM thread_ttl WHERE thread_id = :id"
            for row in self._tables.select(query, id=thread_id):
                contents.ttl = Ttl(ttl=row["ttl_minutes"], strategy=row["strategy"])
                contents.expires_at = row["expires_at"]
        return contents

    async def _checkpoints(self, history: History, graph: ThreadGraph) -> Checkpoints:
        """Aegra imports each graph's file under a name of its own, which its classes then bear."""
        modules = {
            f"aegra_graphs.{re.sub('[./-]', '_', graph_id)}": module
            for graph_id, module in graph.modules.items()
        }
        with self._tables.database.snapshot() as transaction:
            stock = StockThread(transaction, history.thread_id, history.serde, self._keys, modules)
            read_stock(stock, history)
            found = Checkpoints(stock.size())
        if history.saved and not modules:
            found.notes.append("without the project, classes in a graph's own file load as dicts")
        return found


def _assistant(row: Row) -> Assistant:
    documents = (row.get(name) or {} for name in ("config", "context", "metadata"))
    definition = Definition(
        row["graph_id"], row["name"] or "Untitled", row["description"], *documents
    )
    times = row["created_at"], row.get("updated_at") or row["created_at"]
    return Assistant(row["assistant_id"], row.get("version", 1), *times, definition)


def _run(row: Row) -> SourceRun:
    fields = row["fields"]
    parameters = fields.get("execution_params") or {}
    behavior = parameters.get("behavior") or {}
    options = (parameters.get("execution") or {}) | behavior
    options |= {name: fields.get(name) for name in ("input", "config", "context")}
    options["metadata"] = parameters.get("run_metadata")
    options["stream_subgraphs"] = behavior.get("subgraphs")
    for name in ("interrupt_before", "interrupt_after"):
        if isinstance(node := options.get(name), str) and node != "*":
            options[name] = [node]
    status, message = _STATUSES.get(fields["status"], fields["status"]), fields["error_message"]
    return SourceRun(
        fields["run_id"],
        fields["assistant_id"],
        parameters.get("graph_id"),
        status,
        row["created_at"],
        row["updated_at"],
        options,
        {"error": "Error", "message": message} if message and status != "success" else None,
    )
