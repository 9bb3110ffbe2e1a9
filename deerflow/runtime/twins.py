"""Channels that stand in for a `DeltaChannel`, and that LangGraph takes for plain ones.

LangGraph treats a `DeltaChannel` apart: it rewrites the writes to it, adds writes and checkpoints
of its own, and rebuilds the value from whatever lies on the ancestors. Clients can see all of that.
A twin merges with the declared reducer and gets none of this treatment.
"""

import copy
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.channels import BinaryOperatorAggregate
from langgraph.errors import EmptyChannelError
from langgraph.graph import add_messages

from deerflow.checkpoint.drafts import Merged
from deerflow.langgraph_private import (
    MISSING,
    REPLAYS_PLAIN_CHANNELS,
    DeltaChannel,
    DeltaSnapshot,
    is_overwrite,
    unwrapped,
    with_message_ids,
)

_id_of = attrgetter("id")


class _Content(Enum):
    #: The reducer makes messages of what it is given, as `add_messages` does.
    MESSAGES = auto()
    #: The graph may count on LangGraph to turn message dicts into messages for it.
    MAYBE_MESSAGES = auto()
    DATA = auto()


class WholeTwin(BinaryOperatorAggregate[Any]):
    """Hands its whole value to the saver, so nothing is ever replayed."""

    __slots__ = ("_content", "_inner", "_may_be_raw", "declared")

    _inner: DeltaChannel[Any] | None
    _may_be_raw: bool

    def __init__(self, declared: DeltaChannel[Any], name: str) -> None:
        self.declared = declared
        self._content = _content_of(declared, name)
        # LangGraph looks at `operator` to decide whether written messages get their ids.
        is_messages = self._content is _Content.MESSAGES
        super().__init__(declared.typ, add_messages if is_messages else declared.reducer)
        self.key = name
        self._hold(self.value)

    def copy(self) -> Self:
        return copy.copy(self)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        twin = self.copy()
        twin._hold(self._plain().from_checkpoint(unwrapped(checkpoint)).checkpoint())
        return twin

    def update(self, values: Sequence[Any]) -> bool:
        self._apply(values)
        return bool(values)

    def get(self) -> Any:
        if self._inner is None:
            raise EmptyChannelError
        return self._inner.get()

    def is_available(self) -> bool:
        return self._inner is not None

    def checkpoint(self) -> Any:
        return self.get() if self.is_available() else MISSING

    def _apply(self, values: Sequence[Any]) -> Sequence[Any] | None:
        """Return the writes as the reducer got them, or None if they do not replay to the value."""
        if self._inner is None or any(map(is_overwrite, values)):
            plain = self._plain().from_checkpoint(WholeTwin.checkpoint(self))
            plain.update(values)
            self._hold(plain.checkpoint())
            return None
        if not values:
            return values
        values, inner = self._prepared(values), self._inner
        if raw := self._raw_value(inner):
            inner = self._channel_with(self._prepared([convert_to_messages(raw)])[0])
        # A copy, as a reducer may edit its left side while that is being saved or read.
        inner = inner.copy()
        inner.update(values)
        self._inner, self._may_be_raw = inner, False
        return None if raw else values  # a replay would draw other ids

    def _hold(self, value: Any) -> None:
        self._inner = None if value is MISSING else self._channel_with(value)
        self._may_be_raw = self._content is _Content.MESSAGES

    def _channel_with(self, value: Any) -> DeltaChannel[Any]:
        return self.declared.from_checkpoint(DeltaSnapshot(value))

    def _plain(self) -> BinaryOperatorAggregate[Any]:
        """Return a plain channel, for its rules on first values and on `Overwrite`."""

        def merge(value: Any, write: Any) -> Any:
            inner = self._channel_with(value).copy()
            inner.update(self._prepared([write]))
            return inner.get()

        return BinaryOperatorAggregate(self.typ, merge)

    def _prepared(self, values: Sequence[Any]) -> Sequence[Any]:
        if self._content is _Content.DATA:
            return values
        is_messages = self._content is _Content.MESSAGES
        return with_message_ids(self.declared, values, only_messages=is_messages)

    def _raw_value(self, inner: DeltaChannel[Any]) -> list[Any] | None:
        """An `Overwrite` may leave dicts, or messages without ids, which reducers do not expect."""
        value = inner.get()
        if not self._may_be_raw or not isinstance(value, list):
            return None
        are_messages = all(issubclass(kind, BaseMessage) for kind in set(map(type, value)))
        return None if are_messages and None not in map(_id_of, value) else value


class DeltaTwin(WholeTwin):
    """Hands `SqlSaver` the very writes that it has merged, and now and then its whole value."""

    __slots__ = ("_count", "_has_handed", "_writes")

    def __init__(self, declared: DeltaChannel[Any], name: str) -> None:
        super().__init__(declared, name)
        #: The writes that the saver has not been handed, or None if it needs the whole value.
        self._writes: tuple[Any, ...] | None = ()
        #: The updates since the last whole value.
        self._count = 0
        self._has_handed = False

    def from_checkpoint(self, checkpoint: Any) -> Self:
        twin = super().from_checkpoint(checkpoint)
        if not REPLAYS_PLAIN_CHANNELS and type(checkpoint) is DeltaSnapshot:
            twin._writes = None  # the gate has replayed writes, which this one cannot hand on
        return twin

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        merged = self._apply(values)
        self._count += 1
        is_due = self._count >= self.declared.snapshot_frequency
        # A tuple would be replayed as a list, which a reducer can tell apart.
        if is_due or merged is None or any(isinstance(write, tuple) for write in merged):
            self._writes = None
        elif self._writes is not None:
            self._writes += (*merged,)
        return True

    def checkpoint(self) -> Any:
        """LangGraph calls this once for each checkpoint that it saves."""
        value, writes, continues = super().checkpoint(), self._writes, self._has_handed
        self._writes, self._has_handed = (), True
        if writes is None or value is MISSING:
            self._count = 0
            return value
        return Merged(value, writes, continues)


def _content_of(channel: DeltaChannel[Any], name: str) -> _Content:
    content = _tried_with_a_message(channel.reducer) if channel.typ is list else _Content.DATA
    is_named_so = content is _Content.DATA and "message" in name.lower()
    return _Content.MAYBE_MESSAGES if is_named_so else content


@lru_cache(maxsize=256)
def _tried_with_a_message(reducer: Callable[[Any, Sequence[Any]], Any]) -> _Content:
    """Tell what a reducer is for. Libraries bring their own for messages, and none marks it."""
    try:
        merged = reducer([], [[{"role": "user", "content": "", "id": "0"}]])
        return _Content.MESSAGES if isinstance(merged[0], BaseMessage) else _Content.DATA
    except Exception:  # noqa: BLE001 - it takes no dict, so it may want LangGraph's conversion
        return _Content.MAYBE_MESSAGES
