"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def one_of(*choices: str) -> dict[str, Any]:
    """Return the arguments of an option that is a `Literal`, which an older typer cannot parse."""

    def choice(value: str) -> str:
        if value not in choices:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(map(repr, choices))}.")
        return value

    return {"parser": choice, "metavar": "|".join(choices)}


MODES = one_of("full", "delta")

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
    Literal["full", "delta"] | None,
    typer.Option("--checkpoint-mode", help="Default: full.", **MODES),
]
AllowAnonymous = Annotated[
    bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without authentication.")
]
