"""A run's calls go with its journal, and are stored all the same if that fails them."""

from concurrent.futures import wait
from uuid import uuid4

import pytest

from deerflow.errors import HoldLostError
from deerflow.persistence import usage
from deerflow.persistence.database import Database
from deerflow.persistence.events import EventStore
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_keys import lock_thread
from deerflow.runtime.usage.ledger import Account, Ledger
from deerflow.runtime.usage.pricing import NO_PRICES


@pytest.mark.parametrize("fate", ["flushed", "discarded", "displaced"])
def test_a_call_is_stored_once_whatever_becomes_of_its_journal(database_url, fate):
    def calls():
        found = database.read(lambda t: usage.of_threads(t, ["thread"]))
        return usage.Counts.sum(found.get("thread", {}).values()).calls

    def call():
        account.meter.on_chat_model_start({}, [], run_id=(call_id := uuid4()))
        account.meter.on_llm_end(None, run_id=call_id)

    with Database(database_url) as database:
        holder = "another" if fate == "displaced" else "ours"
        database.write(lambda t: lock_thread(t, "thread").set_holder(t, holder))
        journal = Journal(EventStore(database), "thread", "ours")
        spender = usage.Spender("thread", "assistant", "graph", "ann")
        account = Account(Ledger(database, NO_PRICES), spender, journal)
        call()
        assert journal.needs_flush and calls() == 0
        if fate == "discarded":
            journal.discard()
        assert isinstance(journal.flush().exception(), HoldLostError) == (fate == "displaced")
        assert calls() == (fate == "flushed")
        assert len(wait(account.close()).done) == (fate != "flushed")
        call()
        wait(account.close())
        assert calls() == 2
