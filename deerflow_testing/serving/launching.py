"""A test server's settings: the project's, except for whatever leads to its real data."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from deerflow.config.project import API_URL_VARIABLE, Project
from deerflow.errors import ConfigError, DeerflowError
from deerflow_cli.listener import bind, check_exposure
from deerflow_cli.settings import load_settings, warn
from deerflow_testing.serving.parent import Parent


def serve(parent: Parent) -> None:
    try:
        _serve(parent, parent.launch)
    except DeerflowError as error:
        parent.answer(error=str(error))


def _serve(parent: Parent, launch: dict[str, Any]) -> None:
    flags = {
        "project": launch["project"],
        "database.url": launch["database_url"],
        "database.listen_url": launch["database_url"],
        "server.host": "127.0.0.1",
        "server.port": launch["port"],
        "server.processes": 1,
        "server.worker": True,
    }
    os.environ.pop(API_URL_VARIABLE, None)  # or graphs would call the server that it names
    file = Path(launch["config"]) if launch["config"] else None
    config, project = load_settings(file, flags, partial(_adjust, launch))
    configured_mode = config.database.checkpoint_channel_mode
    mode = config.database.checkpoint_channel_mode = launch["mode"] or configured_mode
    # For the project's own code, and for any command that it starts.
    os.environ["DEERFLOW_DATABASE_URL"] = launch["database_url"]
    os.environ["DEERFLOW_DATABASE_LISTEN_URL"] = launch["database_url"]
    os.environ["DEERFLOW_DATABASE_CHECKPOINT_CHANNEL_MODE"] = mode
    with bind(config.server) as listener:
        check_exposure(config.server, project, listener)
        # LangGraph reads variables as it is imported.
        from deerflow.langgraph_private import DELTA_MODE

        if mode == "delta" and DELTA_MODE.problem:
            return parent.answer(unavailable=DELTA_MODE.problem)
        from deerflow_cli.serve import serve_project
        from deerflow_testing.serving.hooks import Hooks

        hooks = Hooks(parent, project, listener, configured_mode)
        return serve_project(config, project, listener, hooks=hooks)


def _adjust(launch: dict[str, Any], project: Project) -> None:
    for name, value in launch["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if (names := launch["graphs"]) is not None:
        if not names or {*names} - {*project.graphs}:
            raise ConfigError(f"graphs: expected some of {[*project.graphs]}, not {names}")
        project.graphs = {name: project.graphs[name] for name in names}
    for key, section in (("checkpointer", project.checkpointer), ("store", project.store)):
        if section.path and not launch["own_storage"]:
            section.path = None
            warn(f"the scratch database replaces {key}.path. To use that, set own_storage=True.")
