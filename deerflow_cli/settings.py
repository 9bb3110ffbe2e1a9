"""A command's settings and project."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from deerflow.config.app_config import (
    AppConfig,
    find_project,
    load_app_config,
    set_app_config,
    unknown_variables,
)
from deerflow.config.files import unknown_keys
from deerflow.config.project import Project, load_project
from deerflow.errors import ConfigError

_DEFAULT_CONFIG = Path("config.yaml")


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)


def config_file(given: Path | None) -> Path | None:
    return given or (_DEFAULT_CONFIG if _DEFAULT_CONFIG.is_file() else None)


def read_settings(path: Path | None, flags: Mapping[str, Any]) -> tuple[AppConfig, Project]:
    """Read the settings and the project, and set the project's environment."""
    path = config_file(path)
    project = load_project(find_project(path, flags))
    project.apply_environment()
    return load_app_config(path, {**flags, "project": project.file}), project


def require_postgres(config: AppConfig, what: str) -> None:
    if config.database_url.startswith("sqlite"):
        raise ConfigError(
            f"{what} needs a database that processes can share, and a SQLite file has one server. "
            "Give --database postgresql://…, or run `deerflow serve` alone."
        )


def load_settings(path: Path | None, flags: Mapping[str, Any]) -> tuple[AppConfig, Project]:
    """Read the settings, make them this process's, and warn of whatever has no effect."""
    config, project = read_settings(path, flags)
    for problem in unknown_keys(config):
        warn(f"{config_file(path)}: {problem}")
    for problem in (*unknown_variables(), *project.warnings()):
        warn(problem)
    if not config.server.worker:
        require_postgres(config, "A server that executes no runs")
    set_app_config(config)
    return config, project
