"""All that this project knows of LangGraph's private names, and of how its versions differ.

A name that an older version lacks gets a substitute here, so that no other module asks for a
version. What no substitute can give is a `Feature`, which is refused where it is asked for.
"""

import importlib
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, NoReturn, TypeVar, cast

import httpx
import langgraph_sdk
import ormsgpack
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel, BinaryOperatorAggregate
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.graph import add_messages
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Interrupt, PregelTask
from langgraph_sdk import Auth, get_client
from packaging.version import Version

from deerflow.errors import NOT_A_MESSAGE, IncompatibleVersionError, MissingFeatureError

T = TypeVar("T")
SaverT = TypeVar("SaverT", bound=BaseCheckpointSaver[Any])

# Versions

#: The newest minor versions that the tests have passed with.
_TESTED = {"langgraph": (1, 3), "langgraph-checkpoint": (4, 4), "langgraph-sdk": (0, 4)}


@cache
def installed(package: str) -> Version:
    return Version(metadata.version(package))


def _is_older(requirement: str) -> bool:
    """Whether the installed package is older than `name X.Y.Z`. A prerelease counts as its own."""
    package, version = requirement.split()
    return installed(package).release < Version(version).release


def untested_versions() -> list[str]:
    """Return the installed packages that are newer than any that was tested, as `name X.Y.Z`."""
    return [
        f"{package} {installed(package)}"
        for package, newest in _TESTED.items()
        if installed(package).release[:2] > newest
    ]


def incompatible(problem: str) -> IncompatibleVersionError:
    tested = " ".join(f"'{name}<{major}.{minor + 1}'" for name, (major, minor) in _TESTED.items())
    found = " and ".join(untested_versions()) or f"langgraph {installed('langgraph')}"
    return IncompatibleVersionError(
        f"This release of deerflow-threads does not work with {found}: {problem}. "
        f"Upgrade deerflow-threads, or install {tested}."
    )


@dataclass(frozen=True)
class Feature:
    """Something that the oldest supported versions cannot do."""

    name: str
    title: str
    #: Each is a package and its first version that will do.
    needs: tuple[str, ...]

    @property
    def problem(self) -> str | None:
        """Why it is not available, if it is not."""
        if not (lacking := [need for need in self.needs if _is_older(need)]):
            return None
        found = [f"{need.split()[0]} {installed(need.split()[0])}" for need in lacking]
        return (
            f"{self.title} needs {' and '.join(lacking)} or newer, "
            f"and this environment has {' and '.join(found)}"
        )

    def require(self) -> None:
        if problem := self.problem:
            raise MissingFeatureError(problem)


DELTA_MODE = Feature("delta_mode", "Delta mode", ("langgraph 1.2.0",))
MSGPACK_ALLOWLIST = Feature(
    "msgpack_allowlist", "An allowlist of msgpack types", ("langgraph-checkpoint 4.0.1",)
)
AGENT_MIDDLEWARE = Feature("agent_middleware", "The agent's middleware", ("langchain 1.2.9",))
#: An older client takes a reply that was cut off for a whole one.
LEAD_AGENT = Feature(
    "lead_agent",
    "The lead agent's model, which also compacts on request,",
    (*AGENT_MIDDLEWARE.needs, "langchain-openai 1.8.9"),
)
_FEATURES = (DELTA_MODE, MSGPACK_ALLOWLIST, AGENT_MIDDLEWARE, LEAD_AGENT)


def missing_features() -> dict[str, str]:
    """Return what the installed versions cannot do, by name, each with the reason."""
    return {feature.name: problem for feature in _FEATURES if (problem := feature.problem)}


HAS_DELTA_CHANNEL = DELTA_MODE.problem is None
#: Whether LangGraph rebuilds a plain channel from writes and snapshots, as it does a delta one.
REPLAYS_PLAIN_CHANNELS = not _is_older("langgraph 1.2.16")
#: Whether the latest state shows only the interrupts that are still open.
HIDES_ANSWERED_INTERRUPTS = not _is_older("langgraph 1.2.13")
#: Whether LangGraph copies the plain values of `configurable` into a config's `metadata`.
COPIES_CONFIGURABLE = _is_older("langgraph 1.1.8")
#: Whether a run from a named checkpoint reuses the answers that were given there.
REPLAYS_ANSWERS = _is_older("langgraph 1.1.0")
HAS_STRICT_RESUME = not _is_older("langgraph 1.2.20")
HAS_TOOLS_STREAM = not _is_older("langgraph 1.2.0")
_GIVES_MESSAGE_IDS = not _is_older("langgraph 1.2.25")

