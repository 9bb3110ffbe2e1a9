"""What an image installs for a project: its lock file, requirements, local packages and names."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from deerflow.config.build import SourceConfig
from deerflow.config.files import read_bytes
from deerflow.config.project import Project
from deerflow.errors import ConfigError
from deerflow.image.server import NAME, require_no_credentials

_OTHER_LOCKS = ("Pipfile.lock", "pdm.lock", "pylock.toml")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links))[ =]*(.+)")


@dataclass(frozen=True, slots=True)
class Lock:
    tool: Literal["uv", "poetry"]
    folder: Path
    #: The member of a uv workspace.
    package: str | None = None

    @property
    def file(self) -> Path:
        return self.folder / f"{self.tool}.lock"


@dataclass(slots=True)
class Packages:
    lock: Lock | None = None
    #: Each `requirements.txt` to install.
    requirements: list[Path] = field(default_factory=list)
    #: Each `pyproject.toml` that has dependencies, and is no package.
    applications: list[Path] = field(default_factory=list)
    #: The folders and archives to install that no lock file covers.
    local: list[Path] = field(default_factory=list)
    #: The packages that `dependencies` names.
    names: list[str] = field(default_factory=list)
    #: The files that say what to install.
    manifests: list[Path] = field(default_factory=list)
    #: The folders and archives that those refer to.
    sources: list[Path] = field(default_factory=list)
    #: Whether even the first step reads more than the manifests.
    needs_sources: bool = False
    has_hashes: bool = False
    needs_git: bool = False
    #: Whether a local package takes its version from Git, whose folder no image gets.
    has_git_version: bool = False
    requires_python: str = ""
    notes: list[str] = field(default_factory=list)


def find_packages(project: Project, source: SourceConfig | None) -> Packages:
    found = Packages()
    folders = [project.working_folder.resolve()]
    for name in map(str.strip, project.dependencies):
        place = project.locate(name.replace("\\", "/")).resolve()
        if name.startswith((".", "/", "~")) or _is_local(project, name, place):
            require_relative(name, f"{project.file}: dependencies")
            if not place.exists():
                raise ConfigError(f"{project.file}: dependencies: {name} does not exist")
            if name != ".":
                (folders if place.is_dir() else found.local).append(place)
        else:
            _add_name(found, name, f"{project.file}: dependencies")
    folders = list(dict.fromkeys(folders))
    found.lock = _named_lock(project, source) if source else _find_lock(folders)
    locked = _add_lock(found, found.lock) if found.lock else []
    found.sources += [*locked, *folders, *found.local]
    for folder in folders:
        if folder in locked:
            others = [folder / name for name in ("poetry.lock", "requirements.txt")]
        else:
            others = [folder / name for name in ("uv.lock", "poetry.lock")]
            _add_folder(found, folder)
        if lock := found.lock:
            unused = [file for file in others if file.exists() and file != lock.file]
            found.notes += [f"{file} is unused: the versions are in {lock.file}" for file in unused]
    for folder in found.sources:
        pyproject = _pyproject(folder)
        tools = " ".join(pyproject.get("build-system", {}).get("requires", []))
        found.has_git_version |= bool(re.search(r"setuptools[-_]scm|hatch[-_]vcs", tools))
        wanted = pyproject.get("project", {}).get("requires-python")
        found.requires_python = ",".join(filter(None, [found.requires_python, wanted]))
    return found


def _is_local(project: Project, name: str, place: Path) -> bool:
    """`redis` is a package's name, unless the project has Python code in a folder of that name."""
    if "/" in name or name.endswith(_ARCHIVES):
        return os.path.exists(place)
    return place in project.import_paths() and any(place.rglob("*.py"))


def require_relative(path: str, place: str) -> None:
    if path.startswith(("/", "~", "file:/")) or os.path.isabs(path):
        raise ConfigError(
            f"{place}: {path} is an absolute path, which an image does not have. Make it relative."
        )


