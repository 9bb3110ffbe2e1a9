"""Telling what a failed request to a model means."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from deerflow.errors import TurnError
from deerflow.langgraph_private import ContextOverflowError

Code = Literal[
    "RATE_LIMIT", "TIMEOUT", "SERVER", "TRANSPORT", "OVERFLOW", "QUOTA", "FILTERED", "REFUSED"
]

#: For what no LangChain package raises as a `ContextOverflowError`.
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size"
    r"|(maximum|than the( model's)?) (context|prompt|model) length"  # vLLM, xAI, Together
    r"|exceed.{0,40}context (size|length|window|limit)"  # llama.cpp, Anthropic
    r"|context (size|length|window).{0,40}exceed"
    r"|(prompt|input) is too long"  # Anthropic, Bedrock
    r"|input token count.{0,40}exceeds"  # Gemini
    r"|max_new_tokens` must be <="  # Together
    r"|exceeded model token limit"  # Kimi
    r"|range of input length"  # DashScope
    r"|reduce the length of the messages",  # Groq
    re.IGNORECASE,
)
#: One request has more tokens than OpenAI or Groq allow in a minute, so no wait would help.
_TOO_LARGE = re.compile(r"request too large", re.IGNORECASE)
_QUOTA = re.compile(
    r"insufficient[_ ](quota|balance|credits)|billing_hard_limit|exceeded your current quota"
    r"|credit balance is too low",
    re.IGNORECASE,
)
#: Gemini has the same words for each of its limits, and a `retryDelay` even with these.
_LASTING_QUOTA = re.compile(r"PerDay|limit: 0\b")
_RETRY_DELAY = re.compile(r'"retryDelay": "(\d+(?:\.\d+)?)s"')

# Classes go by name, since the providers' clients use several copies of httpx, aiohttp or
# urllib3, and none is imported here.
_TIMED_OUT = {"ModelTimeoutError", "TimeoutError", "TimeoutException"}
_BROKEN_OFF = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteStreamError",
    "JSONDecodeError",
    "ModelConnectionError",
    "ProtocolError",
    "RequestError",
    "UnknownApiResponseError",
}
_FROM_PROVIDER = {"APIError", "EventStreamError", "ModelError", "ResponseError"}
#: Inside a stream, Bedrock names an error and leaves out its status. The others are the server's.
_BEDROCK_STATUSES = {"throttlingException": 429, "validationException": 400}
#: LangChain has no class for a response of 200 that holds no chunk.
_NO_STREAM = ("No generations found in stream", "No generation chunks were returned")


class ResponseError(Exception):
    """An error of the provider's that its client has not taken for one."""

    def __init__(self, body: Any) -> None:
        super().__init__(str(body))
        self.body = body


class FailedReplyError(Exception):
    """The request succeeded, and the way in which its reply ended says that the model did not."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Failure:
    code: Code
    status: int | None
    #: The seconds for which the provider asks to be left alone.
    retry_after: float = 0
    #: What the provider has said.
    words: str = ""

    @property
    def is_transient(self) -> bool:
        return self.code in ("RATE_LIMIT", "TIMEOUT", "SERVER", "TRANSPORT")

    @property
    def may_be_overflow(self) -> bool:
        """Whether the provider has refused what is in the request, in words that we do not know."""
        return self.code == "REFUSED" and self.status in (400, 422, None)

    @property
    def may_hide_overflow(self) -> bool:
        """Whether it looks like an outage or a limit, with no word on when that will pass."""
        return self.code in ("SERVER", "RATE_LIMIT") and not self.retry_after

    def public(self) -> dict[str, Any]:
        return {"code": self.code, "status": self.status}


class GivenUpError(TurnError):
    """No retry is left for `failure`, or none would help."""

    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__("model_error", message, failure=failure.public())
        self.failure = failure


def classify(error: Exception) -> Failure | None:
    """Return None for an error that is not about the provider, or the way to it."""
    if isinstance(error, GivenUpError):
        return error.failure
    if isinstance(error, FailedReplyError):
        return Failure(error.code, None, words=str(error))
    # Gemini's package raises errors of its own, which hold nothing of the response.
    source = error.__cause__ if hasattr(error.__cause__, "details") else error
    body = _error_in(getattr(source, "body", None) or getattr(source, "details", None))
    response = getattr(source, "response", None)
    status = _status_of(source, response, body)
    text = f"{error} {json.dumps(body, default=str)}"
    if not (code := _code_of(error, status, text)):
        return None
    delay = _RETRY_DELAY.search(text) if code != "QUOTA" else None
    wait = float(delay[1]) if delay else _retry_after(getattr(response, "headers", {}))
    return Failure(code, status, wait, _words_in(body) or str(error) or type(error).__name__)


def _error_in(body: Any) -> Any:
    """Gemini wraps its error in a list. The error is an object, or with xAI a string."""
    if isinstance(body, list) and body:
        return _error_in(body[0])
    return body.get("error") or body if isinstance(body, Mapping) else body


def _words_in(body: Any) -> str:
    if not isinstance(body, Mapping):
        return "" if body is None else str(body).strip()
    words = body.get("message") or body.get("detail") or body
    # OpenRouter says only that its provider has failed, and adds that one's response.
    raw = isinstance(more := body.get("metadata"), Mapping) and more.get("raw")
    return f"{words}: {raw}" if raw else str(words or "")


def _status_of(error: object, response: Any, body: Any) -> int | None:
    numbers = [
        getattr(error, "status_code", None),
        getattr(response, "status_code", None),
        # An error inside a stream comes after a 200, and may give its status as its `code`.
        getattr(error, "code", None),
        isinstance(body, Mapping) and body.get("code"),
    ]
    if isinstance(response, dict):  # as Bedrock's client has it
        numbers.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        numbers.append(_BEDROCK_STATUSES.get(response.get("Error", {}).get("Code")))
    return next((int(text) for text in map(str, numbers) if re.fullmatch(r"[45]\d\d", text)), None)


def _code_of(error: Exception, status: int | None, text: str) -> Code | None:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if status is None and kinds & _TIMED_OUT:
        return "TIMEOUT"
    if kinds & _BROKEN_OFF or str(error).startswith(_NO_STREAM):
        return "TRANSPORT"
    if status is None and not kinds & _FROM_PROVIDER:
        return None
    if _RETRY_DELAY.search(text):
        return "QUOTA" if _LASTING_QUOTA.search(text) else "RATE_LIMIT"
    if status == 402 or _QUOTA.search(text):
        return "QUOTA"
    if status == 413 or _TOO_LARGE.search(text):
        return "OVERFLOW"
    if status == 429 or "ModelRateLimitError" in kinds or (not status and "rate_limit" in text):
        return "RATE_LIMIT"
    if isinstance(error, ContextOverflowError) or _OVERFLOW.search(text):
        return "OVERFLOW"
    if status is not None:
        return "TIMEOUT" if status == 408 else "SERVER" if status >= 500 else "REFUSED"
    if "ModelRefusalError" in kinds:
        return "FILTERED"
    if "ModelError" in kinds:
        return "SERVER" if getattr(error, "is_retryable", False) else "REFUSED"
    return "REFUSED" if "invalid_request" in text else "SERVER"


def _retry_after(headers: Any) -> float:
    """The header holds seconds or a date. OpenAI and Azure add one in milliseconds."""
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        if re.fullmatch(r"\d+(\.\d+)?", text := headers.get(name, "")):
            return float(text) * unit
    with suppress(ValueError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        due = date.replace(tzinfo=date.tzinfo or UTC)
        return max(0, (due - datetime.now(UTC)).total_seconds())
    return 0
