"""`deerflow serve --reload`."""

import signal
import socket

import pytest
from support.scratch_projects import answers, graph_source, write_project
from support.servers import eventually


def after(server, file, text, sign="  URL "):
    """Write `file` as editors do, by a rename, and wait until the log has one more `sign`."""
    seen = server.log.count(sign)
    draft = file.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(file)
    eventually(lambda: server.log.count(sign) > seen, timeout=90)


@pytest.mark.timeout(300)
def test_a_change_restarts_the_server_and_a_thread_goes_on(serve, tmp_path):
    files = {"agent.py": graph_source("os.environ.get('WORD')"), ".env": "WORD=first"}
    write_project(tmp_path, files, env=".env")
    manifest = (tmp_path / "langgraph.json").read_text()
    server = serve(tmp_path, arguments=["--reload"])
    thread_id = server.sdk.threads.create()["thread_id"]
    assert answers(server, thread_id) == ["first"]

    after(server, tmp_path / ".env", "")
    assert answers(server, thread_id) == ["first", None]

    after(server, tmp_path / "agent.py", "def oops(:")
    refused = server.http.post(f"/threads/{thread_id}/runs", json={"assistant_id": "agent"})
    assert (refused.status_code, "SyntaxError" in refused.json()["detail"]) == (503, True)
    assert server.sdk.threads.get_state(thread_id)["values"] == {"answers": ["first", None]}

    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache" / "generated.py").touch()
    after(server, tmp_path / "langgraph.json", "{", sign="The server has stopped")
    assert "not valid JSON" in server.log
    after(server, tmp_path / "agent.py", graph_source("'third'"), sign="The server has stopped")
    after(server, tmp_path / "langgraph.json", manifest)
    assert answers(server, thread_id) == ["first", None, "third"]

    # The database and the log are in the project's folder too, and have changed all along.
    assert server.log.count("Restarting") == 5
    process, port = server.process, server.http.base_url.port
    server.stop()
    assert process.returncode == 0
    assert is_free(port)


def test_the_server_ends_when_its_parent_is_killed(serve, tmp_path):
    server = serve(write_project(tmp_path), arguments=["--reload"])
    port = server.http.base_url.port
    server.stop(signal.SIGKILL)
    eventually(lambda: is_free(port))


def is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
