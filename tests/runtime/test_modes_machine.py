"""Random histories over HTTP: each graph in each mode reads as the plain graph does in memory.

MODES_SEQUENCES sets how many sequences are played, MODES_STEPS how long they are, MODES_SEED which.
"""

import asyncio
import os
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME
from langgraph.types import Command, PregelTask
from support.in_process import Aliases, Gateway, without_logs
from support.twin_graphs import PLANS, delta, hanging, plain, workflow

from deerflow import jsonio
from deerflow.checkpoint.records import NULL_TASK_ID
from deerflow.langgraph_private import branch_channel, task_id_at, task_path_str
from deerflow.runtime.context_secrets import ContextSecrets
from deerflow.runtime.events.payloads import state_payload

SEQUENCES = int(os.environ.get("MODES_SEQUENCES", "10"))
STEPS = int(os.environ.get("MODES_STEPS", "10"))
SEED = int(os.environ.get("MODES_SEED", "1"))

plans = st.sampled_from(["ask", "fan", "nested", "hidden"]) | st.sampled_from([*PLANS])
nodes = st.sampled_from([None, "begin", "ask", "reply"])
durabilities = st.sampled_from(["async", "sync", "exit"])
#: A checkpoint by its place in the history. None is the latest, and is not named in the request.
places = st.none() | st.integers(0, 30)
additions = st.sampled_from(
    [
        {"log": ["edit"]},
        {"log": [{"role": "user", "content": "a record"}], "files": {"edit": 1}},
        {"messages": [{"role": "user", "content": "edit"}]},
        {"messages": [{"role": "user", "content": "again", "id": "fixed"}]},
    ]
)
#: Not for commands: after two on one checkpoint, LangGraph itself cannot read the history.
overwrites = st.sampled_from(
    [{"log": {"__overwrite__": ["overwritten"]}}, {"messages": {"__overwrite__": []}}]
)


def view(state):
    """All of a state, but for its time and for what only a server adds."""
    if state is None:
        return None
    return {
        "id": state["checkpoint_id"],
        "parent": state["parent_checkpoint_id"],
        "metadata": [(state["metadata"] or {}).get(key) for key in ("source", "step", "parents")],
        "mode": [key for key in state["metadata"] or () if "delta" in key or "mode" in key],
        "tasks": [
            task | {"state": view(task["state"]), "checkpoint": None} for task in state["tasks"]
        ],
        **{key: state[key] for key in ("values", "next", "interrupts")},
    }


