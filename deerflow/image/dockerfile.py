"""The text of a project's Dockerfile."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from deerflow.image.packages import Lock
from deerflow.image.plan import Image
from deerflow.image.server import NAME, Wheel
from deerflow.ui.bundle import root_of

_USER = "10001:10001"
_TOOLS = {"uv": ["uv>=0.10"], "poetry": ["poetry>=2", "poetry-plugin-export"]}
_LOCKED = "/opt/locked.txt"
_BUNDLE = "/opt/ui.json"
_JS_INSTALLERS = {
    "package-lock.json": "npm ci",
    "pnpm-lock.yaml": "npx --yes corepack pnpm install --frozen-lockfile",
    "yarn.lock": "npx --yes corepack yarn install --frozen-lockfile",
    "bun.lock": "npx --yes bun install --frozen-lockfile",
}
#: `/ok` answers at the root under any prefix, and no route of a project's can replace it.
_PROBE = (
    "import http.client as h, os; "
    "c = h.HTTPConnection('127.0.0.1', int(os.environ['DEERFLOW_SERVER_PORT'])); "
    "c.request('GET', '/ok?check_db=1'); raise SystemExit(c.getresponse().status != 200)"
)
_LIST_DEPENDENCIES = (
    "import sys, tomllib; "
    "print(*tomllib.load(sys.stdin.buffer)['project'].get('dependencies', []), sep=chr(10))"
)


def dockerfile(image: Image, command: str) -> str:
    """`command` is the one that writes it again."""
    header = f"# Written by: {command}\n# Build it from this folder: {build_command(image)}"
    parts = [header, *_base(image), *_tools(image), *_project(image), *_ui(image), *_final(image)]
    return "\n\n".join(parts) + "\n"


def build_command(image: Image, start: Path | None = None) -> str:
    """It runs in the context's folder, since Podman finds the ignore file only from there."""
    context = image.context
    words = ["docker", "build", "--tag", "agent", "--file", context.name(image.dockerfile)]
    if image.pip_config:
        words += ["--secret", f"id=pip-config,src={context.name(image.pip_config)}"]
    command = shlex.join([*words, "."])
    folder = Path(os.path.relpath(context.root, start or image.dockerfile.parent)).as_posix()
    return command if folder == "." else f"(cd {shlex.quote(folder)} && {command})"


def _base(image: Image) -> Iterator[str]:
    root = "\nUSER root" if image.base == image.build.base_image else ""
    yield f"FROM {image.base} AS base{root}"
    yield _run(
        "python3 -m venv /opt/venv",
        f"echo 'deerflow:x:{_USER}::/home/deerflow:/sbin/nologin' >> /etc/passwd",
        "echo 'deerflow:x:10001:' >> /etc/group",
        "mkdir -p /home/deerflow /data /srv/project",
        f"chown {_USER} /home/deerflow /data /srv/project",
    )
    yield _env(PATH="/opt/venv/bin:$PATH", VIRTUAL_ENV="/opt/venv", PYTHONUNBUFFERED="1")
    if lines := image.build.dockerfile_lines:
        yield "\n".join(["# From dockerfile_lines.", *lines])
        if any(line.strip().upper().startswith("USER") for line in "\n".join(lines).splitlines()):
            yield "USER root"
    if image.packages.needs_git or str(image.server).startswith("git+"):
        install = "apt-get update && apt-get install --yes --no-install-recommends git"
        yield _run(f"command -v git || ({install} && rm -r /var/lib/apt/lists/*)")


def _tool_names(image: Image) -> list[str]:
    lock = image.packages.lock
    return sorted({*([] if image.uses_pip else ["uv"]), *([lock.tool] if lock else [])})


def _tools(image: Image) -> Iterator[str]:
    """The installers are lent to the steps that need them, and are not in the image."""
    yield "FROM base AS tools"
    wanted = [each for tool in _tool_names(image) for each in _TOOLS[tool]]
    install = [f"/opt/tools/bin/pip install {shlex.join(wanted)}"] if wanted else []
    yield _run("python -m venv /opt/tools", *install, mounts=_secrets(image))
    if isinstance(image.server, Wheel):
        wheel = image.context.name(image.dockerfile.with_name(image.server.name))
        yield f"COPY {_list(wheel, '/opt/tools/')}"


