"""Runs of the project `misbehaving`."""

from collections import Counter

import pytest

from support.servers import eventually


class Nodes:
    """Starts runs, counts their visits, and lets go of those that wait or block."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        (folder / "visits").touch()

    @property
    def order(self):
        return (self._folder / "visits").read_text().splitlines()

    @property
    def visits(self):
        return Counter(self.order)

    def reached(self, name, times=1):
        eventually(lambda: self.visits[name] >= times)

    def open(self):
        (self._folder / "open").touch()

    def body(self, do, graph="steps"):
        return {"assistant_id": graph, "input": {"do": do, "folder": str(self._folder)}}

    def start(self, sdk, do, graph="steps"):
        thread = sdk.threads.create()["thread_id"]
        return thread, sdk.runs.create(thread, **self.body(do, graph))["run_id"]

    def result(self, sdk, do, graph="steps"):
        return sdk.runs.join(*self.start(sdk, do, graph))


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path / "nodes")
    yield nodes
    nodes.open()


def status(sdk, run):
    return sdk.runs.get(*run)["status"]


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))
