"""Every private name of LangGraph that this project relies on, and nothing else.

`pyproject.toml` pins LangGraph's minor version for the sake of this module.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import ormsgpack
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, CONFIG_KEY_DURABILITY
from langgraph._internal._constants import CONFIG_KEY_RUNTIME as RUNTIME_KEY
from langgraph._internal._constants import CONFIG_KEY_STRICT_RESUME as STRICT_RESUME_KEY
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.binop import _get_overwrite
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.jsonplus import EXT_PYDANTIC_V2
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
from langgraph.pregel import Pregel
from langgraph.pregel._checkpoint import achannels_from_checkpoint, empty_checkpoint
from langgraph.pregel._messages import _is_add_messages, ensure_message_ids
from langgraph.pregel._messages import _messages_delta_reducer as messages_delta_reducer
from langgraph.store.base import BaseStore
from langgraph_sdk import Auth
from langgraph_sdk.runtime import AccessContext, _ExecutionRuntime, _ReadRuntime

__all__ = [
    "COUNTERS_KEY",
    "MISSING",
    "PLACEHOLDER_STEP",
    "RUNTIME_KEY",
    "SDK_APP_MODULE",
    "SDK_ROOT_PATH",
    "STRICT_RESUME_KEY",
    "DeltaSnapshot",
    "TranscriptWrite",
    "auth_handlers",
    "empty_checkpoint",
    "holds_messages",
    "is_overwrite",
    "message_fields",
    "messages_delta_reducer",
    "replay_channels",
    "server_runtime",
    "stored_checkpoint_id",
    "with_graph_allowlist",
    "with_message_ids",
]

SaverT = TypeVar("SaverT", bound=BaseCheckpointSaver[Any])

#: In checkpoint metadata: the `DeltaChannel`s that took no snapshot at this checkpoint.
COUNTERS_KEY = "counters_since_delta_snapshot"

#: The step of the empty row that anchors a new thread's delta writes under `exit` durability.
PLACEHOLDER_STEP = -2
#: Where the SDK's `get_client()` without a URL looks for the `app` of the server that it runs in.
SDK_APP_MODULE = "langgraph_api.server"
#: The root path of that client's calls.
SDK_ROOT_PATH = "/noauth"

#: The first byte of a msgpack extension, and how far its content is from there.
_EXTENSION_HEADS = {b"\xc7": 3, b"\xc8": 4, b"\xc9": 6}


def holds_messages(channel: object) -> bool:
    """Whether `channel` merges with one of LangGraph's own message reducers."""
    if isinstance(channel, DeltaChannel):
        return channel.reducer is messages_delta_reducer
    if isinstance(channel, BinaryOperatorAggregate):
        return _is_add_messages(channel.operator)
    return isinstance(channel, TranscriptChannel)


def message_fields(kind: str, data: bytes) -> dict[str, Any] | None:
    """Return the `model_dump` that the serializer stored, if it is all plain data of a message."""
    start = _EXTENSION_HEADS.get(data[:1]) if kind == "msgpack" else None
    if start is None or data[start - 1] != EXT_PYDANTIC_V2:
        return None
    try:
        module, _, fields, *_ = ormsgpack.unpackb(data[start:], option=ormsgpack.OPT_NON_STR_KEYS)
    except ormsgpack.MsgpackDecodeError:  # it holds another object
        return None
    return fields if module.startswith("langchain_core.messages.") else None


def is_overwrite(write: object) -> bool:
    """Whether `write` is an `Overwrite`, or one of the forms that it takes in JSON."""
    return _get_overwrite(write)[0]


def with_message_ids(channel: DeltaChannel[Any], values: Sequence[Any]) -> list[Any]:
    """Return writes as LangGraph would pass them to `channel`: messages are objects with ids."""
    writes: list[tuple[str, object]] = [("", value) for value in values]
    ensure_message_ids({"": channel}, writes)
    return [value for _, value in writes]


async def replay_channels(
    specs: Mapping[str, Any],
    names: Sequence[str],
    saved: CheckpointTuple,
    saver: BaseCheckpointSaver[Any],
) -> dict[str, Any]:
    """Return the values of the channels `names` at `saved`, replaying writes where needed."""
    wanted = {name: specs[name] for name in names if isinstance(specs.get(name), BaseChannel)}
    config: RunnableConfig = saved.config
    channels, _ = await achannels_from_checkpoint(
        wanted, saved.checkpoint, saver=saver, config=config
    )
    return {name: channel.get() for name, channel in channels.items() if channel.is_available()}


def with_graph_allowlist(graph: Pregel[Any, Any, Any, Any], saver: SaverT) -> SaverT:
    """Return `saver` as a run of `graph` uses it: under strict msgpack, with the graph's types."""
    return cast(SaverT, graph._apply_checkpointer_allowlist(saver))


def server_runtime(access: AccessContext, store: BaseStore, context: Any = None) -> Any:
    """Return the `ServerRuntime` that a graph factory may ask for."""
    if access == "threads.create_run":
        return _ExecutionRuntime(access_context=access, store=store, context=context)
    return _ReadRuntime(access_context=access, store=store)


def stored_checkpoint_id(config: RunnableConfig) -> str | None:
    """Return the checkpoint that a node of the root graph runs from, if its run stores that."""
    at = config["configurable"]
    is_stored = at.get(CONFIG_KEY_CHECKPOINTER) and at.get(CONFIG_KEY_DURABILITY) != "exit"
    return at["checkpoint_map"][""] if is_stored and "|" not in at["checkpoint_ns"] else None


def auth_handlers(auth: Auth) -> tuple[Any, dict[tuple[str, str], Any]]:
    """Return the `authenticate` handler, and the others by resource and action, or `*`."""
    handlers = auth._handlers | {("*", "*"): auth._global_handlers}
    return auth._authenticate_handler, {key: each[-1] for key, each in handlers.items() if each}
