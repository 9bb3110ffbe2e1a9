"""What the console's routes say of a step's tasks, and who is shown a traceback."""

import uuid

from support.debugging import ITEMS, get, ran, server_fixture
from support.talking import new_thread, user
from support.tenants import Tenant

server = server_fixture()


def test_each_task_has_its_index_its_input_and_its_outcome(server):
    thread = ran(server, "fan_out", {"items": ITEMS})
    tasks = get(server, thread, "tasks")
    assert [(t["index"], t["input"]["item"], t["status"], t.get("result")) for t in tasks] == [
        (0, "a", "done", {"done": ["A"]}),
        (1, "b", "done", {"done": ["B"]}),
        (2, ITEMS[2], "failed", None),
        (3, "slow", "cancelled", None),
        (4, "e", "done", {"done": ["E"]}),
    ]
    assert [bool(t["error"]) for t in tasks] == [bool(t["traceback"]) for t in tasks]
    first_frame = tasks[2]["traceback"].splitlines()[1]
    assert ("debugged.py" in first_frame, first_frame.endswith("in work")) == (True, True)
    assert [step["failed"] for step in get(server, thread, "checkpoints")] == [[["work"]], [], []]

    copy = server.sdk.threads.copy(thread)["thread_id"]
    assert get(server, copy, "tasks")[2]["traceback"] == tasks[2]["traceback"]
    for path in ("", "/state", "/history", "/runs"):
        assert "debugged.py" not in server.http.get(f"/threads/{thread}{path}").text


def test_a_task_whose_edge_has_failed_runs_again_after_an_edit(server):
    thread = ran(server, "fan_out", {"note": "no items"})
    (task,) = get(server, thread, "tasks")
    assert (task["name"], task["status"], task["error"]) == ("plan", "failed", "KeyError('items')")
    assert task["has_output"]
    patch = [{"op": "add", "path": "/items", "value": ["a"]}]
    server.http.post(f"/api/console/threads/{thread}/state", json={"patch": patch})
    assert server.sdk.runs.wait(thread, "fan_out")["done"] == ["A"]


def test_a_long_input_is_left_out_of_the_list(server):
    thread = ran(server, "fan_out", {"items": [long := "bad" * 5000]})
    (task,) = get(server, thread, "tasks")
    assert ("input" in task, task["is_whole"]) == (False, False)
    assert get(server, thread, "tasks", task_id=task["id"])[0]["input"] == {"item": long}


def test_a_failure_in_a_subgraph_names_the_inner_node(server):
    thread = ran(server, "nested", {"url": "a.example"}, durability="exit")
    assert get(server, thread, "checkpoints")[0]["failed"] == [["research", "fetch", "download"]]
    (task,) = get(server, thread, "tasks")
    while task["subgraphs"]:
        (inner,) = task["subgraphs"]
        (task,) = inner["tasks"]
    assert (task["name"], task["status"]) == ("download", "failed")
    (step,) = get(server, thread, "checkpoints", ns=inner["ns"])
    state = get(server, thread, f"checkpoints/{step['checkpoint_id']}", ns=inner["ns"])
    assert state["values"]["text"] == "resolved"


def test_a_task_is_pending_then_waiting_then_done(server):
    thread = ran(server, "nested", {"url": "a.example"}, interrupt_before=["research"])
    assert [task["status"] for task in get(server, thread, "tasks")] == ["pending"]
    waiting = new_thread(server.sdk, "a", graph="approval")
    at = get(server, waiting, "checkpoints")[0]["checkpoint_id"]
    assert [task["status"] for task in get(server, waiting, "tasks")] == ["waiting"]
    server.sdk.runs.wait(waiting, "approval", command={"resume": "yes"})
    assert [task["status"] for task in get(server, waiting, "tasks", checkpoint_id=at)] == ["done"]


def test_a_tenant_sees_no_traceback_unless_the_server_allows_it(shared_server, serve):
    def failed_task(server):
        ada = Tenant(server)
        thread = ada.thread()
        ada.send(
            "POST", f"/threads/{thread}/runs/wait", {"assistant_id": "memory", "input": user("a")}
        )
        return ada("GET", f"/api/console/threads/{thread}/tasks")[0]

    task = failed_task(shared_server("tenants"))
    assert (task["status"], task["traceback"], task["hides_traceback"]) == ("failed", None, True)
    allowing = serve("tenants", env={"DEERFLOW_SERVER_SHOW_TRACEBACKS": "true"})
    assert "tenant_graphs.py" in failed_task(allowing)["traceback"]


def test_a_threads_graph_is_drawn_for_who_may_run_its_assistant(shared_server):
    ada, bob = Tenant(shared_server("tenants")), Tenant(shared_server("tenants"))
    for assistant in ("nested", ada("POST", "/assistants", {"graph_id": "nested"})["assistant_id"]):
        ada.run(thread := ada.thread(), assistant, user("a"))
        assert ada.status("GET", f"/api/console/threads/{thread}/graph") == 200
    for unseen in (assistant, str(uuid.uuid4())):  # hers is to him like one that does not exist
        his = bob.thread(assistant_id=unseen)
        assert bob.status("GET", f"/api/console/threads/{his}/graph") == 400
    assert ada("GET", f"/api/console/threads/{thread}/graph")["subgraphs"] == ["inner"]
    assert ada.status("GET", f"/api/console/threads/{thread}/graph", subgraph="none") == 404
