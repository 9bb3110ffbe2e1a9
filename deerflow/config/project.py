"""A project's `langgraph.json`."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from dotenv import dotenv_values
from pydantic import BeforeValidator, Field, PrivateAttr

from deerflow.config.auth import AuthConfig
from deerflow.config.build import BUILD_KEYS
from deerflow.config.checkpointer import CheckpointerConfig
from deerflow.config.encryption import HandlersConfig
from deerflow.config.files import (
    ImportPath,
    Section,
    is_file_location,
    read_json,
    split_import_path,
    unknown_keys,
    validate,
)
from deerflow.config.http import HttpConfig
from deerflow.config.store import StoreConfig
from deerflow.config.ui import EntryPoints, UiConfig
from deerflow.config.webhooks import WebhooksConfig
from deerflow.errors import ConfigError

#: Where the project's code finds its own server.
API_URL_VARIABLE = "LANGGRAPH_API_URL"


class GraphEntry(Section):
    path: ImportPath
    description: str | None = None


def _entry(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Project(Section):
    unsupported = {
        "disable_persistence": "threads are always stored in the server's database",
        "priority": "runs have no priorities here",
    }

    #: The path of `langgraph.json`.
    file: Path
    graphs: dict[str, Annotated[GraphEntry, BeforeValidator(_entry)]] = Field(min_length=1)
    dependencies: list[str] = []
    env: str | dict[str, str | int | float | bool] = {}
    auth: AuthConfig | None = None
    encryption: HandlersConfig | None = None
    http: HttpConfig = Field(default_factory=HttpConfig)
    checkpointer: CheckpointerConfig = Field(default_factory=CheckpointerConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)
    webhooks: WebhooksConfig = Field(default_factory=WebhooksConfig)
    ui: EntryPoints = {}
    ui_config: UiConfig = Field(default_factory=UiConfig)

    #: Where a path is looked for that is not beside the file. The process may leave it later.
    _started_in: Path = PrivateAttr(default_factory=Path.cwd)
    _build_keys: dict[str, Any] = PrivateAttr(default_factory=dict)
    _shell_has_url: bool = PrivateAttr(default_factory=lambda: API_URL_VARIABLE in os.environ)
    _warnings: list[str] = PrivateAttr(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def working_folder(self) -> Path:
        """Where the project's code runs: beside the file, unless none of the code is there."""
        return self._roots()[0]

    @property
    def build_keys(self) -> dict[str, Any]:
        """The keys that concern only an image, as written. A mistake in one stops no server."""
        return self._build_keys

    @property
    def serves_ui(self) -> bool:
        return bool(self.ui) and not self.http.disable_ui

    @property
    def env_file(self) -> Path | None:
        return self.locate(self.env) if isinstance(self.env, str) else None

    def locate(self, name: str) -> Path:
        """Return the path `name` beside the file, or else from where the command was started."""
        places = (self.folder / name, self._started_in / name)
        return next((place for place in places if os.path.exists(place)), places[0])

    def code_files(self) -> list[Path]:
        """Return the files of code that are named by their paths, and exist."""
        files = [self.locate(name) for name in self.code_locations() if is_file_location(name)]
        return [file.resolve() for file in files if os.path.exists(file)]

    def source_folders(self) -> list[Path]:
        """Return the folders that hold the project's code."""
        parents = [file if file.is_dir() else file.parent for file in self.code_files()]
        return list(dict.fromkeys([*self.import_paths(), *parents]))

    def import_paths(self) -> list[Path]:
        """Return the folders to import from. A dependency that is no folder is a package's name."""
        folders = [root / name for root in self._roots() for name in [".", *self.dependencies]]
        folders += [self.locate(name) for name in self.dependencies if "/" in name]
        return _with_src(folders)

    def _roots(self) -> list[Path]:
        """Return the folders that the paths of the code start at, with the main one first."""
        if self._started_in == self.folder:
            return [self.folder]
        locations = self.code_locations()
        elsewhere = [name for name in locations if not self._has_code(self.folder, name)]
        if not any(self._has_code(self._started_in, name) for name in elsewhere):
            return [self.folder]
        if elsewhere == locations:
            return [self._started_in, self.folder]
        return [self.folder, self._started_in]

    def code_locations(self) -> list[str]:
        """Return each file or module of code that the keys name."""
        paths: list[str | None] = [entry.path for entry in self.graphs.values()]
        paths += [self.http.app, self.checkpointer.path, self.store.path]
        paths += [section.path for section in (self.auth, self.encryption) if section]
        paths += [self.store.index.embed] if self.store.index else []
        locations = [split_import_path(path)[0] for path in paths if path]
        return [name for name in locations if name]

    def _has_code(self, root: Path, location: str) -> bool:
        if is_file_location(location):
            return os.path.exists(root / location)
        module = location.replace(".", "/")
        is_ours = location.startswith("deerflow.") and (root / "deerflow_cli").is_dir()
        return not is_ours and any(
            os.path.isfile(folder / file)
            for folder in _with_src(root / name for name in [".", *self.dependencies])
            for file in (f"{module}.py", f"{module}/__init__.py")
        )

    def environment(self) -> dict[str, str]:
        if isinstance(self.env, dict):
            return {name: str(value) for name, value in self.env.items()}
        path = self.locate(self.env)
        try:
            variables = dotenv_values(path, encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path}: cannot be read as UTF-8 text: {error}") from None
        return {name: value for name, value in variables.items() if value is not None}

    def apply_environment(self) -> None:
        """Set the project's variables. They replace the shell's, except the server's settings."""
        for name, value in self.environment().items():
            is_the_servers = name.startswith("DEERFLOW_") or name == API_URL_VARIABLE
            if not (is_the_servers and name in os.environ):
                try:
                    os.environ[name] = value
                except (ValueError, OSError) as error:
                    raise ConfigError(f"{self.file}: env: cannot set {name!r}: {error}") from None

    def describe_server(self, url: str | None) -> None:
        """Set the variables by which the project's code knows its server, as the Agent Server does.

        `env` was written for any port, so its URL gives way. The shell's may be a proxy's.
        """
        graphs = {name: entry.path for name, entry in self.graphs.items()}
        os.environ["LANGSERVE_GRAPHS"] = json.dumps(graphs)
        if url and not (self._shell_has_url and os.environ.get(API_URL_VARIABLE)):
            os.environ[API_URL_VARIABLE] = url + self.http.mount_prefix

    def add_warning(self, problem: str) -> None:
        self._warnings.append(problem)

    def warnings(self) -> Iterator[str]:
        return (f"{self.file}: {problem}" for problem in self._problems())

    def _problems(self) -> Iterator[str]:
        yield from self._warnings
        yield from unknown_keys(self)
        yield from self.checkpointer.warnings()
        yield from self.store.warnings()
        yield from self.http.warnings()
        yield from self.auth.warnings() if self.auth else ()
        if self.auth and self.webhooks.headers and not self.webhooks.url.allowed_domains:
            yield "webhooks.headers go to any URL a user names: set webhooks.url.allowed_domains"
        if self.ui and self.http.disable_ui:
            yield "ui is unused: http.disable_ui removes its routes"
        if self.ui_config.shared and not self.ui:
            yield "ui_config is unused: there is no ui"
        if self.env_file and not self.env_file.is_file():
            yield f"env: {self.env} does not exist, so it sets no variables"
        for name in self.dependencies:
            if name.startswith((".", "/")) and not os.path.exists(self.locate(name)):
                yield f"dependencies: {name} does not exist"


def _with_src(folders: Iterable[Path]) -> list[Path]:
    existing = [folder.resolve() for folder in folders if os.path.isdir(folder)]
    candidates = [path for folder in existing for path in (folder, folder / "src")]
    return [path for path in dict.fromkeys(candidates) if path.is_dir()]


def load_project(path: Path) -> Project:
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Name a project's langgraph.json with --project.")
    repeated: list[str] = []
    written = read_json(path, repeated.append)
    data = {key: value for key, value in written.items() if key not in {"$schema", *BUILD_KEYS}}
    project = validate(Project, data | {"file": path.absolute()}, lambda _: path)
    project._build_keys = {k: value for k, value in written.items() if k in BUILD_KEYS and value}
    for key in repeated:
        project.add_warning(f"the key {key} is given twice, and the last one counts")
    return project
