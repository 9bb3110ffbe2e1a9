"""What Bedrock's and Mistral's packages do, in classes of their names. They are not installed."""

import pytest
from langchain_core.language_models import GenericFakeChatModel

from deerflow.agents.failures import classify
from deerflow.agents.package_model import PackageModel
from deerflow.runtime.usage.replies import counts_of


class ClientError(Exception):
    def __init__(self, code, **metadata):
        super().__init__(f"An error occurred ({code})")
        self.response = {"Error": {"Code": code}, "ResponseMetadata": metadata}


class EventStreamError(ClientError): ...


class HTTPClientError(Exception):
    response = None


class ProtocolError(Exception): ...


@pytest.mark.parametrize(
    ("error", "code", "status", "may_have_used_tokens"),
    [
        (ClientError("ThrottlingException", HTTPStatusCode=429), "RATE_LIMIT", 429, False),
        (EventStreamError("throttlingException"), "RATE_LIMIT", 429, True),
        (EventStreamError("validationException"), "REFUSED", 400, True),
        (EventStreamError("modelStreamErrorException"), "SERVER", None, True),
        (HTTPClientError(), "TRANSPORT", None, True),
        (ProtocolError(), "TRANSPORT", None, True),
    ],
)
def test_an_error_of_bedrocks_client(error, code, status, may_have_used_tokens):
    assert classify(error).public() == {"code": code, "status": status}
    assert counts_of(None, error).unreported_calls == may_have_used_tokens


def test_a_stream_of_mistrals_that_ends_without_a_reason_is_no_answer():
    class ChatMistralAI(GenericFakeChatModel):
        __module__ = "langchain_mistralai.chat_models"

    inner = ChatMistralAI(messages=iter(["Halb fertig"]))
    with pytest.raises(ConnectionError, match="without a finish reason"):
        PackageModel(model=inner, api_key=None, chunk_timeout_s=60).invoke("Los")
