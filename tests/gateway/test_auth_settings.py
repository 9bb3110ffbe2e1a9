"""API keys in the settings, and the refusal to be open to the network by accident."""

import socket

import pytest
from support.scratch_projects import write_project
from support.servers import deerflow

from deerflow.config.app_config import load_app_config
from deerflow.config.project import Project
from deerflow.config.server import ServerConfig
from deerflow.errors import ConfigError
from deerflow_cli.listener import check_exposure

KEY = "a-key-of-enough-characters"


def test_keys_come_from_variables_and_are_never_printed(tmp_path):
    (file := tmp_path / "config.yaml").write_text("server:\n  api_keys: [$ONE_KEY_OF_THE_SERVER]")
    for environment, expected in [
        ({"ONE_KEY_OF_THE_SERVER": KEY}, [KEY]),
        ({"DEERFLOW_SERVER_API_KEYS": f"{KEY}, {KEY}2"}, [KEY, f"{KEY}2"]),
    ]:
        config = load_app_config(file, environment=environment)
        assert [key.get_secret_value() for key in config.server.api_keys] == expected
        assert KEY not in repr(config) + config.model_dump_json()
    with pytest.raises(ConfigError, match="ONE_KEY_OF_THE_SERVER is not set"):
        load_app_config(file, environment={})
    with pytest.raises(ConfigError, match="at least 16 characters") as refusal:
        load_app_config(file, environment={"ONE_KEY_OF_THE_SERVER": "hunter2"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("command", [["serve"], ["worker", "--database", "postgresql:///unused"]])
def test_the_command_refuses_to_listen_beyond_loopback_without_authentication(tmp_path, command):
    result = deerflow(*command, "--host", "0.0.0.0", "--port", 0, cwd=write_project(tmp_path))
    assert (result.returncode, "--allow-anonymous" in result.stderr) == (1, True)
    assert not (tmp_path / ".deerflow").exists()


@pytest.mark.parametrize(
    ("host", "settings", "has_auth", "refusal"),
    [
        ("localhost", {}, False, None),
        ("0.0.0.0", {"allow_anonymous": True}, False, None),
        ("0.0.0.0", {"api_keys": [KEY]}, False, None),
        ("0.0.0.0", {}, True, None),
        ("0", {}, False, "without authentication"),
        ("localhost", {"api_keys": [KEY]}, True, "one of the two"),
    ],
)
def test_what_may_listen_where(host, settings, has_auth, refusal):
    auth = {"path": "a:b"} if has_auth else None
    project = Project.model_validate({"file": "f", "graphs": {"g": "a:b"}, "auth": auth})
    server = ServerConfig.model_validate({"host": host, **settings})
    with socket.socket() as bound:
        bound.bind((host, 0))
        if refusal:
            with pytest.raises(ConfigError, match=refusal):
                check_exposure(server, project, bound)
        else:
            check_exposure(server, project, bound)


def test_settings_that_promise_or_give_away_too_much_get_a_warning():
    keys = {"auth": {"path": "a:b", "disable_studio_auth": False}, "graphs": {"g": "a:b"}}
    keys["webhooks"] = {"headers": {"Authorization": "Bearer of the server"}}
    studio, webhooks = Project.model_validate({"file": "f", **keys}).warnings()
    assert "disable_studio_auth is false" in studio
    assert "allowed_domains" in webhooks
