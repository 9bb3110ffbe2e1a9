"""Keeping a model's keys out of its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, SecretStr

#: A shorter key is a placeholder such as `none`, and masking it would garble messages.
_MIN_KEY_LENGTH = 8
#: Where the providers' clients keep what a response has said.
_QUOTING = ("body", "details", "error", "message")


@contextmanager
def masking_keys(*models: BaseModel) -> Iterator[None]:
    """Some providers quote the key that they refuse. It is masked before any callback sees it,
    since the stream mode `events` shows a model's errors to whoever has started the run."""
    try:
        yield
    except Exception as error:
        for value in (value for model in models for value in vars(model).values()):
            if isinstance(value, SecretStr) and len(value) >= _MIN_KEY_LENGTH:
                _mask(error, value.get_secret_value())
        raise


def _mask(error: BaseException | None, key: str) -> None:
    while error is not None:
        if key in str(error):
            error.args = (_masked(str(error), key),)
        for name in vars(error).keys() & _QUOTING:
            setattr(error, name, _masked(getattr(error, name), key))
        error = error.__cause__


def _masked(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _masked(item, key) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, key) for item in value]
    return value.replace(key, "[api_key]") if isinstance(value, str) else value
