"""The key `store` of `langgraph.json`."""

from deerflow.config.files import Section


class StoreConfig(Section):
    pass
