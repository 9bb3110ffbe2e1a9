"""Moving in from Aegra and from `langgraph dev`. `make moving` runs these on the real ones."""

import json
import re
import shlex
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest
from cryptography.fernet import Fernet
from support import peers
from support.clusters import sql
from support.command_helpers import contents
from support.databases import new_postgres_database
from support.encrypting import KEY
from support.moving import left_behind, picked, run_import, texts, variant
from support.peers import prompt, shown_to, signed_in
from support.proxies import Proxy
from support.servers import PROJECTS, Server, deerflow

TIMES = "created_at", "updated_at"
#: From a server, the case `direct` loses its pending step.
STATUS = {"aegra": 0, "langgraph-dev": 1}


@pytest.fixture(scope="module")
def aegra(tmp_path_factory):
    with peers.aegra(tmp_path_factory.mktemp("aegra")) as peer:
        yield peer


@pytest.fixture(scope="module")
def langgraph_dev(tmp_path_factory):
    with peers.langgraph_dev(tmp_path_factory.mktemp("langgraph-dev")) as peer:
        yield peer


@pytest.fixture(scope="module")
def hiding(tmp_path_factory):
    with peers.hiding(tmp_path_factory.mktemp("hiding")) as peer:
        yield peer


@pytest.fixture(
    scope="module",
    params=[("aegra", "delta", "postgres"), ("langgraph_dev", "full", "encrypted")],
    ids="-".join,
)
def moved(request, tmp_path_factory):
    """A peer, the server that it was imported beside, and what Alice could read there at first."""
    name, mode, kind = request.param
    peer, folder = request.getfixturevalue(name), tmp_path_factory.mktemp("moved")
    env = {"LANGGRAPH_AES_KEY": KEY} if kind == "encrypted" else {}
    with (
        new_postgres_database() if kind == "postgres" else nullcontext() as url,
        Server("moving", folder, mode=mode, database=url, env=env) as server,
    ):
        options = {"database": server.database, "env": env, "status": STATUS[peer.name]}
        report = run_import(folder, peer.url, **options)
        yield peer, server, shown_to(server.url, "alice"), report


def outline(state):
    """Aegra's routes give a task fewer fields, and so does every server to a past one."""
    tasks = [
        (task["id"], task["name"], [(each["id"], each["value"]) for each in task["interrupts"]])
        for task in state["tasks"]
    ]
    at = [(state[name] or {}).get("checkpoint_id") for name in ("checkpoint", "parent_checkpoint")]
    return at, state["values"], state["next"], tasks


def test_the_owner_finds_the_same_threads_states_and_runs(moved):
    peer, _, shown, _ = moved
    assert shown["threads"].keys() == peer.shown["threads"].keys()
    assert "bob's" not in shown["threads"]
    for case, theirs in peer.shown["threads"].items():
        ours = shown["threads"][case]
        if (peer.name, case) == ("aegra", "typed"):  # it spells a time and bytes in its own way
            spelt = json.dumps(theirs).replace(':00Z"', ':00+00:00"').replace('"ab"', '"YWI="')
            theirs = json.loads(spelt)
        fields = "thread_id", "metadata", *TIMES
        assert picked(ours["thread"], *fields) == picked(theirs["thread"], *fields), case
        fields = "run_id", "assistant_id", "status", *TIMES
        runs = [[picked(run, *fields) for run in side["runs"]] for side in (ours, theirs)]
        assert runs[0] == runs[1], case
        if case == "empty":
            assert ours["history"] == []
            continue
        assert ours["thread"]["metadata"]["graph_id"]
        assert ours["thread"]["values"] == ours["state"]["values"], case
        history = [[*map(outline, side["history"])] for side in (ours, theirs)]
        if (peer.name, case) == ("langgraph-dev", "direct"):
            assert outline(ours["state"])[:2] == outline(theirs["state"])[:2]
            assert history[0][1:] == history[1][1:]
            assert (ours["thread"]["status"], ours["state"]["next"]) == ("idle", [])
            continue
        assert ours["thread"]["status"] == theirs["thread"]["status"], case
        assert history[0] == history[1], case
        times = [[picked(s, "created_at") for s in side["history"]] for side in (ours, theirs)]
        assert times[0] == times[1], case
        if theirs["state"]:
            assert outline(ours["state"]) == outline(theirs["state"]), case
    assert shown["threads"]["failed"]["thread"]["error"]["message"] == "The model is away"
    second, first = shown["threads"]["talk"]["runs"]
    assert (second["metadata"]["turn"], first["kwargs"]["input"]) == (2, prompt("one"))
    assert "langgraph_auth_user" not in str(first["kwargs"])


