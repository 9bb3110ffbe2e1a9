"""From the `model` settings to a chat model."""

import asyncio
from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import SecretStr

from deerflow.config.model import ModelConfig
from deerflow.errors import ModelNotSetError
from deerflow.langgraph_private import LEAD_AGENT

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

#: Without a key a client would send the one in its variable, to whichever address this is.
_NO_KEY = SecretStr("none")
#: The providers whose APIs are not OpenAI's. Their packages add a version to the address.
_OWN_PROTOCOL = ("anthropic:", "google_genai:", "ollama:")

_usable: set[ModelConfig] = set()


def missing_settings(settings: ModelConfig) -> list[str]:
    return [] if settings.name else ["name"] if settings.base_url else ["name", "base_url"]


def require_model(settings: ModelConfig) -> None:
    LEAD_AGENT.require()
    if missing := missing_settings(settings):
        raise ModelNotSetError(missing)


async def require_usable_model(settings: ModelConfig) -> None:
    """Only by building its model can we tell whether a package is there, and has its key."""
    require_model(settings)
    if _uses_package(settings) and settings not in _usable:
        await asyncio.to_thread(chat_model, settings)
        _usable.add(settings)


def provider_of(settings: ModelConfig) -> str:
    return urlsplit(settings.base_url or "").netloc or (settings.name or "").partition(":")[0]


def context_tokens_of(settings: ModelConfig) -> int:
    """Return the setting if it is given, and else what the model's package says, if anything."""
    if "context_tokens" in settings.model_fields_set or not _uses_package(settings):
        return settings.context_tokens
    return (chat_model(settings).profile or {}).get("max_input_tokens") or settings.context_tokens


@lru_cache(maxsize=8)
def chat_model(settings: ModelConfig) -> "BaseChatModel":
    """Return the model, with its pool of connections. Only this imports the client."""
    from deerflow.agents.text_tools import TextToolsModel

    require_model(settings)
    model = _from_package(settings) if _uses_package(settings) else _openai_compatible(settings)
    if settings.tool_protocol == "text":
        return TextToolsModel(model=model, profile=model.profile)
    return model


def _uses_package(settings: ModelConfig) -> bool:
    """An OpenAI-compatible API may have any name for a model, even `anthropic:...` at a gateway."""
    if not (settings.name and settings.base_url):
        return bool(settings.name)
    return settings.name.startswith(_OWN_PROTOCOL) and not settings.base_url.endswith("/v1")


def _from_package(settings: ModelConfig) -> "BaseChatModel":
    from deerflow.agents.package_model import package_model

    return package_model(settings, settings.api_key or (_NO_KEY if settings.base_url else None))


def _openai_compatible(settings: ModelConfig) -> "BaseChatModel":
    from deerflow.agents.openai_model import MaskingChatOpenAI

    return MaskingChatOpenAI(
        model=str(settings.name),
        base_url=settings.base_url,
        api_key=settings.api_key or _NO_KEY,
        max_retries=0,
        use_responses_api=False,
        # Only in a stream can a slow reply be told from a stalled one.
        streaming=True,
        stream_usage=True,
        # The first is for each read from the socket, so a keep-alive comment renews it.
        timeout=settings.retry.stream_timeout_s,
        stream_chunk_timeout=settings.retry.token_timeout_s,
        require_finish_signal=True,
    )
