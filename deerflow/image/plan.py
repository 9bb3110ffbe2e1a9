"""The decisions about a project's image, from which its files are written."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from deerflow.config import agent_server
from deerflow.config.app_config import variable_of
from deerflow.config.build import BuildConfig
from deerflow.config.files import is_file_location, read_bytes, read_yaml, unknown_keys, validate
from deerflow.config.project import Project
from deerflow.config.server import ServerConfig
from deerflow.errors import ConfigError
from deerflow.image.context import Context, make_context
from deerflow.image.packages import Packages, find_packages, require_relative
from deerflow.image.server import Wheel, installed_extras
from deerflow.ui.bundle import root_of

_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_CREDENTIAL = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@]*:[^/]+@|password=")
_LANGCHAINS_IMAGE = re.compile(r"(.*/)?langchain/langgraph")
_SECRET_SETTINGS = ("server.api_keys", "encryption.key", "encryption.old_keys", "model.api_key")


class Settings:
    """The server's settings as they are written, since their variables may be set only later."""

    def __init__(self, file: Path | None, project: Project) -> None:
        self.file = file
        self.environment = {**os.environ, **project.environment()}
        self._written = read_yaml(file) if file else {}

    def written(self, key: str) -> Any:
        section, name = key.split(".")
        values = self._written.get(section)
        return values.get(name) if isinstance(values, dict) else None

    def values(self, key: str) -> list[Any]:
        """Return what each source says of `key`, with the one that counts first."""
        written = self.written(key)
        if isinstance(written, str) and (name := _VARIABLE.fullmatch(written)):
            written = self.environment.get(name[1])
        default = agent_server.defaults(self.environment).get(key)
        ours = self.environment.get(variable_of(tuple(key.split("."))))
        return [each for each in (ours, written, default and default.value) if each]

    def is_set(self, key: str) -> bool:
        return bool(self.written(key) or self.values(key))

    def key_file(self) -> Path | None:
        """Return the file with the master key, if one is named and is on this machine."""
        starts = [Path.cwd(), *([self.file.parent] if self.file else [])]
        names = [os.path.expanduser(str(name)) for name in self.values("encryption.key_file")]
        files = (start / name for name in names for start in starts)
        return next(filter(os.path.isfile, files), None)

    def variables(self) -> list[str]:
        """Return the variables without which the file cannot be read."""
        names = (_VARIABLE.fullmatch(text) for text in _texts(self._written))
        return sorted({name[1] for name in names if name})

    def require_no_secrets(self) -> None:
        for key in (*_SECRET_SETTINGS, "database.url", "database.listen_url"):
            for text in _texts(self.written(key)):
                is_secret = key in _SECRET_SETTINGS or _PASSWORD_IN_URL.search(text)
                if is_secret and not _VARIABLE.fullmatch(text):
                    raise ConfigError(
                        f"{self.file}: {key} has a secret, and the file goes into the image. Write "
                        f"a variable such as $NAME there, or take the key out and set "
                        f"{variable_of(tuple(key.split('.')))}."
                    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value:
        yield str(value)


@dataclass(frozen=True, slots=True)
class Image:
    project: Project
    build: BuildConfig
    settings: Settings
    packages: Packages
    context: Context
    dockerfile: Path
    base: str
    server: Wheel | str
    extras: list[str]
    #: Where the server starts.
    folder: Path
    pip_config: Path | None
    port: int
    drain_seconds: float
    notes: list[str]

    @property
    def uses_pip(self) -> bool:
        """uv is faster, but does not read pip's settings."""
        installer = self.build.pip_installer
        return installer == "pip" or (installer == "auto" and bool(self.pip_config))

    @property
    def needs_api_keys(self) -> bool:
        rules = ("server.api_keys", "server.allow_anonymous")
        return not (self.project.auth or any(map(self.settings.written, rules)))

    @property
    def has_own_database(self) -> bool:
        """Whether the config file names a database that is no local file."""
        return not str(self.settings.written("database.url") or "sqlite").startswith("sqlite")


def starting_folder(project: Project) -> Path:
    """Return the folder from which the server finds the project's paths as it does now."""
    here = Path.cwd()
    names = [*project.code_locations(), *project.dependencies]
    places = [project.locate(name) for name in names if is_file_location(name)]
    is_used = any(not place.is_relative_to(project.folder) for place in places)
    return here if is_used or here in project.import_paths() else project.folder.resolve()


def plan_image(
    project: Project,
    config_file: Path | None,
    dockerfile: Path,
    server: Wheel | str,
    *,
    extras: list[str] | None,
    kept: list[Path],
) -> Image:
    build = validate(BuildConfig, project.build_keys, lambda _: project.file)
    settings = Settings(config_file, project)
    settings.require_no_secrets()
    for location in [*filter(is_file_location, project.code_locations()), *project.ui.values()]:
        require_relative(location, str(project.file))
        if not project.locate(location).exists():
            raise ConfigError(f"{project.file}: {location} does not exist")
    packages = find_packages(project, build.source)
    folder, pip_config = starting_folder(project), _pip_config(project, build)

    sources = [folder, project.folder.resolve(), *packages.sources]
    sources += map(_whole_package, project.source_folders())
    sources += [(root_of(project) / path).resolve().parent for path in project.ui.values()]
    required = [project.folder.resolve() / project.file.name, *packages.manifests]
    required += [config_file] if config_file else []
    required += [dockerfile.with_name(server.name)] if isinstance(server, Wheel) else []
    secrets = [*_secret_files(project, settings), *filter(None, [pip_config])]
    context = make_context(sources, [*required, dockerfile], secrets, kept)
    context.required.remove(dockerfile)
    context.excluded += [dockerfile, dockerfile.with_name(f"{dockerfile.name}.dockerignore")]

    base = _base_image(build, packages, folder)
    numbers = {name: settings.values(f"server.{name}") for name in ("port", "drain_seconds")}
    given = {name: values[0] for name, values in numbers.items() if values}
    timing = validate(ServerConfig, given, lambda _: "server")
    notes = [f"{project.file}: {note}" for note in _notes(project, build, base, context)]
    return Image(
        project=project,
        build=build,
        settings=settings,
        packages=packages,
        context=context,
        dockerfile=dockerfile,
        base=base,
        server=server,
        extras=_extras(project, settings, extras),
        folder=folder,
        pip_config=pip_config,
        port=timing.port or ServerConfig().port,
        drain_seconds=timing.drain_seconds,
        notes=[*notes, *packages.notes, *context.notes],
    )


def _whole_package(folder: Path) -> Path:
    while (folder.parent / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _pip_config(project: Project, build: BuildConfig) -> Path | None:
    file = project.locate(build.pip_config_file).resolve() if build.pip_config_file else None
    if file and not file.is_file():
        raise ConfigError(f"{project.file}: pip_config_file: there is no file {file}")
    return file


def _secret_files(project: Project, settings: Settings) -> Iterator[Path]:
    starts = {Path.cwd(), project.folder, *([settings.file.parent] if settings.file else [])}
    names = [project.env] if isinstance(project.env, str) else []
    names += map(str, settings.values("encryption.key_file"))
    for url in map(str, settings.values("database.url")):
        if url.startswith("sqlite") and (file := url.partition(":///")[2]):
            names += [file + ending for ending in ("", "-wal", "-shm", ".lock")]
    for start in starts:
        paths = [start / os.path.expanduser(name) for name in names]
        yield from (path for path in paths if not os.path.isdir(path))
        for name, value in project.environment().items():
            if _CREDENTIAL.search(name) and os.path.isfile(start / value):
                yield start / value


def _base_image(build: BuildConfig, packages: Packages, folder: Path) -> str:
    if build.base_image and not _LANGCHAINS_IMAGE.match(build.base_image):
        return build.base_image
    distro = "" if build.image_distro in (None, "debian", "wolfi") else f"-{build.image_distro}"
    return f"python:{_python_version(build, packages, folder)}-slim{distro}"


def _python_version(build: BuildConfig, packages: Packages, folder: Path) -> str:
    try:
        allowed = SpecifierSet(packages.requires_python)
    except InvalidSpecifier as error:
        raise ConfigError(f"pyproject.toml: requires-python: {error}") from None
    versions = [f"3.{minor}" for minor in (sys.version_info.minor, *range(11, 20))]
    for place in (packages.lock.folder if packages.lock else folder, folder):
        if (file := place / ".python-version").is_file():
            versions[:0] = re.findall(
                r"\b3\.(?:1[1-9]|[2-9]\d)\b", str(read_bytes(file), "latin-1")
            )
    for version in [build.python_version] if build.python_version else versions:
        # An image has the newest release of its minor version.
        if version in allowed or (version.count(".") == 1 and f"{version}.99" in allowed):
            return version
    chosen = f"python_version is {build.python_version}" if build.python_version else None
    raise ConfigError(
        f"{chosen or 'The server needs Python 3.11 or newer'}, but requires-python is {allowed}"
    )


def _extras(project: Project, settings: Settings, asked: list[str] | None) -> list[str]:
    http = project.http
    is_off: Mapping[str, bool] = {
        "mcp": http.disable_mcp or http.disable_runs,
        "a2a": http.disable_a2a or http.disable_runs or http.disable_threads,
        "ag-ui": http.disable_ag_ui or http.disable_runs or http.disable_threads,
    }
    extras = {"postgres", *(asked or (each for each in installed_extras() if not is_off.get(each)))}
    if project.encryption or any(map(settings.is_set, ("encryption.key", "encryption.key_file"))):
        extras.add("encryption")
    if settings.is_set("telemetry.otlp_endpoint"):
        extras.add("otel")
    return sorted(extras)


def _notes(project: Project, build: BuildConfig, base: str, context: Context) -> Iterator[str]:
    """Describe each key that has no effect, or not the one that its author may expect."""
    yield from unknown_keys(build)
    if base == build.base_image:
        for key in ("python_version", "image_distro"):
            if getattr(build, key):
                yield f"{key} is unused: base_image decides it"
    else:
        if build.base_image:
            yield f"base_image is unused: it is LangChain's server. The image starts from {base}."
        if build.image_distro == "wolfi":
            yield "image_distro is unused: Python's images are Debian. For Wolfi, set base_image."
    if build.node_version and not project.serves_ui:
        yield "node_version is unused: Node.js only bundles the components in ui"
    if build.pip_config_file and build.pip_installer == "uv":
        yield "pip_config_file is used only to install uv, which does not read it"
    copies = any(re.match(r"\s*(COPY|ADD)\b", line, re.I) for line in build.dockerfile_lines)
    if copies and context.root != project.folder.resolve():
        yield f"dockerfile_lines: the paths that COPY and ADD read start at {context.root}"
    if project.environment().get("DEERFLOW_DATABASE_URL", "").startswith("sqlite"):
        yield "env: DEERFLOW_DATABASE_URL names a file, which is lost with its container"
    inline = project.env if isinstance(project.env, dict) else {}
    if names := [name for name, value in inline.items() if value and _CREDENTIAL.search(name)]:
        yield f"env: {', '.join(names)} will be in the image. Move a secret to a file such as .env."
