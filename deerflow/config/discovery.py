"""Telling a `config.yaml` of this server's from one that belongs to the project."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from deerflow.config.app_config import setting_keys
from deerflow.config.files import COMMENT_KEYS, dotted, read_bytes

_SETTINGS = frozenset(setting_keys())
_SECTIONS = frozenset(key[:length] for key in _SETTINGS for length in range(len(key)))

#: Settings that many programs have, so that they say nothing about whose file it is.
_COMMON = frozenset(
    {
        "project",
        "server.host",
        "server.port",
        "server.allowed_hosts",
        "database.url",
        "encryption.key",
        "encryption.key_file",
        "model.name",
        "model.base_url",
        "model.api_key",
        "model.retry.max_retries",
        "model.retry.jitter",
        "log.format",
        "log.level",
        "telemetry.otlp_endpoint",
    }
)
_OTHER_DATABASE = re.compile("(mysql|mariadb|mongodb|mssql|oracle|redis)[+:]")
_FIRST_WORD = re.compile(r"^[ \t]*([^\s:#`-][^\s:]*)", re.MULTILINE)


@dataclass(slots=True)
class Survey:
    """The keys of a file, by whose they may be."""

    #: Settings that only this server has, and misspelt ones.
    specific: list[str] = field(default_factory=list)
    #: Settings that other programs have too.
    common: list[str] = field(default_factory=list)
    #: A description of each thing that no file of this server's has.
    foreign: list[str] = field(default_factory=list)
    #: Whether any key has, or nearly has, the name of one of ours.
    is_similar: bool = False

    @property
    def is_ours(self) -> bool:
        return len(self.foreign) <= len(self.specific)

    @property
    def settings(self) -> list[str]:
        return [*self.specific, *self.common]


class _Tagged:
    """A value with a tag of another program's, such as `!ENV`."""


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor(None, lambda *_: _Tagged())


def survey(path: Path) -> Survey:
    content = read_bytes(path)
    try:
        documents = [each for each in yaml.load_all(content, _Loader) if each is not None]
    except (yaml.YAMLError, ValueError, RecursionError):
        return _survey_text(content.decode("utf-8-sig", "replace"))
    found = Survey(foreign=["several documents"] if documents[1:] else [])
    for document in documents:
        if isinstance(document, dict):
            _survey_section(found, document, (), path.parent)
        else:
            found.foreign.append("a list" if isinstance(document, list) else "no keys")
    return found


def _meant(name: str, names: set[str]) -> str | None:
    """Return the one of `names` that `name` is, or is a typo of. A plural is another word."""
    if name in names:
        return name
    for known in sorted(names):
        is_close = difflib.SequenceMatcher(None, name.lower(), known).ratio() >= 0.75
        if (is_close or sorted(name) == sorted(known)) and name != f"{known}s":
            return known
    return None


def _survey_section(
    found: Survey, section: dict[Any, Any], place: tuple[str, ...], folder: Path
) -> None:
    names = set(_names_in(place))
    keys = {str(key): value for key, value in section.items()}
    meant = {key: _meant(key, names) for key in keys if not key.startswith(COMMENT_KEYS)}
    unknown = [written for written, name in meant.items() if name is None]
    if not place or 2 * len(unknown) >= len(meant):  # else the section is ours, with a stray key
        for written in unknown:
            near = difflib.get_close_matches(written, names, 1)
            hint = f" (did you mean {dotted((*place, *near))}?)" if near else ""
            found.foreign.append(f"the key {dotted((*place, written))}{hint}")
    for written, name in meant.items():
        if name is None:
            continue
        key, label, value = (*place, name), dotted((*place, written)), keys[written]
        found.is_similar = True
        if isinstance(value, _Tagged):
            found.foreign.append(f"a custom tag at {label}")
        elif key == ("log", "format") and re.search(r"[%{]", str(value)):
            found.foreign.append(f"a format string at {label}")
        elif key == ("database", "url") and _OTHER_DATABASE.match(str(value)):
            found.foreign.append(f"another kind of database at {label}")
        elif key in _SETTINGS and isinstance(value, dict):
            found.foreign.append(f"keys under {label}")
        elif key in _SETTINGS:
            is_common = name == written and label in _COMMON
            if key == ("project",) and _names_a_manifest(value, folder):
                is_common = False
            (found.common if is_common else found.specific).append(label)
        elif isinstance(value, dict):
            before = len(found.settings)
            _survey_section(found, value, key, folder)
            if name != written and len(found.settings) > before:
                found.specific.append(label)
        elif name != written or _has_another_meaning(value, key):
            found.foreign.append(f"the key {label} with no settings under it")


def _names_in(section: tuple[str, ...]) -> Iterator[str]:
    return (key[-1] for key in _SETTINGS | _SECTIONS if key and key[:-1] == section)


def _names_a_manifest(value: Any, folder: Path) -> bool:
    if not isinstance(value, str):
        return False
    return value.endswith(".json") or os.path.isfile(folder / value / "langgraph.json")


def _has_another_meaning(value: Any, section: tuple[str, ...]) -> bool:
    """`model: small` has. `server: 8000`, and `port:8000` under `server`, are mistakes."""
    if isinstance(value, str):
        return re.split(r"[\s:=]", value)[0] not in _names_in(section)
    return isinstance(value, list | bool)


def _survey_text(text: str) -> Survey:
    """What is not valid YAML is judged by the word that each line starts with."""
    found = Survey()
    names = {name for key in _SETTINGS for name in key}
    specific = {key[-1] for key in _SETTINGS if dotted(key) not in _COMMON}
    words = _FIRST_WORD.findall(text)
    for word in words:
        if word in specific and "_" in word:
            found.specific.append(word)
        if word.isidentifier() and _meant(word, names):
            found.is_similar = True
        else:
            found.foreign.append("text that is not valid YAML")
    if not words:
        found.foreign.append("text that is not valid YAML")
    return found
