"""What a model's reply, or its failure, says about the model's name and the tokens."""

import re
from collections.abc import Mapping
from typing import Any

from langchain_core.outputs import LLMResult

from deerflow.persistence.usage import Counts

UNREPORTED = Counts(calls=1, unreported_calls=1)
BROKEN_OFF = UNREPORTED._replace(failed_calls=1)

#: As in `gpt-4o-2024-08-06`, `claude-haiku-4-5-20251001`, `gpt-4-0613` and `gemini-2.0-flash-001`.
_VERSION = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4})$")
#: LangChain joins the names of a stream's chunks, if several of them have a finish reason.
_REPEATED = re.compile(r"(.{3,}?)\1+")
_MAX_NAME_LENGTH = 200
#: More is no count of tokens, and sums of it would overflow a column.
_MAX_TOKENS = 10**10


def undated(model: str) -> str:
    return _VERSION.sub("", model)


def name_of(asked: object, reply: LLMResult | None = None) -> str:
    """Return the model that has answered. A dated version of the one asked for counts as that."""
    about = getattr(_message_of(reply), "response_metadata", None) or {}
    about = {**((reply and reply.llm_output) or {}), **about}
    answered = _printable(about.get("model_name") or about.get("model"))
    if repeated := _REPEATED.fullmatch(answered):
        answered = repeated[1]
    name = _printable(asked)
    return (name if undated(answered) in ("", name) else answered) or "unknown"


def counts_of(reply: LLMResult | None, error: BaseException | None = None) -> Counts:
    usage = getattr(_message_of(reply), "usage_metadata", None)
    if is_from_cache(usage):
        return Counts()
    plain = ((reply and reply.llm_output) or {}).get("token_usage")
    if error and (cut_off := getattr(getattr(error, "completion", None), "usage", None)):
        plain = cut_off.model_dump()  # OpenAI's client raises for structured output that is cut
    counts = counts_in(usage or (_from_openai(plain) if isinstance(plain, Mapping) else {}))
    if counts.total_tokens:
        return counts._replace(failed_calls=int(error is not None))
    if error is None:
        return UNREPORTED
    return Counts(calls=1, failed_calls=1) if _is_refusal(error) else BROKEN_OFF


def is_from_cache(usage: Mapping[str, Any] | None) -> bool:
    """LangChain's cache answers with the first call's usage, and adds this key."""
    return usage is not None and usage.get("total_cost") == 0


def _message_of(reply: LLMResult | None) -> Any:
    """Each of several choices has the usage of them all."""
    first = reply.generations[0] if reply and reply.generations else None
    return getattr(first[0], "message", None) if first else None


def counts_in(usage: Mapping[str, Any]) -> Counts:
    read, written = (usage.get(f"{side}_token_details") or {} for side in ("input", "output"))
    given = _number(usage.get("input_tokens"))
    # Some providers have the reasoning in the total only.
    listed = _number(usage.get("output_tokens"))
    made = max(listed, _number(usage.get("total_tokens")) - given)
    cached = min(_detail(read, "cache_read"), given)
    # Anthropic's package has writes by their lifetime, as in `ephemeral_5m_input_tokens`.
    stored = _detail(read, "cache_creation") or _detail(read, "_input_tokens")
    return Counts(
        calls=1,
        input_tokens=given,
        cached_tokens=cached,
        cache_write_tokens=min(stored, given - cached),
        output_tokens=made,
        reasoning_tokens=min(_detail(written, "reasoning") or made - listed, made),
    )


def _from_openai(usage: Mapping[str, Any]) -> dict[str, Any]:
    read, written = (usage.get(f"{side}_tokens_details") or {} for side in ("prompt", "completion"))
    return {
        "input_tokens": usage.get("prompt_tokens"),
        "output_tokens": usage.get("completion_tokens"),
        "total_tokens": usage.get("total_tokens"),
        "input_token_details": {"cache_read": read.get("cached_tokens")},
        "output_token_details": {"reasoning": written.get("reasoning_tokens")},
    }


def _detail(details: Mapping[str, Any], ending: str) -> int:
    """OpenAI's package puts the service tier first, as in `flex_cache_read`."""
    return sum(_number(value) for key, value in details.items() if key.endswith(ending))


def _number(value: object) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < _MAX_TOKENS else 0


def _printable(name: object) -> str:
    text = name[:_MAX_NAME_LENGTH] if isinstance(name, str) else ""
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def _is_refusal(error: BaseException) -> bool:
    """Whether the provider has answered with an error status, and so has generated nothing."""
    for each in error, error.__cause__:
        for source in each, getattr(each, "response", None):
            status = getattr(source, "status_code", None) or getattr(source, "code", None)
            if isinstance(source, dict):  # as Bedrock's client has a response
                status = source.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if isinstance(status, int):
                return status >= 400
    return False
