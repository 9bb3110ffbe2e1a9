"""The server's settings.

Flags beat our environment variables, which beat `config.yaml`, which beats the Agent Server's.
"""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr

from deerflow.config import agent_server
from deerflow.config.encryption import EncryptionConfig
from deerflow.config.files import Key, Section, dotted, read_yaml, validate
from deerflow.config.mailbox import MailboxConfig
from deerflow.config.model import ModelConfig
from deerflow.config.operations import LogConfig, TelemetryConfig
from deerflow.config.server import ServerConfig
from deerflow.config.usage import UsageConfig
from deerflow.errors import ConfigError

CheckpointMode = Literal["full", "delta"]

#: `deerflow chats` reads it. It only looks like a setting.
_CAPABILITY_VARIABLE = "DEERFLOW_MAILBOX_CAPABILITY"
_KEY_VARIABLES = ("DEERFLOW_ENCRYPTION_KEY", "DEERFLOW_ENCRYPTION_KEY_FILE", "LANGGRAPH_AES_KEY")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")


class DeltaConfig(Section):
    snapshot_frequency: int = Field(default=10, ge=1)
    """After how many writes a delta channel of `get_thread_state_schema` is stored whole."""


class DatabaseConfig(Section):
    url: str | None = None
    """`sqlite:///FILE` or `postgresql://…`. By default `.deerflow/threads.db` in the project."""
    checkpoint_channel_mode: CheckpointMode = "full"
    """`full` or `delta`."""
    checkpoint_delta: DeltaConfig = Field(default_factory=DeltaConfig)
    prepared_statements: bool = True
    """On Postgres. They switch themselves off behind a pooler that does not keep them."""
    listen_url: str | None = None
    """On Postgres, a way past a pooler for the one connection that uses LISTEN."""
    cache_megabytes: int = Field(default=64, ge=0)
    """The memory for the decoded values of recently used threads."""


