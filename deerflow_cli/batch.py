"""Doing a job to one thread after another, and telling how each went."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

import typer

from deerflow.errors import (
    DatabaseUnavailableError,
    DeerflowError,
    NotFoundError,
    ThreadBusyError,
    describe,
)
from deerflow.maintenance.changes import Outcome
from deerflow_cli.terminal import complain, count, progress, say, size


@dataclass(slots=True)
class Batch:
    #: What is done to a thread, such as "converted".
    verb: str
    dry_run: bool
    #: Whether the user named the threads. Skipping one is then a failure.
    named: bool = False
    changed: list[Outcome] = field(default_factory=list)
    unchanged: int = 0
    skipped: int = 0
    failed: int = 0

    def run(
        self, thread_ids: Sequence[str], job: Callable[[str], Coroutine[Any, Any, Outcome]]
    ) -> None:
        with asyncio.Runner() as runner:
            for thread_id in progress([*dict.fromkeys(thread_ids)], "Threads"):
                try:
                    self._report(thread_id, runner.run(job(thread_id)))
                except ThreadBusyError:
                    self.skipped += 1
                    say(f"skipped {thread_id}: it is running")
                except DatabaseUnavailableError:
                    raise
                except Exception as error:  # noqa: BLE001 - it must not stop the other threads
                    self._fail(thread_id, error)
        say(
            f"{count(len(self.changed), 'thread')} {self.done}, {self.unchanged:,} unchanged, "
            f"{self.skipped:,} skipped, {self.failed:,} failed"
        )
        if self.changed:
            before = sum(outcome.bytes_before for outcome in self.changed)
            after = sum(outcome.bytes_after for outcome in self.changed)
            say(f"Data: {before_and_after(before, after)}")

    def finish(self) -> None:
        if self.dry_run:
            say("This was a dry run: nothing was written.")
        elif self.skipped:
            say("Run the command again for the threads that were skipped.")
        if self.failed or (self.named and self.skipped):
            raise typer.Exit(1)

    @property
    def done(self) -> str:
        return f"would be {self.verb}" if self.dry_run else self.verb

    def _fail(self, thread_id: str, error: Exception) -> None:
        if isinstance(error, NotFoundError) and not self.named:
            self.unchanged += 1  # a server has deleted it meanwhile
            return
        self.failed += 1
        cause = str(error) if isinstance(error, DeerflowError) else describe(error)
        complain(f"failed {thread_id}: {cause}")

    def _report(self, thread_id: str, outcome: Outcome) -> None:
        if outcome.changed:
            self.changed.append(outcome)
            say(outcome_line(self.done, thread_id, outcome))
        else:
            self.unchanged += 1
            if self.named:
                say(f"unchanged {thread_id}: {outcome.note}")


def outcome_line(done: str, thread_id: str, outcome: Outcome) -> str:
    return (
        f"{done} {thread_id}: {count(outcome.checkpoints, 'checkpoint')}, "
        f"{size(outcome.bytes_before)} -> {size(outcome.bytes_after)}"
        + (f"; {outcome.note}" if outcome.note else "")
    )


def before_and_after(before: int, after: int) -> str:
    ratio = f" ({before / after:,.1f} times smaller)" if 0 < after * 1.1 < before else ""
    return f"{before:,} bytes before, {after:,} bytes after{ratio}"