def _add_name(found: Packages, name: str, place: str) -> None:
    require_no_credentials(name, place)
    found.needs_git |= "git+" in name
    if not re.fullmatch(r"(git\+\w+|https?)://\S+", name):
        try:
            requirement = Requirement(name)
        except InvalidRequirement:
            raise ConfigError(f"{place}: {name!r} is neither a folder nor a package") from None
        if canonicalize_name(requirement.name) == NAME:
            return
        require_relative(requirement.url or "", place)
    found.names.append(name)


def _named_lock(project: Project, source: SourceConfig) -> Lock:
    require_relative(source.root, f"{project.file}: source.root")
    folder = (project.folder / source.root).resolve()
    if not (folder / "uv.lock").is_file():
        raise ConfigError(f"{project.file}: source.root: there is no {folder / 'uv.lock'}")
    members = _members(folder)
    here = project.folder.resolve()
    around = [members[each] for each in (here, *here.parents) if each in members]
    names = sorted(members.values())
    wanted = [canonicalize_name(source.package)] if source.package else around[:1] or names
    if len(wanted) != 1 or wanted[0] not in names:
        raise ConfigError(f"{project.file}: source.package: expected one of {', '.join(names)}")
    return Lock("uv", folder, wanted[0])


def _find_lock(folders: list[Path]) -> Lock | None:
    for folder in folders:
        for root in (folder, *folder.parents):
            if (root / "uv.lock").is_file() and (name := _members(root).get(folder)):
                return Lock("uv", root, name)
        poetry = _pyproject(folder).get("tool", {}).get("poetry", {})
        if (folder / "poetry.lock").is_file() or poetry.get("package-mode") is False:
            return Lock("poetry", folder)
        if (folder / "uv.lock").is_file():  # of a workspace whose root is no package
            return Lock("uv", folder)
        if (folder / "requirements.txt").is_file():  # whose versions come before a library's lock
            break
    return None


def _members(root: Path) -> dict[Path, str]:
    """Return the names of the packages of a uv project or workspace, by their folders."""
    lock = _read_toml(root / "uv.lock")
    names = lock.get("manifest", {}).get("members", [])
    return {
        (root / path).resolve(): package["name"]
        for package in lock.get("package", [])
        if (path := _local_path(package)) and (path == "." or package["name"] in names)
    }


def _local_path(package: dict[str, Any]) -> str | None:
    source = package.get("source", {})
    if source.get("type") in ("directory", "file"):  # Poetry's
        return str(source["url"])
    kinds = ("editable", "virtual", "directory", "path")
    return next((str(source[kind]) for kind in kinds if kind in source), None)


def _add_lock(found: Packages, lock: Lock) -> list[Path]:
    """Return the local folders and archives that the lock's tool installs."""
    if not (lock.folder / "pyproject.toml").is_file():
        raise ConfigError(f"{lock.file} has no pyproject.toml beside it")
    names = ("pyproject.toml", lock.file.name, f"{lock.tool}.toml")
    found.manifests += [lock.folder / name for name in names if (lock.folder / name).is_file()]
    packages = _read_toml(lock.file).get("package", []) if lock.file.exists() else []
    if lock.tool == "poetry":
        packages = [package for package in packages if "main" in package.get("groups", ["main"])]
    else:
        roots = [lock.package] if lock.package else list(_members(lock.folder).values())
        packages = list(_needed(packages, roots))
    places = [] if lock.tool == "uv" and lock.package else [lock.folder]
    for package in packages:
        source = package.get("source", {})
        found.needs_git |= "git" in source or source.get("type") == "git"
        index = source.get("registry", "://")
        if path := _local_path(package) or ("://" not in index and index):
            require_relative(path, f"{lock.file}: {package['name']}")
            places.append(_existing(lock.folder / path, lock.file))
            found.needs_sources |= path == index or source.get("type") == "file"
    if lock.tool == "uv":  # whose export knows a workspace's members only by these
        files = (place / "pyproject.toml" for place in places if place != lock.folder)
        found.manifests += filter(Path.is_file, dict.fromkeys(files))
    return places


