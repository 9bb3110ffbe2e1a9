"""The keys of `context` and `configurable` that a project has named as credentials.

A run's options have a mask in the place of each. The values are in its `Caller`, which is erased
when the run ends. Assistants and crons keep theirs, and only their answers are masked.
"""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from deerflow.errors import InvalidInputError
from deerflow.runtime.auth.users import MASK, Caller, Secret
from deerflow.runtime.options import GraphConfig, RunOptions

Settings = dict[str, Any]
#: What becomes of a mask that stands for no stored value.
Unknown = Literal["drop", "keep", "refuse"]
#: A pattern for each key on the way to a secret.
_Path = tuple[re.Pattern[str], ...]

_PREFIX = re.compile(r"^(context|(config\.)?configurable)\.")
_NOT_SETTINGS = GraphConfig.model_fields.keys() - {"configurable"}
#: In a longer list that has changed, an item is not looked for: that takes quadratic time.
_MAX_SEARCHED = 256
_ABSENT: Any = object()


class ContextSecrets:
    """Without names it is false, and each method returns what it was given."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        paths: set[_Path] = set()
        for name in (_PREFIX.sub("", each) for each in names):
            paths.add(tuple(map(_pattern, name.split("."))))
            paths.add((_pattern(name),))  # a key may have dots of its own
        self._paths = frozenset(paths)

    def __bool__(self) -> bool:
        return bool(self._paths)

    def masked(self, settings: Any) -> Any:
        """Mask the secrets in a `context`, a `configurable` or a checkpoint's metadata."""
        return self._replaced(settings, self._paths) if self else settings

    def masked_fields(self, fields: Any) -> Any:
        """Mask the `context` and the `config` of a request, an answer, or a list of them."""
        if self and isinstance(fields, list):
            return [*map(self.masked_fields, fields)]
        if not (self and isinstance(fields, dict)):
            return fields
        fields = dict(fields)
        if "context" in fields:
            fields["context"] = self.masked(fields["context"])
        if isinstance(config := fields.get("config"), dict):
            settings = {key: value for key, value in config.items() if key not in _NOT_SETTINGS}
            fields["config"] = config | self.masked(settings)
        return fields

    def set_aside(
        self, options: RunOptions, caller: Caller | None
    ) -> tuple[RunOptions, Caller | None]:
        """Move a run's secrets from its options, which are kept, to its caller, which is not."""
        if not self:
            return options, caller
        given = {"context": options.context, "configurable": options.config.configurable}
        shown = {name: self.masked(settings) for name, settings in given.items()}
        secrets = {
            name: {key: value for key, value in settings.items() if value != shown[name][key]}
            for name, settings in given.items()
        }
        if not any(secrets.values()):
            return options, caller
        config = options.config.model_copy(update={"configurable": shown["configurable"]})
        options = options.model_copy(update={"config": config, "context": shown["context"]})
        return options, (caller or Caller()) | Caller(secrets=secrets)

    def for_run(self, options: RunOptions, assistant: Settings) -> RunOptions:
        """Resolve the masks that a client has sent back, as `inherited` does."""
        if not self:
            return options
        config = options.config.plain()
        if not _has_mask([options.context, config.get("configurable")]):
            return options
        config["configurable"] = self.inherited(config.get("configurable", {}), assistant)
        context = self.inherited(options.context, assistant)
        return options.model_copy(update={"config": GraphConfig(**config), "context": context})

    def inherited(self, settings: Settings, assistant: Settings) -> Settings:
        """Put the assistant's secret in the place of each mask, or else leave its key out.

        A value whose other parts differ from the assistant's gets none. Otherwise whoever may run
        an assistant could have its token sent to a URL of their own.
        """
        usable = {
            key: assistant[key]
            for key, shown in self.masked(settings).items()
            if key in assistant
            and (() in self._after(key, self._paths) or _fits(shown, assistant[key]))
        }
        resolved: Settings = _restored(settings, usable, "drop", "")
        return resolved

    def has_masks(self, settings: Any) -> bool:
        return bool(self) and _has_mask(settings)

    def patched(
        self, changes: Mapping[str, Any], stored: Settings, unknown: Unknown = "refuse"
    ) -> dict[str, Any]:
        """Let each mask in an assistant's or a cron's new settings stand for its stored value."""
        changes = dict(changes)
        if self and changes.get("context"):
            changes["context"] = _restored(changes["context"], stored, unknown, "context")
        if self and (given := (changes.get("config") or {}).get("configurable")):
            restored = _restored(given, stored, unknown, "config.configurable")
            changes["config"] = changes["config"] | {"configurable": restored}
        return changes

    def refuse_masks(self, fields: Mapping[str, Any]) -> None:
        """For what is new, and so has no stored value that a mask could stand for."""
        self.patched(fields, {})

    def _after(self, key: str, paths: frozenset[_Path]) -> frozenset[_Path]:
        """Return what is left of the paths below `key`. A name may start at any depth."""
        key = _folded(key)
        rests = [path[1:] for path in paths if path[0].match(key)]
        return self._paths.union(rests) if rests else self._paths

    def _replaced(self, value: Any, paths: frozenset[_Path]) -> Any:
        if () in paths:
            return _hidden(value)
        if isinstance(value, dict):
            return {
                key: self._replaced(each, self._after(str(key), paths))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self._replaced(each, paths) for each in value]
        return value


