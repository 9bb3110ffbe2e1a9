"""What a middleware wraps."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs

Request = ModelRequest[Any]
Response = ModelResponse[Any]
Handler = Callable[[Request], Response]
AsyncHandler = Callable[[Request], Awaitable[Response]]


def overheard(request: Request, listener: BaseCallbackHandler) -> Request:
    """Return `request` with a model that also tells `listener` what it streams."""
    model = request.model
    both = merge_configs({"callbacks": model.callbacks}, {"callbacks": [listener]})["callbacks"]
    return request.override(model=model.model_copy(update={"callbacks": both}))
