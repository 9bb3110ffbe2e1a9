"""A project's `langgraph.json`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from dotenv import dotenv_values
from pydantic import BeforeValidator, Field

from deerflow.config.auth import AuthConfig
from deerflow.config.checkpointer import CheckpointerConfig
from deerflow.config.files import ImportPath, Section, read_json, unknown_keys, validate
from deerflow.config.http import HttpConfig
from deerflow.config.store import StoreConfig
from deerflow.config.webhooks import WebhooksConfig
from deerflow.errors import ConfigError

#: Keys that concern only an editor, or the building of an image.
_BUILD_KEYS = frozenset(
    {
        "$schema",
        "_INTERNAL_docker_tag",
        "api_version",
        "base_image",
        "dockerfile_lines",
        "image_distro",
        "keep_pkg_tools",
        "node_version",
        "pip_config_file",
        "pip_installer",
        "python_version",
        "source",
    }
)

#: Keys that protect something. Serving without them would expose it.
_REFUSED_KEYS = {
    "encryption": "encryption at rest is not supported, so data would be stored in the clear",
}


class GraphEntry(Section):
    path: ImportPath
    description: str | None = None


def _entry(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Project(Section):
    unsupported = {
        "priority": "runs start in the order in which they come",
        "ui": "this server does not bundle UI components",
        "ui_config": "this server does not bundle UI components",
    }

    #: The path of `langgraph.json`. The paths in it start at its folder.
    file: Path
    graphs: dict[str, Annotated[GraphEntry, BeforeValidator(_entry)]] = Field(min_length=1)
    dependencies: list[str] = []
    env: str | dict[str, str | int | float | bool] = {}
    auth: AuthConfig | None = None
    http: HttpConfig = Field(default_factory=HttpConfig)
    checkpointer: CheckpointerConfig = Field(default_factory=CheckpointerConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    webhooks: WebhooksConfig = Field(default_factory=WebhooksConfig)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def env_file(self) -> Path | None:
        return self.folder / self.env if isinstance(self.env, str) else None

    def source_folders(self) -> list[Path]:
        """Return the folders that hold the project's code."""
        paths = [entry.path for entry in self.graphs.values()] + [self.http.app or ""]
        paths += [self.auth.path] if self.auth else []
        files = [self.folder / path.rpartition(":")[0] for path in paths]
        parents = [file.resolve().parent for file in files if file.is_file()]
        return list(dict.fromkeys([*self.import_paths(), *parents]))

    def import_paths(self) -> list[Path]:
        """Return the folders to import from. A dependency that is no folder is a package's name."""
        folders = [(self.folder / name).resolve() for name in [".", *self.dependencies]]
        candidates = [path for folder in folders for path in (folder, folder / "src")]
        return [path for path in dict.fromkeys(candidates) if path.is_dir()]

    def environment(self) -> dict[str, str]:
        if isinstance(self.env, dict):
            return {name: str(value) for name, value in self.env.items()}
        path = self.folder / self.env
        try:
            variables = dotenv_values(path, encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path}: cannot be read as UTF-8 text: {error}") from None
        return {name: value for name, value in variables.items() if value is not None}

    def apply_environment(self) -> None:
        """Set the project's variables. They replace the shell's, except the server's settings."""
        for name, value in self.environment().items():
            if not (name.startswith("DEERFLOW_") and name in os.environ):
                try:
                    os.environ[name] = value
                except (ValueError, OSError) as error:
                    raise ConfigError(f"{self.file}: env: cannot set {name!r}: {error}") from None

    def warnings(self) -> Iterator[str]:
        return (f"{self.file}: {problem}" for problem in self._problems())

    def _problems(self) -> Iterator[str]:
        yield from unknown_keys(self)
        yield from self.http.warnings()
        yield from self.auth.warnings() if self.auth else ()
        if self.auth and self.webhooks.headers and not self.webhooks.url.allowed_domains:
            yield "webhooks.headers go to any URL a user names: set webhooks.url.allowed_domains"
        if self.env_file and not self.env_file.is_file():
            yield f"env: {self.env} does not exist, so it sets no variables"
        for name in self.dependencies:
            if name.startswith((".", "/")) and not (self.folder / name).exists():
                yield f"dependencies: {name} does not exist"


def load_project(path: Path) -> Project:
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Name a project's langgraph.json with --project.")
    data = {key: value for key, value in read_json(path).items() if key not in _BUILD_KEYS}
    for key, reason in _REFUSED_KEYS.items():
        if data.get(key):
            raise ConfigError(f"{path}: {key}: {reason}")
    return validate(Project, data | {"file": path.absolute()}, lambda _: path)
