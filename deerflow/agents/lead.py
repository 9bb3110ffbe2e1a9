"""The lead agent: a chat with files, on an OpenAI-compatible API or any LangChain model."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig

from deerflow.agents.file_tools import FILE_TOOLS
from deerflow.agents.middleware import (
    KEEP_SNAPSHOTS,
    CompactionMiddleware,
    MalformedCallMiddleware,
    RetryMiddleware,
    ToolCallRepairMiddleware,
)
from deerflow.agents.models import (
    chat_model,
    context_tokens_of,
    missing_settings,
    provider_of,
    require_usable_model,
)
from deerflow.agents.thread_state import ThreadState, get_thread_state_schema
from deerflow.config.app_config import get_app_config
from deerflow.config.model import ModelConfig
from deerflow.errors import ModelNotSetError
from deerflow.langgraph_private import LEAD_AGENT
from deerflow.mailbox.tools import MAILBOX_TOOLS
from deerflow.runtime import get_checkpoint_mode
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs.registry import before_run
from deerflow.turns import HONEST_TURNS

if TYPE_CHECKING:
    from langgraph_sdk.runtime import ServerRuntime

_PROMPT = (
    "You are a helpful assistant. This conversation has files of its own, which you can use with "
    "your tools. End every turn with an answer to the user, in the user's language."
)
_TOOLS = [*FILE_TOOLS, *MAILBOX_TOOLS]
#: A round of tool calls takes two steps. The limit ends a model that never stops calling.
_MAX_STEPS = 500


@before_run(lambda: require_usable_model(get_app_config().model))
def make_lead_agent(
    config: RunnableConfig | None = None, runtime: "ServerRuntime[Any] | None" = None
) -> Graph:
    """Return the agent for the process's settings. To read a thread, it needs no model."""
    settings = get_app_config().model
    only_reads = runtime is not None and runtime.execution_runtime is None
    schema: Any = get_thread_state_schema(get_checkpoint_mode(config))
    has_model = not (only_reads or missing_settings(settings) or LEAD_AGENT.problem)
    return _build(schema, settings, with_model=has_model)


@lru_cache(maxsize=8)
def _build(schema: type[ThreadState], settings: ModelConfig, *, with_model: bool) -> Graph:
    retry = RetryMiddleware(settings.retry, provider=provider_of(settings))
    context_tokens = context_tokens_of(settings) if with_model else settings.context_tokens
    compaction = CompactionMiddleware(context_tokens, retry=retry, own_step=True)
    agent = create_agent(
        chat_model(settings) if with_model else _NoModel(missing=missing_settings(settings)),
        _TOOLS,
        system_prompt=_PROMPT,
        middleware=[compaction, ToolCallRepairMiddleware(), MalformedCallMiddleware(), retry],
        state_schema=schema,
    )
    configurable = {**HONEST_TURNS, KEEP_SNAPSHOTS: True}
    return agent.with_config(recursion_limit=_MAX_STEPS, configurable=configurable)


class _NoModel(BaseChatModel):
    missing: list[str]

    @property
    def _llm_type(self) -> str:
        return "none"

    def bind_tools(self, *_: Any, **__: Any) -> NoReturn:
        LEAD_AGENT.require()
        raise ModelNotSetError(self.missing)

    _generate = bind_tools
