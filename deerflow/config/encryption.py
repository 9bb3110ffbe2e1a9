"""The settings of encryption at rest, and the key `encryption` of `langgraph.json`."""

from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, field_validator

from deerflow.config.files import ImportPath, Section
from deerflow.errors import ConfigError


def check_key(key: bytes) -> bytes:
    if len(key) < 32 and len(key) not in (16, 24):
        raise ValueError(
            f"a key has 16, 24, 32 or more bytes, and this one has {len(key)}. "
            "Make one with `openssl rand -base64 24`."
        )
    return key


class EncryptionConfig(Section):
    key: SecretStr | None = None
    """The master key. With one, all content is encrypted."""
    key_file: Path | None = None
    """A file with the master key on its first line, and any old keys on further lines."""
    old_keys: list[SecretStr] = []
    """Keys that are only read with."""
    metadata_keys: list[str] = []
    """The keys of metadata whose values are encrypted too."""
    cache_seconds: float = Field(default=60, ge=1)
    """How long an answer of the project's encryption handlers is used."""
    allow_own_storage: bool = False
    """Whether a project's own checkpointer or store may be used, which this does not encrypt."""

    @field_validator("old_keys", "metadata_keys", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [each.strip() for each in given.split(",") if each.strip()]
        return given

    @field_validator("key", "old_keys")
    @classmethod
    def _are_keys(cls, given: SecretStr | list[SecretStr]) -> SecretStr | list[SecretStr]:
        for key in given if isinstance(given, list) else [given]:
            check_key(_bytes(key))
        return given

    def master_keys(self) -> list[bytes]:
        """Return the key to write with, and then the others."""
        keys = [*self._from_file(), *([_bytes(self.key)] if self.key else [])]
        if self.old_keys and not keys:
            raise ConfigError("encryption.old_keys is set, but there is no key to write with")
        return [*keys, *map(_bytes, self.old_keys)]

    def _from_file(self) -> list[bytes]:
        if self.key_file is None:
            return []
        try:
            lines = self.key_file.read_text("utf-8-sig").splitlines()
            if keys := [check_key(line.strip().encode()) for line in lines if line.strip()]:
                return keys
            cause = "it is empty"
        except UnicodeDecodeError:  # whose message would quote the key
            cause = "it is not UTF-8 text. Make one with `openssl rand -base64 24`."
        except (OSError, ValueError) as error:
            cause = str(error)
        raise ConfigError(f"encryption.key_file: {self.key_file}: {cause}")


def _bytes(key: SecretStr) -> bytes:
    return key.get_secret_value().encode(errors="surrogateescape")


class HandlersConfig(Section):
    path: ImportPath
    """A `langgraph_sdk.Encryption`."""
