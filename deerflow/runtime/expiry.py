"""Deleting or pruning the threads whose time to live is up."""

from datetime import timedelta

import structlog

from deerflow.errors import DatabaseUnavailableError, KeyUnavailableError, ThreadBusyError
from deerflow.persistence.columns import now
from deerflow.persistence.thread_meta.base import ThreadRecord
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.runtime.checkpoint_state.savers import saver_for
from deerflow.runtime.threads import ThreadService

logger = structlog.get_logger(__name__)

#: For how long the pruning of an expired thread is put off if its key is not available.
_WAIT_FOR_KEY = timedelta(hours=1)


async def expire_threads(service: ThreadService, store: SqlThreadMetaStore, limit: int) -> None:
    for due in await store.expired(limit):
        try:
            await _expire(service, store, due)
        except ThreadBusyError:
            pass
        except DatabaseUnavailableError:
            raise
        except Exception:  # one thread must not keep the others from expiring
            logger.exception("thread cannot expire", thread_id=due["thread_id"])


async def _expire(service: ThreadService, store: SqlThreadMetaStore, due: ThreadRecord) -> None:
    thread_id, ttl = due["thread_id"], due.get("ttl")
    async with service.runs().hold(thread_id) as journal:
        current = await store.get(thread_id)
        if not current or {**current, "problem": None} != {**due, "problem": None}:
            return  # it has been used since
        if not (ttl and ttl["strategy"] == "keep_latest"):
            await service.erase(journal)
        elif isinstance(current.get("problem"), KeyUnavailableError):  # it must not stay first
            await store.stop_expiry(thread_id, journal, now() + _WAIT_FOR_KEY)
        else:
            await saver_for(service.checkpointer, journal).aprune([thread_id])
            await store.stop_expiry(thread_id, journal)
