"""Embeddings: getting them from a model, and comparing them. numpy is loaded on first use."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from langchain_core.embeddings import Embeddings
from langgraph.store.base import get_text_at_path

from deerflow.errors import UnavailableError, describe

_FLOAT = "<f4"


@dataclass(frozen=True, slots=True)
class SemanticIndex:
    model: Embeddings
    dims: int
    fields: Sequence[str] = ("$",)

    def texts(self, value: Mapping[str, Any], fields: Sequence[str] | None) -> list[str]:
        paths = self.fields if fields is None else fields
        found = (text for path in paths for text in get_text_at_path(value, path))
        return list(dict.fromkeys(text for text in found if text))

    def embed(self, texts: list[str], queries: list[str]) -> list[bytes]:
        """Return a vector for each text, and then one for each query."""
        with _model_errors():
            vectors = list(self.model.embed_documents(texts)) if texts else []
            vectors += map(self.model.embed_query, queries)
            return self._pack(vectors, len(texts) + len(queries))

    async def aembed(self, texts: list[str], queries: list[str]) -> list[bytes]:
        with _model_errors():
            vectors = list(await self.model.aembed_documents(texts)) if texts else []
            vectors += await asyncio.gather(*map(self.model.aembed_query, queries))
            return self._pack(vectors, len(texts) + len(queries))

    def _pack(self, vectors: list[list[float]], count: int) -> list[bytes]:
        import numpy as np

        matrix = np.asarray(vectors, dtype=float)
        if matrix.shape != (count, self.dims):
            raise ValueError(
                f"expected {count} x {self.dims} numbers (store.index.dims), and got "
                + " x ".join(map(str, matrix.shape))
            )
        if not np.isfinite(matrix).all():
            raise ValueError("it returned a number that is not finite")
        return normalized(vectors)


def normalized(vectors: list[list[float]]) -> list[bytes]:
    """Return embeddings as they are stored."""
    import numpy as np

    matrix = np.asarray(vectors, dtype=float)
    lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
    return [row.tobytes() for row in (matrix / np.where(lengths, lengths, 1)).astype(_FLOAT)]


def similarities(query: bytes, items: Sequence[bytes]) -> list[float]:
    """Return, for each item, the cosine of `query` and the nearest of the item's vectors."""
    import numpy as np

    target = np.frombuffer(query, _FLOAT)
    matrix = np.frombuffer(b"".join(items), _FLOAT).reshape(-1, len(target))
    starts = list(accumulate((len(item) // len(query) for item in items), initial=0))[:-1]
    # A matrix product would round equal rows differently, and so shuffle ties between pages.
    cosines = np.einsum("ij,j->i", matrix, target)
    scores: list[float] = np.maximum.reduceat(cosines, starts).clip(-1, 1).tolist()
    return scores


@contextmanager
def _model_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnavailableError(f"The store's embedding model failed: {describe(error)}") from error
