"""Fitting a graph's channels to the checkpoint mode.

LangGraph treats a `DeltaChannel` apart: it rewrites the writes to it, adds writes and checkpoints
of its own, and rebuilds the value from whatever lies on the ancestors. Clients can see all of that.
So each is replaced by a channel that merges with the same reducer, and that LangGraph takes for a
plain one.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, Self

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableBinding
from langgraph.channels import BinaryOperatorAggregate
from langgraph.errors import EmptyChannelError
from langgraph.graph import add_messages
from langgraph.pregel import Pregel

from deerflow.checkpoint.drafts import Merged
from deerflow.config.app_config import CheckpointMode
from deerflow.langgraph_private import (
    MISSING,
    REPLAYS_PLAIN_CHANNELS,
    DeltaChannel,
    DeltaSnapshot,
    functions_of,
    is_overwrite,
    unwrapped,
    with_message_ids,
)

Graph = Pregel[Any, Any, Any, Any]

#: A longer dict or list is taken for data, and is not searched for graphs.
_MAX_GRAPHS = 256

_id_of = attrgetter("id")


class _Content(Enum):
    #: The reducer makes messages of what it is given, as `add_messages` does.
    MESSAGES = auto()
    #: The graph may count on LangGraph to turn message dicts into messages for it.
    MAYBE_MESSAGES = auto()
    DATA = auto()


class FullValueChannel(BinaryOperatorAggregate[Any]):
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
        loaded = self.copy()
        loaded._hold(self._plain().from_checkpoint(unwrapped(checkpoint)).checkpoint())
        return loaded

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
            plain = self._plain().from_checkpoint(FullValueChannel.checkpoint(self))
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


class DeltaWritesChannel(FullValueChannel):
    """Hands `SqlSaver` the very writes that it has merged, and now and then its whole value."""

    __slots__ = ("_base", "_count", "_has_handed", "_writes")

    def __init__(self, declared: DeltaChannel[Any], name: str) -> None:
        super().__init__(declared, name)
        #: The writes that the saver has not been handed, or None if it needs the whole value.
        self._writes: tuple[Any, ...] | None = ()
        #: The updates since the last whole value.
        self._count = 0
        self._has_handed = False
        #: The value that the last checkpoint had.
        self._base = FullValueChannel.checkpoint(self)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        loaded = super().from_checkpoint(checkpoint)
        loaded._base = FullValueChannel.checkpoint(loaded)
        if not REPLAYS_PLAIN_CHANNELS and type(checkpoint) is DeltaSnapshot:
            loaded._writes = None  # the gate has replayed writes, which this one cannot hand on
        return loaded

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
        base = self._base
        self._writes, self._has_handed, self._base = (), True, value
        if writes is None or value is MISSING or base is MISSING:
            self._count = 0
            return value
        return Merged(value, writes, base, continues)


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


def has_delta_channel(graph: Graph) -> bool:
    """Whether `graph`, fitted or not, or one of its subgraphs declares a `DeltaChannel`."""
    return any(_declared(part) for part in _with_subgraphs(graph))


def fit_to_mode(graph: Graph, mode: CheckpointMode, *, takes_writes: bool = False) -> Graph:
    """Return a copy of `graph` for `mode`. A plain channel is never replaced.

    `takes_writes` says that the saver is ours. On any other, delta mode runs a graph as declared.

    Subgraphs store whole values in both modes: they are given whole values and return them, so
    replay would save nothing. Nodes hold their subgraphs themselves, so those change in place.
    """
    graph = copy.copy(graph)  # `Pregel.copy` would lose the graph's output mappers and allowlist
    if not has_delta_channel(graph):
        return graph
    if mode == "delta" and not takes_writes:
        graph.channels = graph.channels | _declared(graph)
        return graph
    for part in _with_subgraphs(graph, hidden=True):
        kind = DeltaWritesChannel if part is graph and mode == "delta" else FullValueChannel
        if replacements := {
            name: kind(channel, name)
            for name, channel in _declared(part).items()
            if type(part.channels[name]) is not kind
        }:
            part.channels = part.channels | replacements
    return graph


def subgraph_with(graph: Graph, namespace: str, channels: Iterable[str]) -> Graph | None:
    """Return the subgraph that has written `channels` in `namespace`, if it can be found."""
    path = "|".join(part.partition(":")[0] for part in namespace.split("|"))
    named = (part for _, part in graph.get_subgraphs(namespace=path, recurse=True))
    for part in chain(named, _with_subgraphs(graph, hidden=True)):
        if isinstance(part, Pregel) and all(name in part.channels for name in channels):
            return part
    return None


def _declared(graph: Graph) -> dict[str, DeltaChannel[Any]]:
    return {
        name: channel.declared if isinstance(channel, FullValueChannel) else channel
        for name, channel in graph.channels.items()
        if isinstance(channel, DeltaChannel | FullValueChannel)
    }


def _with_subgraphs(graph: Graph, *, hidden: bool = False) -> Iterator[Graph]:
    seen, waiting = {id(graph)}, [graph]
    while waiting:
        yield (part := waiting.pop())
        for node in part.nodes.values():
            for subgraph in [*node.subgraphs, *_in_reach(node.bound)] if hidden else node.subgraphs:
                if isinstance(subgraph, Pregel) and id(subgraph) not in seen:
                    seen.add(id(subgraph))
                    waiting.append(subgraph)


def _in_reach(node: object) -> Iterator[object]:
    """Yield what the function or the tools of a node name. LangGraph looks into no tool."""
    for function in functions_of(node):
        for value in named_by(function):
            for item in _items(value):
                yield item.bound if isinstance(item, RunnableBinding) else item


def named_by(function: FunctionType) -> Iterator[object]:
    """Yield the globals and the variables that it uses, also in a comprehension or a lambda."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has not been assigned
            continue


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict | list | tuple) and len(value) <= _MAX_GRAPHS:
        return [*value.values()] if isinstance(value, dict) else [*value]
    return [value]
