"""The `extract` of a search for threads: paths such as `values.messages[-1].content`."""

import re
from collections.abc import Collection
from typing import Any, Literal

from deerflow import jsonio
from deerflow.persistence.thread_meta.base import ROOT_KEY, ThreadRecord

Steps = list[str | int]

_PATH = re.compile(r"(values|metadata|config|interrupts)(\.[^.\[\]]+|\[-?\d{1,9}\])*")
_PATH_STEP = re.compile(r"\.?([^.\[\]]+)|\[(-?\d+)\]")


def check_path(path: str) -> None:
    if not _PATH.fullmatch(path):
        raise ValueError(
            f"{path!r} must be like values.messages[-1].content, "
            "and start with values, metadata, config or interrupts"
        )


def steps_of(path: str) -> Steps:
    return [key or int(index) for key, index in _PATH_STEP.findall(path)]


def value_keys(
    select: Collection[str] | None, paths: Collection[Steps]
) -> Collection[str] | Literal["all"]:
    """Return the values that must be loaded for these fields and paths."""
    inner = [path[1:2] for path in paths if path[0] == "values"]
    if not select or "values" in select or [] in inner:
        return "all"
    return {key if isinstance(key, str) else ROOT_KEY for (key,) in inner}


def extract(record: ThreadRecord, path: Steps) -> Any:
    value: Any = {**record, **record.get("settings", {})}.get(str(path[0]))
    if path[0] == "values" and value:
        keys = value.keys() & {ROOT_KEY, path[1]} if path[1:] else value
        value = {key: jsonio.loads(value[key]) for key in keys}
        value = value.get(ROOT_KEY, value)
    for step in path[1:]:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return None
    return value
