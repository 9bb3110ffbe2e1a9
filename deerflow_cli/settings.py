"""A command's settings and project. Nothing here imports LangGraph, which `env` must precede."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import typer

from deerflow.config import agent_server
from deerflow.config.app_config import (
    AppConfig,
    find_project,
    load_app_config,
    set_app_config,
    unknown_variables,
)
from deerflow.config.discovery import Survey, survey
from deerflow.config.files import unknown_keys
from deerflow.config.project import Project, load_project
from deerflow.errors import ConfigError
from deerflow_cli.name_clash import explain_clash, projects_package

#: The first is always ours. The second may be the project's.
DEFAULT_CONFIGS = _OWN_CONFIG, _SHARED_CONFIG = Path("deerflow.yaml"), Path("config.yaml")

_IF_THEIRS = f"If {_SHARED_CONFIG} is the project's own, create an empty {_OWN_CONFIG} beside it."
_IF_OURS = f"If it is the server's, rename it to {_OWN_CONFIG} or pass --config {_SHARED_CONFIG}."


class Finding(NamedTuple):
    #: A typo is a warning at the start, and an error for `deerflow doctor`.
    level: Literal["note", "warning", "typo"]
    text: str


@dataclass(frozen=True, slots=True)
class Settings:
    config: AppConfig
    project: Project | None
    #: The config file that was read.
    file: Path | None
    #: Whether that was chosen by default, and not named.
    is_default: bool

    def findings(self, *, serves: bool) -> Iterator[Finding]:
        """Describe whatever has no effect, and what has one under the Agent Server's name."""
        config, project = self.config, self.project
        if self.is_default and self.file != _SHARED_CONFIG and _SHARED_CONFIG.is_file():
            yield from _left_alone(self.file)
        if self.is_default and self.file == _SHARED_CONFIG:
            yield from _maybe_theirs(config)
        for problem in unknown_keys(config):
            yield Finding(
                "typo" if "did you mean" in problem else "warning", f"{self.file}: {problem}"
            )
        problems = [*unknown_variables(), *(project.warnings() if project else ())]
        problems += agent_server.unused(os.environ, config.database.url)
        if config.server.ui_bundle and project and not project.ui:
            problems.append(f"server.ui_bundle is unused: {project.file} has no ui")
        yield from (Finding("warning", problem) for problem in problems)
        if not serves:
            return
        for key, default in agent_server.defaults(os.environ).items():
            if config.source_of(key) == default.variable:
                yield Finding("note", f"{default.variable} sets {key}")
            else:
                yield Finding("warning", f"{default.variable} is unused: {key} is set")
        if project and (keys := ", ".join(project.build_keys)):
            yield Finding("note", f"{project.file}: only `deerflow dockerfile` reads {keys}")

    def print_findings(self, *, serves: bool = False) -> None:
        for level, text in self.findings(serves=serves):
            typer.echo(f"{'note' if level == 'note' else 'warning'}: {text}", err=True)

    def refusals(self, *, serves: bool) -> list[str]:
        server = self.config.server
        has_rule = server.api_keys or server.allow_anonymous or (self.project and self.project.auth)
        has_handlers = bool(self.project and self.project.encryption)
        return [
            *agent_server.refusals(
                os.environ, has_access_rule=bool(has_rule) or not serves, has_handlers=has_handlers
            )
        ]

    def require_protections(self, *, serves: bool) -> None:
        if refusals := self.refusals(serves=serves):
            raise ConfigError("\n".join(refusals))


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)


def config_file(given: Path | None) -> Path | None:
    if given or _OWN_CONFIG.is_file():
        return given or _OWN_CONFIG
    if not _SHARED_CONFIG.is_file():
        return None
    found = survey(_SHARED_CONFIG)
    if not found.is_ours and any(key.endswith("api_keys") for key in found.specific):
        raise ConfigError(
            f"{_SHARED_CONFIG} has server.api_keys, which must not be passed over, and also "
            f"{_foreign_parts(found)}. {_IF_OURS} {_IF_THEIRS}"
        )
    return _SHARED_CONFIG if found.is_ours else None


