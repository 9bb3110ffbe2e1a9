"""`deerflow serve`: its settings, its banner and its errors."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import reduce

import httpx
import pytest
import sqlalchemy as sa
from support.scratch_projects import answers, write_project
from support.servers import ROOT, clean_environment, deerflow, eventually

from deerflow.config.app_config import AppConfig, load_app_config, setting_keys, variable_of
from deerflow.config.http import CorsConfig, HttpConfig
from deerflow.config.project import Project


@contextmanager
def started(*arguments, cwd, env=None):
    """Serve with no flags but those given. Yields the banner's facts, and all that was printed."""
    log = cwd / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "deerflow_cli", "serve", *map(str, arguments)],
            cwd=cwd,
            env=clean_environment(env),
            stdout=output,
            stderr=output,
        )
    try:
        eventually(lambda: "  Database" in log.read_text() or process.poll(), timeout=90)
        assert process.poll() is None, log.read_text()
        yield dict(re.findall(r"^  (\S.*?)  +(.+)$", log.read_text(), re.M)), log.read_text()
    finally:
        process.terminate()
        process.wait(60)


def failure(*arguments, cwd, env=None):
    result = deerflow("serve", *arguments, cwd=cwd, env=env)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_project_needs_no_config_file(tmp_path):
    with started("--port", 0, cwd=write_project(tmp_path)) as (banner, log):
        url = banner["URL"]
        assert url.startswith("http://127.0.0.1:")
        assert banner == {
            "URL": url,
            "Console": f"{url}/console",
            "API docs": f"{url}/docs",
            "Graphs": "agent",
            "Mode": "full",
            "Database": f"sqlite:///{tmp_path}/.deerflow/threads.db",
        }
        assert "warning" not in log
        assert (tmp_path / ".deerflow" / ".gitignore").read_text() == "*\n"
        assert httpx.get(f"{url}/ok").json() == httpx.get(url).json() == {"ok": True}
        assert httpx.get(f"{url}/info").json()["graphs"] == ["agent"]
        assert "/threads/{thread_id}/state" in httpx.get(f"{url}/openapi.json").json()["paths"]


def test_flags_beat_the_shell_which_beats_the_env_file_which_beats_the_config_file(tmp_path):
    variables = """
        DEERFLOW_DATABASE_CHECKPOINT_CHANNEL_MODE=full
        DEERFLOW_DATABASE_URL=sqlite:///from-env-file.db
    """
    write_project(tmp_path / "site" / "project", {".env": variables}, env=".env")
    (tmp_path / "site" / "settings.yaml").write_text(
        "project: project\n"
        "server: {port: not a port, host: 127.0.0.2}\n"
        "database: {url: 'sqlite:///from-file.db', checkpoint_channel_mode: full}\n"
    )
    shell = {
        "DEERFLOW_CONFIG": "site/settings.yaml",
        "DEERFLOW_SERVER_PORT": "not a port either",
        "DEERFLOW_SERVER_HOST": "127.0.0.1",
        "DEERFLOW_DATABASE_CHECKPOINT_CHANNEL_MODE": "delta",
    }
    with started("--port", 0, cwd=tmp_path, env=shell) as (banner, _):
        assert banner["URL"].startswith("http://127.0.0.1:")
        assert banner["Mode"] == "delta"
        assert banner["Database"] == f"sqlite:///{tmp_path}/from-env-file.db"


def test_paths_in_a_config_file_start_at_its_folder_and_values_may_be_variables(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "project: a\nserver:\n  port: $PORT\n  ui_bundle: c\ndatabase:\n  url: sqlite:///b.db\n"
    )
    config = load_app_config(path, environment={"PORT": "81"})
    assert (config.project, config.server.port) == (tmp_path / "a", 81)
    assert config.database.url == f"sqlite:///{tmp_path}/b.db"
    assert config.server.ui_bundle == tmp_path / "c"


def test_whatever_has_no_effect_gets_a_warning(tmp_path):
    write_project(
        tmp_path,
        {"config.yaml": "server:\n  prot: 1\nsandbox: []\n"},
        env=".env",
        dependencies=["./gone"],
        ui_config={"shared": ["recharts"]},
        htp={},
        http={"logging_headers": {}, "disable_mcp": False, "disable_a2a": True, "cors": {"a": 1}},
        base_image="python",
    )
    with started("--port", 0, cwd=tmp_path, env={"DEERFLOW_SERVER_HOTS": "a"}) as (_, log):
        warnings = re.findall(r"^warning: (.*)", log.replace(f"{tmp_path}/", ""), re.M)
    assert sorted(warnings) == [
        "config.yaml: unknown key sandbox is ignored",
        "config.yaml: unknown key server.prot is ignored; did you mean server.port?",
        "langgraph.json: dependencies: ./gone does not exist",
        "langgraph.json: env: .env does not exist, so it sets no variables",
        "langgraph.json: http.logging_headers is ignored: this server logs no request headers",
        "langgraph.json: ui_config is unused: there is no ui",
        "langgraph.json: unknown key htp is ignored; did you mean http?",
        "langgraph.json: unknown key http.cors.a is ignored",
        "unknown variable DEERFLOW_SERVER_HOTS is ignored; did you mean DEERFLOW_SERVER_HOST?",
    ]


