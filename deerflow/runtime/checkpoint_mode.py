"""The checkpoint mode: how it is passed on, marked and recognised."""

from collections.abc import Mapping
from typing import Any, cast, get_args

from deerflow.config.app_config import CheckpointMode, get_app_config
from deerflow.langgraph_private import COUNTERS_KEY

#: In checkpoint metadata, with the value "delta".
MARKER_KEY = "deerflow_checkpoint_channel_mode"
#: In a config's `configurable`. LangGraph copies no key with two underscores to a checkpoint.
_CONFIG_KEY = "__deerflow_checkpoint_channel_mode"
_MODES = get_args(CheckpointMode)


def check_mode(mode: object) -> CheckpointMode:
    if mode not in _MODES:
        raise ValueError(f"The checkpoint mode must be 'full' or 'delta', not {mode!r}")
    return cast(CheckpointMode, mode)


def get_checkpoint_mode(config: Mapping[str, Any] | None = None) -> CheckpointMode:
    """Return the server's mode. A graph factory passes the config that it was given."""
    mode = ((config or {}).get("configurable") or {}).get(_CONFIG_KEY)
    return check_mode(mode or get_app_config().database.checkpoint_channel_mode)


def inject_checkpoint_mode(config: dict[str, Any], mode: CheckpointMode) -> None:
    """Put `mode` in `config`, for factories to read and for the checkpoints of a direct call."""
    config["configurable"] = {**config.get("configurable", {}), _CONFIG_KEY: check_mode(mode)}
    config["metadata"] = without_marker(config.get("metadata") or {})
    if mode == "delta":
        config["metadata"][MARKER_KEY] = mode


def checkpoint_metadata_uses_delta(metadata: Mapping[str, Any] | None) -> bool:
    """Whether a checkpoint has our marker or, if another program wrote it, LangGraph's counters."""
    metadata = metadata or {}
    return metadata.get(MARKER_KEY) == "delta" or bool(metadata.get(COUNTERS_KEY))


def without_marker(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metadata` without anything that tells the mode."""
    return {key: value for key, value in metadata.items() if key not in (MARKER_KEY, COUNTERS_KEY)}
