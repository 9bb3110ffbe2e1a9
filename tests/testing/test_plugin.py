"""The plugin within a user's own pytest process."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import psycopg
import pytest
from support.forked import clean_environment
from support.scratch_projects import graph_source, write_project
from support.servers import eventually


@contextmanager
def running_pytest(folder, *arguments):
    (folder / "tmp").mkdir()
    env = clean_environment({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TMPDIR": str(folder / "tmp")})
    command = [sys.executable, "-m", "pytest", "-p", "deerflow", *arguments]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI has it ignored
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_it_imports_nothing_and_lets_a_package_called_deerflow_be(tmp_path):
    tests = """
        import sys

        def test_own_package():
            import deerflow
            assert deerflow.THEIRS

        def test_imports(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("deerflow")
            ours = {name for name in sys.modules if name.startswith(("deerflow_", "app"))}
            assert ours == {"deerflow_testing", "deerflow_testing.plugin"}
            files = {n: getattr(m, "__file__", None) or "" for n, m in sys.modules.items()}
            installed = {n.split(".")[0] for n in files if "site-packages" in files[n]}
            libraries = {name for name in installed if not name.startswith("_")}
            of_pytest = {"coverage", "iniconfig", "packaging", "pluggy", "py", "pygments", "pytest"}
            assert libraries <= of_pytest

        def test_server(deerflow_server):
            pass
    """
    write_project(tmp_path, {"test_it.py": tests, "deerflow/__init__.py": "THEIRS = True"})
    with running_pytest(tmp_path) as process:
        output = process.stdout.read()
    assert "2 passed, 1 error" in output
    assert "A project whose own package is `deerflow` cannot share an environment" in output


def test_failures_show_their_cause_and_ctrl_c_leaves_nothing(tmp_path):
    tests = """
        import pathlib, time, pytest

        def test_broken(deerflow_server):
            pass

        @pytest.mark.deerflow(graphs=["agent"])
        class TestAgent:
            def test_fails(self, deerflow_client):
                deerflow_client.runs.wait(None, "agent", input={"answers": []})

            def test_waits(self, deerflow_server):
                pathlib.Path("waiting").touch()
                time.sleep(100)
    """
    starts_a_child = "import subprocess; subprocess.Popen(['sleep', '100'])"
    files = {
        "test_it.py": tests,
        "agent.py": graph_source("print('said by the node') or 1 / 0", starts_a_child),
        "broken.py": "import not_installed",
    }
    write_project(tmp_path, files, graphs={"agent": "./agent.py:graph", "b": "./broken.py:graph"})
    with running_pytest(tmp_path) as process:
        eventually((tmp_path / "waiting").exists, timeout=100)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert len(children) == 2
    eventually(lambda: all(map(has_ended, children)))
    assert os.listdir(tmp_path / "tmp") == []
    assert "graph b failed to import: ModuleNotFoundError" in output
    assert 'broken.py", line 1' in output
    log = output.partition("Captured deerflow server log")[2]
    assert "said by the node" in log
    assert "ZeroDivisionError" in log


def test_a_killed_pytest_leaves_no_server_and_no_database(tmp_path, database_url):
    is_postgres = database_url.startswith("postgres")

    def databases():
        with psycopg.connect(database_url) as connection:
            return {name for (name,) in connection.execute("SELECT datname FROM pg_database")}

    tests = """
        import pathlib, threading, time
        from deerflow_testing import Server

        def test_it(pytestconfig):
            server = Server(postgres=pytestconfig.getoption("deerflow_postgres"))
            threading.Thread(target=server.open).start()
            while not hasattr(server, "database_url"):
                time.sleep(0.01)
            pathlib.Path("url").write_text(server.database_url)
            time.sleep(100)
    """
    write_project(tmp_path, {"test_it.py": tests})
    with running_pytest(tmp_path, *["--deerflow-postgres", database_url] * is_postgres) as process:
        (server,) = eventually(psutil.Process(process.pid).children)
        eventually(server.net_connections)
        name = (tmp_path / "url").read_text().rpartition("/")[2]
        assert not is_postgres or name in databases()
    eventually(lambda: has_ended(server))
    assert os.listdir(tmp_path / "tmp") == []
    assert not is_postgres or name not in databases()


def test_delta_mode_is_skipped_where_langgraph_lacks_it(tmp_path):
    python = os.path.join(os.environ.get("ENVIRONMENTS", "/nowhere"), "react-agent/bin/python")
    if not os.path.exists(python):
        pytest.skip("ENVIRONMENTS is not set")
    write_project(tmp_path, {"test_it.py": "def test_it(deerflow_server): pass"})
    command = [python, "-m", "pytest", "-p", "deerflow_testing.plugin", "-rs"]
    done = subprocess.run(
        [*command, "--deerflow-mode", "both", "-k", "delta"],
        cwd=tmp_path,
        env=clean_environment({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}),
        capture_output=True,
        text=True,
    )
    assert "1 skipped, 1 deselected" in done.stdout
    assert "Delta mode needs langgraph 1.2.0 or newer" in done.stdout
