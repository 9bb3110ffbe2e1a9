"""The variables and manifest keys of LangChain's Agent Server."""

import json
import re
from functools import reduce

import httpx
import pytest
from support.forked import ROOT, Forked
from support.scratch_projects import answers, graph_source, write_project

from deerflow.config import agent_server
from deerflow.config.app_config import AppConfig, load_app_config
from deerflow.config.project import Project
from deerflow.errors import ConfigError

OTEL = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318/"}
HONOURED = [
    ({"N_JOBS_PER_WORKER": "3"}, "server.max_concurrent_runs", 3),
    ({"N_JOBS_PER_WORKER": "0"}, "server.worker", False),
    ({"BG_JOB_TIMEOUT_SECS": " 60 "}, "server.max_run_seconds", 60),
    ({"BG_JOB_SHUTDOWN_GRACE_PERIOD_SECS": "0"}, "server.drain_seconds", 0),
    ({"BG_JOB_MAX_RETRIES": "0"}, "server.max_run_attempts", 1),
    ({"RESUMABLE_STREAM_TTL_SECONDS": "5"}, "server.resumable_retention_seconds", 5),
    ({"LOG_LEVEL": "WARN"}, "log.level", "warning"),
    ({"LOG_JSON": "True"}, "log.format", "json"),
    ({"LOG_COLOR": "false"}, "log.color", False),
]


@pytest.mark.parametrize(("variables", "key", "value"), HONOURED)
def test_a_variable_gives_its_setting(variables, key, value):
    assert reduce(getattr, key.split("."), load_app_config(environment=variables)) == value


def test_traces_go_to_the_collector_only_if_asked_and_over_http():
    def endpoint(variables):
        return load_app_config(environment=variables).telemetry.otlp_endpoint

    asked = OTEL | {"LS_APM_OTEL_ENABLED": "true"}
    grpc = asked | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    assert str(endpoint(asked)) == "http://collector:4318/"
    assert endpoint(OTEL) is endpoint(grpc) is None
    assert next(agent_server.unused(grpc, None)).startswith("LS_APM_OTEL_ENABLED is unused")


def test_our_own_settings_come_first(tmp_path):
    (file := tmp_path / "config.yaml").write_text("server: {max_run_seconds: 7}")
    variables = {"BG_JOB_TIMEOUT_SECS": "never", "N_JOBS_PER_WORKER": "3"}
    variables |= {"DEERFLOW_SERVER_MAX_CONCURRENT_RUNS": "8"}
    server = load_app_config(file, environment=variables).server
    assert (server.max_run_seconds, server.max_concurrent_runs) == (7, 8)


@pytest.mark.parametrize("name", ["N_JOBS_PER_WORKER", "BG_JOB_TIMEOUT_SECS", "BG_JOB_MAX_RETRIES"])
@pytest.mark.parametrize("value", ["many", "-1"])
def test_a_bad_value_is_an_error_that_names_its_variable(name, value):
    with pytest.raises(ConfigError, match=f"^{name}: server"):
        load_app_config(environment={name: value})


def test_an_empty_variable_is_not_set_and_a_foreign_log_level_is_only_named():
    empty = dict.fromkeys(["N_JOBS_PER_WORKER", "LANGGRAPH_AES_JSON_KEYS", "POSTGRES_URI"], "")
    variables = empty | {"LOG_LEVEL": "trace", "LANGGRAPH_AUTH_TYPE": "noop"}
    config = load_app_config(environment=variables)
    assert (config.server, config.log) == (AppConfig().server, AppConfig().log)
    assert [line.split()[0] for line in agent_server.unused(variables, None)] == ["LOG_LEVEL"]
    assert [*agent_server.refusals(variables, has_access_rule=False)] == []


@pytest.mark.parametrize(
    "name", ["LANGGRAPH_AES_KEY", "DEERFLOW_ENCRYPTION_KEY", "DEERFLOW_ENCRYPTION_KEY_FILE"]
)
def test_an_empty_key_is_refused_unless_there_is_another(name):
    with pytest.raises(ConfigError, match=f"^{name} is empty"):
        load_app_config(environment={name: ""})
    config = load_app_config(flags={"encryption.key": "k" * 32}, environment={name: ""})
    assert config.encryption.master_keys() == [b"k" * 32]


def test_a_database_that_was_passed_is_not_called_unused():
    assert [*agent_server.unused({"POSTGRES_URI": "postgresql://a/b"}, "postgresql://a/b")] == []


def with_variables(variables, **http):
    project = Project.model_validate({"file": "f", "graphs": {"a": "a:b"}, "http": http})
    agent_server.apply_http_variables(project, variables)
    return project