def _needed(packages: list[dict[str, Any]], roots: list[str]) -> Iterator[dict[str, Any]]:
    """Yield what `roots` need in production, but not the server, which the image brings."""
    waiting = [(name, "") for name in roots]
    seen = set(waiting)
    while waiting:
        name, extra = waiting.pop()
        for package in (each for each in packages if each["name"] == name):
            if name != NAME:
                yield package
            optional = package.get("optional-dependencies", {})
            for need in optional.get(extra, []) if extra else package.get("dependencies", []):
                fresh = {(need["name"], each) for each in ["", *need.get("extra", [])]} - seen
                seen |= fresh
                waiting += sorted(fresh)


def _add_folder(found: Packages, folder: Path) -> None:
    if (requirements := folder / "requirements.txt").is_file():
        found.requirements.append(requirements)
        _add_requirements(found, requirements, folder)
    elif others := [name for name in _OTHER_LOCKS if (folder / name).is_file()]:
        raise ConfigError(
            f"{folder / others[0]} is not read, and its versions must not be lost. "
            "Export it to a requirements.txt beside it."
        )
    pyproject = _pyproject(folder)
    is_described = "project" in pyproject or "poetry" in pyproject.get("tool", {})
    if (folder / "setup.py").is_file() or (is_described and "build-system" in pyproject):
        found.local.append(folder)
    elif "project" in pyproject:
        found.applications.append(folder / "pyproject.toml")
        found.manifests.append(folder / "pyproject.toml")
    _add_references(found, folder)


def _add_references(found: Packages, folder: Path) -> None:
    """Follow the paths and repositories in a `pyproject.toml` that no lock file covers."""
    pyproject = _pyproject(folder)
    needs, tools = pyproject.get("project", {}).get("dependencies", []), pyproject.get("tool", {})
    found.needs_git |= any("git+" in need for need in needs)
    sources = tools.get("uv", {}).get("sources", {})
    for name, given in (tools.get("poetry", {}).get("dependencies", {}) | sources).items():
        for source in given if isinstance(given, list) else [given]:
            if not isinstance(source, dict) or canonicalize_name(name) == NAME:
                continue
            found.needs_git |= "git" in source
            if path := source.get("path"):
                require_relative(path, f"{folder / 'pyproject.toml'}: {name}")
                place = _existing(folder / path, folder / "pyproject.toml")
                found.needs_sources = True
                if place not in found.sources:
                    found.sources.append(place)
                    found.local.append(place)  # or pip would look its name up in an index
                    _add_references(found, place)


def _add_requirements(found: Packages, file: Path, start: Path) -> None:
    """A package's path starts at `start`, where the installer runs, and a file's at its own."""
    if file in found.manifests:
        return
    found.manifests.append(file)
    content = read_bytes(file)
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # from PowerShell's `>`
    for line in content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        require_no_credentials(re.sub(r"[^/\s]*\$\{\w+\}@", "", line), str(file))
        found.has_hashes |= "--hash" in line
        found.needs_git |= "git+" in line
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        path = re.sub(r"^[\w.\[\],-]+\s*@\s*(?=file:|\.)", "", value)
        path = re.sub(r"(\[[\w, -]*\])?\s*(;.*|\\)?$", "", path).strip("\"'")
        if "://" in path and not path.startswith("file:"):
            continue
        if option or path.startswith((".", "/", "file:")) or path.endswith(_ARCHIVES):
            if re.search(r"deerflow[-_]threads", line):
                raise ConfigError(
                    f"{file}: take out {shlex.quote(line)}. The image gets the server by itself."
                )
            require_relative(path, str(file))
            if option.lstrip("-").startswith(("r", "c")):
                _add_requirements(found, _existing(file.parent / path, file), start)
            else:
                found.sources.append(_existing(start / path.removeprefix("file:"), file))
                found.needs_sources = True


def _existing(path: Path, named_in: Path) -> Path:
    if not path.exists():
        raise ConfigError(f"{named_in} names {path.resolve()}, which does not exist")
    return path.resolve()


def _pyproject(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    return _read_toml(file) if file.is_file() else {}


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_bytes(file).decode("utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from None
