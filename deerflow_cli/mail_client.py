"""Requests to a server's mailbox. Importing httpx would take as long as all else that is done."""

import json
import os
import re
from dataclasses import dataclass, field
from http.client import HTTPException, InvalidURL
from typing import Any, Self
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import HTTPErrorProcessor, Request, build_opener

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
        url = f"{self.url}/api/mailbox{path}" + (f"?{urlencode(query)}" if query else "")
        headers = {"X-Mailbox-Capability": self.token, "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        status, content = _exchange(Request(url, data, headers, method=method))
        try:
            answer = json.loads(content)
            if status == 200:
                return answer
            detail = answer["detail"]
        except (ValueError, KeyError, TypeError):
            detail = "What answers at DEERFLOW_URL is not the mailbox"
        raise (NoAnswerError if status >= 500 else DeerflowError)(f"{detail} (HTTP {status})")


class _AnyStatus(HTTPErrorProcessor):
    """Raises for no status, and follows no redirect, which would take the token along."""

    def http_response(self, request: Request, response: Any) -> Any:
        return response

    https_response = http_response


def _exchange(request: Request) -> tuple[int, bytes]:
    try:
        with build_opener(_AnyStatus).open(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.status, response.read()
    except (URLError, InvalidURL, ValueError) as error:  # before the request was sent in full
        cause = getattr(error, "reason", error)
        raise DeerflowError(f"The server at DEERFLOW_URL cannot be reached: {cause}") from None
    except (OSError, HTTPException) as error:
        raise NoAnswerError(f"The server gave no answer ({type(error).__name__}).") from None
