"""From the `model` settings to a chat model."""

from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import SecretStr

from deerflow.config.model import ModelConfig
from deerflow.errors import ModelNotSetError
from deerflow.langgraph_private import LEAD_AGENT

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

#: Without a key the client would send OPENAI_API_KEY, to whichever provider this is.
_NO_KEY = SecretStr("none")


def missing_settings(settings: ModelConfig) -> list[str]:
    return [name for name in ("name", "base_url") if getattr(settings, name) is None]


def require_model(settings: ModelConfig) -> None:
    LEAD_AGENT.require()
    if missing := missing_settings(settings):
        raise ModelNotSetError(missing)


def provider_of(settings: ModelConfig) -> str:
    return urlsplit(settings.base_url or "").netloc


@lru_cache(maxsize=8)
def chat_model(settings: ModelConfig) -> "BaseChatModel":
    """Return the model, with its pool of connections. Only this imports the client."""
    from deerflow.agents.openai_model import MaskingChatOpenAI
    from deerflow.agents.text_tools import TextToolsModel

    require_model(settings)
    model = MaskingChatOpenAI(
        model=str(settings.name),
        base_url=settings.base_url,
        api_key=settings.api_key or _NO_KEY,
        max_retries=0,
        use_responses_api=False,
        # Only in a stream can a slow reply be told from a stalled one.
        streaming=True,
        stream_usage=True,
        stream_chunk_timeout=settings.retry.stream_timeout_s,
        timeout=settings.retry.stream_timeout_s,
        require_finish_signal=True,
    )
    return TextToolsModel(model=model) if settings.tool_protocol == "text" else model
