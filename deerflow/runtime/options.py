"""What a caller may ask of a run."""

import re
from typing import Annotated, Any, Literal

from langgraph.graph import END
from langgraph.types import Command, Send
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from deerflow.runtime.ids import Name

StreamMode = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "events",
    "tools",
    "lifecycle",
    "outline",
]
Strategy = Literal["reject", "interrupt", "rollback", "enqueue"]
Durability = Literal["sync", "async", "exit"]

MAX_DELAY_SECONDS = 10 * 365 * 24 * 3600
_INTERRUPT_ID = re.compile("[0-9a-f]{32}")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class Fields(BaseModel):
    """Fields from a client, which sends null for those it does not set."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class GraphConfig(Fields):
    """The parts of LangGraph's config that JSON can carry. Other keys count as `configurable`."""

    model_config = ConfigDict(extra="allow")

    configurable: dict[str, Any] = {}
    tags: list[str] = []
    metadata: dict[str, Any] = {}
    recursion_limit: int | None = Field(default=None, ge=1, le=2**31)
    max_concurrency: int | None = Field(default=None, ge=1, le=2**31)
    run_name: str | None = None

    def plain(self) -> dict[str, Any]:
        if self.__dict__ == _NO_CONFIG and not self.model_extra:
            return {}
        config = self.model_dump(exclude_defaults=True, exclude=set(self.model_extra or ()))
        if self.model_extra:
            config["configurable"] = self.model_extra | self.configurable
        return config


_NO_CONFIG = vars(GraphConfig())


class CheckpointAddress(Fields):
    checkpoint_id: Name | None = None
    checkpoint_ns: Name = ""
    checkpoint_map: dict[Name, Name] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, data: Any) -> Any:
        """Clients name a checkpoint by its id, by an object, or by a whole config."""
        if isinstance(data, str):
            return {"checkpoint_id": data}
        if isinstance(data, dict) and isinstance(inner := data.get("configurable"), dict):
            return {key: value for key, value in inner.items() if value is not None}
        return data

    def configurable(self) -> dict[str, Any]:
        return {"checkpoint_ns": ""} | {key: value for key, value in self if value}


class SendTarget(Fields):
    node: str
    #: LangGraph's `Send` in JavaScript calls it `args`.
    input: Any = Field(None, validation_alias=AliasChoices("input", "args"))


class RunCommand(Fields):
    goto: Annotated[list[str | SendTarget], BeforeValidator(as_list)] = []
    update: Any = None
    resume: Any = None

    @property
    def is_empty(self) -> bool:
        return not self.goto and not self.update and self.resume is None

    @property
    def only_ends(self) -> bool:
        """Whether this asks to drop the pending steps, which LangGraph would run regardless."""
        return self.goto == [END] and self.resume is None

    @property
    def answered_ids(self) -> list[str]:
        """The interrupts that `resume` names, if it is a map from their ids to answers."""
        is_map = isinstance(self.resume, dict) and all(map(_INTERRUPT_ID.fullmatch, self.resume))
        return list(self.resume) if is_map else []

    def build(self) -> Command[Any]:
        update = self.update
        if isinstance(update, list) and all(isinstance(p, list) and len(p) == 2 for p in update):
            update = [tuple(pair) for pair in update]
        goto = [to if isinstance(to, str) else Send(to.node, to.input) for to in self.goto]
        return Command(goto=goto, update=update, resume=self.resume)


class LangSmithTracer(Fields):
    project_name: str | None = None
    example_id: str | None = None


class RunOptions(Fields):
    input: Any = None
    command: RunCommand | None = None
    metadata: dict[str, Any] = {}
    config: GraphConfig = Field(default_factory=GraphConfig)
    context: dict[str, Any] = {}
    checkpoint: CheckpointAddress | None = None
    interrupt_before: Literal["*"] | list[str] | None = None
    interrupt_after: Literal["*"] | list[str] | None = None
    stream_mode: Annotated[list[StreamMode], BeforeValidator(as_list)] = ["values"]
    stream_subgraphs: bool = False
    stream_resumable: bool = False
    #: Whether the run feeds every channel of the thread protocol.
    stream_protocol: bool = False
    durability: Durability = "async"
    strict_resume: bool = False
    #: Whether a stop keeps what was streamed and closes the turn, unless the graph says otherwise.
    keep_stopped_turn: bool = False
    #: Whether that spares a turn with no text to keep, whose question can be answered again.
    keep_stopped_question: bool = False
    multitask_strategy: Strategy = "enqueue"
    #: The URL to tell when the run has ended.
    webhook: str | None = None
    after_seconds: float = Field(0, ge=0, le=MAX_DELAY_SECONDS)
    langsmith_tracer: Annotated[LangSmithTracer | None, BeforeValidator(lambda v: v or None)] = None
    feedback_keys: Annotated[list[str], BeforeValidator(lambda keys: keys or [])] = []

    @field_validator("command")
    @classmethod
    def _empty_is_none(cls, command: RunCommand | None) -> RunCommand | None:
        return None if command is None or command.is_empty else command

    @field_validator("stream_mode")
    @classmethod
    def _empty_is_default(cls, modes: list[StreamMode]) -> list[StreamMode]:
        return modes or ["values"]
