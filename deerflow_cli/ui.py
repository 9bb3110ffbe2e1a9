"""`deerflow ui`."""

from pathlib import Path
from typing import Annotated

import typer

from deerflow.errors import ConfigError
from deerflow_cli import options

ui = typer.Typer(no_args_is_help=True, help="Work on the project's React components.")


@ui.command()
def build(
    output: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="The file to write. Default: server.ui_bundle, or .deerflow/ui/bundle.json.",
        ),
    ] = None,
    config: options.ConfigFile = None,
    project: options.ProjectFile = None,
) -> None:
    """Bundle the components in `ui`, so that a server needs no Node.js."""
    import asyncio

    from deerflow.ui.bundle import Bundle
    from deerflow.ui.bundler import Bundler
    from deerflow_cli.logs import configure_logging
    from deerflow_cli.settings import read_settings
    from deerflow_cli.terminal import say

    settings, loaded = read_settings(config, {"project": project, "server.ui_bundle": output})
    if not loaded.ui:
        raise ConfigError(f"{loaded.file} has no `ui`, so there is nothing to bundle")
    configure_logging(settings.log)
    bundler = Bundler(loaded, settings.data_folder)
    file = settings.server.ui_bundle or bundler.default_file
    if file.exists() and file != bundler.default_file and not Bundle.is_in(file):
        raise ConfigError(f"{file} exists and is not a bundle, so it is not replaced")
    bundler.check()

    async def write() -> None:
        async with bundler.alone():
            (await bundler.build()).write(file)

    asyncio.run(write())
    say(f"Bundled {', '.join(loaded.ui)} into {file}")
    if output:
        say("A server finds it by the setting server.ui_bundle, or DEERFLOW_SERVER_UI_BUNDLE.")
