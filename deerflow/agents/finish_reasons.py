"""Telling from the way in which a reply has ended whether it is whole."""

from collections.abc import Mapping
from typing import Any, Literal

from langchain_core.messages import BaseMessage

from deerflow.agents.failures import Code, FailedReplyError

Shortfall = Literal["LENGTH"] | Code

#: LangChain's `normalized_finish_reason`, and the providers' own reasons for what it lacks.
_SHORTFALLS: dict[str, Shortfall] = {
    "length": "LENGTH",
    "max_tokens": "LENGTH",
    "model_length": "LENGTH",  # Mistral
    "context_exceeded": "OVERFLOW",
    "model_context_window_exceeded": "OVERFLOW",
    "error": "SERVER",
    "abort": "SERVER",  # vLLM
    "aborted": "SERVER",  # DeepSeek
    "insufficient_system_resource": "SERVER",  # DeepSeek
    "malformed_function_call": "SERVER",  # Gemini
    "content_filter": "FILTERED",
    "content_filtered": "FILTERED",  # Bedrock
    "guardrail_intervened": "FILTERED",  # Bedrock
    "refusal": "FILTERED",
}
_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


def finish_reason(metadata: Mapping[str, Any]) -> str | None:
    """Return it as the provider has worded it. Gemini has none for a prompt that it blocks."""
    reason = next(filter(None, map(metadata.get, _KEYS)), None) or _block_reason(metadata)
    return str(getattr(reason, "name", reason)) if reason else None


def shortfall(reply: BaseMessage) -> Shortfall | None:
    """Return why the reply is not whole, if it is not."""
    metadata = reply.response_metadata
    if reply.additional_kwargs.get("refusal") or _block_reason(metadata):
        return "FILTERED"
    # Gemini's OpenAI-compatible API joins two reasons with a colon.
    own = (finish_reason(metadata) or "").lower().split(": ")
    reasons = metadata.get("normalized_finish_reason", ""), *own
    return next(filter(None, map(_SHORTFALLS.get, reasons)), None)


def require_no_failure(reply: BaseMessage) -> None:
    """Raise unless the reply is whole, or is all that the model had tokens for."""
    code = shortfall(reply)
    if code is None or code == "LENGTH":
        return
    metadata = reply.response_metadata
    if refusal := reply.additional_kwargs.get("refusal"):
        raise FailedReplyError(code, f"It refused to answer: {refusal}")
    said = (metadata.get("stop_details") or {}).get("explanation") or metadata.get("finish_message")
    ending = f"Its reply ended with `{finish_reason(metadata)}`."
    raise FailedReplyError(code, f"{ending} {said}" if said else ending)


def _block_reason(metadata: Mapping[str, Any]) -> Any:
    return (metadata.get("prompt_feedback") or {}).get("block_reason")
