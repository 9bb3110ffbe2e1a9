"""The build context: which files an image gets, and which it must never get."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from deerflow.config.files import read_bytes, read_json
from deerflow.errors import ConfigError

_CLUTTER = (
    *(".git", ".venv", "node_modules", "__pycache__", "*.egg-info", ".*_cache", ".tox"),
    *("compose.y*ml", "docker-compose*.y*ml"),
)
_PRIVATE = (
    *(".env*", "*.env"),
    *("*.key", "*.pem", "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519", "credentials.json"),
    *(".aws", ".ssh", ".netrc", ".npmrc", ".pgpass", ".pypirc", ".git-credentials"),
    *(".deerflow", ".langgraph_api", "*.db", "*.db-*", "*.db.lock", "*.duckdb"),
    *("*.sqlite", "*.sqlite-*", "*.sqlite3", "*.sqlite3-*"),
)
#: How a SQLite database, a private key and a cloud's service account begin, and Yarn's token.
_PRIVATE_CONTENT = re.compile(
    rb'\ASQLite format 3\0|\A\W*-----BEGIN [A-Z ]*PRIVATE KEY|\A\W*\{.*"private_key":\s*"-----'
    rb"|(\A|\n) *npmAuth(Token|Ident): *[\"']?\w",
    re.DOTALL,
)
#: A Dockerfile or a compose file would read these as a pattern, a quote or a variable.
_SPECIAL = re.compile(r"""[$"'\\*?\[\]\x00-\x1f\x7f\ud800-\udfff]""")


@dataclass(slots=True)
class Context:
    #: The folder that holds all the others. Its layout is kept, so relative paths go on working.
    root: Path
    #: The folders and files that the image gets.
    included: list[Path]
    #: The files that the build needs, whatever a `.dockerignore` says.
    required: list[Path]
    #: What the image must not get, besides what has a telling name.
    excluded: list[Path] = field(default_factory=list)
    #: What the user wants in the image, although it looks private.
    kept: list[Path] = field(default_factory=list)
    #: The private files that are there now, and stay out.
    withheld: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def name(self, path: Path) -> str:
        """Return `path` as a Dockerfile names it."""
        return plain(Path(os.path.relpath(path, self.root)).as_posix())

    def in_image(self, path: Path) -> str:
        return posixpath.normpath(f"/srv/project/{self.name(path)}")

    def has(self, path: Path) -> bool:
        return any(path.is_relative_to(each) for each in [*self.included, *self.required])


def plain(path: str) -> str:
    if found := _SPECIAL.search(path):
        raise ConfigError(f"A Dockerfile cannot name {path!r}, which has {found[0]!r}. Rename it.")
    return path


def make_context(
    sources: Iterable[Path], required: list[Path], secrets: Iterable[Path], kept: list[Path]
) -> Context:
    """`secrets` are the files that the project's settings show to be private."""
    places = sorted(set(sources))
    included = [place for place in places if not set(place.parents) & set(places)]
    folders = [place if place.is_dir() else place.parent for place in [*included, *required]]
    context = Context(Path(os.path.commonpath(folders)), included, required, kept=kept)
    named = [*secrets]
    for path, is_private in _survey(context, named):
        context.withheld += [path] if is_private else []
        context.excluded += [] if _matches(path, _PRIVATE) else [path]
    # A link and its target, since either would bring the content along.
    real = {each for path in named for each in (path.parent.resolve() / path.name, path.resolve())}
    for path in kept:
        if any(secret.is_relative_to(path) for secret in real) or not path.is_file():
            raise ConfigError(f"--keep: {path} is no file, or has the project's variables or keys")
        if not context.has(path):
            raise ConfigError(f"--keep: {path} is not in the project")
    context.excluded += sorted(path for path in real if context.has(path))
    context.withheld += [path for path in real if context.has(path) and path.is_file()]
    context.withheld = sorted(set(context.withheld) - set(kept))
    return context


def _survey(context: Context, secrets: list[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield what must stay out, and whether it is private. Add other projects' `env` files."""
    waiting = [place for place in context.included if place.is_dir()]
    while waiting:
        for path in _children(waiting.pop()):
            if _matches(path, _CLUTTER):
                continue
            if _matches(path, _PRIVATE) or os.path.exists(path / "PG_VERSION"):
                yield path, True
            elif any(os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta")):
                yield path, False
            elif path.is_symlink():
                if path.readlink().is_absolute() or not context.has(path.resolve()):
                    context.notes.append(f"{path} is a link to something that the image lacks")
            elif path.is_dir():
                waiting.append(path)
            elif _has_private_content(path):
                yield path, True
                yield from ((Path(f"{path}-{part}"), False) for part in ("wal", "shm", "journal"))
            elif fnmatchcase(path.name, "langgraph*.json"):
                with suppress(ConfigError):  # what is no project names no file
                    if isinstance(name := read_json(path).get("env"), str):
                        secrets.append(path.parent / name)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # nor can a build read it
        return []


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _has_private_content(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return bool(_PRIVATE_CONTENT.search(stream.read(4096)))
    return False


def ignore_file(context: Context) -> str:
    """Return the rules for the build. Of those that match a file, the last one counts."""

    def rules(paths: Iterable[Path], sign: str = "") -> list[str]:
        return list(dict.fromkeys(sign + _pattern(context, path) for path in paths))

    is_whole = context.root in context.included
    sections = {
        "Only the project and its local dependencies": (
            [] if is_whole else ["*", *rules(context.included, "!")]
        ),
        "From .dockerignore, which a build does not read beside this file": [
            rule for folder in context.included for rule in _own_rules(context, folder)
        ],
        "What the build needs": rules(context.required, "!"),
        "Not needed": [f"**/{pattern}" for pattern in _CLUTTER],
        "Variables, keys and databases": [f"**/{pattern}" for pattern in _PRIVATE],
        "The same under other names, and what is not needed": rules(context.excluded),
        "From --keep": rules(context.kept, "!"),
    }
    return "\n".join(
        "\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items() if lines
    )


def _pattern(context: Context, path: Path) -> str:
    """`?` stands for any character that a rule would misread."""
    name = path.relative_to(context.root).as_posix()
    return re.sub(r"^[#!\s]|\s$|[\^{}|()+]", "?", _SPECIAL.sub("?", name))


def _own_rules(context: Context, folder: Path) -> Iterator[str]:
    if not (file := folder / ".dockerignore").is_file():
        return
    prefix = "" if folder == context.root else f"{_pattern(context, folder)}/"
    for line in map(str.strip, read_bytes(file).decode("utf-8-sig", "replace").splitlines()):
        if line and not line.startswith("#"):
            sign = "!" if line.startswith("!") else ""
            yield sign + prefix + line.removeprefix("!").strip().lstrip("/")
