"""Requests to a server's mailbox."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from deerflow.errors import ConfigError, DeerflowError

_DEFAULT_URL = "http://127.0.0.1:2024"
_TIMEOUT_SECONDS = 60


class NoAnswerError(DeerflowError):
    """The server may or may not have done what it was asked."""


@dataclass(frozen=True, slots=True)
class MailClient:
    url: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        token = os.environ.get("DEERFLOW_MAILBOX_CAPABILITY", "").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigError(
                f"DEERFLOW_MAILBOX_CAPABILITY is {'no token' if token else 'not set'}. Set it to "
                "the `token` of POST /api/threads/{thread_id}/mailbox/capability."
            )
        url = os.environ.get("DEERFLOW_URL", "").strip() or _DEFAULT_URL
        if not re.fullmatch(r"https?://[^\s?#]+", url):
            raise ConfigError(f"DEERFLOW_URL must look like {_DEFAULT_URL}")
        return cls(url.rstrip("/"), token)

    def request(
        self, method: str, path: str, body: Any = None, query: dict[str, Any] | None = None
    ) -> Any:
        import httpx

        try:
            response = httpx.request(
                method,
                f"{self.url}/api/mailbox{path}",
                json=body,
                params=query,
                headers={"X-Mailbox-Capability": self.token},
                timeout=_TIMEOUT_SECONDS,
            )
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
            raise DeerflowError(f"The server at DEERFLOW_URL cannot be reached: {error}") from None
        except httpx.HTTPError as error:
            raise NoAnswerError(f"The server gave no answer ({type(error).__name__}).") from None
        try:
            answer = response.json()
            if response.is_success:
                return answer
            detail = answer["detail"]
        except (ValueError, KeyError, TypeError):
            detail = "What answers at DEERFLOW_URL is not the mailbox"
        kind = NoAnswerError if response.is_server_error else DeerflowError
        raise kind(f"{detail} (HTTP {response.status_code})")
