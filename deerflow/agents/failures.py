"""Telling what a failed request to a model means."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from deerflow.langgraph_private import ContextOverflowError

Code = Literal["RATE_LIMIT", "TIMEOUT", "SERVER", "TRANSPORT", "OVERFLOW", "QUOTA", "REFUSED"]

#: As OpenAI, vLLM, llama.cpp, LM Studio, Anthropic and Gemini word it.
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
    r"|exceed.{0,40}context (size|length|window)|context (size|length|window).{0,40}exceed"
    r"|greater than the context length|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
_QUOTA = re.compile(
    r"insufficient[_ ](quota|balance|credits)|billing_hard_limit|exceeded your current quota",
    re.IGNORECASE,
)
_BROKEN_OFF = {
    "ConnectionError",
    "IncompleteStreamError",
    "JSONDecodeError",
    "ModelConnectionError",
    "RequestError",
}
#: LangChain has no class for a response of 200 that holds no chunk.
_NO_STREAM = ("No generations found in stream", "No generation chunks were returned")


@dataclass(frozen=True, slots=True)
class Failure:
    code: Code
    status: int | None
    #: The seconds for which the provider asks to be left alone.
    retry_after: float = 0

    @property
    def is_transient(self) -> bool:
        return self.code in ("RATE_LIMIT", "TIMEOUT", "SERVER", "TRANSPORT")

    def public(self) -> dict[str, Any]:
        return {"code": self.code, "status": self.status}


def classify(error: Exception) -> Failure | None:
    """Return None for an error that is not about the provider, or the way to it."""
    # An error inside a stream comes after a 200, and may give its status as its `code`.
    numbers = (str(getattr(error, name, "")) for name in ("status_code", "code"))
    status = next((int(text) for text in numbers if re.fullmatch(r"[45]\d\d", text)), None)
    code = _code_of(error, status)
    headers = getattr(getattr(error, "response", None), "headers", {})
    return Failure(code, status, _retry_after(headers)) if code else None


def _code_of(error: Exception, status: int | None) -> Code | None:
    # By name, since the providers' clients use several copies of httpx, and none is imported here.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if status is None and kinds & {"ModelTimeoutError", "TimeoutError", "TimeoutException"}:
        return "TIMEOUT"
    if kinds & _BROKEN_OFF or str(error).startswith(_NO_STREAM):
        return "TRANSPORT"
    if status is None and not kinds & {"ModelError", "APIError"}:
        return None
    words = f"{getattr(error, 'code', '')} {getattr(error, 'type', '')} {error}"
    if status == 402 or _QUOTA.search(words):
        return "QUOTA"
    if status == 429 or "ModelRateLimitError" in kinds or (not status and "rate_limit" in words):
        return "RATE_LIMIT"
    if isinstance(error, ContextOverflowError) or status == 413:
        return "OVERFLOW"
    if _OVERFLOW.search(words):
        return "OVERFLOW"
    if status is not None:
        return "TIMEOUT" if status == 408 else "SERVER" if status >= 500 else "REFUSED"
    if "ModelError" in kinds:
        return "SERVER" if getattr(error, "is_retryable", False) else "REFUSED"
    return "REFUSED" if "invalid_request" in words else "SERVER"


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
