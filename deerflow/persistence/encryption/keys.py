"""The keys that a process is given, and for which tenant it writes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from deerflow.config.app_config import load_app_config
from deerflow.config.encryption import EncryptionConfig, check_key
from deerflow.errors import ConfigError
from deerflow.langgraph_private import encryption_handlers
from deerflow.persistence.transaction import Transaction

#: What says whose key it is. It is stored in the clear, and the handlers get it.
Context = Mapping[str, Any]
#: A context, or what finds it once it is needed.
ContextSource = Context | Callable[[Transaction], Context]

#: A thread's title is made of its text, so that is encrypted whatever the settings say.
_TITLE = "title"

#: Where the ASGI scope of a request from within the server has the context of whoever made it.
INHERITED_KEY = "deerflow.key_context"

current_context: ContextVar[ContextSource | None] = ContextVar("key_context", default=None)


@contextmanager
def key_context(context: ContextSource | None) -> Iterator[None]:
    """Encrypt what is made in this block for the tenant that `context` names."""
    token = current_context.set(context)
    try:
        yield
    finally:
        current_context.reset(token)


class Keys:
    """The first of `master` is written with, and all are read with. `Keys()` encrypts nothing.

    `encryption` is a `langgraph_sdk.Encryption`.
    """

    def __init__(
        self,
        *master: str | bytes,
        encryption: object = None,
        metadata_keys: Collection[str] = (),
        cache_seconds: float = 60,
    ) -> None:
        try:
            self.master = [check_key(k.encode() if isinstance(k, str) else k) for k in master]
            self.handlers = encryption_handlers(encryption)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"encryption: {error}") from None
        self.metadata_keys = frozenset({*metadata_keys, _TITLE})
        self.cache_seconds = cache_seconds
        if encryption is not None and not self:
            raise ConfigError(
                "encryption: without blob handlers, checkpoints would be stored in the clear. "
                "Add them, or set LANGGRAPH_AES_KEY too."
            )
        if metadata_keys and not self:
            raise ConfigError(
                "LANGGRAPH_AES_JSON_KEYS or encryption.metadata_keys is set, but there is no key "
                "to encrypt with. Set LANGGRAPH_AES_KEY or encryption.key_file."
            )

    def __bool__(self) -> bool:
        return bool(self.master or self.handlers.encrypt_blob)

    @property
    def has_handlers(self) -> bool:
        return any(self.handlers)

    @classmethod
    def from_environment(cls) -> Self:
        return cls.of(load_app_config(only="encryption").encryption)

    @classmethod
    def of(cls, config: EncryptionConfig, encryption: object = None) -> Self:
        return cls(
            *config.master_keys(),
            encryption=encryption,
            metadata_keys=config.metadata_keys,
            cache_seconds=config.cache_seconds,
        )
