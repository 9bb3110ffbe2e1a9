"""A thread's finished runs, and the options of a run as another server has stored them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import sqlalchemy as sa
from pydantic import ValidationError

from deerflow import jsonio
from deerflow.config.http import is_credential
from deerflow.errors import DamagedDataError, InvalidInputError
from deerflow.maintenance.history import History
from deerflow.moving.records import SourceRun
from deerflow.moving.report import RUN, Omission
from deerflow.persistence import tables
from deerflow.persistence.database import Database
from deerflow.persistence.journal import insert_rows
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.model import Run, RunError, RunStatus, run_payload
from deerflow.runtime.options import RunOptions
from deerflow.runtime.runs.launcher import callers_settings
from deerflow.runtime.runs.store import rows

_ENDED = ("success", "error", "timeout", "interrupted")


def options_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `RunOptions` takes of them, without what the source has added for itself."""
    options = {k: v for k, v in given.items() if k in RunOptions.model_fields and v is not None}
    if given.get("checkpoint_during") is False:
        options.setdefault("durability", "exit")
    if config := options.get("config"):
        settings = callers_settings(config.get("configurable") or {})
        settings = {key: value for key, value in settings.items() if not key.startswith("__")}
        options["config"] = config | {"configurable": settings}
    try:
        RunOptions.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidInputError(
            f"this server does not take its {problem['loc'][0]}: {problem['msg']}"
        ) from None
    return options


def ended_runs(
    offered: Iterable[SourceRun], thread_id: str, graph_id: str | None, secrets: ContextSecrets
) -> tuple[list[Run], list[Omission]]:
    """A live run stays in the source, or it would run on both sides."""
    runs, omissions = [], []
    for each in offered:
        if each.status not in _ENDED:
            omissions.append(Omission(RUN, f"its status is {each.status}: import again later"))
            continue
        try:
            options = RunOptions.model_validate(options_of(each.options))
        except InvalidInputError as error:
            omissions.append(Omission(RUN, str(error)))
            continue
        options.config.configurable = _without_credentials(options.config.configurable)
        options.context = _without_credentials(options.context)
        graph = each.graph_id or graph_id or ""
        run = Run(
            each.run_id,
            thread_id,
            each.assistant_id or default_assistant_id(graph),
            graph,
            secrets.set_aside(options, None)[0],
            status=cast(RunStatus, each.status),
            created_at=each.created_at,
            updated_at=each.updated_at,
            attempt=1,
            error=cast(RunError | None, each.error),
        )
        runs.append(run)
    return runs, omissions


def run_ids(transaction: Transaction, thread: ThreadKey | None) -> set[str]:
    query = sa.select(tables.runs.c.run_id).filter_by(thread_key=thread.key if thread else None)
    return set(transaction.execute(query).scalars())


def write_runs(
    database: Database,
    transaction: Transaction,
    thread: ThreadKey,
    history: History,
    runs: Sequence[Run],
) -> None:
    """Add the runs to a locked thread, and compare what is read back."""
    if not runs:
        return
    made = (rows.to_row(run, rows.encode(history.encoder, run)) for run in history.paced(runs))
    ended = [replace(row, columns=row.columns | {"due_at": None}) for row in made]
    insert_rows(transaction, thread, history.space, ended)
    wanted, shown = {run.run_id: run for run in runs}, ContextSecrets()
    query = sa.select(tables.runs).filter_by(thread_key=thread.key)
    try:
        for row in transaction.execute(query).mappings().all():
            if run := wanted.get(row["run_id"]):
                stored = rows.decode(database, transaction, thread, row)
                copy, original = (jsonio.dumps(run_payload(r, shown)) for r in (stored, run))
                if copy != original or stored.error != run.error:
                    raise DamagedDataError(
                        f"The copy of run {run.run_id} differs from the original"
                    )
    finally:
        database.spaces.discard(thread.thread_id)  # the transaction may yet be rolled back


def _without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    """Other servers store the headers that they hand to graphs. We keep none past a run's end."""
    return {
        key: value
        for key, value in settings.items()
        if not (is_credential(key) and ("-" in key or key in ("authorization", "cookie")))
    }
