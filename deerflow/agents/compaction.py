"""One compaction: what it does to the state, and what clients are told of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from langchain_core.messages import BaseMessage

from deerflow.agents.context import estimate, head_length
from deerflow.agents.summarizing import SummaryError
from deerflow.langgraph_private import ContextOverflowError
from deerflow.turns import TurnError
from deerflow.turns.messages import MARK, compaction_marker

Trigger = Literal["limit", "overflow", "manual"]

_PREFACE = "A summary of the conversation up to here:\n\n"


@dataclass(frozen=True)
class Compaction:
    #: The messages of the snapshot.
    before: Sequence[BaseMessage]
    #: How many of the newest stay.
    kept: int
    summary: str
    #: None where no checkpoint from before is stored.
    snapshot_id: str | None
    trigger: Trigger

    @cached_property
    def messages(self) -> list[BaseMessage]:
        before, cut = self.before, len(self.before) - self.kept
        marker = compaction_marker(_PREFACE + self.summary, self.snapshot_id or "", cut)
        marker.additional_kwargs[MARK]["kept"] = self.kept
        return [*before[: head_length(before)], marker, *before[cut:]]

    def event(self) -> dict[str, Any]:
        preserved = len(self.messages) - 1
        return {
            "trigger": self.trigger,
            "snapshot_checkpoint_id": self.snapshot_id,
            "removed_message_count": len(self.before) - preserved,
            "preserved_message_count": preserved,
            "total_tokens": estimate(self.messages),
        }


def exhausted(cause: str, snapshot_id: str | None) -> TurnError:
    return TurnError(
        "compression_exhausted",
        f"Context compression exhausted: {cause}",
        snapshot_checkpoint_id=snapshot_id,
    )


@contextmanager
def summary_or_exhausted(snapshot_id: str | None) -> Iterator[None]:
    try:
        yield
    except (SummaryError, ContextOverflowError, TurnError) as error:
        raise exhausted(f"no summary could be made. {error}", snapshot_id) from None
