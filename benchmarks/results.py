"""The raw figures of a run, as they are kept in JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

FLOOR, BARE = "floor", "bare"
OURS, OURS_DELTA, OURS_POSTGRES = "deerflow", "deerflow-delta", "deerflow-postgres"
PEERS = {"langgraph-dev": "langgraph dev", "aegra": "Aegra"}
#: Our server in each mode: the mode's name, and the chat that shows it.
MODES = {OURS: ("full", "chat"), OURS_DELTA: ("delta", "chat_delta")}


@dataclass
class Results:
    settings: dict[str, Any]
    machine: str
    seconds: float = 0
    #: By `scenario/server` or `scenario/server/variant`.
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1, sort_keys=True) + "\n")

    def get(self, key: str, figure: str) -> float | None:
        """Return None for what was not measured."""
        figures = self.figures.get(key, {})
        if figure == "times_text" and "stored_bytes" in figures:
            return figures["stored_bytes"] / figures["text_bytes"]
        return figures.get(figure)