def test_the_owner_finds_the_same_assistant_items_and_crons(moved):
    peer, server, shown, _ = moved
    fields = "assistant_id", "version", "name", "graph_id", "context", "metadata", "created_at"
    assistants = [picked(side["assistant"], *fields, *TIMES) for side in (shown, peer.shown)]
    assert assistants[0] == assistants[1]
    versions = [[picked(v, *fields) for v in side["versions"]] for side in (shown, peer.shown)]
    assert versions[0] == versions[1]
    assert [version["version"] for version in versions[0]] == [3, 2, 1]

    ours, theirs = ({i["key"]: i["value"] for i in side["items"]} for side in (shown, peer.shown))
    assert ours == theirs == {"first": {"text": "Alice's"}, "second": {"text": "é", "n": [1, 2.5]}}
    with signed_in(server.url, "bob") as bob:
        assert bob.store.get_item(["notes"], "first")["value"] == {"text": "Bob's"}
        assert [thread["metadata"]["case"] for thread in bob.threads.search()] == ["bob's"]
        assert bob.crons.search() == bob.assistants.search(metadata={"stage": "draft"}) == []

    fields = "cron_id", "assistant_id", "thread_id", "user_id", "schedule", *TIMES
    for case, cron in peer.shown["crons"].items():
        assert picked(shown["crons"][case], *fields) == picked(cron, *fields)
        assert shown["crons"][case]["payload"]["input"] == prompt("tick")
        assert not shown["crons"][case]["enabled"]


def test_the_printed_line_enables_the_crons_that_ran_there(moved):
    _, server, _, report = moved
    line = re.search(r"deerflow (crons enable .*)", report)[1]
    done = deerflow(*shlex.split(line), cwd=server.folder, env=server.env)
    assert done.returncode == 0, done.stderr
    with signed_in(server.url, "alice") as alice:
        (cron,) = alice.crons.search(enabled=True)
    tick = datetime.fromisoformat(cron["next_run_date"]).astimezone(UTC)
    assert (cron["metadata"]["case"], f"{tick:%m-%d %H:%M}") == ("on", "05-31 15:00")


def test_the_owner_continues_each_thread_and_no_import_takes_that_back(moved):
    peer, server, shown, _ = moved
    with signed_in(server.url, "alice") as alice:

        def go_on(case, **given):
            thread = shown["threads"][case]["thread"]
            assistant = thread["metadata"].get("assistant_id") or "chat"
            return alice.runs.wait(thread["thread_id"], assistant, **given)

        def answer(case, resume="yes"):
            return go_on(case, command={"resume": resume})

        assert texts(go_on("talk", input=prompt("3")))[-2:] == ["3", "warmer reply 5"]
        assert texts(go_on("empty", input=prompt("1"))) == ["1", "plain reply 1"]
        assert texts(go_on("failed", input=prompt("3")))[-3:] == ["fail", "3", "plain reply 4"]
        assert texts(go_on("breakpoint")) == ["one", "plain reply 1"]
        (asked,) = shown["threads"]["paused"]["state"]["interrupts"]
        assert texts(answer("paused", {asked["id"]: "yes"}))[-1] == "plain reply 3 yes"
        assert texts(answer("asked twice", "30")) == ["name? age?", "plain reply 1 Alice 30"]
        assert texts(answer("delta"))[-3:] == ["plain reply 3", "ready?", "plain reply 5 yes"]
        greeting = shown["threads"]["nested"]["state"]["tasks"][0]["state"]["values"]["messages"]
        values = answer("nested")
        assert (values["messages"][:2], texts(values)[2:]) == (greeting, ["confirmed: yes"])
        log = ["early", "plan", "beside", "a", "b? yes", "both", "later", "last"]
        assert answer("parallel")["log"] == log
        assert go_on("exit", input={"jobs": ["c"]})["log"].count("last") == 2
        if peer.name == "aegra":
            assert "direct? yes" in answer("direct")["log"]
        else:
            assert "c" in go_on("direct", input={"jobs": ["c"]})["log"]
        assert go_on("typed", input={"notes": {}})["due"].startswith("2025-01-03T00:00:00")
        assert texts(go_on("forked", input=prompt("4")))[2:] == [
            *("other", "plain reply 3", "edited", "4", "plain reply 6")
        ]
        earlier = shown["threads"]["forked"]["history"][-2]["checkpoint"]
        assert texts(go_on("forked", checkpoint=earlier)) == ["one", "plain reply 1"]

    before = shown_to(server.url, "alice")
    options = {"database": server.database, "env": server.env, "status": STATUS[peer.name]}
    assert "0 threads imported, 14 unchanged" in run_import(server.folder, peer.url, **options)
    assert shown_to(server.url, "alice") == before


