"""The commands that work on a database."""

import typer


def add_commands(cli: typer.Typer) -> None:
    pass
