"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="DEERFLOW_CONFIG",
        help="Default: deerflow.yaml here, or config.yaml unless that is the project's own.",
    ),
]
ProjectFile = Annotated[
    Path | None,
    typer.Option("--project", help="A langgraph.json or its folder. Default: the one here."),
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--database",
        metavar="URL",
        help="sqlite:///FILE or postgresql://…. Default: .deerflow/threads.db in the project.",
    ),
]
Mode = Annotated[
    Literal["full", "delta"] | None, typer.Option("--checkpoint-mode", help="Default: full.")
]
AllowAnonymous = Annotated[
    bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without authentication.")
]
