"""Finding threads, at a cost that follows the page rather than the number of threads."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, Literal

import sqlalchemy as sa
import structlog

from deerflow import jsonio
from deerflow.errors import DamagedDataError, InvalidInputError, KeyUnavailableError
from deerflow.persistence.database import Database
from deerflow.persistence.encryption.ciphers import HIDDEN, keys_of, visible_metadata
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.tables import thread_keys, thread_terms, threads
from deerflow.persistence.thread_keys import KEY_COLUMNS, ThreadKey
from deerflow.persistence.thread_meta import rows
from deerflow.persistence.thread_meta.base import ThreadPage, ThreadQuery, ThreadRecord
from deerflow.persistence.thread_meta.terms import is_decisive, terms_of
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values import objects
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.templates import render

logger = structlog.get_logger(__name__)

Row = sa.Row[*tuple[Any, ...]]

#: Up to this many matches are counted, and sorted. More are found by walking a sorted index.
_FEW = 1000
_MAX_TERMS = 16
_SUMMARY = (
    sa.select(*KEY_COLUMNS, threads.c.summary)
    .join(threads, threads.c.thread_key == thread_keys.c.key)
    .where(thread_keys.c.key == sa.bindparam("key"), threads.c.summary.is_not(None))
)
_TERM_COUNT = sa.select(sa.func.count()).select_from(
    sa.select(thread_terms.c.term)
    .where(thread_terms.c.term == sa.bindparam("term"))
    .limit(_FEW + 1)
    .subquery()
)


class Search:
    """One query, within one transaction."""

    def __init__(self, database: Database, transaction: Transaction, query: ThreadQuery) -> None:
        self._database = database
        self._transaction = transaction
        self._query = query
        self._page_bytes = 0
        #: The keys that are asked for and, in some thread, encrypted. The index lacks their values.
        self._hidden = self._hidden_keys() if keys_of(transaction) else set()
        choices, is_flat = _scope_terms(query.scope, self._hidden)
        # What every alternative of the scope asks for narrows the search as the query's terms do.
        shared = set.intersection(*choices) if choices else set()
        indexed = {key: value for key, value in query.metadata.items() if key not in self._hidden}
        terms = sorted(terms_of(indexed) | shared)
        #: Whether SQL alone decides which threads match.
        self._exact = not query.values and is_decisive(query.metadata) and len(terms) <= _MAX_TERMS
        self._exact &= is_flat and not self._hidden
        counts = {term: self._term_count(term) for term in terms[:_MAX_TERMS]}
        self._rarest = min(counts, key=counts.__getitem__, default=None)
        self._conditions = self._filter(counts)
        if shared not in choices:
            self._conditions.append(self._any_of([sorted(each - shared) for each in choices]))

    def page(self) -> ThreadPage:
        query = self._query
        select = sa.select(*rows.COLUMNS).where(*self._conditions).order_by(*self._order())
        found: Sequence[Row]
        if self._exact:
            select = select.offset(query.offset).limit(query.limit + 1)
            found = self._transaction.execute(select).all()
        else:
            found = list(
                islice(self._verified(select), query.offset, query.offset + query.limit + 1)
            )
        has_more = len(found) > query.limit
        total = query.offset + len(found) if not has_more and (found or not query.offset) else None
        if total is None and self._exact and (few := self._count(_FEW + 1)) <= _FEW:
            total = few
        return ThreadPage([self._record(row) for row in found[: query.limit]], has_more, total)

    def count(self) -> int:
        if self._exact:
            return self._count(None)
        return sum(1 for _ in self._verified(sa.select(*rows.COLUMNS).where(*self._conditions)))

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        """Return what picks the matches, for a query that is joined to the table of threads."""
        if self._exact:
            return self._conditions
        matches = self._verified(sa.select(*rows.COLUMNS).where(*self._conditions))
        keys = [row.thread_key for row in matches]  # as literals, of which any number will do
        return [threads.c.thread_key.in_(sa.bindparam("keys", keys, literal_execute=True))]

    def _count(self, at_most: int | None) -> int:
        matches = sa.select(threads.c.thread_key).where(*self._conditions).limit(at_most)
        if self._rarest is not None:  # a count needs no order, so it can start from the term
            having = thread_terms.alias()
            matches = matches.join(having, having.c.thread_key == threads.c.thread_key)
            matches = matches.where(having.c.term == self._rarest)
        count = sa.select(sa.func.count()).select_from(matches.subquery())
        return int(self._transaction.execute(count).scalar_one())

    def _filter(self, counts: dict[int, int]) -> list[sa.ColumnElement[bool]]:
        query = self._query
        conditions = [threads.c.listed == sa.true()]
        if query.status is not None:
            conditions.append(threads.c.status == query.status)
        if query.ids is not None:
            conditions.append(threads.c.thread_id.in_(query.ids))
        for term in sorted(counts, key=counts.__getitem__):
            having = sa.select(thread_terms.c.thread_key).where(thread_terms.c.term == term)
            if term == self._rarest and counts[term] <= _FEW:
                conditions.append(threads.c.thread_key.in_(having))
            else:
                conditions.append(
                    having.where(thread_terms.c.thread_key == threads.c.thread_key).exists()
                )
        return conditions

    def _any_of(self, choices: list[list[int]]) -> sa.ColumnElement[bool]:
        """Match the threads that have every term of some choice."""
        keys = sa.select(thread_terms.c.thread_key)
        own = keys.where(thread_terms.c.thread_key == threads.c.thread_key)
        each = [[own.where(thread_terms.c.term == term).exists() for term in c] for c in choices]
        condition = sa.or_(sa.false(), *(sa.and_(*tests) for tests in each))
        rarest = [min((self._term_count(term), term) for term in choice) for choice in choices]
        if sum(count for count, _ in rarest) > _FEW:
            return condition
        candidates = keys.where(thread_terms.c.term.in_([term for _, term in rarest]))
        return sa.and_(threads.c.thread_key.in_(candidates), condition)

    def _term_count(self, term: int) -> int:
        return int(self._transaction.execute(_TERM_COUNT, {"term": term}).scalar_one())

    def _order(self) -> list[sa.UnaryExpression[Any]]:
        key = self._query.sort_by
        columns = (
            [threads.c.pinned, threads.c.updated_at, threads.c.thread_id]
            if key == "pinned_first"
            else [threads.c[key], threads.c.thread_key]
        )
        return [column.desc() if self._query.descending else column.asc() for column in columns]

    def _hidden_keys(self) -> set[str]:
        scope = self._query.scope
        asked = {c.key for each in scope.alternatives for c in each} if scope else set()
        asked |= self._query.metadata.keys()
        return {key for key in asked if any(map(self._term_count, terms_of({key: HIDDEN})))}

    def _verified(self, select: sa.Select[*tuple[Any, ...]]) -> Iterator[Row]:
        query, is_encrypted = self._query, bool(keys_of(self._transaction))
        with self._transaction.execute(select) as result:
            for found in result:
                metadata = visible_metadata(found.metadata) if is_encrypted else found.metadata
                if any(metadata.get(key) == HIDDEN for key in self._hidden):
                    metadata = rows.from_columns(self._transaction, found)["metadata"]
                if not jsonio.contains(metadata, query.metadata):
                    continue
                if query.scope and not query.scope.admits(metadata):
                    continue
                values = self._summary(found, query.values)[0] if query.values else None
                parsed = {key: jsonio.loads(data) for key, data in (values or {}).items()}
                if jsonio.contains(parsed, query.values):
                    yield found

    def _record(self, found: Row) -> ThreadRecord:
        query, row = self._query, rows.from_columns(self._transaction, found)
        if "indexed" in row and query.scope and not query.scope.admits(row["metadata"]):
            raise DamagedDataError("The index of metadata lists a thread that it should not")
        record = rows.to_record(row)
        if "problem" in row:
            record["values"], record["interrupts"] = None, {}
        elif query.value_keys or query.interrupts:
            record["values"], record["interrupts"] = self._summary(found, query.value_keys)
            self._weigh(sum(map(len, (record["values"] or {}).values())))
        return record

    def _weigh(self, size: int) -> None:
        """Refuse a page that grows too large. One thread alone is always served."""
        limit = self._query.max_bytes
        if limit and size and self._page_bytes and self._page_bytes + size > limit:
            raise InvalidInputError(
                f"limit: these threads hold more than {limit:,} bytes of state "
                "(server.max_page_bytes). Ask for fewer, or use `select`."
            )
        self._page_bytes += size

    def _summary(
        self, row: Row, keys: Collection[str] | Literal["all"]
    ) -> tuple[dict[str, bytes] | None, dict[str, Any]]:
        """Return the JSON of these values of a thread, and its interrupts."""
        found = self._transaction.execute(_SUMMARY, {"key": row.thread_key}).first()
        if not found or (row.uses_delta and not self._query.delta_values):
            return None, {}
        thread, space = ThreadKey(*found[:-1]), self._database.spaces[row.thread_id]
        try:
            data = thread.cipher(self._transaction).open(threads.c.summary, found[-1])
            values, interrupts = space.open(data)[0]
            wanted = {key: parts for key, parts in values.items() if keys == "all" or key in keys}
            nodes = [part for parts in wanted.values() for part in parts if isinstance(part, Node)]
            objects.load(self._transaction, thread, space, nodes)
        except KeyUnavailableError:
            return None, {}
        except DamagedDataError as error:  # one damaged thread must not hide the list of all
            logger.error("thread is damaged", thread_id=row.thread_id, cause=str(error))
            return None, {}
        rendered = {key: render(parts, self._database.serde) for key, parts in wanted.items()}
        return rendered, jsonio.loads(interrupts)


def _scope_terms(scope: MetadataFilter | None, hidden: set[str]) -> tuple[list[set[int]], bool]:
    """Return the terms of each alternative, and whether having them proves that it holds."""
    alternatives = scope.alternatives if scope else ((),)
    indexed = [[{c.key: c.value} for c in each if c.key not in hidden] for each in alternatives]
    choices = [{term for part in each for term in terms_of(part)} for each in indexed]
    return choices, all(condition.is_flat for each in alternatives for condition in each)
