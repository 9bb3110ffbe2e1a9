"""The one door to a thread's state."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple
from langgraph.graph import add_messages
from langgraph.pregel import NodeBuilder
from langgraph.store.base import BaseStore
from langgraph.types import Overwrite, StateSnapshot, StateUpdate

from deerflow import jsonio
from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.config.app_config import CheckpointMode
from deerflow.errors import (
    CANCELLATIONS,
    NOT_A_MESSAGE,
    DeerflowError,
    GraphUnavailableError,
    ImpossibleRequestError,
    InvalidInputError,
    NotFoundError,
    describe,
)
from deerflow.langgraph_private import (
    PLACEHOLDER_STEP,
    DeltaChannel,
    empty_checkpoint,
    holds_messages,
    replay_channels,
    with_graph_allowlist,
)
from deerflow.pacing import Pacer
from deerflow.persistence.values.encoding import encode_soon
from deerflow.persistence.values.templates import make_template, render
from deerflow.runtime.auth.users import USER_PREFIX
from deerflow.runtime.checkpoint_mode import check_mode, without_marker
from deerflow.runtime.checkpoint_state.channels import Graph, fit_to_mode, has_delta_channel
from deerflow.runtime.checkpoint_state.fallback import raw_snapshot, read_state
from deerflow.runtime.checkpoint_state.gate import GatedSaver, Saver, read_metadata
from deerflow.runtime.checkpoint_state.replaying import gate_for
from deerflow.runtime.checkpoint_state.stored import stored_state

T = TypeVar("T")


def thread_config(
    thread_id: str, checkpoint_id: str | None = None, checkpoint_ns: str = ""
) -> RunnableConfig:
    at = {"thread_id": thread_id, "checkpoint_ns": checkpoint_ns}
    return {"configurable": at | ({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}


class CheckpointStateAccessor:
    """Reads and writes state through a graph, the same in both modes, over any checkpointer.

    In full mode every method raises `CheckpointModeMismatchError` for a delta thread.
    """

    def __init__(
        self, graph: Graph | None, saver: GatedSaver, mode: CheckpointMode, problem: str = ""
    ) -> None:
        self._graph = graph
        self._saver = saver
        self.mode = mode
        #: Why there is no graph. Reads then come from the checkpoints alone, and writes fail.
        self.problem = problem
        #: Whether a state has been read from its checkpoint alone.
        self.has_degraded = False
        #: How much JSON `arender` has made.
        self.rendered_bytes = 0

    @classmethod
    def bind(
        cls,
        graph: Graph,
        checkpointer: Saver,
        *,
        mode: CheckpointMode = "full",
        store: BaseStore | None = None,
    ) -> Self:
        """Bind a copy of `graph` to `checkpointer`, in place of any that it was compiled with."""
        is_ours = isinstance(checkpointer, SqlSaver)
        graph = fit_to_mode(graph, check_mode(mode), takes_writes=is_ours)
        marks = mode == "delta" and has_delta_channel(graph)
        graph.checkpointer = saver = gate_for(graph, checkpointer, mode, marks=marks)
        if store is not None:
            graph.store = store
        return cls(graph, saver, mode)

    @classmethod
    def without_graph(cls, checkpointer: Saver, *, mode: CheckpointMode, problem: str) -> Self:
        return cls(None, GatedSaver(checkpointer, check_mode(mode)), mode, problem)

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise GraphUnavailableError(self.problem)
        return self._graph

    @property
    def checkpointer(self) -> Saver:
        return self._saver.inner

    def reading(self, thread_id: str) -> Self:
        """Return an accessor for one request that will not change the values that it reads."""
        inner = self.checkpointer
        if not isinstance(inner, SqlSaver):
            return self
        saver = copy.copy(self._saver)
        saver.inner = inner.reading(thread_id)
        graph = copy.copy(self._graph)
        if graph is not None:
            graph.checkpointer = saver
        return type(self)(graph, saver, self.mode, self.problem)

    async def agate(self, config: RunnableConfig) -> CheckpointMetadata | None:
        """Check the thread's latest checkpoint and the one that `config` names, which must exist.

        Returns the metadata of the named one, or None for a thread without checkpoints.
        """
        at = config["configurable"]
        latest = thread_config(at["thread_id"])
        metadata = await read_metadata(self.checkpointer, latest)
        self._saver.check(latest, metadata)
        if not _is_latest(config):
            metadata = await read_metadata(self.checkpointer, config)
            if metadata is None and at.get("checkpoint_id"):
                raise NotFoundError("Checkpoint", at["checkpoint_id"])
            self._saver.check(config, metadata)
        return metadata

    async def aget(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """Return a state. That of a thread without checkpoints has no `created_at`."""
        if not _is_latest(config):
            await self.agate(config)
        if self._reads_through_graph(config):
            graph = copy.copy(self.graph)
            graph.checkpointer = saver = self._saver.showing_open_interrupts()
            async with saver.explaining_replay():
                snapshot = await read_state(graph, saver, config, subgraphs=subgraphs)
        elif saved := await self._saver.aget_tuple(config):
            snapshot = self._raw(saved)
        else:
            return _empty(config)
        return _empty(config) if _is_placeholder(snapshot.metadata) else await self._clean(snapshot)

    async def aget_to_render(
        self, config: RunnableConfig, *, subgraphs: bool = False
    ) -> StateSnapshot:
        """Like `aget`, for a state whose values will only go to `arender`."""
        inner = self.checkpointer
        if self._graph is not None and isinstance(inner, SqlSaver) and _is_latest(config):
            read = partial(stored_state, self._graph, inner.serde)
            state = await inner.with_latest(config["configurable"]["thread_id"], read)
            if state and not _is_placeholder(state.metadata):
                self._saver.check(state.config, state.metadata)
                return await self._clean(state)
        return await self.aget(config, subgraphs=subgraphs)

    async def ahistory(
        self,
        config: RunnableConfig,
        *,
        limit: int | None = None,
        before: str | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> list[StateSnapshot]:
        """Return states, newest first, from the one `config` names or from behind `before`."""
        at = config["configurable"]
        await self.agate(config)
        states: list[StateSnapshot] = []
        if at.get("checkpoint_id") and not before:
            before, named = at["checkpoint_id"], await self.aget(config)
            if all((named.metadata or {}).get(k) == v for k, v in (filter or {}).items()):
                states.append(named)
        if limit is not None and len(states) >= limit:
            return states[:limit]
        everything = thread_config(at["thread_id"], None, at.get("checkpoint_ns") or "")
        options: dict[str, Any] = {
            "before": {"configurable": {"checkpoint_id": before}} if before else None,
            "limit": None if limit is None else limit - len(states),
            "filter": dict(filter) if filter else None,
        }
        if self._reads_through_graph(everything):
            pacer = Pacer()
            async with self._saver.explaining_replay():
                async for snapshot in self.graph.aget_state_history(everything, **options):
                    if not _is_placeholder(snapshot.metadata):
                        states.append(await self._clean(snapshot))
                    await pacer.pause()
        else:
            rows = [saved async for saved in self._saver.alist(everything, **options)]
            for saved in rows:
                if not _is_placeholder(saved.metadata):
                    states.append(await self._clean(self._raw(saved)))
        return states

    async def aupdate(
        self, config: RunnableConfig, values: Any, *, as_node: str | None = None
    ) -> RunnableConfig:
        """Write `values` as if a node had returned them, through the graph's reducers."""
        return await self.aupdate_steps(config, [[StateUpdate(values, as_node)]])

    async def aupdate_steps(
        self, config: RunnableConfig, steps: Sequence[Sequence[StateUpdate]]
    ) -> RunnableConfig:
        await self.agate(config)
        return await update_graph(self.graph, config, steps)

    async def areplace(
        self, config: RunnableConfig, values: Mapping[str, Any], *, as_node: str
    ) -> RunnableConfig:
        """Set channels to `values`, past their reducers, and leave nothing to run next."""
        await self.agate(config)
        graph = self.graph
        if unknown := values.keys() - set(graph.stream_channels_list):
            raise InvalidInputError(f"values: the state has no key {', '.join(sorted(unknown))}")
        writes = {k: _replacement(k, graph.channels[k], value) for k, value in values.items()}
        return await self.amerge(config, writes, as_node=as_node)

    async def amerge(
        self, config: RunnableConfig, values: Mapping[str, Any], *, as_node: str
    ) -> RunnableConfig:
        """Write `values` through their reducers, and leave nothing to run next."""
        await self.agate(config)
        graph = copy.copy(self.graph)
        writes = {name: _constant(value) for name, value in values.items()}
        node = NodeBuilder().subscribe_to().write_to(**writes).build()
        graph.nodes = {**graph.nodes, as_node: node}
        return await update_graph(graph, config, [[StateUpdate({}, as_node)]])

    async def astart(self, thread_id: str, metadata: Mapping[str, Any]) -> None:
        """Give a new thread an empty first checkpoint."""
        config = thread_config(thread_id)
        config["metadata"] = {
            k: v for k, v in metadata.items() if k != "run_id" and not k.startswith(USER_PREFIX)
        }
        first: CheckpointMetadata = {"source": "input", "step": -1, "parents": {}}
        await self._saver.aput(config, empty_checkpoint(), first, {})

    async def amaterialize(self, thread_id: str, checkpoint_id: str | None = None) -> None:
        """Have a checkpoint, by default the latest, hold whole values, which need no reducer."""
        inner, config = self.checkpointer, thread_config(thread_id, checkpoint_id)
        if self._graph is None or not isinstance(inner, JournaledSaver):
            return
        await inner.keep_merged(config)
        if channels := await inner.unmerged_channels(config):
            inner = with_graph_allowlist(self._graph, inner)
            if saved := await inner.aget_tuple(config):
                values = await replay_channels(self._graph.channels, channels, saved, inner)
                await inner.keep_values(config, values)

    asettle = amaterialize  # as it was released

    async def arender(self, thread_id: str, values: Any) -> Any:
        """Return `values`, which this accessor has read, ready for `jsonio.dumps`."""
        inner = self.checkpointer
        if not isinstance(inner, SqlSaver) or _is_rendered(values):
            return values
        workspace = inner.workspace(thread_id)
        template = await encode_soon(workspace, lambda encoder: make_template(encoder, values))
        data = render(template, workspace.serde)
        self.rendered_bytes += len(data)
        return jsonio.Rendered(data)

    def _reads_through_graph(self, config: RunnableConfig) -> bool:
        """LangGraph would read a hidden subgraph's namespace as the root's, and so as empty."""
        if self._graph is None:
            return False
        namespace = config["configurable"].get("checkpoint_ns")
        if not namespace:
            return True
        names = [part.partition(":")[0] for part in namespace.split("|") if not part.isdigit()]
        return any(self._graph.get_subgraphs(namespace="|".join(names), recurse=True))

    def _raw(self, saved: CheckpointTuple) -> StateSnapshot:
        self.has_degraded = True
        return raw_snapshot(saved, self.problem or "Its subgraph is hidden inside a node.")

    async def _clean(self, snapshot: StateSnapshot) -> StateSnapshot:
        """Remove what would tell the mode."""
        tasks = [
            task._replace(state=await self._clean(task.state))
            if isinstance(task.state, StateSnapshot)
            else task
            for task in snapshot.tasks
        ]
        parent = snapshot.parent_config
        # `SqlSaver` links no checkpoint to a placeholder; other savers do.
        if (
            parent
            and not isinstance(self.checkpointer, SqlSaver)
            and _is_placeholder(await read_metadata(self.checkpointer, parent))
        ):
            parent = None
        metadata = snapshot.metadata and cast(CheckpointMetadata, without_marker(snapshot.metadata))
        return snapshot._replace(metadata=metadata, parent_config=parent, tasks=tuple(tasks))


