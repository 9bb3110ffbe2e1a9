"""The settings of encryption, and `SqlSaver` with keys."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from support.encrypting import KEY, OTHER_KEY, WITH_KEY, stored_markers
from support.forked import Forked
from support.scratch_projects import write_project

from deerflow.checkpoint import SqlSaver
from deerflow.errors import ConfigError
from deerflow.persistence.encryption import Keys

CONFIG = {"configurable": {"thread_id": "1"}}


def talk(url, **options):
    builder = StateGraph(MessagesState).add_node("a", lambda _: {}).add_edge(START, "a")
    with SqlSaver.from_conn_string(url, **options) as saver:
        return len(builder.compile(saver).invoke({"messages": ["MARK-prompt"]}, CONFIG)["messages"])


def test_the_library_takes_its_key_from_the_caller_or_the_environment(database_url, monkeypatch):
    assert talk(database_url, keys=Keys(KEY)) == 1
    assert talk(database_url, keys=Keys(OTHER_KEY, KEY)) == 2
    with pytest.raises(ConfigError, match="its key is missing"):
        talk(database_url)
    monkeypatch.setenv("LANGGRAPH_AES_KEY", KEY)
    assert talk(database_url) == 3
    assert stored_markers(database_url) == set()


@pytest.mark.parametrize(
    ("env", "manifest", "cause"),
    [
        ({"LANGGRAPH_AES_KEY": "hunter2"}, {}, "a key has 16, 24, 32 or more bytes"),
        ({"LANGGRAPH_AES_KEY": ""}, {}, "LANGGRAPH_AES_KEY is empty"),
        ({"LANGGRAPH_AES_JSON_KEYS": "a"}, {}, "there is no key to encrypt with"),
        ({"LANGGRAPH_AES_FALLBACK_KEYS": KEY}, {}, "there is no key to write with"),
        ({"DEERFLOW_ENCRYPTION_KEY_FILE": "absent"}, {}, "absent: [Errno 2]"),
        ({"DEERFLOW_ENCRYPTION_KEY_FILE": "empty"}, {}, "empty: it is empty"),
        (WITH_KEY, {"store": {"path": "./own.py:none"}}, "store.path: encryption is on"),
        ({}, {"encryption": {"path": "./own.py:none"}}, "expected a langgraph_sdk.Encryption"),
        ({}, {"encryption": {"path": "./own.py:bare"}}, "without blob handlers"),
    ],
)
def test_what_would_leave_content_in_the_clear_stops_the_start(tmp_path, env, manifest, cause):
    own = "from langgraph_sdk import Encryption\nbare, none = Encryption(), None"
    write_project(tmp_path, {"own.py": own, "empty": "\n"}, **manifest)
    with Forked("serve", "--port", 0, cwd=tmp_path, env=env) as refused:
        assert refused.wait() == 1
        assert cause in refused.output
        assert "hunter2" not in refused.output
    assert not list(tmp_path.rglob("threads.db"))
