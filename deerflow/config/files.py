"""Reading a config file, with errors that name the file, the key and the cause."""

import difflib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from deerflow.errors import ConfigError

M = TypeVar("M", bound=BaseModel)
Key = tuple[int | str, ...]


def _names_a_variable(path: str) -> str:
    module, _, name = path.strip().rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError(f"expected ./file.py:name or package.module:name, not {path!r}")
    return path.strip()


#: `./file.py:name` or `package.module:name`.
ImportPath = Annotated[str, AfterValidator(_names_a_variable)]


class Section(BaseModel):
    """A mapping in a config file. It keeps unknown keys, so that they can be reported."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    #: Keys of LangChain's server that have no effect here, each with the reason.
    unsupported: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {str(key): value for key, value in data.items() if value is not None}
        return data


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return _mapping(path, yaml.safe_load(_read(path)) or {})
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _mapping(path, json.loads(_read(path)))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None


def validate(model: type[M], data: dict[str, Any], source_of: Callable[[Key], object]) -> M:
    """Build `model`. `source_of` tells where the value of a key came from."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        lines = [
            f"{source_of(item['loc'])}: {dotted(item['loc'])}: {explain(item['type'], item['msg'])}"
            for item in error.errors()
        ]
        raise ConfigError("\n".join(lines)) from None


def explain(kind: str, message: str) -> str:
    """Return one of pydantic's messages without its words about Python."""
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return "Input should be a mapping of keys to values"
    return message.removeprefix("Value error, ")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def unknown_keys(section: Section, prefix: str = "") -> Iterator[str]:
    """Describe each key that nothing reads."""
    fields = type(section).model_fields
    for key in section.model_extra or ():
        if key in section.unsupported:
            yield f"{prefix}{key} is ignored: {section.unsupported[key]}"
            continue
        similar = difflib.get_close_matches(key, fields, n=1)
        hint = f"; did you mean {prefix}{similar[0]}?" if similar else ""
        yield f"unknown key {prefix}{key} is ignored{hint}"
    for name in fields:
        value = getattr(section, name)
        inner = value.items() if isinstance(value, dict) else [("", value)]
        for key, child in inner:
            if isinstance(child, Section):
                yield from unknown_keys(child, f"{prefix}{name}." + (f"{key}." if key else ""))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _mapping(path: Path, document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected keys and values, not a {type(document).__name__}")
    return document
