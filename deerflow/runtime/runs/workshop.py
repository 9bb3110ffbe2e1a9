"""What the attempts of one runtime share."""

from dataclasses import dataclass

from langgraph.store.base import BaseStore

from deerflow.config.app_config import CheckpointMode
from deerflow.config.server import ServerConfig
from deerflow.runtime.events.log import EventLog
from deerflow.runtime.gate import Saver
from deerflow.runtime.graphs.registry import GraphRegistry
from deerflow.runtime.runs.refereeing import Referee
from deerflow.runtime.runs.store.sql import SqlRunStore


@dataclass(frozen=True, slots=True)
class Workshop:
    """What every attempt works with."""

    runs: SqlRunStore
    log: EventLog
    graphs: GraphRegistry
    checkpointer: Saver
    store: BaseStore
    mode: CheckpointMode
    settings: ServerConfig
    referee: type[Referee] = Referee
