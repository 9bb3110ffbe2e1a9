"""The keys `ui` and `ui_config` of `langgraph.json`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from deerflow.config.files import COMMENT_KEYS, Section


def _namespace(name: str) -> str:
    if "/" in name or not name.strip(".") or not name.isprintable():
        raise ValueError(f"expected a name that can be one part of a URL's path, not {name!r}")
    return name


def _entry_point(path: str) -> str:
    if not path.strip() or not path.strip().isprintable():
        raise ValueError(f"expected a file such as ./ui.tsx, not {path!r}")
    return path.strip().replace("\\", "/")


def _without_comments(entries: Any) -> Any:
    if not isinstance(entries, dict):
        return entries
    return {name: path for name, path in entries.items() if not name.startswith(COMMENT_KEYS)}


#: For each namespace, the module whose default export has its components.
EntryPoints = Annotated[
    dict[Annotated[str, AfterValidator(_namespace)], Annotated[str, AfterValidator(_entry_point)]],
    BeforeValidator(_without_comments),
]


class UiConfig(Section):
    shared: list[str] = []
    """The packages that the page provides, and that are left out of the bundle."""