def find_settings(
    path: Path | None,
    flags: Mapping[str, Any],
    *,
    needs_project: bool = False,
    adjust: Callable[[Project], None] = lambda _: None,
) -> Settings:
    """Read the settings and the project, and set the project's environment.

    Without `needs_project`, a project that was not asked for, and is not here, is no error.
    `adjust` may change the project and the environment, before the settings are read from that.
    """
    file = config_file(path)
    try:
        manifest, project = find_project(file, flags), None
        is_asked_for = flags.get("project") or manifest != AppConfig().project.absolute()
        if file and not manifest.exists() and is_asked_for and not _names_project(flags):
            raise ConfigError(f"{file}: project: {manifest} does not exist")
        if needs_project or is_asked_for or manifest.exists():
            project = load_project(manifest)
            project.apply_environment()
            adjust(project)
            agent_server.apply_http_variables(project, os.environ)
            flags = {**flags, "project": project.file}
        return Settings(load_app_config(file, flags), project, file, is_default=path is None)
    except ConfigError as error:
        if path is None and file == _SHARED_CONFIG and str(error).startswith(str(file)):
            raise ConfigError(f"{error}\n{_IF_THEIRS}") from None
        raise


def read_settings(path: Path | None, flags: Mapping[str, Any]) -> tuple[AppConfig, Project]:
    """Read a server's settings and its project, and set the project's environment."""
    settings = find_settings(path, flags, needs_project=True)
    assert settings.project
    return settings.config, settings.project


def load_settings(
    path: Path | None, flags: Mapping[str, Any], adjust: Callable[[Project], None] = lambda _: None
) -> tuple[AppConfig, Project]:
    """Read a server's settings, make them this process's, and warn of whatever has no effect."""
    settings = find_settings(path, flags, needs_project=True, adjust=adjust)
    config, project = settings.config, settings.project
    assert project
    require_own_package(project)
    settings.require_protections(serves=True)
    settings.print_findings(serves=True)
    if not config.server.worker:
        is_by_jobs = config.source_of("server.worker") == "N_JOBS_PER_WORKER"
        cause = " (N_JOBS_PER_WORKER is 0)" if is_by_jobs else ""
        require_postgres(config, f"A server that executes no runs{cause}")
    if (processes := config.server.processes) > 1:
        require_postgres(config, f"A server of {processes} processes (--workers)")
    set_app_config(config)
    return config, project


def require_postgres(config: AppConfig, what: str) -> None:
    if config.database_url.startswith("sqlite"):
        raise ConfigError(
            f"{what} needs a database that processes can share, and a SQLite file has one server. "
            "Give --database postgresql://…, or run `deerflow serve` alone."
        )


def require_own_package(project: Project) -> None:
    if package := projects_package(project.import_paths(), project.code_files()):
        raise ConfigError(explain_clash(package))


def _names_project(flags: Mapping[str, Any]) -> bool:
    return bool(flags.get("project") or os.environ.get("DEERFLOW_PROJECT"))


def _left_alone(file: Path | None) -> Iterator[Finding]:
    if file:
        yield Finding("note", f"{_SHARED_CONFIG} is left alone, since there is a {file}")
        return
    found = survey(_SHARED_CONFIG)
    text = f"{_SHARED_CONFIG} is left alone as the project's own: it has {_foreign_parts(found)}."
    if found.settings:
        text += f" The server does not use its {', '.join(dict.fromkeys(found.settings))}."
    yield Finding("warning" if found.is_similar else "note", f"{text} {_IF_OURS}")


def _maybe_theirs(config: AppConfig) -> Iterator[Finding]:
    """Name the settings that would do harm, if nothing shows that the file is the server's."""
    found = survey(_SHARED_CONFIG)
    keys = [key for key in ("database.url", "server.host") if key in found.common]
    if not found.specific and (used := [key for key in keys if not config.source_of(key)]):
        yield Finding("note", f"{_SHARED_CONFIG} sets {' and '.join(used)}. {_IF_THEIRS}")


def _foreign_parts(found: Survey) -> str:
    parts = list(dict.fromkeys(found.foreign))
    return ", ".join(parts[:3]) + (f" and {len(parts) - 3} more" if parts[3:] else "")