class Reference:
    """The plain graph on LangGraph's own saver."""

    name = "reference"

    def __init__(self, graph):
        self.saver = InMemorySaver()
        self.graph = graph.copy({"checkpointer": self.saver})
        #: By checkpoint, the writes of the commands that came before its first answer.
        self.given_before_answer = {}
        self.aliases = Aliases()

    def config(self, checkpoint_id=None, **more):
        at = {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
        return {"configurable": {"thread_id": "t", "checkpoint_ns": "", **at, **more}}

    async def run(self, at, word, durability, input=None, command=None):
        if command and "resume" in command:
            at = await self.prepare_answer(at)
        with suppress(Exception):
            given = Command(**command) if command else input
            await self.graph.ainvoke(given, self.config(at, word=word), durability=durability)
            return True
        return False

    async def prepare_answer(self, at):
        """At an older checkpoint, LangGraph would replay the first answer. So answer a copy."""
        latest = await self.saver.aget_tuple(self.config())
        old = await self.saver.aget_tuple(self.config(at))
        given = [w[1:] for w in old.pending_writes if w[0] == NULL_TASK_ID and w[1] != RESUME]
        given = self.given_before_answer.setdefault(old.checkpoint["id"], given)
        if old.config == latest.config:
            return at
        metadata = old.metadata | {"source": "fork", "step": old.metadata["step"] + 1}
        copy = old.checkpoint | {"id": str(uuid6())}
        fork = await self.saver.aput(old.config, copy, metadata, {})
        await self.saver.aput_writes(fork, given, NULL_TASK_ID)
        self.given_before_answer[copy["id"]] = given
        ids = {task.path: task.id for task in await self.tasks_at(fork)}
        for task in await self.tasks_at(old.config):
            own = [write[1:] for write in old.pending_writes if write[0] == task.id]
            if asked := [write for write in own if write[0] == INTERRUPT]:
                await self.copy_subgraph(*(f"{task.name}:{at}" for at in (task.id, ids[task.path])))
            path = task_path_str(task.path)
            await self.saver.aput_writes(fork, asked or own, ids[task.path], path)
        return None

    async def tasks_at(self, config):
        """With the task that a `jump` has added, which LangGraph leaves out of a state."""
        state = await self.graph.aget_state(config)
        at, step = config["configurable"]["checkpoint_id"], state.metadata["step"]
        task_id = task_id_at("", at, step, "note", [branch_channel("note")])
        return [*state.tasks, PregelTask(task_id, "note", ("__pregel_pull", "note"))]

    async def copy_subgraph(self, source, target):
        """Copy the checkpoint at which it has asked, with that question still open."""
        for saved in [*self.saver.list(self.config(checkpoint_ns=source))]:
            if any(write[1] == INTERRUPT for write in saved.pending_writes):
                config, checkpoint = self.config(checkpoint_ns=target), saved.checkpoint
                versions = checkpoint["channel_versions"]
                copy = await self.saver.aput(config, checkpoint, saved.metadata, versions)
                return await self.saver.aput_writes(copy, [(INTERRUPT, ())], "asker")
        return None

    async def update(self, at, values, as_node):
        with suppress(Exception):
            return bool(await self.graph.aupdate_state(self.config(at), values, as_node))
        return False

    async def prune(self):
        for checkpoints in self.saver.storage["t"].values():
            for checkpoint_id in sorted(checkpoints)[:-1]:
                del checkpoints[checkpoint_id]

    async def state(self):
        return self._view(await self.graph.aget_state(self.config(), subgraphs=True))

    async def history(self):
        return [self._view(state) async for state in self.graph.aget_state_history(self.config())]

    def _view(self, state):
        return view(jsonio.loads(jsonio.dumps(state_payload(state, ContextSecrets()))))


class Served:
    """A thread of one graph on one server."""

    def __init__(self, gateway, graph_id, thread_id):
        self.gateway, self.graph_id, self.thread_id = gateway, graph_id, thread_id
        self.aliases = Aliases()

    @property
    def name(self):
        return f"{self.graph_id} graph in {self.gateway.mode} mode"

    async def call(self, path, body=None):
        return await self.gateway.json(f"/threads/{self.thread_id}{path}", body)

    async def attempt(self, path, body):
        response = await self.gateway.send(f"/threads/{self.thread_id}{path}", body)
        assert response.status_code in (200, 400, 422), response.text
        return response.is_success and "__error__" not in (response.json() or {})

    def request(self, at, durability, given, **configurable):
        options = {"checkpoint_id": at, "durability": durability, **given}
        return {"assistant_id": self.graph_id, "config": {"configurable": configurable}, **options}

    async def run(self, at, word, durability, **given):
        return await self.attempt("/runs/wait", self.request(at, durability, given, word=word))

    async def roll_back(self, at, word, durability, **given):
        """Return whether the run came to its last node. One that ends before that stays."""
        hanging[self.thread_id] = reached = asyncio.Event()
        request = self.request(at, durability, given, word=word, hang=self.thread_id)
        ended = asyncio.create_task(self.attempt("/runs/wait", request))
        ended.add_done_callback(lambda _: reached.set())
        await reached.wait()
        if rolls_back := not ended.done():
            which = {"thread_id": self.thread_id, "status": "all"}
            await self.gateway.json("/runs/cancel?action=rollback", which)
        await ended
        del hanging[self.thread_id]
        return rolls_back

    async def update(self, at, values, as_node):
        body = {"checkpoint_id": at, "values": values, "as_node": as_node}
        return await self.attempt("/state", body)

    async def prune(self):
        body = {"thread_ids": [self.thread_id], "strategy": "keep_latest"}
        await self.gateway.json("/threads/prune", body)

    async def copy(self):
        """Go on with a copy, which must not need its source."""
        source, self.thread_id = self.thread_id, (await self.call("/copy", {}))["thread_id"]
        await self.gateway.json("/threads/prune", {"thread_ids": [source]})

    async def convert(self, mode):
        await self.gateway.json(f"/api/threads/{self.thread_id}/convert", {"to": mode})

    async def state(self):
        return view(await self.call("/state?subgraphs=true"))

    async def history(self):
        return [view(state) for state in await self.call("/history", {"limit": 1000})]


class Threads(RuleBasedStateMachine):
    def __init__(self, runner, gateways, graph, played):
        super().__init__()
        self.wait, self.gateways, self.played = runner.run, gateways, played
        self.reference = Reference(graph)
        self.served = [
            Served(gateway, graph_id, self.wait(gateway.new_thread(graph_id)))
            for gateway in gateways
            for graph_id in gateway.graphs
        ]
        self.runs = 0
        self.history = {}
        self.latest = {"values": {}, "id": None, "interrupts": []}

    def agree(self, act):
        """Act on each thread, and return what the reference saw."""
        expected, *others = self.at_once(act, [self.reference, *self.served])
        aliased = self.reference.aliases(expected)
        for thread, seen in zip(self.served, others, strict=True):
            assert thread.aliases(seen) == aliased, thread.name
        return expected

    def at_once(self, act, threads=None):
        async def everywhere():
            return await asyncio.gather(*map(act, threads or self.served))

        return self.wait(everywhere())

    def step(self, name, act=None):
        self.played[name] += 1
        if act:
            self.agree(act)
        self.latest = self.agree(lambda thread: thread.state())

    def look_back(self):
        """Compare the whole histories, and return the reference's."""

        async def read(thread):
            self.history[thread] = await thread.history()
            return self.history[thread]

        return self.agree(read)

    def checkpoint(self, place, wanted=lambda state: True):
        """Return, for each thread, the id of the same checkpoint."""
        if place is None:
            return {}
        fitting = [index for index, state in enumerate(self.look_back()) if wanted(state)]
        if not fitting:
            return {}
        index = fitting[place % len(fitting)]
        return {thread: states[index]["id"] for thread, states in self.history.items()}

    def word(self):
        self.runs += 1
        return f"w{self.runs}"

    def run(self, name, at, durability, **given):
        word = self.word()
        name += " at a named checkpoint" if at else ""
        self.step(name, lambda thread: thread.run(at.get(thread), word, durability, **given))

    @initialize(plan=plans | st.none(), durability=durabilities, answers=st.booleans())
    def first_turn(self, plan, durability, answers):
        if plan:
            self.turn(plan, None, durability, answers)

    @rule(plan=plans, place=places, durability=durabilities, answers=st.booleans())
    def turn(self, plan, place, durability, answers):
        self.run("turn", self.checkpoint(place), durability, input=prompt(plan))
        if answers and self.latest["interrupts"]:
            self.resume(None, durability)

    @precondition(lambda self: self.latest["id"])
    @rule(place=places, durability=durabilities)
    def replay(self, place, durability):
        self.run("replay", self.checkpoint(place), durability)

    @precondition(lambda self: self.latest["interrupts"])
    @rule(update=st.none() | additions, durability=durabilities)
    def resume(self, update, durability):
        self.run("resume", {}, durability, command={"resume": self.word(), "update": update})

    @precondition(lambda self: self.latest["id"])
    @rule(place=st.integers(0, 30), update=st.none() | additions, durability=durabilities)
    def resume_late(self, place, update, durability):
        at = self.checkpoint(place, lambda state: state["interrupts"])
        self.run("resume", at, durability, command={"resume": self.word(), "update": update})

    @rule(update=additions, place=places, durability=durabilities)
    def jump(self, update, place, durability):
        command = {"update": update, "goto": "note"}
        self.run("jump", self.checkpoint(place), durability, command=command)

    @rule(values=additions | overwrites, place=places, node=nodes)
    def update(self, values, place, node):
        at = self.checkpoint(place)
        self.step("update", lambda thread: thread.update(at.get(thread), values, node))

    @precondition(lambda self: self.latest["id"])
    @rule(place=places, node=st.sampled_from(["__copy__", "__end__"]))
    def copy_or_end_checkpoint(self, place, node):
        at = self.checkpoint(place)
        self.step(node, lambda thread: thread.update(at.get(thread), None, node))

    @precondition(lambda self: self.latest["values"].get("messages"))
    @rule(place=st.integers(0, 30))
    def remove_message(self, place):
        """Pending writes are no part of what an update builds on, so their messages are left."""
        if not (messages := self.look_back()[0]["values"]["messages"]):
            return

        def remove(thread):
            doomed = self.history[thread][0]["values"]["messages"][place % len(messages)]
            removal = {"type": "remove", "content": "", "id": doomed["id"]}
            return thread.update(None, {"messages": [removal]}, "reply")

        self.step("remove", remove)

    @rule(plan=plans, place=places, durability=durabilities)
    def roll_back(self, plan, place, durability):
        at, word = self.checkpoint(place), self.word()
        resumes = self.latest["interrupts"] and not at
        given = {"command": {"resume": word}} if resumes else {"input": prompt(plan)}
        undone = self.at_once(lambda t: t.roll_back(at.get(t), word, durability, **given))
        assert len(set(undone)) == 1
        if not undone[0]:
            self.wait(self.reference.run(at.get(self.reference), word, durability, **given))
        self.step("rollback" if undone[0] else "turn")

    @precondition(lambda self: self.latest["id"])
    @rule(action=st.sampled_from(["change mode", "prune", "copy", "convert", "restart"]))
    def maintain(self, action):
        modes = {gateway: gateway.mode for gateway in self.gateways}
        match action:
            case "prune":
                self.agree(lambda thread: thread.prune())
            case "copy":
                self.at_once(Served.copy)
            case "convert":
                self.at_once(lambda thread: thread.convert("full"))
            case "change mode":
                modes = dict(zip(self.gateways, reversed(modes.values()), strict=True))
                self.at_once(lambda thread: thread.convert(modes[thread.gateway]))
        if action in ("restart", "change mode"):
            self.at_once(lambda gateway: gateway.restart(modes[gateway]), self.gateways)
        self.step(action)

    def teardown(self):
        self.look_back()
        self.played["sequences"] += 1
        if self.played["sequences"] % 100 == 0:
            print(self.played["sequences"], "sequences", flush=True)


def prompt(plan):
    return {"plan": plan, "messages": [{"role": "user", "content": plan}]}


@contextmanager
def machines(folder, played):
    """Yield a function that makes a machine, on new threads of the same two servers."""
    graphs = {"plain": workflow(plain), "delta": workflow(delta)}
    gateways = [Gateway(folder / mode, mode, graphs) for mode in ("full", "delta")]
    graph = workflow(plain)
    with without_logs(), asyncio.Runner() as runner, ExitStack() as stack:
        for gateway in gateways:
            runner.run(gateway.__aenter__())
            stack.callback(lambda gateway=gateway: runner.run(gateway.__aexit__()))
        yield lambda: Threads(runner, gateways, graph, played)


@pytest.mark.timeout(120 + 5 * SEQUENCES)
def test_every_graph_reads_as_the_plain_graph_does_in_memory(tmp_path):
    played = Counter()
    with machines(tmp_path, played) as machine:
        run_state_machine_as_test(
            seed(SEED)(machine),
            settings=settings(
                max_examples=SEQUENCES,
                stateful_step_count=STEPS,
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            ),
        )
    print(dict(played))
    assert played["sequences"] >= SEQUENCES


def test_one_sequence_with_every_action(tmp_path):
    """A few random sequences may leave any action out."""
    played, overwrite = Counter(), {"log": {"__overwrite__": ["overwritten"]}}
    with machines(tmp_path, played) as machine:
        threads = machine()
        threads.turn("fan", None, "async", answers=True)
        threads.resume_late(0, {"log": ["late"]}, "sync")
        threads.remove_message(0)
        threads.update(overwrite, 2, "reply")
        threads.turn("nested", 1, "exit", answers=False)
        for action in ("copy", "convert", "restart", "change mode"):
            threads.maintain(action)
        threads.roll_back("chat", None, "sync")
        threads.resume(None, "async")
        threads.replay(1, "async")
        threads.jump({"log": ["edit"]}, None, "sync")
        threads.copy_or_end_checkpoint(1, "__copy__")
        threads.turn("hidden", None, "async", answers=False)
        threads.look_back()
        threads.maintain("prune")
        threads.resume(None, "exit")
        threads.teardown()
    assert played["rollback"] == played["resume at a named checkpoint"] == 1


def test_a_command_that_began_a_thread_is_replayed_whole(tmp_path):
    with machines(tmp_path, Counter()) as machine:
        threads = machine()
        threads.jump({"log": ["first"]}, None, "sync")
        threads.replay(3, "sync")
        assert threads.look_back()[-1]["metadata"][:2] == ["input", -1]
        assert len(threads.history[threads.reference]) > 4
