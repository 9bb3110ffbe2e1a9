"""Loading what a `langgraph.json` names."""

import os

import pytest
from support.scratch_projects import answers, graph_source, write_project
from support.servers import ROOT, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    with Server("loading", folder, env={"IN_BOTH": "shell"}, cold=True) as server:
        yield server


def ask(server, graph, thread_id=None, question="why"):
    return server.sdk.runs.wait(
        thread_id, graph, input={"question": question}, config={"configurable": {"flavour": "mint"}}
    )


ANSWERS = {
    "compiled": "compiled",
    "builder": "builder",
    "own_saver": "own_saver",
    "made_with_asyncio_run": "made_with_asyncio_run",
    "no_arguments": "no_arguments",
    "with_defaults": "with_defaults",
    "sync_factory": "mint",
    "async_factory": "mint",
    "partial_factory": "mint",
    "sync_manager": "mint",
    "async_manager": "mint",
    "with_runtime": ["threads.create_run", True],
    "with_both": [True, "mint"],
    "functional": "WHY",
    # One module, however it is named, runs once and under its own name.
    "by_module": ["kit.graph"],
    "by_package": ["kit.graph"],
    "src_layout": ["kit.graph"],
    "windows_path": ["kit.graph"],
    "nested": ["kit.graph"],
    "namespace": "flat.words",
    "hyphen": "my-agents.words",
    "dependency": "invoices.words",
    "one": "one",
    "two": "two",
    "named_like_a_library": "named_like_a_library",
}


@pytest.mark.parametrize(("graph", "answer"), ANSWERS.items())
def test_a_graph_runs_and_its_thread_can_be_read(server, graph, answer):
    thread_id = server.sdk.threads.create()["thread_id"]
    assert ask(server, graph, thread_id)["answer"] == answer
    state = server.http.get(f"/threads/{thread_id}/state")
    assert state.json()["values"]["answer"] == answer
    assert "x-deerflow-degraded" not in state.headers


def test_an_entrypoint_sees_its_previous_result(server):
    thread_id = server.sdk.threads.create()["thread_id"]
    ask(server, "functional", thread_id, "one")
    assert ask(server, "functional", thread_id, "two") == {"answer": "TWO", "before": "ONE"}


def test_a_graphs_own_checkpointer_is_replaced_with_a_warning(server):
    [line] = [line for line in server.log.splitlines() if "checkpointer" in line]
    assert "own_saver" in line


def test_a_graph_runs_in_the_projects_folder_and_its_variables_beat_the_shells(server):
    assert ask(server, "surroundings")["answer"] == {
        "note": "read from the project's folder",
        "IN_FILE": "file",
        "IN_BOTH": "file",
    }


def test_a_description_reaches_the_assistant(server):
    [assistant] = server.sdk.assistants.search(graph_id="src_layout")
    assert assistant["description"] == "In a src layout"


def test_keys_for_building_an_image_get_no_warning(server):
    assert "warning:" not in server.log


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("broken", "No module named 'a_package_that_is_not_installed'"),
        ("exits", "set API_KEY"),
        ("no_file", "absent.py does not exist"),
        ("no_variable", "has no variable absent"),
        ("not_a_graph", "expected a graph or a function that builds one"),
        ("javascript", "runs only Python"),
    ],
)
def test_a_graph_that_fails_to_import_is_logged_and_its_runs_get_the_cause(server, graph, cause):
    response = server.http.post("/runs/wait", json={"assistant_id": graph, "input": {}})
    assert response.status_code == 503
    assert cause in response.json()["detail"]
    assert cause in server.log
    assert f"{graph} (failed to import)" in server.log


def test_a_factory_that_raises_fails_its_run_with_the_cause(server):
    with pytest.raises(Exception, match="no model key"):
        ask(server, "raises")


USES_APP = graph_source("NAME", "from app import NAME")
OWN_APPS = {
    "package": (
        {"app/__init__.py": "NAME = 'theirs'", "app/gateway.py": USES_APP},
        "app.gateway:graph",
    ),
    "namespace": (
        {
            "app/gateway/errors.py": "NAME = 'theirs'",
            "app/agent.py": graph_source("NAME", "from app.gateway.errors import NAME"),
        },
        "./app/agent.py:graph",
    ),
    "module": ({"app.py": graph_source("NAME", "NAME = 'theirs'")}, "app:graph"),
    "installed": (
        {"../installed/app/__init__.py": "NAME = 'theirs'", "agent.py": USES_APP},
        "./agent.py:graph",
    ),
}


@pytest.mark.parametrize("kind", OWN_APPS)
def test_a_project_may_have_its_own_app(serve, tmp_path, kind):
    files, path = OWN_APPS[kind]
    (tmp_path / "project").mkdir()
    project = write_project(tmp_path / "project", files, graphs={"agent": path})
    server = serve(project, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'installed'}"})
    assert answers(server) == ["theirs"]
    assert "/threads" in server.http.get("/openapi.json").json()["paths"]
