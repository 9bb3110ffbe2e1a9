"""Deleting or pruning the threads whose time to live is up."""

import structlog

from deerflow.errors import DatabaseUnavailableError, ThreadBusyError
from deerflow.persistence.thread_meta.base import ThreadRecord
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.runtime.summaries import saver_for
from deerflow.runtime.threads import ThreadService

logger = structlog.get_logger(__name__)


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
    async with service.runs().hold(thread_id) as hold:
        if await store.get(thread_id) != due:
            return  # it has been used since
        if ttl and ttl["strategy"] == "keep_latest":
            await saver_for(service.checkpointer, hold).aprune([thread_id])
            await store.stop_expiry(thread_id, hold)
        else:
            await service.erase(hold)
