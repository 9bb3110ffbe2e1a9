"""Importing what `langgraph.json` names."""

import importlib
import importlib.util
import inspect
import re
import sys
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from deerflow.config.files import is_file_location, split_import_path
from deerflow.config.project import Project

T = TypeVar("T")

_MANAGERS = (AbstractAsyncContextManager, AbstractContextManager)


def add_import_paths(project: Project) -> None:
    paths = [str(path) for path in project.import_paths()]
    sys.path[:] = [*paths, *(path for path in sys.path if path not in paths)]
    importlib.invalidate_caches()
    _keep_app_apart()


def _keep_app_apart() -> None:
    """Python would merge a project's `app` that has no `__init__.py` with that of our gateway."""
    spec = None if "app" in sys.modules else importlib.util.find_spec("app")
    if spec and spec.origin is None:
        folders = spec.submodule_search_locations or ()
        if theirs := [f for f in folders if not Path(f).with_name("deerflow_gateway").is_dir()]:
            spec.submodule_search_locations = theirs
            sys.modules["app"] = importlib.util.module_from_spec(spec)


def import_object(project: Project, path: str) -> Any:
    """Return the object that `./file.py:name` or `package.module:name` names."""
    location, name = split_import_path(path)
    if not hasattr(module := import_location(project, location), name):
        raise ImportError(f"{location} has no variable {name}")
    return getattr(module, name)


def import_location(project: Project, location: str) -> ModuleType:
    """Return the module that `./file.py` or `package.module` names."""
    if location.endswith((".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")):
        raise ImportError(f"{location} is JavaScript, and this server runs only Python")
    if is_file_location(location):
        return _import_file(project, project.locate(location).resolve())
    return importlib.import_module(location)


async def open_object(project: Project, path: str, kind: type[T], stack: AsyncExitStack) -> T:
    """Return the `kind` that `path` names, or that its function or context manager gives."""
    found = import_object(project, path)
    if callable(found) and not isinstance(found, _MANAGERS):
        found = found()
    if inspect.isawaitable(found):
        found = await found
    if not isinstance(found, kind):
        if isinstance(found, AbstractAsyncContextManager):
            found = await stack.enter_async_context(found)
        elif isinstance(found, AbstractContextManager):
            found = stack.enter_context(found)
    if not isinstance(found, kind):
        raise TypeError(
            f"expected a {kind.__name__}, or a function or an async context manager that "
            f"gives one, not {type(found).__name__}"
        )
    return found


def _import_file(project: Project, file: Path) -> ModuleType:
    """Import a file under the name that the project's own `import` statements would give it.

    Then it runs once, its relative imports work, and checkpoints can find its classes again.
    """
    if file.is_dir():
        file /= "__init__.py"
    if not file.is_file():
        raise ImportError(f"{file} does not exist")
    top = file.parent
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    roots = [root for root in project.import_paths() if top.is_relative_to(root)]
    # The nearest root that leaves the file a package to import from. `src` is never a package.
    roots.sort(key=lambda root: (root == file.parent and root.name != "src", -len(root.parts)))
    module = file.parent if file.stem == "__init__" else file.with_suffix("")
    names = {root: module.relative_to(root).parts for root in [*roots, top]}
    # No `import` statement can spell `my-agent.graph`, but relative imports work under that name.
    for root in sorted(names, key=lambda root: not all(map(str.isidentifier, names[root]))):
        parts = names[root]
        if "." not in "".join(parts) and _would_import(parts[0], root):
            if str(root) not in sys.path:
                sys.path.append(str(root))
            return importlib.import_module(".".join(parts))
    return _import_by_location(project, file)


def _would_import(name: str, root: Path) -> bool:
    """Whether `import name` finds what is in `root`, and no other module of that name."""
    ours = PathFinder.find_spec(name, [str(root)])
    loaded = sys.modules.get(name)
    found = loaded.__spec__ if loaded else importlib.util.find_spec(name)
    if found is None:
        return loaded is None and ours is not None
    return ours is not None and found.origin == ours.origin


def _import_by_location(project: Project, file: Path) -> ModuleType:
    folder = project.working_folder.resolve()
    place = file.relative_to(folder) if file.is_relative_to(folder) else Path(file.name)
    name = "_project_" + re.sub(r"\W", "_", str(place.with_suffix("")))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise ImportError(f"{file} is not a Python file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
