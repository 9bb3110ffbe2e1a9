"""What the layer of conversations may do about an attempt."""

from collections.abc import Mapping
from typing import Any

from deerflow.persistence.journal import Journal
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.events.translation import Translator
from deerflow.runtime.model import Ending, Run


class RunHooks:
    """One is made for each attempt. This one lets every run end as its graph has left it."""

    def __init__(self, run: Run, journal: Journal) -> None:
        self.run = run
        self.journal = journal

    def on_start(self, graph: Graph, translator: Translator) -> None:
        """Called before the graph streams."""

    def on_event(self, data: Mapping[str, Any]) -> None:
        """Called, on any thread, with the data of each event that the graph emits."""

    async def on_stop(self, ending: Ending, accessor: CheckpointStateAccessor) -> None:
        """Called once the graph has stopped. It may still write to the state."""

    async def before_commit(self, ending: Ending, accessor: CheckpointStateAccessor) -> None:
        """Called when `ending` has its summary, and is about to be stored. It may change it."""
