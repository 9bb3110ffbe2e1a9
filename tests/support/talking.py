"""Small words for tests that talk to the project `core`."""

import pytest
from langgraph_sdk.errors import APIStatusError

from support.servers import eventually

#: Each mode and each database once.
SETUPS = [("full", "sqlite"), ("delta", "postgres")]
#: Every pair, for what depends on both.
ALL_SETUPS = [*SETUPS, ("delta", "sqlite"), ("full", "postgres")]


def server_fixture(setups=SETUPS):
    @pytest.fixture(params=setups, ids="-".join)
    def server(request, shared_server):
        return shared_server("core", *request.param)

    return server


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def texts(values):
    return [message["content"] for message in values.get("messages", [])]


def transcript(sdk, thread):
    return texts(sdk.threads.get_state(thread)["values"])


def new_thread(sdk, *prompts, graph="chat", **options):
    """Return the id of a new thread that has had these turns."""
    thread = sdk.threads.create(**options)["thread_id"]
    for prompt in prompts:
        sdk.runs.wait(thread, graph, input=user(prompt))
    return thread


def refusal(call, *arguments, **options):
    """Return the status and the detail with which a call of the SDK fails."""
    with pytest.raises(APIStatusError) as caught:
        call(*arguments, **options)
    return caught.value.response.status_code, caught.value.response.json()["detail"]


class Latch:
    """Holds a run in its node `pause`, if the run is given `context`."""

    def __init__(self, folder):
        self._folder = folder
        self.context = {"latch": str(folder)}

    @property
    def visits(self):
        file = self._folder / "entered"
        return len(file.read_text()) if file.exists() else 0

    def reached(self, times=1):
        eventually(lambda: self.visits >= times)

    def open(self):
        (self._folder / "open").touch()

    def hold(self, sdk, thread, text="held", **options):
        """Start a run of `steps`, and return its id once it stands at the latch."""
        visits = self.visits
        run = sdk.runs.create(thread, "steps", input=user(text), context=self.context, **options)
        self.reached(visits + 1)
        return run["run_id"]


@pytest.fixture
def latch(tmp_path):
    latch = Latch(tmp_path)
    yield latch
    latch.open()
