"""Which news of the feed one user may have."""

from collections.abc import Iterable

from deerflow import jsonio
from deerflow.errors import DeerflowError
from deerflow.persistence.metadata_filter import Condition, MetadataFilter
from deerflow.persistence.thread_meta.base import ThreadQuery
from deerflow.persistence.thread_meta.terms import terms_of
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.permissions.access import Access
from deerflow.turns.feed import News


class Audience:
    """A user hears of the threads that a search of theirs finds, and that they may read."""

    def __init__(self, access: Access, search: ThreadQuery) -> None:
        self._access = access
        self._search = search
        self._heard_of: set[str] = set()

    async def admits(self, news: News) -> bool:
        if not self._is_asked_for(news) or not self._within(self._search.scope, news):
            return False
        try:
            scope = await self._access.ask(
                "threads", "read", {"thread_id": as_uuid(news.thread_id)}
            )
        except DeerflowError:
            return False
        if not self._within(scope, news):
            return False
        (self._heard_of.discard if news.metadata is None else self._heard_of.add)(news.thread_id)
        return True

    def _is_asked_for(self, news: News) -> bool:
        """A handler may narrow a search by changing its `metadata`, instead of by a filter."""
        if news.metadata is None:
            return terms_of(self._search.metadata) <= news.terms
        return jsonio.contains(news.metadata, self._search.metadata)

    def _within(self, scope: MetadataFilter | None, news: News) -> bool:
        if scope is None or news.metadata is not None:
            return scope is None or scope.admits(news.metadata or {})
        return any(
            _terms(each) <= news.terms
            and (news.thread_id in self._heard_of or all(c.is_flat for c in each))
            for each in scope.alternatives
        )


def _terms(conditions: Iterable[Condition]) -> set[int]:
    return {term for each in conditions for term in terms_of({each.key: each.value})}
