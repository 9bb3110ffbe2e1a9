"""A model from one of LangChain's provider packages."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from typing import Any, cast

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import SecretStr, ValidationError

from deerflow.agents.finish_reasons import finish_reason
from deerflow.agents.loops import on_client_loop
from deerflow.agents.masking import masking_keys
from deerflow.agents.wrapping import StreamingWrapper
from deerflow.config.model import ModelConfig
from deerflow.errors import ImpossibleRequestError

#: These always end a reply with a reason, so a stream without one was cut off.
_GIVE_A_REASON = (
    "langchain_anthropic",
    "langchain_google_genai",
    "langchain_mistralai",
    "langchain_ollama",
    "langchain_openai",
)
#: Left to themselves, these give up on a silent socket after a minute or two.
_TIME_READS = ("langchain_aws", "langchain_mistralai")
#: The wrapper tells the callbacks. They would otherwise hear of each token twice.
_UNHEARD: RunnableConfig = {"callbacks": []}


def package_model(settings: ModelConfig, api_key: SecretStr | None) -> "PackageModel":
    """Without `api_key`, the package looks for a key where it always does."""
    name, retry = str(settings.name), settings.retry
    options: dict[str, Any] = {"base_url": settings.base_url} if settings.base_url else {}
    if name.startswith("ollama:"):
        if "context_tokens" in settings.model_fields_set:
            options["num_ctx"] = settings.context_tokens
        if api_key:
            bearer = {"Authorization": f"Bearer {api_key.get_secret_value()}"}
            options["client_kwargs"] = {"headers": bearer}
    elif api_key:
        options["api_key"] = api_key
    # Packages pass an option that they do not know on to the provider, so ask for theirs first.
    model = _init(name, options)
    fields = type(model).model_fields
    known = {*fields, *(field.alias for field in fields.values())}
    if "api_key" in options and "api_key" not in known:
        raise ImpossibleRequestError(f"model.api_key: the package for {name} takes no key")
    wanted: dict[str, Any] = {"max_retries": 0, "stream_usage": True}
    more = {key: value for key, value in wanted.items() if key in known}
    # In these packages, `timeout` is for each read from the socket. In others it is for all.
    if hears_keep_alives := "stream_chunk_timeout" in known:
        more |= {"timeout": retry.stream_timeout_s, "stream_chunk_timeout": None}
    elif "timeout" in known and _is_from(model, _TIME_READS):
        more["timeout"] = math.ceil(retry.stream_timeout_s)
    model = _init(name, options | more) if more else model
    return PackageModel(
        model=model,
        api_key=api_key,
        profile=model.profile,
        chunk_timeout_s=retry.token_timeout_s if hears_keep_alives else retry.stream_timeout_s,
    )


def _is_from(model: BaseChatModel, packages: tuple[str, ...]) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(model).__mro__)


def _init(name: str, options: dict[str, Any]) -> BaseChatModel:
    try:
        return cast(BaseChatModel, init_chat_model(name, **options))
    except ValidationError as error:  # its own text quotes the options, and so the key
        problem = " ".join(detail["msg"] for detail in error.errors())
    except Exception as error:  # noqa: BLE001 - each package has its own for a missing key
        problem = str(error)
    if problem.startswith("Unable to infer"):
        problem = (
            "Set model.base_url to the address of its OpenAI-compatible API, or begin the name "
            "with its provider, as in anthropic:claude-sonnet-4-5."
        )
    raise ImpossibleRequestError(f"The model {name} cannot be used. {problem}")


class PackageModel(StreamingWrapper):
    """Gives any model what the agent needs: it streams, in bounded time, and quotes no key."""

    api_key: SecretStr | None
    chunk_timeout_s: float

    @property
    def _llm_type(self) -> str:
        return self.model._llm_type

    def bind_tools(
        self, tools: Sequence[Any], **settings: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **settings)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> Iterator[ChatGenerationChunk]:
        reason = None
        with masking_keys(self, self.model):
            for chunk in self._bound(**more).stream(messages, _UNHEARD, stop=stop):
                reason = reason or finish_reason(chunk.response_metadata)
                yield _generation(chunk)
        self._require(reason)

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        reason = None
        chunks = on_client_loop(self._bound(**more).astream(messages, _UNHEARD, stop=stop))
        with masking_keys(self, self.model):
            async with aclosing(cast(AsyncGenerator[AIMessage], chunks)):
                while (chunk := await self._next(chunks)) is not None:
                    reason = reason or finish_reason(chunk.response_metadata)
                    yield _generation(chunk)
        self._require(reason)

    async def _next(self, chunks: AsyncIterator[AIMessage]) -> AIMessage | None:
        try:
            async with asyncio.timeout(self.chunk_timeout_s):
                return await anext(chunks, None)
        except TimeoutError:
            raise TimeoutError(f"It sent no token for {self.chunk_timeout_s:g} s.") from None

    def _bound(
        self, tools: Sequence[Any] = (), tool_choice: Any = None, **settings: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice:
            settings["tool_choice"] = tool_choice
        bound = self.model.bind_tools(tools, **settings) if tools else self.model.bind(**settings)
        return bound.with_config(_UNHEARD)  # or the binding would add the caller's callbacks

    def _require(self, reason: str | None) -> None:
        if reason is None and _is_from(self.model, _GIVE_A_REASON):
            raise ConnectionError("The stream ended without a finish reason.")


def _generation(chunk: AIMessage) -> ChatGenerationChunk:
    """A model that cannot stream gives one whole message."""
    if not isinstance(chunk, AIMessageChunk):
        chunk = AIMessageChunk(**chunk.model_dump(exclude={"type"}))
    return ChatGenerationChunk(message=chunk)