def real_context(options: RunOptions, caller: Caller | None) -> Settings:
    """Return a live run's `context`, with the secrets that were set aside."""
    return _with_secrets(options.context, caller, "context")


def real_configurable(options: RunOptions, caller: Caller | None) -> Settings:
    settings = options.config.configurable
    if options.config.model_extra:
        settings = options.config.model_extra | settings
    return _with_secrets(settings, caller, "configurable")


def metadata_masks(options: RunOptions, caller: Caller | None) -> Settings:
    """LangGraph copies `configurable` into traces, except for the keys that `metadata` has."""
    if not (caller and "secrets" in caller):
        return {}
    shown = options.config.configurable
    return {key: MASK for key in caller["secrets"]["configurable"] if shown[key] == MASK}


def _with_secrets(shown: Settings, caller: Caller | None, name: str) -> Settings:
    if not (caller and "secrets" in caller):
        return shown
    return shown | {k: _unprintable(v, shown[k]) for k, v in caller["secrets"][name].items()}


def _unprintable(value: Any, shown: Any) -> Any:
    """Keep the secret strings out of logs, and out of the errors of a context's schema."""
    is_secret = shown == MASK
    if isinstance(value, dict):
        return {k: _unprintable(v, MASK if is_secret else shown[k]) for k, v in value.items()}
    if isinstance(value, list):
        return [_unprintable(v, MASK if is_secret else shown[i]) for i, v in enumerate(value)]
    return Secret(value) if is_secret and isinstance(value, str) else value


def _folded(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(_folded(name)))


def _hidden(value: Any) -> Any:
    """An object keeps its keys, so that a client can replace one of its values."""
    if isinstance(value, dict):
        return {key: _hidden(each) for key, each in value.items()}
    return value if value in (None, "", []) else MASK


def _has_mask(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_mask, value.values() if isinstance(value, dict) else value))
    return bool(value == MASK)


def _fits(given: Any, stored: Any) -> bool:
    """Whether the two are equal wherever `given` has no mask."""
    if isinstance(given, dict) and isinstance(stored, dict):
        return given.keys() == stored.keys() and all(_fits(v, stored[k]) for k, v in given.items())
    if isinstance(given, list) and isinstance(stored, list):
        return len(given) == len(stored) and all(map(_fits, given, stored))
    return bool(given in (MASK, stored))


def _restored(given: Any, stored: Any, unknown: Unknown, place: str) -> Any:
    if not _has_mask(given):
        return given
    if isinstance(given, dict):
        known = stored if isinstance(stored, dict) else {}
        fields = {
            key: _restored(each, known.get(key, _ABSENT), unknown, f"{place}.{key}")
            for key, each in given.items()
        }
        return {key: each for key, each in fields.items() if each is not _ABSENT}
    if isinstance(given, list):
        pairs = enumerate(zip(given, _counterparts(given, stored), strict=True))
        items = [_restored(each, old, unknown, f"{place}[{i}]") for i, (each, old) in pairs]
        return [each for each in items if each is not _ABSENT]
    if stored is not _ABSENT or unknown == "drop":
        return stored
    if unknown == "refuse":
        raise InvalidInputError(f"{place}: {MASK} stands for no stored value. Send the real one.")
    return given


def _counterparts(given: list[Any], stored: Any) -> list[Any]:
    """Return the stored item for each given one. In a changed list, positions say nothing."""
    if not isinstance(stored, list):
        return [_ABSENT] * len(given)
    if _fits(given, stored):
        return stored
    candidates = stored if max(len(given), len(stored)) <= _MAX_SEARCHED else []
    found = ([old for old in candidates if _fits(each, old)] for each in given)
    return [fitting[0] if len(fitting) == 1 else _ABSENT for fitting in found]
