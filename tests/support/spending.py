"""Runs of the project `usage`, and what they are said to have used."""

import json
import uuid

from support.fake_model import Say
from support.tenants import Tenant

PRICES = {
    "scripted": {"input": 0.1, "output": 0.2, "cached": 0.01, "cache_write": 1},
    "free-*": {"input": 0, "output": 0},
}
REPLY = Say("two words", prompt_tokens=100)


def environment(fake_model, **more):
    return fake_model.environment() | {"DEERFLOW_USAGE_PRICES": json.dumps(PRICES)} | more


def brief(usage):
    """Return the calls, the failed and the unreported ones, and the tokens in and out."""
    names = ("calls", "failed_calls", "unreported_calls", "input_tokens", "output_tokens")
    return tuple(usage[name] for name in names)


class Spender(Tenant):
    """A user with a thread, and a script of the model that only their prompts get."""

    def __init__(self, server, fake_model, *steps, name=None):
        super().__init__(server, name)
        self.mark, self.thread_id = uuid.uuid4().hex, self.thread()
        self.script = fake_model.script(*steps, otherwise=REPLY, when=self.mark)
        self.path = f"/threads/{self.thread_id}"

    def prompt(self, way="plain", more=""):
        return f"{way} {self.mark} {more}"

    def body(self, way="plain", more="", graph="caller", **options):
        given = {"messages": [{"role": "user", "content": self.prompt(way, more)}]}
        return {"assistant_id": graph, "input": given, **options}

    def start(self, *arguments, **options):
        run = self("POST", f"{self.path}/runs", self.body(*arguments, **options))
        return f"{self.path}/runs/{run['run_id']}"

    def finish(self, run):
        self.send("GET", f"{run}/join")
        return self("GET", run)

    def spend(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))["usage"]

    def on_thread(self):
        return self("GET", self.path, include="usage")["usage"]

    def total(self, **query):
        return self("GET", "/api/usage", **query)["total"]
