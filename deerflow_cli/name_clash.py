"""Noticing a project whose own package is `deerflow`, as ours is. It imports neither package."""

import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_NAME = "deerflow"
#: The folder that our packages are installed in, or their checkout.
_HOME = Path(__file__).parent.parent
_RULE = (
    "A project whose own package is `deerflow` cannot share an environment with "
    "deerflow-threads, whose package has the same name."
)


def explain_clash(where: object) -> str:
    return f"{_RULE} The project's is {where}. Rename it, or keep the two in separate environments."


def exit_if_environment_is_shared() -> None:
    if other := next(_other_distributions(), None):
        sys.exit(
            f"error: {explain_clash(f'installed by {other}')} They have overwritten each other's "
            "files, so reinstall the one that stays."
        )
    if package := next(_other_importable_packages(), None):
        sys.exit(f"error: {explain_clash(package)}")
    if not _is_ours(_HOME / _NAME):
        sys.exit(
            f"error: files of {_HOME / _NAME} are missing, as when a project's package of that "
            f"name was uninstalled. {_RULE} Reinstall deerflow-threads."
        )


def projects_package(import_paths: Iterable[Path], files: Iterable[Path]) -> Path | None:
    """Return a `deerflow` that is in one of `import_paths`, or that one of `files` is part of."""
    packages = [folder / _NAME for folder in import_paths]
    candidates = [package for package in packages if any(package.glob("*.py"))]
    candidates += [module for each in packages if (module := each.with_suffix(".py")).is_file()]
    candidates += [
        folder
        for file in files
        for folder in (file, *file.parents)
        if folder.name == _NAME and _is_package(folder) and not _is_package(folder.parent)
    ]
    return next((path for path in candidates if not _is_ours(path)), None)


def _other_distributions() -> Iterator[str]:
    """Those that are installed into the same folder. Whichever came last has replaced files."""
    for record in _HOME.glob("*.dist-info/RECORD"):
        name = record.parent.name.partition("-")[0]
        if name != "deerflow_threads" and b"\ndeerflow/" in b"\n" + record.read_bytes():
            yield name.replace("_", "-")


def _other_importable_packages() -> Iterator[Path]:
    """Those before or after ours on the import path, and those of an editable install's finder."""
    specs = [PathFinder.find_spec(_NAME, [entry]) for entry in sys.path]
    specs += [each.find_spec(_NAME, None) for each in sys.meta_path if hasattr(each, "find_spec")]
    for spec in specs:
        if spec and spec.origin:
            origin = Path(spec.origin)
            package = origin.parent if spec.submodule_search_locations else origin
            if not _is_ours(package):
                yield package


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _is_ours(package: Path) -> bool:
    """Another copy of ours counts too, such as a checkout in front of an installed release."""
    return (
        package.with_name("deerflow_cli").is_dir()
        and _is_package(package)
        and b"\n__version__ = " in (package / "__init__.py").read_bytes()
    )
