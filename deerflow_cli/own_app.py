"""Our HTTP layer is `app.gateway`, and many projects have a package called `app` too."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import deerflow


@contextmanager
def own_app_package() -> Iterator[None]:
    """Within the block `app` is ours, whatever is installed. After it, the name is free again.

    What was imported goes on working, since `app.gateway` imports nothing lazily. Our `app` has
    no `__init__.py`, so that installing it overwrites nobody's, and a project's own comes first.
    """
    _define_app([str(Path(deerflow.__file__).parent.parent / "app")])
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "app"]:
            del sys.modules[name]


def prefer_projects_app() -> None:
    """If the project's `app` has no `__init__.py` either, keep Python from merging the two."""
    spec = find_spec("app")
    if spec and spec.origin is None:
        folders = spec.submodule_search_locations or ()
        if theirs := [
            path for path in folders if not Path(path).with_name("deerflow_cli").is_dir()
        ]:
            _define_app(theirs)


def _define_app(folders: list[str]) -> None:
    spec = ModuleSpec("app", None, is_package=True)
    spec.submodule_search_locations = folders
    sys.modules["app"] = module_from_spec(spec)