def _project(image: Image) -> Iterator[str]:
    """Whatever can be installed before the sources are copied is, so that an edit builds fast."""
    packages, context, lock = image.packages, image.context, image.packages.lock
    yield "FROM base AS project"
    arguments = ["PIP_DISABLE_PIP_VERSION_CHECK=1"]
    if "uv" in _tool_names(image):
        arguments += ["UV_COMPILE_BYTECODE=1", "UV_LINK_MODE=copy", "UV_PYTHON=/opt/venv"]
        arguments += ["UV_PROJECT_ENVIRONMENT=/opt/venv"]
    if packages.has_git_version:
        arguments += ["SETUPTOOLS_SCM_PRETEND_VERSION=0"]
    yield "\n".join(f"ARG {argument}" for argument in arguments)

    copy = [_copy_sources(image)]
    first = [_workdir(image, lock.folder), _install(image, *_locked(lock))] if lock else []
    own = [_workdir(image, lock.folder), _install(image, _sync(lock))] if lock else []
    rest = list(_unlocked(image))
    if packages.needs_sources:
        steps = [*copy, *first, *own, *rest]
    else:
        # What may depend on a local package comes after it, or it would be sought in an index.
        others = packages.names or packages.requirements or packages.applications
        is_late = packages.local or (lock and others)
        steps = [*first, *copy, *own, *rest] if is_late else [*first, *rest, *copy, *own]
        if manifests := packages.manifests if steps[:1] != copy else []:
            pairs = [_list(context.name(file), context.in_image(file)) for file in manifests]
            yield "\n".join(f"COPY --chown={_USER} {pair}" for pair in pairs)
    folder = None
    for step in steps:
        if step != folder:
            yield step
        folder = step if step.startswith("WORKDIR") else folder


def _copy_sources(image: Image) -> str:
    rules = f"{image.dockerfile.name}.dockerignore"
    own = shlex.quote(image.context.in_image(image.dockerfile))
    complaint = shlex.quote(f"The build has not read {rules}, so it may have copied secrets.")
    return (
        f"COPY --chown={_USER} . /srv/project\n"
        f"# {rules} keeps secrets out, and this file too.\n"
        f"RUN if [ -e {own} ]; then echo {complaint}; exit 1; fi"
    )


def _sync(lock: Lock) -> str:
    if lock.tool == "poetry":
        return "/opt/tools/bin/poetry install --only main --compile --no-interaction"
    return (
        f"/opt/tools/bin/uv sync --frozen --inexact --no-default-groups {_member(lock)} "
        f"--no-install-package {NAME}"
    )


def _member(lock: Lock) -> str:
    return f"--package {shlex.quote(lock.package)}" if lock.package else "--all-packages"


def _locked(lock: Lock) -> list[str]:
    """Install the lock's packages, and list its versions, with those of development.

    The server may need some of the latter, and then gets the ones that the project is tested with.
    """
    if lock.tool == "poetry":
        install = f"{_sync(lock)} --no-root --no-directory"
        export = "poetry export --all-groups --without-hashes --without-urls --output /tmp/lock.txt"
    else:
        install = f"{_sync(lock)} --no-install-local"
        export = f"uv export --frozen --no-hashes --no-emit-local {_member(lock)} > /tmp/lock.txt"
    pins = (
        rf"sed -nE '/^{NAME}/d; s/\[[^]]*\]//; /^[A-Za-z0-9._-]+(==| @ (git|http))/p' /tmp/lock.txt"
    )
    return [install, f"/opt/tools/bin/{export}", f"{pins} > {_LOCKED}", "rm /tmp/lock.txt"]


def _unlocked(image: Image) -> Iterator[str]:
    """One resolution takes the server and all that no lock file covers."""
    packages, in_image = image.packages, image.context.in_image
    pip = "pip install" if image.uses_pip else "/opt/tools/bin/uv pip install"
    commands, words = [], []
    if packages.lock:
        words += ["--constraint", _LOCKED]
    # A path in a requirements.txt starts where the installer runs, and a file with hashes allows
    # nothing beside it. Those are installed alone, and their versions are then held.
    alone = packages.requirements if packages.has_hashes else packages.requirements[:-1]
    for file in alone:
        yield _workdir(image, file.parent)
        install = shlex.join([*words, "--requirement", file.name])
        freeze = f"pip list --format freeze --exclude-editable --exclude {NAME} >> {_LOCKED}"
        server = f"{pip} --no-deps {shlex.quote(_server(image, []))}"
        yield _install(image, server, f"{pip} {install}", freeze)
        words = ["--constraint", _LOCKED]
    together = packages.requirements[len(alone) :]
    for file in together:
        words += ["--requirement", file.name]
    for number, file in enumerate(packages.applications):
        listed = in_image(file)
        if image.uses_pip:
            listed, script = f"/tmp/dependencies-{number}.txt", shlex.quote(_LIST_DEPENDENCIES)
            commands.append(f"python -c {script} < {shlex.quote(in_image(file))} > {listed}")
        words += ["--requirement", listed]
    for place in packages.local:
        words += ["--editable", in_image(place)] if place.is_dir() else [in_image(place)]
    kept = image.build.keep_pkg_tools
    tools = ["setuptools", "wheel"] if kept is True else kept or []
    words += [*packages.names, *tools, _server(image, image.extras)]
    start = packages.lock.folder if packages.lock else image.folder
    yield _workdir(image, together[0].parent if together else start)
    # The server's own source is a path on the developer's machine.
    sources = "" if image.uses_pip else f" --no-sources-package {NAME}"
    yield _install(image, *commands, f"{pip}{sources} {shlex.join(words)}")


