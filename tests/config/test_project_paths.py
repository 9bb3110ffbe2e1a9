"""A manifest that is not in the folder where its paths start, and when its `env` is applied."""

import subprocess
import sys

import pytest
from support.forked import ROOT, Forked, clean_environment
from support.scratch_projects import answers, graph_source, write_project
from support.servers import eventually

from deerflow.config.project import load_project

PARTS = """
    from fastapi import FastAPI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph_sdk import Auth

    app, auth, saver = FastAPI(), Auth(), InMemorySaver()
    app.get("/mine")(lambda: "mine")

    @auth.authenticate
    async def anyone():
        return "ann"

    def embed(texts):
        return [[1.0] for _ in texts]
"""


def in_subfolder(folder, files=None, **keys):
    """Write a project whose manifest is `configs/langgraph.json`."""
    write_project(folder, files, **keys)
    (folder / "configs").mkdir(exist_ok=True)
    return (folder / "langgraph.json").rename(folder / "configs" / "langgraph.json")


def test_every_path_may_start_at_the_working_folder(serve, tmp_path):
    answer = "open('note.txt').read(), os.environ['WORD'], helper.WORD"
    files = {
        "agent.py": graph_source(answer, "import helper"),
        "libs/helper.py": "WORD = 'dependency'",
        "parts.py": PARTS,
        "note.txt": "note",
        ".env": "WORD=env",
    }
    manifest = in_subfolder(
        tmp_path,
        files,
        dependencies=[".", "./libs"],
        env=".env",
        auth={"path": "./parts.py:auth"},
        http={"app": "parts:app"},
        checkpointer={"path": "parts.py:saver"},
        store={"index": {"embed": "parts:embed", "dims": 1}},
    )
    server = serve(manifest)
    assert answers(server) == ["note", "env", "dependency"]
    assert server.http.get("/mine").json() == "mine"
    assert "does not exist" not in server.log


@pytest.mark.parametrize(
    ("graphs", "files", "working", "imports"),
    [
        (["./a.py:g"], ["a.py"], ".", [".", "configs"]),
        (["./a.py:g"], ["a.py", "configs/a.py"], "configs", ["configs"]),
        (["./a.py:g", "./b.py:g"], ["a.py", "configs/b.py"], "configs", ["configs", "."]),
        (["kit.a:g"], ["src/kit/a.py", "configs/kit/a.yaml"], ".", [".", "src", "configs"]),
        (["installed.a:g"], ["a.py"], "configs", ["configs"]),
    ],
)
def test_the_code_runs_where_it_was_found(tmp_path, monkeypatch, graphs, files, working, imports):
    monkeypatch.chdir(tmp_path)
    named = {str(number): path for number, path in enumerate(graphs)}
    project = load_project(in_subfolder(tmp_path, dict.fromkeys(files, ""), graphs=named))
    monkeypatch.chdir(ROOT)  # as the server does, before it imports
    assert project.working_folder == tmp_path / working
    assert project.import_paths() == [tmp_path / name for name in imports]


def test_a_command_finds_the_paths_too(tmp_path):
    in_subfolder(tmp_path, {"agent.py": graph_source("1", "open('note.txt')"), "note.txt": ""})
    with Forked("doctor", "--project", "configs", cwd=tmp_path) as doctor:
        assert doctor.wait() == 0, doctor.output
        assert "ok     graph agent" in doctor.stdout


def test_reloading_finds_the_paths_and_applies_env_before_langgraph(serve, tmp_path):
    header = "from langgraph.checkpoint.serde import _msgpack"
    files = {
        "agent.py": graph_source("_msgpack.STRICT_MSGPACK_ENABLED", header),
        ".env": "LANGGRAPH_STRICT_MSGPACK=true",
    }
    server = serve(in_subfolder(tmp_path, files, env=".env"), arguments=["--reload"])
    assert answers(server) == [True]
    (tmp_path / "agent.py").write_text(graph_source("'second'"))
    eventually(lambda: "agent.py changed" in server.log)


#: Runs a command until it first imports one of LangChain's packages.
UNTIL_IMPORT = """
import os, sys

def watch(event, arguments):
    if event == "import" and arguments[0].startswith(("langgraph", "langchain", "langsmith")):
        print(os.environ.get("SWITCH"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
from deerflow_cli.main import main
main()
"""
COMMANDS = [
    "serve --port 0",
    "worker --database postgresql://unused",
    "doctor",
    "convert --to full --all",
    "import --from sqlite:///a",
    "export --to sqlite:///a",
    "prune --keep-last 1",
    "backup a",
    "threads list",
    "threads show a",
    "threads history a",
    "threads diff a",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_env_is_applied_before_langgraph_is_imported(tmp_path, command):
    write_project(tmp_path, {".env": "SWITCH=on"}, env=".env", checkpointer={"serde": {}})
    result = subprocess.run(
        [sys.executable, "-P", "-c", UNTIL_IMPORT, *command.split()],
        cwd=tmp_path,
        env=clean_environment(),
        capture_output=True,
        text=True,
    )
    assert result.stdout == "on\n", result.stderr


def test_an_env_file_is_read_as_the_agent_server_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BOTH", "shell")
    expected = {
        "\ufeffBOTH=file": "file",
        "export EXPORTED=1": "1",
        'QUOTED="a b\\nc" # comment': "a b\nc",
        "EXPANDED=${BOTH}-$BOTH-${ABSENT:-default}": "file-$BOTH-default",
        "EMPTY=": "",
        "COMMENT=a #b": "a",
        "HASH=a#b": "a#b",
        "SPACES = x ": "x",
    }
    write_project(tmp_path, env=".env")
    (tmp_path / ".env").write_bytes("\r\n".join([*expected, "BARE", "a bad line"]).encode())
    found = load_project(tmp_path / "langgraph.json").environment()
    assert [*found.values()] == [*expected.values()]
