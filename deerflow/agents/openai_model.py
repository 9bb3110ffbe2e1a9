"""The client of an OpenAI-compatible API. Importing it takes about a second."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

#: A shorter key is a placeholder such as `none`, and masking it would garble messages.
_MIN_KEY_LENGTH = 8


class MaskingChatOpenAI(ChatOpenAI):
    """Some providers quote the key that they refuse. It is masked before any callback sees it,
    since the stream mode `events` shows a model's errors to whoever has started the run."""

    def _stream(self, *arguments: Any, **options: Any) -> Iterator[ChatGenerationChunk]:
        with self._masking():
            yield from super()._stream(*arguments, **options)

    async def _astream(self, *arguments: Any, **options: Any) -> AsyncIterator[ChatGenerationChunk]:
        with self._masking():
            async for chunk in super()._astream(*arguments, **options):
                yield chunk

    @contextmanager
    def _masking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            key = self.openai_api_key
            if isinstance(key, SecretStr) and len(key) >= _MIN_KEY_LENGTH:
                _mask(error, key.get_secret_value())
            raise


def _mask(error: BaseException | None, key: str) -> None:
    while error is not None:
        if key in str(error):
            error.args = (str(error).replace(key, "[api_key]"),)
        error = error.__cause__
