"""The key `webhooks` of `langgraph.json`."""

from deerflow.config.files import Section


class WebhooksConfig(Section):
    pass
