"""Reading what a stock saver has written with LangGraph's `EncryptedSerializer`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from langgraph.checkpoint.serde.base import CipherProtocol, SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from deerflow.errors import ConfigError

_AES = "aes"
_KEY_BYTES = (16, 24, 32)


class Decrypting:
    """A serializer that reads values in the clear or under one of `keys`, and writes the former."""

    def __init__(self, serde: SerializerProtocol, keys: Sequence[bytes]) -> None:
        self._serde = serde
        self._keys = keys

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        return self._serde.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, is_encrypted, cipher = data[0].partition("+")
        return self._serde.loads_typed(
            (kind, self._decrypt(cipher, data[1])) if is_encrypted else data
        )

    def _decrypt(self, name: str, ciphertext: bytes) -> bytes:
        if name != _AES:
            raise ConfigError(
                f"The stock saver has encrypted it with the cipher {name!r}. Only that of "
                "`EncryptedSerializer.from_pycryptodome_aes()` can be read."
            )
        for cipher in self._ciphers:
            try:
                return cipher.decrypt(name, ciphertext)
            except ValueError:  # its tag does not match
                continue
        raise ConfigError(
            "The stock saver has encrypted it with another key, or it is damaged. "
            "Set LANGGRAPH_AES_KEY to the saver's key."
        )

    @cached_property
    def _ciphers(self) -> list[CipherProtocol]:
        if not self._keys:
            raise ConfigError(
                "The stock saver has encrypted it, and no key is given. "
                "Set LANGGRAPH_AES_KEY to the saver's key."
            )
        if not (keys := [key for key in self._keys if len(key) in _KEY_BYTES]):
            raise ConfigError(
                "The stock saver has encrypted it, and its key has 16, 24 or 32 bytes, unlike "
                "the one given. Set LANGGRAPH_AES_KEY to the saver's key."
            )
        try:
            return [EncryptedSerializer.from_pycryptodome_aes(key=key).cipher for key in keys]
        except ImportError:
            raise ConfigError(
                "The stock saver has encrypted it, and reading that needs pycryptodome. "
                "Install it with: pip install pycryptodome"
            ) from None