def manifest(**keys):
    return json.dumps({"graphs": {"agent": "./agent.py:graph"}} | keys)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "server:\n  port: many", "server.port: Input should be a valid integer"),
        ("config.yaml", "server: 8000", "server: Input should be a mapping"),
        ("config.yaml", "server:\n\tport: 1", "line 2: not valid YAML"),
        ("config.yaml", "server: {}\nserver: {}", "not valid YAML: the key server is given twice"),
        ("config.yaml", "database:\n  url: $NOT_SET", "database.url: the variable NOT_SET is not"),
        ("langgraph.json", '{"graphs": {},}', "not valid JSON"),
        ("langgraph.json", manifest(graphs={"a": "a.py"}), "graphs.a.path: expected ./file.py:"),
        ("langgraph.json", manifest(auth={"pth": "./a.py:auth"}), "auth.path: Field required"),
        ("langgraph.json", manifest(encryption={"pth": "./a.py:e"}), "encryption.path: Field req"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_the_cause(tmp_path, name, text, message):
    printed = failure(cwd=write_project(tmp_path, {name: text}))
    assert re.search(f"{name}[:,] {message}", printed)


def test_a_missing_file_or_a_bad_variable_is_named(tmp_path):
    assert "langgraph.json does not exist" in failure(cwd=tmp_path)
    write_project(tmp_path)
    assert "a.yaml: No such file" in failure("--config", "a.yaml", cwd=tmp_path)
    printed = failure(cwd=tmp_path, env={"DEERFLOW_DATABASE_CHECKPOINT_CHANNEL_MODE": "fast"})
    assert "_MODE: database.checkpoint_channel_mode: Input should be 'full' or 'delta'" in printed


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("me:hunter2@localhost/db", "must look like sqlite:///threads.db"),
        ("sqlite:///agent.py", "not a database"),
        ("sqlite:///agent.py/threads.db", "agent.py"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "postgresql://me:***@127.0.0.1"),
    ],
)
def test_a_bad_database_is_named_without_its_password(tmp_path, url, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(port=closed.getsockname()[1])
        printed = failure("--port", 0, "--database", url, cwd=write_project(tmp_path))
    assert message in printed
    assert "hunter2" not in printed


def test_a_taken_port_is_reported_before_the_database_is_touched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        printed = failure("--port", port, cwd=write_project(tmp_path))
    assert f"Cannot listen on 127.0.0.1 port {port}: Address already in use" in printed
    assert not (tmp_path / ".deerflow").exists()


def test_a_sqlite_file_has_one_server_and_no_message_has_a_password(serve, tmp_path, database_url):
    url = sa.make_url(database_url)
    if url.host:
        url = url.set(password=url.password or "hunter2")
    database = url.render_as_string(hide_password=False)
    server = serve(write_project(tmp_path), database=database)
    unusable = database + "_missing" if url.host else database
    printed = failure("--port", 0, "--database", unusable, cwd=tmp_path)
    assert ("does not exist" if url.host else "Another deerflow server is using") in printed
    assert f":{url.password}@" not in printed + server.log
    assert answers(server) == ["first"]


def test_every_setting_is_documented_with_its_variable_and_default():
    page = (ROOT / "docs" / "configuration.md").read_text()
    rows = re.findall(r"^\| `([a-z_.]+)` \| `(DEERFLOW_\w+)` \| (.+?) \|", page, re.M)
    assert [row[:2] for row in rows] == [(".".join(k), variable_of(k)) for k in setting_keys()]
    for key, _, documented in rows:
        if default := reduce(getattr, key.split("."), AppConfig()):
            assert documented == ("`true`" if default is True else f"`{default}`")


def test_every_key_of_a_project_is_documented():
    page = (ROOT / "docs" / "projects.md").read_text()
    for model in (Project, HttpConfig, CorsConfig):
        for key in {*model.model_fields, *model.unsupported} - {"file"}:
            assert re.search(rf"[`.]{key}`", page), key