# Substitutes for the names that older versions lack


class _Absent(Generic[T]):
    """A class of which nothing is an instance."""

    def __init__(self, *_: Any, **__: Any) -> NoReturn:
        raise MissingFeatureError(DELTA_MODE.problem)


class _NoSnapshot:
    """Where no channel would unwrap a stored snapshot, it loads as its value."""

    def __new__(cls, value: Any) -> Any:
        return value


class _UnknownInterruptError(Exception):
    def __init__(self, message: str, *, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


_UnknownInterruptError.__name__ = "UnknownInterruptError"  # a run's error has its class's name


@dataclass(kw_only=True, frozen=True)
class _ReadingRuntime:
    access_context: str
    store: BaseStore
    user: Any = None

    @property
    def execution_runtime(self) -> Any:
        return self if isinstance(self, _RunningRuntime) else None

    def ensure_user(self) -> Any:
        if self.user is None:
            raise PermissionError("There is no authenticated user")
        return self.user


@dataclass(kw_only=True, frozen=True)
class _RunningRuntime(_ReadingRuntime):
    context: Any = None


def _load(path: str, since: str | None = None, before: Any = None) -> Any:
    """Import `module:name`. With a version that is older than `since`, return `before`."""
    if since and _is_older(since):
        return before
    module, name = path.split(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise incompatible(f"{module}.{name} is gone") from error


if TYPE_CHECKING:
    from langchain_core.exceptions import ContextOverflowError as ContextOverflowError
    from langgraph.channels import DeltaChannel as DeltaChannel
    from langgraph.checkpoint.base import DeltaChannelHistory as DeltaChannelHistory
    from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptWrite
    from langgraph.errors import UnknownInterruptError as UnknownInterruptError

    class DeltaSnapshot(_DeltaSnapshot): ...

    class TranscriptWrite(_TranscriptWrite): ...

else:
    _DELTA = "langgraph 1.2.0"
    ContextOverflowError = _load(
        "langchain_core.exceptions:ContextOverflowError",
        "langchain-core 1.2.10",
        type("ContextOverflowError", (Exception,), {}),
    )
    DeltaChannel = _load("langgraph.channels:DeltaChannel", _DELTA, _Absent)
    DeltaChannelHistory = _load("langgraph.checkpoint.base:DeltaChannelHistory", _DELTA, dict)
    DeltaSnapshot = _load("langgraph.checkpoint.serde.types:_DeltaSnapshot", _DELTA, _NoSnapshot)
    TranscriptWrite = _load(
        "langgraph.checkpoint.serde.types:_TranscriptWrite", "langgraph-checkpoint 4.4.0", _Absent
    )
    UnknownInterruptError = _load(
        "langgraph.errors:UnknownInterruptError", "langgraph 1.2.20", _UnknownInterruptError
    )

_CONSTANTS = "langgraph._internal._constants"
_CHECKPOINTER_KEY: str = _load(f"{_CONSTANTS}:CONFIG_KEY_CHECKPOINTER")
_DURABILITY_KEY: str = _load(f"{_CONSTANTS}:CONFIG_KEY_DURABILITY")
RUNTIME_KEY: str = _load(f"{_CONSTANTS}:CONFIG_KEY_RUNTIME")
STRICT_RESUME_KEY: str = _load(
    f"{_CONSTANTS}:CONFIG_KEY_STRICT_RESUME", "langgraph 1.2.20", "__strict_resume"
)
NO_WRITES: str = _load(f"{_CONSTANTS}:NO_WRITES")
PREVIOUS: str = _load(f"{_CONSTANTS}:PREVIOUS")
PUSH: str = _load(f"{_CONSTANTS}:PUSH")
_PULL: str = _load(f"{_CONSTANTS}:PULL")
MISSING: Any = _load("langgraph._internal._typing:MISSING")
task_path_str = _load("langgraph.pregel._algo:task_path_str")
_xxhash_str = _load("langgraph.pregel._algo:_xxhash_str")
empty_checkpoint = _load("langgraph.pregel._checkpoint:empty_checkpoint")
TaskFunction = _load("langgraph.func:_TaskFunction")
messages_delta_reducer = _load("langgraph.graph.message:_messages_delta_reducer", "langgraph 1.2.0")

_TranscriptChannel = _load(
    "langgraph.channels.transcript:TranscriptChannel", "langgraph 1.3.2", _Absent
)
_ServerInfo = _load("langgraph.runtime:ServerInfo", "langgraph 1.1.5")
_ExecutionRuntime = _load(
    "langgraph_sdk.runtime:_ExecutionRuntime", "langgraph-sdk 0.3.5", _RunningRuntime
)
_ReadRuntime = _load("langgraph_sdk.runtime:_ReadRuntime", "langgraph-sdk 0.3.5", _ReadingRuntime)
_get_overwrite = _load("langgraph.channels.binop:_get_overwrite")
_ensure_message_ids = _load("langgraph.pregel._messages:ensure_message_ids", "langgraph 1.2.25")
_achannels_from_checkpoint = _load(
    "langgraph.pregel._checkpoint:achannels_from_checkpoint", "langgraph 1.2.16"
)
_EXT_PYDANTIC_V2: int = _load("langgraph.checkpoint.serde.jsonplus:EXT_PYDANTIC_V2")

# Checkpoints

#: In checkpoint metadata: the `DeltaChannel`s that took no snapshot at this checkpoint.
COUNTERS_KEY = "counters_since_delta_snapshot"
#: The step of the empty row that anchors a new thread's delta writes under `exit` durability.
PLACEHOLDER_STEP = -2
#: The msgpack extension that a stock saver stores a `DeltaSnapshot` as.
EXT_DELTA_SNAPSHOT = 7

#: The format of today's checkpoints. LangGraph renames an older one's channels as it loads it.
CURRENT_FORMAT = 4

#: The first byte of a msgpack extension, and how far its content is from there.
_EXTENSION_HEADS = {b"\xc7": 3, b"\xc8": 4, b"\xc9": 6}
_MESSAGES_PACKAGE = "langchain_core.messages."
_MESSAGE_CLASSES = {
    "human": HumanMessage,
    "ai": AIMessage,
    "system": SystemMessage,
    "tool": ToolMessage,
}
#: Where a serialized model has its fields: after its module and the name of its class.
MODEL_FIELDS = 2


def writes_sort_key(task_path: str, task_id: str, index: int) -> tuple[str, str, int]:
    """Sort a step's writes as LangGraph applies them."""
    return task_path, task_id, index


def task_path(start: int | str) -> str:
    """Return the stored path of a task, from the index of its `Send` or else its node's name."""
    return str(task_path_str((PUSH, start, False) if isinstance(start, int) else (_PULL, start)))


def task_id_at(ns: str, checkpoint_id: str, step: int, node: str, start: int | list[str]) -> str:
    """Return the id of a checkpoint's task, from the index of its `Send` or else its triggers."""
    path = (PUSH, str(start)) if isinstance(start, int) else (_PULL, *start)
    name = f"{ns}|{node}" if ns else node
    return str(_xxhash_str(uuid.UUID(checkpoint_id).bytes, name, str(step + 1), node, *path))


def interrupt_id(namespace: str, answered: int) -> str:
    """Return the id of a task's next interrupt. Older versions give each the id of the first."""
    return Interrupt.from_ns(None, f"{namespace}|{answered}" if answered else namespace).id


def stock_saver_sorts_writes(dialect: str) -> bool:
    """Whether the stock saver sorts by `writes_sort_key`. An older one leaves out the path."""
    if dialect == "sqlite":
        return not _is_older("langgraph-checkpoint-sqlite 3.1.2")
    return not _is_older("langgraph-checkpoint-postgres 3.1.3")


def without_answers(saved: CheckpointTuple) -> CheckpointTuple:
    """Drop the answers, which are no results, and the interrupts of tasks that have finished."""
    writes = [write for write in saved.pending_writes or () if write[1] != RESUME]
    finished = {task_id for task_id, channel, _ in writes if channel not in (ERROR, INTERRUPT)}
    kept = [write for write in writes if write[1] != INTERRUPT or write[0] not in finished]
    return saved._replace(pending_writes=kept)


def model_fields(code: int | None, structure: Any) -> dict[str, Any] | None:
    """Return the `model_dump` in the content of a msgpack extension, if it is a model's."""
    match structure:
        case [str(), str(), dict() as fields, *_] if code == _EXT_PYDANTIC_V2:
            return fields
    return None


def dumped_message(fields: dict[str, Any]) -> tuple[int, list[Any]]:
    """Return the extension type and the content that a message with these fields would have."""
    kind = _MESSAGE_CLASSES.get(fields["type"], BaseMessage)
    return _EXT_PYDANTIC_V2, [kind.__module__, kind.__name__, fields, "model_validate_json"]


def is_stock_message(structure: list[Any]) -> bool:
    """Whether the content of a model's extension names one of LangChain's own message classes."""
    return bool(structure[0].startswith(_MESSAGES_PACKAGE))


def ignores_content(shell: bytes, content: Any) -> bool:
    """Whether the serialized model `shell`, if it had this content, would load it as it is."""
    start = _EXTENSION_HEADS.get(shell[:1], 0)
    # The module is the first string in an array, and a string's head has one byte or two.
    is_stock = _MESSAGES_PACKAGE.encode() in shell[start + 2 : start + 3 + len(_MESSAGES_PACKAGE)]
    return is_stock and is_valid_content(content)


def is_valid_content(content: Any) -> bool:
    """Whether a message keeps this content as it is. A `ToolMessage` makes strings of the rest."""
    return type(content) is str or (type(content) is list and {*map(type, content)} <= {str, dict})


def message_fields(kind: str, data: bytes) -> dict[str, Any] | None:
    """Return the `model_dump` that the serializer stored, if it is all plain data of a message."""
    start = _EXTENSION_HEADS.get(data[:1]) if kind == "msgpack" else None
    if start is None or data[start - 1] != _EXT_PYDANTIC_V2:
        return None
    try:
        module, _, fields, *_ = ormsgpack.unpackb(data[start:], option=ormsgpack.OPT_NON_STR_KEYS)
    except ormsgpack.MsgpackDecodeError:  # it holds another object
        return None
    return fields if module.startswith(_MESSAGES_PACKAGE) else None


def with_graph_allowlist(graph: Pregel[Any, Any, Any, Any], saver: SaverT) -> SaverT:
    """Return `saver` as a run of `graph` uses it: under strict msgpack, with the graph's types."""
    if _is_older("langgraph 1.0.10"):
        return saver
    return cast(SaverT, graph._apply_checkpointer_allowlist(saver))


def stored_checkpoint_id(config: RunnableConfig) -> str | None:
    """Return the checkpoint that a node of the root graph runs from, if its run stores that."""
    at = config["configurable"]
    is_stored = at.get(_CHECKPOINTER_KEY) and at.get(_DURABILITY_KEY) != "exit"
    return at["checkpoint_map"][""] if is_stored and "|" not in at["checkpoint_ns"] else None


# Channels


def holds_messages(channel: object) -> bool:
    """Whether `channel` merges with one of LangGraph's own message reducers."""
    if isinstance(channel, DeltaChannel):
        return channel.reducer is messages_delta_reducer
    if isinstance(channel, BinaryOperatorAggregate):
        if isinstance(channel.operator, partial):
            return channel.operator.func is cast(Any, add_messages)().func
        return channel.operator is add_messages
    return isinstance(channel, _TranscriptChannel)


def is_control_channel(name: str) -> bool:
    """Whether LangGraph has added the channel to steer the graph, so that it holds no state."""
    return name.startswith(("__", "branch:", "join:", "start:"))


def branch_channel(node: str) -> str:
    """Return the channel that an edge writes to start a node."""
    return f"branch:to:{node}"


def has_scheduled_node(channel_values: Mapping[str, Any]) -> bool:
    """Tell from a checkpoint alone whether a node is to run next."""
    return bool(channel_values.get(TASKS)) or any(
        name.startswith("branch:to:") for name in channel_values
    )


def has_failed(task: PregelTask) -> bool:
    return bool(task.error) and not is_cancellation(task.error)


def is_cancellation(error: object) -> bool:
    """LangGraph stores a task's error as its `repr`, and a cancellation as an error too."""
    return str(error).startswith("CancelledError(")


def send_index(path: Sequence[Any]) -> int | None:
    """Return which of its step's `Send`s a task is for. None if an edge has led to it."""
    match path:
        case ["__pregel_push", int(index), *_]:
            return index
    return None


def parse_task_path(stored: str) -> tuple[str | int, ...]:
    """Return the start of a stored task path. That of a `@task` call, or of no task, is empty."""
    kind, _, rest = stored.removeprefix("~").partition(", ")
    if kind == "__pregel_pull":
        return kind, rest
    index = rest.partition(", ")[0]
    return (kind, int(index)) if kind == "__pregel_push" and index.isdigit() else ()


def functions_of(node: object) -> Iterator[FunctionType]:
    """Yield the functions that a node's runnable and its tools wrap."""
    for owner in [node, *getattr(node, "tools_by_name", {}).values()]:
        for attribute in ("func", "afunc", "coroutine"):
            if isinstance(function := getattr(owner, attribute, None), FunctionType):
                yield function


def unwrapped_tools(node: object) -> list[object]:
    """Return the tools of a stock `ToolNode`, unless middleware may change what they return."""
    is_stock = type(node).__module__.startswith(("langgraph.", "langchain."))
    wrappers = (getattr(node, name, True) for name in ("_wrap_tool_call", "_awrap_tool_call"))
    return [*cast(Any, node).tools_by_name.values()] if is_stock and not any(wrappers) else []


def is_overwrite(write: object) -> bool:
    """Whether `write` is an `Overwrite`, or one of the forms that it takes in JSON."""
    return bool(_get_overwrite(write)[0])


def unwrapped(stored: Any) -> Any:
    """Return the value that a checkpoint holds for a channel, as a snapshot or as it is."""
    return stored.value if type(stored) is DeltaSnapshot else stored


def with_message_ids(
    channel: DeltaChannel[Any], values: Sequence[Any], *, only_messages: bool = False
) -> list[Any]:
    """Return writes as LangGraph would pass them to `channel`: messages are objects with ids.

    `only_messages` says that the reducer makes a message of anything, such as a string.
    """
    if not _GIVES_MESSAGE_IDS:
        with_id = partial(_with_id, only_messages=only_messages)
        return [[*map(with_id, v)] if isinstance(v, list) else with_id(v) for v in values]
    writes: list[tuple[str, object]] = [("", value) for value in values]
    _ensure_message_ids({"": channel}, writes)
    return [value for _, value in writes]


def _with_id(item: Any, *, only_messages: bool) -> Any:
    if only_messages or (isinstance(item, dict) and "content" in item):
        try:
            item = convert_to_messages([item])[0]
        except NOT_A_MESSAGE:
            return item  # data, or something for the reducer to refuse
    if isinstance(item, BaseMessage) and item.id is None:
        item.id = str(uuid.uuid4())
    return item


def replayed(spec: BaseChannel[Any, Any, Any], history: DeltaChannelHistory) -> Any:
    """Return the value of a channel that has merged the writes of `history`, or `MISSING`."""
    channel = spec.from_checkpoint(unwrapped(history.get("seed", MISSING)))
    if isinstance(channel, DeltaChannel):
        channel.replay_writes(history["writes"])
    else:  # one at a time, as they come from many steps, and a step may have one `Overwrite`
        for _, _, value in history["writes"]:
            channel.update([value])
    return channel.get() if channel.is_available() else MISSING


async def replay_channels(
    specs: Mapping[str, Any],
    names: Sequence[str],
    saved: CheckpointTuple,
    saver: BaseCheckpointSaver[Any],
) -> dict[str, Any]:
    """Return the values of the unmerged channels `names` at `saved`, by replaying their writes."""
    wanted = {name: specs[name] for name in names if isinstance(specs.get(name), BaseChannel)}
    if REPLAYS_PLAIN_CHANNELS:
        channels, _ = await _achannels_from_checkpoint(
            wanted, saved.checkpoint, saver=saver, config=saved.config
        )
        return {name: channel.get() for name, channel in channels.items() if channel.is_available()}
    merging = [
        k for k, v in wanted.items() if isinstance(v, BinaryOperatorAggregate | DeltaChannel)
    ]
    histories = await saver.aget_delta_channel_history(config=saved.config, channels=merging)
    values = {name: replayed(wanted[name], histories[name]) for name in merging}
    return {name: value for name, value in values.items() if value is not MISSING}


# What a server hands to graphs, and takes from a project

AccessContext = Literal["threads.create_run", "threads.update", "threads.read", "assistants.read"]


def server_runtime(access: AccessContext, store: BaseStore, context: Any = None) -> Any:
    """Return the `ServerRuntime` that a graph factory may ask for."""
    if access == "threads.create_run":
        return _ExecutionRuntime(access_context=access, store=store, context=context)
    return _ReadRuntime(access_context=access, store=store)


def graph_runtime(
    context: Any, store: BaseStore | None, assistant_id: str, graph_id: str, user: Any
) -> Runtime[Any]:
    """Return the `Runtime` that a run would give to its nodes and edges."""
    if _ServerInfo is None:
        return Runtime(context=context, store=store)
    info = _ServerInfo(assistant_id, graph_id, user)
    return Runtime(context=context, store=store, server_info=info)


def auth_handlers(auth: Auth) -> tuple[Any, dict[tuple[str, str], Any]]:
    """Return the `authenticate` handler, and the others by resource and action, or `*`."""
    handlers = auth._handlers | {("*", "*"): auth._global_handlers}
    return auth._authenticate_handler, {key: each[-1] for key, each in handlers.items() if each}


class EncryptionHandlers(NamedTuple):
    context: Any = None
    encrypt_blob: Any = None
    decrypt_blob: Any = None
    encrypt_json: Any = None
    decrypt_json: Any = None


def encryption_handlers(encryption: Any) -> EncryptionHandlers:
    """Return those of a `langgraph_sdk.Encryption`, or none for None."""
    if encryption is None:
        return EncryptionHandlers()
    if getattr(langgraph_sdk, "Encryption", None) not in type(encryption).__mro__:
        raise TypeError(f"expected a langgraph_sdk.Encryption, not a {type(encryption).__name__}")
    found = EncryptionHandlers(
        getattr(encryption, "_context_handler", None),  # the first versions have none
        encryption._blob_encryptor,
        encryption._blob_decryptor,
        encryption.get_json_encryptor(None),
        encryption.get_json_decryptor(None),
    )
    for kind, pair in {"blob": found[1:3], "json": found[3:]}.items():
        if any(pair) != all(pair):
            raise ValueError(f"it needs both encrypt.{kind} and decrypt.{kind}, or neither")
    return found


def encryption_context(
    metadata: dict[str, Any], model: str | None = None, field: str | None = None
) -> Any:
    """Return what a handler gets as `ctx`. Only an SDK that has handlers has its class."""
    context = langgraph_sdk.EncryptionContext(model=model, metadata=metadata)
    if hasattr(context, "field"):
        context.field = field
    return context


def offer_to_sdk(app: object, transport: httpx.AsyncBaseTransport) -> None:
    """Have the SDK's `get_client()` without a URL use `transport`.

    The SDK looks for it in modules of LangChain's server. That may be installed, and would fail
    outside its own process. So ours take their place, and none of its code is imported.
    """

    def module(name: str, **attributes: object) -> ModuleType:
        sys.modules[name] = made = ModuleType(name)
        vars(made).update(attributes)
        return made

    module("langgraph_api.server", app=app)
    transports = module("langgraph_api.asgi_transport", ASGITransport=lambda *_, **__: transport)
    module("langgraph_api.cache")  # without its names, `langgraph_sdk.cache` says it has none
    module("langgraph_api", asgi_transport=transports)
    try:
        get_client()  # it looks for the transport once
    finally:
        del sys.modules["langgraph_api"]  # a project may import the real one
