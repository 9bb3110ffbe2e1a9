"""Importing from a stock saver that has used LangGraph's `EncryptedSerializer`."""

import asyncio
import sys
from contextlib import closing

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from support.command_helpers import at, bound, command, contents, message, play, states, stock
from support.variants import runtime_on

from deerflow.checkpoint import SqlSaver
from deerflow.errors import ConfigError
from deerflow.maintenance.databases import ReadOnlyDatabase
from deerflow.maintenance.decrypting import Decrypting
from deerflow.maintenance.importing import import_thread

pytest.importorskip("command_graphs")

OLD, NEW, WRONG = b"o" * 16, b"n" * 32, b"w" * 24


def encrypted(graph, key):
    graph.checkpointer.serde = EncryptedSerializer.from_pycryptodome_aes(key=key)
    return graph


def bring(source_url, url, thread_id, keys):
    async def scenario():
        async with runtime_on(url) as runtime:
            with closing(ReadOnlyDatabase(source_url)) as source:
                options = {"graph_id": None, "dry_run": False, "keys": keys}
                return await import_thread(
                    source, runtime.database, runtime.threads, thread_id, **options
                )

    return asyncio.run(scenario())


@pytest.mark.parametrize("name", ["plain", "delta"])
def test_encrypted_rows_are_read_among_clear_ones(database_url, tmp_path, name):
    url = f"sqlite:///{tmp_path / 'target.db'}"
    with stock(database_url, name) as graph:
        graph.invoke(message("in the clear"), at("t"))
        play(encrypted(graph, NEW), at("t"), durability="sync")
        expected = states(graph, "t")
    refusals = {(): "no key is given", (WRONG,): "another key", (b"short",): "16, 24 or 32 bytes"}
    for keys, cause in refusals.items():
        with pytest.raises(ConfigError, match=cause):
            bring(database_url, url, "t", keys)
    assert not contents(url)["df_thread_keys"]

    assert bring(database_url, url, "t", [b"short", OLD, NEW]).changed
    assert not bring(database_url, url, "t", [NEW]).changed
    with SqlSaver.from_conn_string(url) as saver:
        assert states(bound(name, saver), "t") == expected


def test_the_command_names_the_missing_key_and_imports_the_other_threads(tmp_path):
    source = f"sqlite:///{tmp_path / 'stock.db'}"
    with stock(source, "plain") as graph:
        graph.invoke(message("one"), at("clear", "plain"))
        encrypted(graph, NEW).invoke(message("one"), at("locked", "plain"))
    url = f"sqlite:///{tmp_path / 'target.db'}"
    output = command(tmp_path, url, "import", "--from", source, fails=True)
    assert "failed locked: The stock saver has encrypted it, and no key is given" in output
    assert "1 thread imported" in output


def test_another_cipher_and_a_missing_package_are_named(monkeypatch):
    theirs = EncryptedSerializer.from_pycryptodome_aes(key=NEW)
    kind, data = theirs.dumps_typed("text")
    with pytest.raises(ConfigError, match="the cipher 'kms'"):
        Decrypting(theirs.serde, [NEW]).loads_typed(("msgpack+kms", data))
    monkeypatch.setitem(sys.modules, "Crypto.Cipher", None)
    with pytest.raises(ConfigError, match="pip install pycryptodome"):
        Decrypting(theirs.serde, [NEW]).loads_typed((kind, data))
