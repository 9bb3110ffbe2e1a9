"""The key `checkpointer` of `langgraph.json`."""

from deerflow.config.files import Section


class CheckpointerConfig(Section):
    pass