class AppConfig(Section):
    project: Path = Path("langgraph.json")
    """The project's `langgraph.json`, or its folder."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    database: DatabaseConfig = Field(default_factory=DatabaseConfig)
    encryption: EncryptionConfig = Field(default_factory=EncryptionConfig)
    model: ModelConfig = ModelConfig()
    usage: UsageConfig = Field(default_factory=UsageConfig)
    mailbox: MailboxConfig = Field(default_factory=MailboxConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    telemetry: TelemetryConfig = Field(default_factory=TelemetryConfig)

    _sources: dict[Key, str] = PrivateAttr(default_factory=dict)

    def source_of(self, key: str) -> str | None:
        """Return the variable, or "the command line", that gave the setting `key`, if one did."""
        return self._sources.get(tuple(key.split(".")))

    @property
    def project_file(self) -> Path:
        return self.project / "langgraph.json" if self.project.is_dir() else self.project

    @property
    def data_folder(self) -> Path:
        return self.project_file.parent / ".deerflow"

    @property
    def database_url(self) -> str:
        return self.database.url or f"sqlite:///{self.data_folder / 'threads.db'}"


def setting_keys(model: type[BaseModel] = AppConfig) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from ((name, *key) for key in setting_keys(field.annotation))
        else:
            yield (name,)


def variable_of(key: tuple[str, ...]) -> str:
    """Return the environment variable that sets `key`."""
    return "_".join(["deerflow", *key]).upper()


def unknown_variables() -> Iterator[str]:
    """Describe each variable that looks like a misspelt setting."""
    known = [variable_of(key) for key in setting_keys()]
    sections = tuple(variable_of((key[0], "")) for key in setting_keys() if key[1:])
    for name in os.environ:
        if name.startswith(sections) and name not in (*known, _CAPABILITY_VARIABLE):
            similar = difflib.get_close_matches(name, known, n=1, cutoff=0)
            yield f"unknown variable {name} is ignored; did you mean {similar[0]}?"


def load_app_config(
    path: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] = os.environ,
    *,
    only: str | None = None,
) -> AppConfig:
    """Read the settings. `flags` are by dotted key, and one that is None was not given.

    A relative path starts at the config file if it is written there, else at the working folder.
    """
    data = read_yaml(path) if path else {}
    if only:
        data = {only: data.get(only)}
    sources: dict[Key, str] = {}
    defaults = agent_server.defaults(environment)
    for key in setting_keys():
        if only and key[0] != only:
            continue
        given = [
            ("the command line", (flags or {}).get(dotted(key))),
            (variable_of(key), environment.get(variable_of(key)) or None),
        ]
        source, value = next((pair for pair in given if pair[1] is not None), (None, None))
        section = _section(data, key[:-1])
        if section is None:
            continue  # not a mapping, which validation reports
        if source:
            sources[key], section[key[-1]] = source, value
        elif section.get(key[-1]) is not None:
            section[key[-1]] = _expanded(section[key[-1]], environment, f"{path}: {dotted(key)}")
        elif default := defaults.get(dotted(key)):
            sources[key], section[key[-1]] = default.variable, default.value
    config = validate(AppConfig, data, lambda key: sources.get(key, path))
    config._sources = sources
    if only in (None, "encryption"):
        _refuse_empty_key(config.encryption, environment)

    def folder_of(*key: str) -> Path:
        return path.parent if path and key not in sources else Path()

    folder = folder_of("project") if data.get("project") else Path()
    config.project = (folder / config.project.expanduser()).absolute()
    if config.database.url:
        config.database.url = _anchored(config.database.url, folder_of("database", "url"))
    if file := config.server.ui_bundle:
        config.server.ui_bundle = (folder_of("server", "ui_bundle") / file.expanduser()).absolute()
    if file := config.encryption.key_file:
        folder = folder_of("encryption", "key_file")
        config.encryption.key_file = (folder / file.expanduser()).absolute()
    return config


def find_project(path: Path | None, flags: Mapping[str, Any]) -> Path:
    """Return the project's file. Its `env` may set variables that the other settings need."""
    return load_app_config(path, flags, only="project").project_file


def _refuse_empty_key(encryption: EncryptionConfig, environment: Mapping[str, str]) -> None:
    """A secret that fails to load often leaves its variable empty."""
    empty = [name for name in _KEY_VARIABLES if environment.get(name) == ""]
    if empty and not (encryption.key or encryption.key_file):
        raise ConfigError(
            f"{empty[0]} is empty, so content would be stored unencrypted. Give it a value, or "
            "remove the variable if you want no encryption."
        )


def _expanded(value: Any, environment: Mapping[str, str], place: str) -> Any:
    if isinstance(value, list):
        return [_expanded(item, environment, place) for item in value]
    if not (isinstance(value, str) and (name := _VARIABLE.fullmatch(value))):
        return value
    if (variable := name[1] or name[2]) not in environment:
        raise ConfigError(f"{place}: the variable {variable} is not set")
    return environment[variable]


def _section(data: dict[str, Any], key: tuple[str, ...]) -> dict[str, Any] | None:
    for name in key:
        if data.get(name) is None:
            data[name] = {}
        if not isinstance(data := data[name], dict):
            return None
    return data


def _anchored(url: str, folder: Path) -> str:
    scheme, separator, file = url.partition(":///")
    if not scheme.startswith("sqlite") or file in ("", ":memory:"):
        return url
    return f"{scheme}{separator}{(folder / Path(file).expanduser()).absolute()}"


_current: AppConfig | None = None


def get_app_config() -> AppConfig:
    """Return the settings of this process: the server's, or else the environment's."""
    global _current
    if _current is None:
        _current = load_app_config()
    return _current


def set_app_config(config: AppConfig) -> None:
    global _current
    _current = config


def reset_app_config() -> None:
    global _current
    _current = None
