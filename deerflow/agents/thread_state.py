"""A state schema for agent threads, in a form for each checkpoint mode."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, NotRequired, Required, Self, cast

from langchain.agents import AgentState
from langchain_core.messages import AnyMessage
from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import add_messages

from deerflow.config.app_config import CheckpointMode, get_app_config
from deerflow.langgraph_private import DELTA_MODE, DeltaChannel, messages_delta_reducer, unwrapped
from deerflow.runtime.checkpoint_mode import check_mode

Files = dict[str, str]


def merge_files(files: Files | None, changes: Mapping[str, str | None] | None) -> Files:
    """Apply `changes`, a new text for each path, where None deletes the file."""
    merged = {**(files or {}), **(changes or {})}
    return {path: text for path, text in merged.items() if text is not None}


def merge_artifacts(known: list[str] | None, added: list[str] | None) -> list[str]:
    return list(dict.fromkeys([*(known or ()), *(added or ())]))


def keep_last(old: list[Any] | None, new: list[Any] | None) -> list[Any] | None:
    """Take the newest write that is not None."""
    return old if new is None else new


class ThreadState(AgentState[Any]):
    """The state in full mode."""

    title: NotRequired[str | None]
    summary_text: NotRequired[str | None]
    thread_data: NotRequired[dict[str, Any] | None]
    files: Annotated[Files, merge_files]
    artifacts: Annotated[list[str], merge_artifacts]
    todos: Annotated[list[Any], keep_last]


def _fold_files(files: Files, writes: Sequence[Any]) -> Files:
    for changes in writes:
        files = merge_files(files, changes)
    return files


class _MessagesChannel(DeltaChannel[Any]):
    """A `DeltaChannel` that merges by `add_messages`, and so exactly as full mode does.

    Its `reducer` is never called. It only tells LangGraph to give each written message its id
    before the write is stored, without which every replay would draw new ones.
    """

    __slots__ = ("_plain",)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._plain: BinaryOperatorAggregate[Any] = BinaryOperatorAggregate(list, add_messages)

    def copy(self) -> Self:
        return self._around(self._plain.copy())

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return self._around(self._plain.from_checkpoint(unwrapped(checkpoint)))

    def update(self, values: Sequence[Any]) -> bool:
        return self._plain.update(values)

    def replay_writes(self, writes: Sequence[tuple[str, str, Any]]) -> None:
        for _, _, value in writes:
            self._plain.update([value])

    def get(self) -> Any:
        return self._plain.get()

    def is_available(self) -> bool:
        return True

    def _around(self, plain: BinaryOperatorAggregate[Any]) -> Self:
        channel = copy.copy(self)
        channel._plain = plain
        return channel


@cache
def _delta_schema(every: int) -> type[ThreadState]:
    messages_channel = _MessagesChannel(cast(Any, messages_delta_reducer), snapshot_frequency=every)
    files_channel = DeltaChannel[Any](_fold_files, snapshot_frequency=every)

    class DeltaThreadState(ThreadState):
        messages: Required[Annotated[list[AnyMessage], messages_channel]]
        files: Annotated[Files, files_channel]

    return DeltaThreadState


def get_thread_state_schema(
    mode: CheckpointMode, snapshot_frequency: int | None = None
) -> type[ThreadState]:
    """Return the schema for `mode`. In delta mode `messages` and `files` are `DeltaChannel`s.

    A graph factory gets the server's mode from `deerflow.runtime.get_checkpoint_mode(config)`.
    """
    if check_mode(mode) == "full":
        return ThreadState
    DELTA_MODE.require()
    if snapshot_frequency is None:
        snapshot_frequency = get_app_config().database.checkpoint_delta.snapshot_frequency
    return _delta_schema(snapshot_frequency)