def test_the_manifest_comes_before_the_variables_for_http():
    variables = {
        "MOUNT_PREFIX": "/variable/",
        "CORS_CONFIG": '{"allow_origins": ["https://config.test"], "max_age": 1}',
        "CORS_ALLOW_ORIGINS": "https://origins.test",
    }
    http = with_variables(variables, cors={"max_age": 2}).http
    assert http.mount_prefix == "/variable"
    assert (http.cors.allow_origins, http.cors.max_age) == (["https://config.test"], 2)

    cors = with_variables(variables | {"CORS_CONFIG": '{"max_age": 1}'}).http.cors
    assert (cors.allow_origins, cors.max_age) == (["https://origins.test"], 1)

    own = with_variables(variables, mount_prefix="/own", cors={"allow_origins": []})
    assert (own.http.mount_prefix, own.http.cors.allow_origins) == ("/own", [])
    assert set(re.findall(r"(\w+) is unused", " ".join(own.warnings()))) == set(variables)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("MOUNT_PREFIX", "api", "expected a path such as /api"),
        ("CORS_CONFIG", "{allow_origins: []}", "not valid JSON"),
        ("CORS_CONFIG", "[]", "expected an object"),
        ("CORS_CONFIG", '{"allow_origins": ["a.test"]}', "expected an origin"),
    ],
)
def test_a_bad_variable_for_http_is_named(name, value, cause):
    with pytest.raises(ConfigError, match=f"^{name}: .*{cause}"):
        with_variables({name: value})


def test_a_server_follows_its_env_and_the_start_and_doctor_name_the_rest(serve, tmp_path):
    unused = [*agent_server.UNUSED.keys() - {"LANGGRAPH_AUTH"}, "POSTGRES_URI", "DATABASE_URI"]
    variables = dict.fromkeys(unused, "postgresql://app:hunter2@db/app") | {
        "MOUNT_PREFIX": "/agents",
        "CORS_CONFIG": '{"allow_origins": ["https://chat.test"]}',
        "N_JOBS_PER_WORKER": "3",
        "LANGGRAPH_API_URL": "http://elsewhere.test",
    }
    header = (
        "from os import environ\nSEEN = environ['LANGGRAPH_API_URL'], environ['LANGSERVE_GRAPHS']"
    )
    files = {"agent.py": graph_source("*SEEN", header)}
    keys = {"checkpointer": {"backend": "mongo"}, "python_version": "3.12", "env": variables}
    server = serve(write_project(tmp_path, files, **keys))
    assert server.url.endswith("/agents")
    assert answers(server) == [server.url, json.dumps({"agent": "./agent.py:graph"})]
    for origin, status in {"https://chat.test": 200, "https://other.test": 403}.items():
        assert httpx.get(f"{server.url}/info", headers={"origin": origin}).status_code == status

    with Forked("doctor", "--database", server.database, cwd=tmp_path) as doctor:
        assert doctor.wait() == 0, doctor.output
        for printed in (server.log, doctor.stdout):
            assert sorted(re.findall(r"(\w+) is unused: ", printed)) == sorted(unused)
            assert 'pass --database "$POSTGRES_URI"' in printed
            assert "N_JOBS_PER_WORKER sets server.max_concurrent_runs" in printed
            assert "checkpointer.backend is ignored" in printed
            assert "only `deerflow dockerfile` reads python_version" in printed
            assert "hunter2" not in printed


def test_one_run_at_a_time_still_has_its_parallel_nodes(serve, tmp_path):
    source = """
        import threading
        from langgraph.graph import MessagesState, StateGraph

        together, graph = threading.Barrier(4, timeout=30), StateGraph(MessagesState)
        for name in "abcd":
            graph.add_node(name, lambda _: {"messages": [str(together.wait())]})
            graph.add_edge("__start__", name)
    """
    server = serve(write_project(tmp_path, {"agent.py": source}), env={"N_JOBS_PER_WORKER": "1"})
    assert len(server.sdk.runs.wait(None, "agent", input={"messages": []})["messages"]) == 4


def test_the_shells_url_of_the_server_stays(serve, tmp_path):
    files = {"agent.py": graph_source("os.environ['LANGGRAPH_API_URL']")}
    write_project(tmp_path, files, env={"LANGGRAPH_API_URL": "http://env.test"})
    server = serve(tmp_path, env={"LANGGRAPH_API_URL": "https://proxy.test"})
    assert answers(server) == ["https://proxy.test"]


@pytest.mark.parametrize(
    "command",
    [
        "serve --port 0",
        "worker",
        "doctor",
        "convert --to full --all",
        "import --from sqlite:///a",
        "export --to sqlite:///a",
        "prune --keep-last 1",
        "backup a",
    ],
)
def test_encryption_that_would_be_missing_stops_whatever_writes(tmp_path, command):
    write_project(tmp_path, {".env": "LANGGRAPH_ENCRYPTION=0123456789abcdef"}, env=".env")
    with Forked(*command.split(), cwd=tmp_path) as refused:
        assert refused.wait() == 1
        assert "LANGGRAPH_ENCRYPTION asks for a project's encryption handlers" in refused.output
        assert "0123456789abcdef" not in refused.output
    assert not (tmp_path / ".deerflow").exists()


@pytest.mark.parametrize("name", ["LANGGRAPH_AUTH", "LANGGRAPH_AUTH_TYPE"])
def test_authentication_that_would_be_missing_stops_the_start(tmp_path, name):
    with Forked("serve", "--port", 0, cwd=write_project(tmp_path), env={name: "x"}) as refused:
        assert refused.wait() == 1
        assert f"{name} asks for authentication" in refused.output
    assert [*agent_server.refusals({name: "x"}, has_access_rule=True)] == []
    assert next(agent_server.unused({name: "x"}, None)).startswith(f"{name} is unused")


def test_every_variable_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    names = [*agent_server.UNUSED, *(name for variables, *_ in HONOURED for name in variables)]
    assert [name for name in names if f"`{name}`" not in page] == []