async def update_graph(
    graph: Graph, config: RunnableConfig, steps: Sequence[Sequence[StateUpdate]]
) -> RunnableConfig:
    try:
        return await graph.abulk_update_state(config, steps)
    except (DeerflowError, *CANCELLATIONS):
        raise
    except BaseException as error:  # the graph's reducers and edges may raise anything
        raise ImpossibleRequestError(f"The graph refused the update: {describe(error)}") from error


def _replacement(name: str, channel: object, value: Any) -> Any:
    if holds_messages(channel):
        try:
            value = add_messages([], [] if value is None else value)
        except NOT_A_MESSAGE as error:
            raise InvalidInputError(f"values.{name}: {error}") from None
    elif not isinstance(channel, BinaryOperatorAggregate | DeltaChannel):
        return value
    return Overwrite(value)


def _constant(value: T) -> Callable[[Any], T]:
    return lambda _: value


def _is_rendered(values: Any) -> bool:
    return isinstance(values, dict) and all(type(v) is jsonio.Rendered for v in values.values())


def _is_latest(config: RunnableConfig) -> bool:
    at = config["configurable"]
    return not at.get("checkpoint_id") and not at.get("checkpoint_ns")


def _is_placeholder(metadata: Mapping[str, Any] | None) -> bool:
    return (metadata or {}).get("step") == PLACEHOLDER_STEP


def _empty(config: RunnableConfig) -> StateSnapshot:
    return StateSnapshot({}, (), config, None, None, None, (), ())
