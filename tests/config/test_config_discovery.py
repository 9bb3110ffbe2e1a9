"""Whose a `config.yaml` is."""

import os
from pathlib import Path

import pytest
from support.forked import ROOT, Forked
from support.scratch_projects import answers, write_project

from deerflow.errors import ConfigError
from deerflow_cli.settings import find_settings


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """Return the settings and the findings in a folder whose `config.yaml` has `content`."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DEERFLOW_")]:
        monkeypatch.delenv(name)

    def read(content, given=None):
        Path("config.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        settings = find_settings(given, {})
        return settings, [each for each in settings.findings(serves=False) if "yaml" in each.text]

    return read


THEIRS = {
    "other keys": "prompts:\n  system: Be brief.",
    "a name for a section": "model: small",
    "names for all sections": "server: example.com\ndatabase: app.db\nlog: true\nmodel: [a, b]",
    "other keys in a section": "database: {host: db, port: 5432, user: app}",
    "half of a section": "database: {url: 'postgresql://app@db/app', pool_size: 5}",
    "common settings": "server: {host: 0.0.0.0, port: 80}\ndatabase: {url: x}\nprompts: {}",
    "another database": "model: {name: a, base_url: b, seed: 1}\ndatabase: {url: 'mysql://db/app'}",
    "plurals": "models: {name: a}\nserver: {port: 80, workers: 4}",
    "keys for a value": "project: {name: shop}",
    "a project's name": "project: shop\nversion: 1",
    "a format string": "log: {level: INFO, format: '%(message)s'}",
    "a list": "- server\n- model",
    "a word": "hello",
    "documents": "model: {name: a}\n---\nmodel: {name: b}",
    "a custom tag": "database:\n  url: !ENV DATABASE_URL",
    "a tag of Python's": "loader: !!python/name:os.getcwd",
    "a repeated key": "prompt: a\nprompt: b",
    "a key that is a number": "1: a\n2.5: b",
    "a template": "{% if big %}\nmodel:\n  name: {{ name }}\n{% endif %}",
    "TOML": "[server]\nport = 80\n[database]\nurl = 'x'",
    "binary": b"\x89PNG\x00\xff\x01",
    "a bad date": "released: 2026-13-45",
    "DeerFlow's": """
        config_version: 34
        log_level: info
        models:
        sandbox: {use: "deerflow.sandbox.local:LocalSandboxProvider"}
        database:
          backend: sqlite
          checkpoint_channel_mode: delta
          checkpoint_delta: {snapshot_frequency: 10}
    """,
}


@pytest.mark.parametrize("kind", THEIRS)
def test_a_projects_own_is_left_alone_with_one_line(settings_of, kind):
    settings, [finding] = settings_of(THEIRS[kind])
    assert settings.file is None
    assert settings.config.database.url is None
    assert settings.config.database.checkpoint_channel_mode == "full"
    assert finding.text.startswith("config.yaml is left alone as the project's own: it has ")
    assert "rename it to deerflow.yaml or pass --config config.yaml" in finding.text


def test_the_line_names_the_cause_and_the_settings_that_are_not_used(settings_of):
    _, [finding] = settings_of("server: {port: 80}\nprompts: {}")
    assert finding.level == "warning"
    assert "it has the key prompts. The server does not use its server.port." in finding.text


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("", []),
        ("# nothing yet", []),
        ("_comment: mine\nserver: {port: 81}\nmodel:", []),
        ("server: {<<: {port: 81}}", []),
        ("server: {port: 81, hots: a}", ["server.hots is ignored; did you mean server.host?"]),
        ("databse: {url: x}", ["databse is ignored; did you mean database?"]),
        ("Server: {port: 81}", ["Server is ignored; did you mean server?"]),
        ("server: {api_key: x}", ["server.api_key is ignored; did you mean server.api_keys?"]),
        ("model: {name: a, base_url: 'http://a', seed: 1}", ["model.seed is ignored"]),
        ("server: {drain_seconds: 1}\nsandbox: []", ["sandbox is ignored"]),
    ],
)
def test_ours_is_read_and_each_stray_key_is_named(settings_of, text, warnings):
    settings, findings = settings_of(text)
    assert settings.file == Path("config.yaml")
    assert [each.text for each in findings] == [f"config.yaml: unknown key {w}" for w in warnings]


def test_a_shortened_key_does_not_cost_the_database(settings_of):
    settings, [finding] = settings_of("database: {url: 'sqlite:///a.db', checkpoint_mode: delta}")
    assert (settings.config.database.url.endswith("a.db"), finding.level) == (True, "typo")


def test_a_key_that_may_be_either_ones_gets_a_suggestion(settings_of):
    _, [finding] = settings_of("database: {uri: 'sqlite:///a.db'}")
    assert "the key database.uri (did you mean database.url?)" in finding.text


def test_a_database_and_a_host_from_a_file_that_may_be_the_projects_are_named(settings_of):
    _, [finding] = settings_of("database: {url: 'sqlite:///app.db'}\nserver: {host: 0.0.0.0}")
    assert finding.text.startswith("config.yaml sets database.url and server.host. If config.yaml")


def test_the_example_is_ours_also_with_stray_keys(settings_of):
    text = (ROOT / "config.yaml").read_text().replace("project:", "#") + "a: 1\nb: 2\n"
    assert settings_of(text)[0].file == Path("config.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("server: {port: many}", "server.port: Input should be a valid integer"),
        ("project: gone", "gone does not exist"),
        ("```yaml\nserver: {port: 1}\n```", "not valid YAML"),
        ("log: {level: loud}", "log.level: Input should be"),
        ("server:\n  port:8000", "server: Input should be a mapping"),
        ("server:\n  host: a\n port: 1", "not valid YAML"),
        ("server\n  port: 1", "not valid YAML"),
        ("server:\n  api_keys: [a\nsandbox: 1", "not valid YAML"),
        ("server: {drain_seconds: 1}\n---\nlog: {}", "not valid YAML"),
        ("# caf\xe9\nserver: {port: 1}".encode("latin-1"), "not valid YAML"),
    ],
)
def test_a_mistake_in_ours_is_an_error_with_the_way_out(settings_of, text, cause):
    with pytest.raises(ConfigError, match=rf"(?s)config.yaml.*{cause}.*empty deerflow.yaml"):
        settings_of(text)


def test_a_named_file_is_always_ours(settings_of):
    settings, _ = settings_of("server: {port: 81}\nprompts: {}", Path("config.yaml"))
    assert settings.config.server.port == 81
    with pytest.raises(ConfigError, match="model: Input should be a mapping"):
        settings_of("model: small", Path("config.yaml"))


def test_deerflow_yaml_settles_it(settings_of):
    Path("deerflow.yaml").write_text("server: {port: 81}\nprompts: {}")
    settings, findings = settings_of("database: {url: 'postgresql://app@db/app'}")
    assert (settings.config.server.port, settings.config.database.url) == (81, None)
    assert findings[0].text == "config.yaml is left alone, since there is a deerflow.yaml"


def test_api_keys_are_never_passed_over(settings_of):
    with pytest.raises(ConfigError, match=r"has server\.api_keys, which must not be passed over"):
        settings_of("server: {api_keys: [0123456789abcdef]}\nprompts: {}\ntools: []")


def test_a_project_is_served_beside_its_own_config_and_with_a_repeated_key(serve, tmp_path):
    manifest = '{"graphs": {"agent": "./gone.py:graph"}, "graphs": {"agent": "./agent.py:graph"}}'
    files = {"config.yaml": "model: small\nprompts: {}", "langgraph.json": manifest}
    server = serve(write_project(tmp_path, files))
    assert answers(server) == ["first"]
    assert server.log.count("config.yaml is left alone") == 1
    assert "langgraph.json: the key graphs is given twice, and the last one counts" in server.log


def test_doctor_counts_a_misspelt_key_as_an_error(tmp_path):
    write_project(tmp_path, {"config.yaml": "server: {prot: 1}"})
    with Forked("doctor", cwd=tmp_path) as doctor:
        assert doctor.wait() == 1
        assert "error  config.yaml: unknown key server.prot is ignored; did you" in doctor.stdout