@pytest.mark.parametrize("name", ["aegra", "langgraph_dev"])
def test_a_dry_run_gives_the_same_report_and_a_second_import_brings_nothing(
    request, tmp_path, name
):
    peer, database = request.getfixturevalue(name), f"sqlite:///{tmp_path / 'threads.db'}"

    def report(*arguments):
        printed = run_import(tmp_path, peer.url, *arguments, status=STATUS[peer.name])
        lines = printed.replace("would be ", "").splitlines()
        return [line for line in lines if not re.search("^imported |on disk|dry run|warning", line)]

    rehearsed = report("--dry-run")
    assert not [*tmp_path.iterdir()]
    assert report() == rehearsed
    assert {"14 threads imported, 0 unchanged", "21 runs imported"} < {*rehearsed}
    if peer.name == "aegra":
        assert rehearsed[-1] == "0 skipped, 0 failed: nothing was left behind."
    else:
        assert rehearsed[-1] == "0 skipped, 1 failed."
        at = rehearsed.index("Left behind:")
        assert "1 pending step: the API does not show a `Send`'s input" in rehearsed[at + 1]
        assert rehearsed[at + 2].strip() == peer.shown["threads"]["direct"]["thread"]["thread_id"]

    stored = contents(database)
    again = report()
    assert [line for line in again if re.match(r"[1-9].* imported", line)] == []
    assert (again[-1], contents(database)) == (rehearsed[-1], stored)


def test_a_server_is_only_read_and_a_second_import_reads_few_threads(langgraph_dev, tmp_path):
    run_import(tmp_path, langgraph_dev.url, status=1)
    requests = langgraph_dev.requests
    for each in requests:
        is_search = each.method == "POST" and re.search(
            "/(search|count|history|versions)$", each.path
        )
        assert each.method == "GET" or is_search
        assert "store" not in each.path or each.body["refresh_ttl"] is False
    # Its count of checkpoints rules out hidden subgraphs, so only a found one is asked for.
    asking = {each.path.split("/")[2] for each in requests if "checkpoint" in (each.body or {})}
    assert asking == {langgraph_dev.shown["threads"]["nested"]["thread"]["thread_id"]}
    requests.clear()
    run_import(tmp_path, langgraph_dev.url, status=1)
    read = {each.path.split("/")[2] for each in requests if each.path.endswith("/history")}
    assert read == {langgraph_dev.shown["threads"]["direct"]["thread"]["thread_id"]}


HIDDEN = peers.PROJECT / "hidden.json"
FORGETS = (
    "3 checkpoints: the API does not show the states of a subgraph inside {}, which forgets its "
    "earlier calls"
)
LOOKALIKE = "1 state key: node can call a second graph with the same nodes, whose `diary` is lost"


def by_graph(peer, report):
    left = left_behind(report)
    return {graph: left[thread_id] for graph, thread_id in peer.shown.items() if thread_id in left}