def _server(image: Image, extras: list[str]) -> str:
    server = image.server
    url = f"file:///opt/tools/{server.name}" if isinstance(server, Wheel) else server
    return f"{NAME}[{','.join(extras)}] @ {url}" if extras else f"{NAME} @ {url}"


def _ui(image: Image) -> Iterator[str]:
    if not image.project.serves_ui:
        return
    yield f"FROM node:{image.build.node_version or 22}-slim AS node"
    yield "FROM project AS ui\nCOPY --from=node /usr/local /opt/node"
    yield _env(PATH="$PATH:/opt/node/bin", COREPACK_ENABLE_AUTO_PIN="0")
    mounts = ["type=cache,target=/root/.npm", "type=secret,id=npmrc,target=/root/.npmrc"]
    for folder, install in _js_packages(image).items():
        yield _workdir(image, folder)
        yield _run(install, mounts=mounts)
    yield _workdir(image, image.folder)
    flags = ["--project", _manifest(image), "--config", "/dev/null", "--output", _BUNDLE]
    yield _run(f"deerflow ui build {shlex.join(flags)}", mounts=mounts)


def _js_packages(image: Image) -> dict[Path, str]:
    """Return the command for each folder in which the components' packages are installed."""
    found: dict[Path, str] = {}
    for path in image.project.ui.values():
        folders = filter(image.context.has, (root_of(image.project) / path).resolve().parents)
        packages = [folder for folder in folders if (folder / "package.json").is_file()]
        locked = [
            (folder, install)
            for folder in packages
            for name, install in _JS_INSTALLERS.items()
            if (folder / name).is_file()
        ]
        found |= dict(locked[:1]) or dict.fromkeys(packages[:1], "npm install --no-package-lock")
    return found


def _manifest(image: Image) -> str:
    return image.context.in_image(image.project.folder.resolve() / image.project.file.name)


def _final(image: Image) -> Iterator[str]:
    variables = {
        "DEERFLOW_PROJECT": _manifest(image),
        "DEERFLOW_SERVER_HOST": "0.0.0.0",
        "DEERFLOW_SERVER_PORT": str(image.port),
    }
    if file := image.settings.file:
        variables["DEERFLOW_CONFIG"] = image.context.in_image(file)
    if not image.has_own_database:
        variables["DEERFLOW_DATABASE_URL"] = "sqlite:////data/threads.db"
    if image.project.serves_ui:
        variables["DEERFLOW_SERVER_UI_BUNDLE"] = _BUNDLE
        yield f"FROM project\nCOPY --from=ui {_BUNDLE} {_BUNDLE}"
    yield _env(**variables)
    yield "\n".join(
        [
            _workdir(image, image.folder),
            f"USER {_USER}",
            *([] if image.has_own_database else ["VOLUME /data"]),
            f"EXPOSE {image.port}",
            "HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \\",
            f"    CMD {_list('python', '-I', '-c', _PROBE)}",
            f"ENTRYPOINT {_list('deerflow-threads')}",
            f"CMD {_list('serve')}",
        ]
    )


def _secrets(image: Image) -> list[str]:
    mounts = ["type=cache,target=/root/.cache", "type=secret,id=netrc,target=/root/.netrc"]
    if image.pip_config:
        mounts.append("type=secret,id=pip-config,target=/etc/pip.conf,required=true")
    return mounts


def _install(image: Image, *commands: str) -> str:
    tools = "type=bind,from=tools,source=/opt/tools,target=/opt/tools"
    return _run(*commands, mounts=[tools, *_secrets(image)])


def _run(*commands: str, mounts: Iterable[str] = ()) -> str:
    lines = [*(f"--mount={mount}" for mount in mounts), " \\\n    && ".join(commands)]
    return "RUN " + " \\\n    ".join(lines)


def _workdir(image: Image, folder: Path) -> str:
    path = image.context.in_image(folder)
    return f'WORKDIR "{path}"' if " " in path else f"WORKDIR {path}"


def _env(**variables: str) -> str:
    return "ENV " + " \\\n    ".join(f'{name}="{value}"' for name, value in variables.items())


def _list(*words: str) -> str:
    return json.dumps(words, ensure_ascii=False)
