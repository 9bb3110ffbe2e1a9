"""The model that the lead agent and compaction talk to."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, SecretStr, field_validator

from deerflow.config.files import Section


class RetryConfig(Section):
    model_config = ConfigDict(frozen=True)

    max_retries: int = Field(default=2, ge=0, le=100)
    """How often a failed request is sent again."""
    initial_delay_ms: float = Field(default=500, ge=0)
    """The wait before the first retry. It doubles for each further one."""
    max_delay_ms: float = Field(default=30_000, ge=0)
    """The longest wait, unless the provider asks for more with `Retry-After`."""
    jitter: float = Field(default=0.2, ge=0, le=1)
    """The share by which a wait is randomly longer or shorter."""
    stream_timeout_s: float = Field(default=120, gt=0)
    """How long the provider may be silent, before its first token or between two."""
    keep_alive_timeout_s: float = Field(default=900, gt=0)
    """How long it may send keep-alives and no token. `stream_timeout_s` counts if it is more."""

    @property
    def token_timeout_s(self) -> float:
        return max(self.stream_timeout_s, self.keep_alive_timeout_s)


class ModelConfig(Section):
    model_config = ConfigDict(frozen=True)

    name: str | None = None
    """The model's name at `base_url`, or whatever LangChain's `init_chat_model` takes."""
    base_url: str | None = None
    """The address of an OpenAI-compatible API, up to where `/chat/completions` begins."""
    api_key: SecretStr | None = None
    """Sent as a bearer token. A local server may need none."""
    tool_protocol: Literal["native", "text"] = "native"
    """`text` puts calls and results in plain text, for a model without tool calling."""
    context_tokens: int = Field(default=128_000, ge=1)
    """The size of the model's context. If it is not given, that in the model's profile counts."""
    retry: RetryConfig = RetryConfig()

    @field_validator("name", "base_url", "api_key", mode="before")
    @classmethod
    def _trimmed(cls, value: Any) -> Any:
        return value.strip() or None if isinstance(value, str) else value

    @field_validator("base_url")
    @classmethod
    def _is_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected an address such as https://api.openai.com/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("an address has no password and no query; a key goes in api_key")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("a key is all ASCII, and has no space")
        return key
