"""Reading a config file, with errors that name the file, the key and the cause."""

import difflib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from deerflow.errors import ConfigError

M = TypeVar("M", bound=BaseModel)
Key = tuple[int | str, ...]

#: JSON has no comments, so people write them under keys that start like this.
COMMENT_KEYS = ("//", "#", "_comment", "$comment")


def _names_a_variable(path: str) -> str:
    module, _, name = path.strip().rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError(f"expected ./file.py:name or package.module:name, not {path!r}")
    return path.strip()


#: `./file.py:name` or `package.module:name`.
ImportPath = Annotated[str, AfterValidator(_names_a_variable)]


def split_import_path(path: str) -> tuple[str, str]:
    """Return the file or module that an `ImportPath` names, and the variable."""
    location, _, name = path.replace("\\", "/").rpartition(":")
    return location, name


def is_file_location(location: str) -> bool:
    return location.endswith(".py") or "/" in location


class Section(BaseModel):
    """A mapping in a config file. It keeps unknown keys, so that they can be reported."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, use_attribute_docstrings=True)

    #: Keys of LangChain's server that have no effect here, each with the reason.
    unsupported: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {str(key): value for key, value in data.items() if value is not None}
        return data


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would silently replace the whole section before it."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key in _repeated(str(key.value) for key, _ in node.value):
            raise ValueError(f"the key {key} is given twice")
        return super().construct_mapping(node, deep)


def _repeated(keys: Iterable[str]) -> list[str]:
    counts = Counter(key for key in keys if not key.startswith(COMMENT_KEYS))
    return [key for key, count in counts.items() if count > 1]


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return _mapping(path, yaml.load(read_bytes(path), _Loader) or {})
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid YAML: {error}") from None


def read_json(path: Path, on_repeat: Callable[[str], object] = lambda _: None) -> dict[str, Any]:
    """The last value of a repeated key counts."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key in _repeated(key for key, _ in pairs):
            on_repeat(key)
        return dict(pairs)

    try:
        return _mapping(path, json.loads(read_bytes(path), object_pairs_hook=mapping))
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
        if key.startswith(COMMENT_KEYS):
            continue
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


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _mapping(path: Path, document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected keys and values, not a {type(document).__name__}")
    return document
