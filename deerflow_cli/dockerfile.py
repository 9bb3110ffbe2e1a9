"""`deerflow dockerfile`."""

import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deerflow.errors import ConfigError
from deerflow_cli import options

if TYPE_CHECKING:
    from deerflow.image.plan import Image

_MAX_LISTED = 20


def dockerfile(
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="The file to write. Default: Dockerfile in the project."),
    ] = None,
    compose: Annotated[
        bool, typer.Option("--compose", help="Also write a compose file with Postgres.")
    ] = False,
    extra: Annotated[
        list[str] | None,
        typer.Option(help="An extra of the server's. Repeatable. Default: those installed here."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="WHEEL|URL", help="The server to install. Default: this one."),
    ] = None,
    keep: Annotated[
        list[Path] | None,
        typer.Option(help="A file for the image that looks like a key or a database. Repeatable."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    config: options.ConfigFile = None,
    project: options.ProjectFile = None,
) -> None:
    """Write a Dockerfile for the project."""
    from deerflow.config.app_config import find_project
    from deerflow.config.project import load_project
    from deerflow.image.compose import compose_file, compose_path
    from deerflow.image.context import ignore_file
    from deerflow.image.dockerfile import dockerfile as dockerfile_text
    from deerflow.image.plan import plan_image, starting_folder
    from deerflow.image.server import EXTRAS, Wheel, find_server
    from deerflow_cli.settings import config_file, require_own_package

    extras = [name.strip() for given in extra or () for name in given.split(",")]
    if unknown := [name for name in extras if name not in EXTRAS]:
        raise ConfigError(f"--extra: {unknown[0]!r} is not one of {', '.join(EXTRAS)}")
    settings = config_file(config)
    loaded = load_project(find_project(settings, {"project": project}))
    require_own_package(loaded)
    folder = starting_folder(loaded)
    if not settings:
        with chdir(folder):  # where the server in the image would find one
            settings = (found := config_file(None)) and found.absolute()
    target = _real(output or folder / "Dockerfile")
    image = plan_image(
        loaded,
        settings and _real(settings),
        target,
        find_server(server),
        extras=extras,
        kept=[_real(path) for path in keep or ()],
    )
    words = [word for word in sys.argv[1:] if word != "--force"]
    command = " ".join(shlex.join(["deerflow", *words]).splitlines())
    texts = {
        target: dockerfile_text(image, command),
        target.with_name(f"{target.name}.dockerignore"): ignore_file(image.context),
        **({compose_path(target): compose_file(image)} if compose else {}),
    }
    files = {path: text.encode(errors="replace") for path, text in texts.items()}
    if isinstance(image.server, Wheel):
        files[target.with_name(image.server.name)] = image.server.content
    _write(files, force)
    _report(image, list(files), compose)


def _real(path: Path) -> Path:
    return path.absolute().parent.resolve() / path.name


def _write(files: dict[Path, bytes], force: bool) -> None:
    """Write all of the files or, if one would replace another, none."""
    try:
        new = {p: text for p, text in files.items() if not (p.is_file() and p.read_bytes() == text)}
        if not force and (existing := [path for path in new if os.path.lexists(path)]):
            raise ConfigError(
                f"Nothing is written, since this would replace {_names(existing)}. "
                "Pass --force, or choose another name with --output."
            )
        for path, content in new.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # a link is replaced, and not the file behind it
            path.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None


def _report(image: "Image", files: list[Path], has_compose: bool) -> None:
    from deerflow.image.compose import API_KEYS, required_variables, up_command
    from deerflow.image.dockerfile import build_command
    from deerflow_cli.terminal import complain, paragraph, say

    packages, here, own = image.packages, Path.cwd(), image.project.environment()
    for note in image.notes:
        complain(f"note: {note}")
    versions = [*([packages.lock.file] if packages.lock else []), *packages.requirements]
    say(f"Wrote {_names(files)}")
    facts = {
        "Base": image.base,
        "Versions": _names(filter(Path.exists, versions)) or "the newest, with no lock file",
        "Extras": ", ".join(image.extras),
        "Left out": _names(image.context.withheld),
    }
    for name, fact in facts.items():
        if fact:
            say(f"  {name:<10}{fact}")

    run = ["docker", "run", "--publish", f"127.0.0.1:{image.port}:{image.port}"]
    run += [] if image.has_own_database else ["--volume", "agent-data:/data"]
    if (env_file := image.project.env_file) and env_file.is_file():
        if _is_for_docker(env_file, own):
            run += ["--env-file", os.path.relpath(env_file)]
        else:
            place = _real(env_file)
            run += ["--volume", f"{place}:{image.context.in_image(place)}:ro"]
    names = [*image.settings.variables(), *([API_KEYS] if image.needs_api_keys else [])]
    run += [word for name in names if name not in own for word in ("--env", name)]
    if key_file := image.settings.key_file():
        run += ["--volume", f"{key_file.resolve()}:/run/secrets/encryption-key:ro"]
        run += ["--env", "DEERFLOW_ENCRYPTION_KEY_FILE=/run/secrets/encryption-key"]
    if image.needs_api_keys and API_KEYS not in own:
        paragraph("The project has no `auth`, so the server starts only with an API key:")
        say(f"  export {API_KEYS}=$(openssl rand -hex 24)")
    paragraph("Build and run the image:")
    say(f"  {build_command(image, here)}")
    say(f"  {shlex.join([*run, 'agent'])}")
    if has_compose:
        variables = " and ".join(required_variables(image))
        paragraph(f"Or put {variables} in {_names([image.dockerfile.with_name('.env')])}, and run:")
        say(f"  {up_command(image, here)}")


def _is_for_docker(env_file: Path, variables: dict[str, str]) -> bool:
    """`docker run --env-file` takes each line as it stands, with its quotes and its `export`."""
    lines = filter(None, map(str.lstrip, env_file.read_text("utf-8").splitlines()))
    return dict(line.partition("=")[::2] for line in lines if line[0] != "#") == variables


def _names(paths: Iterable[Path]) -> str:
    names = [os.path.relpath(path) for path in paths]
    more = f" and {len(names) - _MAX_LISTED} more" if names[_MAX_LISTED:] else ""
    return ", ".join(names[:_MAX_LISTED]) + more
