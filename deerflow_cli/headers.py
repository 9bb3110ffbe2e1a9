"""The credentials for another server. No error here quotes one."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import typer

from deerflow.errors import ConfigError

API_KEY_VARIABLE = "DEERFLOW_SOURCE_API_KEY"

_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*:\s*([!-~][ -~]*?)\s*", re.ASCII)


def headers_of(given: Iterable[str]) -> dict[str, str]:
    """Read `NAME: VALUE`, or `@FILE` with one on each line, as curl does."""
    headers = {}
    for each in given:
        for line in _lines_of(Path(each[1:]).expanduser()) if each.startswith("@") else [each]:
            if not (found := _HEADER.fullmatch(line)):
                raise typer.BadParameter(
                    "expected 'NAME: VALUE' in ASCII, or @FILE with one on each line",
                    param_hint="--header",
                )
            headers[found[1].lower()] = found[2]
    return headers


def api_key_header() -> dict[str, str]:
    if not (key := os.environ.get(API_KEY_VARIABLE, "").strip()):
        return {}
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{API_KEY_VARIABLE} must be ASCII, with no white space")
    return {"x-api-key": key}


def _lines_of(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise typer.BadParameter(f"{file}: {error.strerror}", param_hint="--header") from None
    return [line for line in lines if line.strip()]