def test_what_no_history_names_comes_or_is_reported(hiding, serve, tmp_path):
    report = run_import(tmp_path, hiding.url, project=HIDDEN, status=1)

    left = by_graph(hiding, report)
    assert left.pop("hidden_after_gap") == [FORGETS.format("node")]
    remembering, counted = left.pop("in_task")
    assert remembering == FORGETS.format("node|delegate")
    assert counted.startswith("3 checkpoints: the source counts them and does not show them")
    assert "the `@task`s that node has called" in left.pop("method")[0]
    assert left == {
        "lookalike": [LOOKALIKE],
        "built": [
            "1 state key: the source stores `diary`, and reads it through a graph without it"
        ],
    }
    assert re.search(f"1 thread: .* only at run time .*\n +{hiding.shown['looked_up']}\n", report)
    assert re.search(f"1 thread: .* can also build one .*\n +{hiding.shown['built']}\n", report)
    assert "does not count" not in report

    report = run_import(tmp_path, hiding.url, hiding.shown["looked_up"], project=HIDDEN)
    assert report.endswith("0 failed. The Notes say what the source cannot show.\n")
    whole = {graph: hiding.shown[graph] for graph in ("after_gap", "twice", "at_exit")}
    report = run_import(tmp_path, hiding.url, *whole.values(), project=HIDDEN)
    assert report.endswith("0 failed: nothing was left behind.\n")
    with signed_in(serve(HIDDEN).url, "alice") as alice:
        for graph, thread_id in whole.items():
            assert alice.runs.wait(thread_id, graph, input={"log": []})["log"] == [1, 2], graph


def test_without_a_count_of_checkpoints_the_code_tells_what_may_be_lost(hiding, tmp_path):
    def uncounted(request):
        return (501, {}) if request.path.endswith("/storage") else hiding.answer(request)

    with Proxy(uncounted) as proxy:
        report = run_import(tmp_path, proxy.url, project=HIDDEN, status=1)

    left = by_graph(hiding, report)
    assert left.keys() == {"hidden_after_gap", "in_task", "method", "lookalike"}
    assert left["in_task"][0] == FORGETS.format("node|delegate")
    assert "a `@task` of node may have called a graph" in left["in_task"][1]
    assert left["lookalike"] == [LOOKALIKE]
    assert report.count("9 threads: the source does not count its checkpoints") == 1


OTHER_KEYS = """
@auth.on
async def owned(ctx, value):
    assert ctx.permissions == ["user"]
    value.setdefault("metadata", {})["members"] = [ctx.user.identity]
    return {"$or": [{"members": {"$contains": ctx.user.identity}}, {"public": True}]}

@auth.on.store
async def own_namespace(ctx, value):
    value["namespace"] = ("of", ctx.user.identity, *value["namespace"])
"""


def test_aegras_owners_end_up_where_the_projects_handlers_look(aegra, serve, tmp_path):
    run_import(tmp_path, aegra.url, project=variant(tmp_path, OTHER_KEYS))
    shown = shown_to(serve(tmp_path, mode="delta").url, "alice")
    assert shown["threads"].keys() == aegra.shown["threads"].keys()
    assert shown["threads"]["talk"]["thread"]["metadata"]["members"] == ["alice"]
    assert [version["metadata"]["members"] for version in shown["versions"]] == [["alice"]] * 3
    assert {(*item["namespace"],) for item in shown["items"]} == {
        ("of", "alice", "notes"),
        ("of", "alice", "notes", "old"),
    }
    assert shown["crons"].keys() == {"on", "off"}


def test_an_owner_key_does_where_the_handlers_cannot(aegra, serve, tmp_path):
    needs_more = "@auth.on\nasync def owned(ctx, value): return {'team': ctx.user.team}"
    project = variant(tmp_path, needs_more)
    report = run_import(tmp_path, aegra.url, project=project, status=1)
    assert "14 threads: The project's auth refuses its owner" in report
    assert "--owner-key" in report and "0 threads imported" in report

    report = run_import(tmp_path, aegra.url, "--owner-key", "team", project=project)
    assert "3 store items: it keeps Aegra's namespace" in report
    variant(tmp_path, needs_more.replace("user.team", "user.identity"))
    with signed_in(serve(tmp_path, mode="delta").url, "alice") as alice:
        assert (alice.threads.count(), alice.crons.count(), alice.assistants.count()) == (13, 2, 1)


