"""Statements that SQLAlchemy has no one form for, or runs too slowly for the hot path."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

_Converter = Callable[[Any], Any]


class Upsert:
    """An insert that updates the columns `update` of a row that exists, or else leaves it be."""

    def __init__(
        self,
        table: sa.Table,
        key: Sequence[str],
        update: Sequence[str] = (),
        add: Sequence[str] = (),
    ) -> None:
        """The columns `add` get the sum of both rows."""
        self.table = table
        self.by_dialect: dict[str, sa.Insert] = {}
        inserts: dict[str, sqlite.Insert | postgresql.Insert] = {
            "sqlite": sqlite.insert(table),
            "postgresql": postgresql.insert(table),
        }
        for name, insert in inserts.items():
            changes: dict[str, Any] = {column: insert.excluded[column] for column in update}
            changes |= {column: table.c[column] + insert.excluded[column] for column in add}
            self.by_dialect[name] = (
                insert.on_conflict_do_update(index_elements=key, set_=changes)
                if changes
                else insert.on_conflict_do_nothing(index_elements=key)
            ).execution_options(preserve_rowcount=True)


@dataclass(frozen=True, slots=True)
class Plan:
    """A statement's SQL for one database and one set of parameters, with its type conversions."""

    sql: str
    constants: dict[str, Any]
    #: The names of the parameters, in the order of their placeholders.
    order: Sequence[str]
    to_driver: list[tuple[int, _Converter]]
    from_driver: list[tuple[int, _Converter]]

    def bind(self, parameters: Mapping[str, Any]) -> list[Any]:
        given = {**self.constants, **parameters} if self.constants else parameters
        values = [*map(given.__getitem__, self.order)]
        for index, convert in self.to_driver:
            if (value := values[index]) is not None:
                values[index] = convert(value)
        return values

    def convert(self, rows: list[Any]) -> list[Any]:
        if not self.from_driver:
            return rows
        rows = [*map(list, rows)]
        for row in rows:
            for index, convert in self.from_driver:
                if (value := row[index]) is not None:
                    row[index] = convert(value)
        return rows


class Prepared:
    """A statement that SQLAlchemy compiles once, and that then runs on the driver's own cursor.

    A turn takes some twenty statements, and SQLAlchemy spends ten times as long on each as SQLite.
    The driver must take its parameters by position.
    """

    def __init__(self, statement: sa.Select[*tuple[Any, ...]] | sa.UpdateBase | Upsert) -> None:
        self._statement = statement
        #: The table that it writes to.
        self.table: Any = getattr(statement, "table", None)
        self._columns = list(statement.selected_columns) if isinstance(statement, sa.Select) else []
        #: The names of the selected columns.
        self.names = [str(column.key) for column in self._columns]
        self._plans: dict[Hashable, Plan] = {}
        if self._columns:
            _queries.add(self)

    def plan(self, dialect: sa.Dialect, parameters: Mapping[str, Any]) -> Plan:
        """The parameters of a write say which columns it sets."""
        key = dialect.paramstyle if self._columns else (dialect.paramstyle, *parameters)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._compile(dialect, [*parameters])
        return plan

    def _compile(self, dialect: sa.Dialect, names: list[str]) -> Plan:
        statement = self._statement
        if isinstance(statement, Upsert):
            statement = statement.by_dialect[dialect.name]
        if isinstance(statement, sa.Insert):
            statement = statement.inline()
        compiled = statement.compile(dialect=dialect, column_keys=names)
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        order = compiled.positiontup or []
        return Plan(
            sql=compiled.string,
            constants={name: bind.value for name, bind in binds.items() if not bind.required},
            order=order,
            to_driver=[
                (index, convert)
                for index, name in enumerate(order)
                if not isinstance(kind := binds[name].type, sa.LargeBinary)  # bytes go as they are
                and (convert := kind.dialect_impl(dialect).bind_processor(dialect))
            ],
            from_driver=[
                (index, convert)
                for index, column in enumerate(self._columns)
                if (convert := column.type.dialect_impl(dialect).result_processor(dialect, None))
            ],
        )


_queries: WeakSet[Prepared] = WeakSet()


def compile_queries(dialect: sa.Dialect) -> None:
    """Spare the first requests that work, which takes as long as reading a long thread."""
    for query in [*_queries]:
        query.plan(dialect, {})
