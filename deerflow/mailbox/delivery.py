"""Giving a thread its mail. A message is delivered by the write that stores its run."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import structlog

from deerflow.errors import (
    DatabaseUnavailableError,
    DeerflowError,
    GraphUnavailableError,
    ImpossibleRequestError,
    KeyUnavailableError,
    describe,
)
from deerflow.mailbox import mail
from deerflow.mailbox.framing import as_input
from deerflow.mailbox.mail import Letter, Mail
from deerflow.mailbox.readiness import after_failures, blocked_until, when_released
from deerflow.persistence.columns import now
from deerflow.persistence.thread_keys import ThreadKey, find_thread, lock_existing_thread
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import ThreadRecord
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.users import acting_as
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.model import Ending, Run
from deerflow.runtime.options import RunOptions
from deerflow.runtime.runs.launcher import PreparedRun, RunRequest
from deerflow.runtime.threads import Thread
from deerflow.runtime.worker.context import emitted_event
from deerflow.turns.prompting import plan_addition
from deerflow.turns.reading import MessageReader

logger = structlog.get_logger(__name__)

PURPOSE = {"purpose": "mailbox_wake"}
_MAX_FAILURES = 100
_id_of = attrgetter("message_id")


class _OvertakenError(Exception):
    """A run, an edit, a cancel or another process has come first."""


class Courier:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.runs.store
        self._database = runtime.database

    async def deliver(self, thread_id: str) -> None:
        """Wake the thread if it may be woken, and else note when to try again."""
        problem = None
        try:
            if letters := await self._database.aread(partial(self._deliverable, thread_id)):
                thread = await self._runtime.threads.get(thread_id)
                prepared, these = (
                    await self._prepare(thread, letters),
                    [each.mail for each in letters],
                )
                hand_over = partial(self._hand_over, prepared, these, thread.record)
                await self._runtime.runs.submit(prepared.run, also=hand_over)
                return
        except _OvertakenError:
            pass
        except DatabaseUnavailableError:
            raise
        except Exception as error:  # noqa: BLE001 - whatever it is, the mail has to stay
            problem = str(error) if isinstance(error, DeerflowError) else describe(error)
        await self._database.awrite(partial(self._put_off, thread_id, problem))

    def take_back(
        self, transaction: Transaction, thread: ThreadKey, run: Run, ending: Ending
    ) -> None:
        """Let mail wait again if its run ends, or is undone, without the state having it."""
        if ending.took_input or run.options.metadata.get("purpose") != PURPOSE["purpose"]:
            return
        if these := mail.delivered_to(transaction, thread, run.run_id):
            mail.update(transaction, thread, these, state="pending", run_id=None, run_hops=None)
            failures = 0
            if ending.error and not ending.rolled_back:
                failures = self._count_failure(transaction, thread, these, ending.error["message"])
            self._store.set_mail_due(transaction, thread, after_failures(failures))

    def _deliverable(self, thread_id: str, transaction: Transaction) -> list[Letter]:
        thread = find_thread(transaction, thread_id)
        if not thread or blocked_until(self._store, transaction, thread):
            return []
        waiting = mail.waiting(transaction, thread)
        return [mail.opened(self._database, transaction, thread, each) for each in waiting]

    async def _prepare(self, thread: Thread, letters: Sequence[Letter]) -> PreparedRun:
        runtime, thread_id = self._runtime, thread.thread_id
        owner = await runtime.authorizer.owner_of(thread_id) if runtime.authorizer else None
        if not (assistant_id := assistant_of(runtime, thread)):
            raise ImpossibleRequestError(
                f"Thread {thread_id} has no assistant yet. Run one on it, or set `assistant_id` "
                "or `graph_id` in its metadata."
            )
        graph_id = (await runtime.assistants.get(assistant_id)).definition.graph_id
        if graph_id != thread.record.get("graph_id"):  # the assistant has been given another graph
            thread = thread.read_by(assistant_id)
        with acting_as(owner):
            reader = MessageReader(runtime.threads, thread)
            graph = (await reader.accessor()).graph
            if not _takes_messages(graph):
                raise ImpossibleRequestError(f"Graph {graph_id} takes no `messages` as its input")
            if await self._hides_breakpoint(reader):
                raise ImpossibleRequestError(
                    f"Thread {thread_id} still waits at a breakpoint, as its last run never began"
                )
            plan = await plan_addition(reader, graph, [as_input(letter) for letter in letters])
            options = wake_options(plan.input)
            prepared = await runtime.launcher.prepare(
                RunRequest(thread_id, assistant_id, options, user=owner)
            )
        prepared.run.options.metadata |= PURPOSE  # a handler of the project's may have replaced it
        return prepared

    async def _hides_breakpoint(self, reader: MessageReader) -> bool:
        """A run whose graph could not be built sets the status `error`, and answers nothing."""
        thread_id, record = reader.thread.thread_id, reader.thread.record
        cause = (record.get("error") or {}).get("error")
        if record["status"] != "error" or cause != GraphUnavailableError.__name__:
            return False
        state = await (await reader.accessor()).aget(thread_config(thread_id))
        run_id = (state.metadata or {}).get("run_id")
        if not (state.next and run_id) or any(task.error for task in state.tasks):
            return False
        run = await self._store.find(thread_id, run_id)
        return run is not None and run.status == "success"

    def _hand_over(
        self,
        prepared: PreparedRun,
        these: list[Mail],
        seen: ThreadRecord,
        transaction: Transaction,
        thread: ThreadKey,
    ) -> None:
        """Mail that came after `prepared` is left for later, or a flood would allow no wake."""
        row = thread_rows.get(transaction, thread.thread_id)
        if not row or row["state_updated_at"].isoformat() != seen.get("state_updated_at"):
            raise _OvertakenError  # the input was made for that state
        waiting = mail.waiting(transaction, thread)
        is_same = [*map(_id_of, waiting[: len(these)])] == [*map(_id_of, these)]
        if not is_same or blocked_until(self._store, transaction, thread):
            raise _OvertakenError
        if prepared.check:
            prepared.check(transaction, thread)
        hops, run_id = max(each.hops for each in these), prepared.run.run_id
        mail.update(transaction, thread, these, state="delivered", run_id=run_id, run_hops=hops)
        thread.set_mail_due(transaction, when_released() if waiting[len(these) :] else None)

    def _put_off(self, thread_id: str, problem: str | None, transaction: Transaction) -> None:
        if not (thread := lock_existing_thread(transaction, thread_id)):
            return
        try:
            waiting = mail.waiting(transaction, thread)
        except KeyUnavailableError:
            thread.set_mail_due(transaction, after_failures(_MAX_FAILURES))
            return
        if not waiting:
            due = None
        elif problem:
            due = after_failures(self._count_failure(transaction, thread, waiting, problem))
        else:
            due = blocked_until(self._store, transaction, thread) or now()
        thread.set_mail_due(transaction, due)

    def _count_failure(
        self, transaction: Transaction, thread: ThreadKey, these: list[Mail], problem: str
    ) -> int:
        """Return how often the newest message has failed before. Its first failure is told."""
        before = min(each.failures for each in these)
        mail.update(transaction, thread, these, failures=min(before + 1, _MAX_FAILURES))
        if not before:
            event = emitted_event("mailbox.stalled", {"reason": problem, "pending": len(these)})
            self._store.events.append(transaction, thread, [event])
            cause = "see its event mailbox.stalled" if self._database.ring else problem
            logger.warning("mail has to wait", thread_id=thread.thread_id, cause=cause)
        return before


def wake_options(given: dict[str, Any]) -> RunOptions:
    """A wake streams, and is stopped, as a turn does."""
    return RunOptions.model_validate(
        {
            "input": given,
            "metadata": PURPOSE,
            "multitask_strategy": "reject",
            "stream_mode": ["messages-tuple", "custom"],
            "keep_stopped_turn": True,
        }
    )


def assistant_of(runtime: Runtime, thread: Thread) -> str | None:
    return thread.assistant_name or runtime.graphs.default_id


def _takes_messages(graph: Graph) -> bool:
    """LangGraph drops the keys of an input that its schema lacks, and says nothing."""
    builder = getattr(graph, "builder", None)
    keys = builder.schemas[builder.input_schema] if builder else graph.channels
    return "messages" in keys