def test_what_changes_in_aegra_comes_with_the_next_import(aegra, serve, tmp_path):
    ids = {case: row["thread"]["thread_id"] for case, row in aegra.shown["threads"].items()}
    with aegra.copied() as source:

        def change(statement, case=None):
            sql(source, statement, *([ids[case]] if case else []))

        change("UPDATE runs SET status = 'running' WHERE thread_id = %s", "typed")
        change("UPDATE thread SET status = 'busy' WHERE thread_id = %s", "typed")
        change("UPDATE crons SET schedule = '30 0 0 1 6 *'")
        change("DELETE FROM runs WHERE thread_id = %s", "paused")
        for table in ("thread", "checkpoints", "checkpoint_blobs", "checkpoint_writes"):
            change(f"UPDATE {table} SET thread_id = 'user:7' WHERE thread_id = %s", "paused")
        change("INSERT INTO store VALUES ('memories.alice', 'k', '{}'), ('shared', 'k', '{}')")
        report = run_import(tmp_path, source, status=1)
        assert "1 run: its status is running: import again later" in report
        assert re.search("1 store item: it has no owner.*\n +shared/k", report)

        change("UPDATE runs SET status = 'success', updated_at = now() WHERE status = 'running'")
        change("UPDATE thread SET status = 'idle' WHERE thread_id = %s", "typed")
        titled = """metadata_json = metadata_json || '{"title": "New"}', updated_at = now()"""
        change(f"UPDATE thread SET {titled} WHERE thread_id = %s", "talk")
        change("DELETE FROM thread WHERE thread_id = %s", "failed")
        newer = """value = '{"text": "New"}', updated_at = now()"""
        change(f"UPDATE store SET {newer} WHERE key = 'second'")
        newer = "version = 3, name = 'Warmest', updated_at = now()"
        change(f"UPDATE assistant SET {newer} WHERE version = 2")
        report = run_import(tmp_path, source)

    counts = "2 threads imported, 11", "1 run imported", "1 assistant imported", "1 store item imp"
    assert [text for text in counts if text not in report] == []
    assert re.search(f"deleted there, or did not come from there\n +{ids['failed']}", report)
    server = serve("moving", mode="delta")
    shown = shown_to(server.url, "alice")
    assert shown["threads"]["talk"]["thread"]["metadata"]["title"] == "New"
    assert [run["status"] for run in shown["threads"]["typed"]["runs"]] == ["success"]
    assert (shown["assistant"]["version"], shown["items"][0]["value"]) == (3, {"text": "New"})
    assert shown["crons"]["on"]["schedule"] == "0 0 1 6 * 30"
    with signed_in(server.url, "alice") as alice:
        assert alice.threads.get(ids["empty"], include=["ttl"])["ttl"]["ttl"] == 10**7
        assert alice.store.get_item(["memories", "alice"], "k")
        values = alice.runs.wait("user:7", "chat", command={"resume": "yes"})
    assert texts(values)[-1] == "plain reply 3 yes"


def test_threads_that_came_as_checkpoints_alone_get_the_rest(aegra, tmp_path):
    with aegra.copied() as source:
        sql(source, "ALTER TABLE thread RENAME TO hidden")
        report = run_import(tmp_path, source, "--without", "store")
        assert "13 threads: it has no owner" in report and "it names no graph" in report
    report = run_import(tmp_path, aegra.url)
    assert "14 threads imported" in report and "21 runs imported" in report


def test_all_that_comes_is_encrypted_for_the_tenant_of_the_context(aegra, tmp_path):
    (tmp_path / "acme").write_bytes(Fernet.generate_key())
    handlers = {"path": f"{PROJECTS / 'encrypted/encrypted_handlers.py'}:encryption"}
    options = {"project": variant(tmp_path, encryption=handlers), "env": {"KMS": str(tmp_path)}}
    for arguments in (["--dry-run"], []):
        run_import(tmp_path, aegra.url, "--context", '{"tenant": "acme"}', *arguments, **options)
    stored = contents(f"sqlite:///{tmp_path / 'threads.db'}")
    assert ["acme" in row for row in stored["df_tenant_keys"]] == [True]
    words = "warmer", "Alice's", "'tick'", "model is away", "plain reply"
    assert [word for word in words if word in str(stored)] == []
