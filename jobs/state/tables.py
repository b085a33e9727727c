"""What our tables have in common. Each is declared in the one module that writes it.

Every table has a `queue` column. Times are milliseconds since the epoch.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import sqlalchemy as sa

from config.times import EPOCH
from jobs.db.database import Database
from jobs.db.dialect import Condition, SqlType, Value
from jobs.errors import DatabaseError

_MILLISECOND = timedelta(milliseconds=1)
_DECLARED = sa.MetaData()


def to_ms(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def from_ms(ms: int) -> datetime:
    return EPOCH + ms * _MILLISECOND


class Instant(sa.TypeDecorator[datetime]):
    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_ms(value)

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else from_ms(value)


def declare(name: str, /, **types: type[SqlType]) -> sa.Table:
    """The table `recrawl_<name>` as queries see it."""
    columns = (sa.Column(column, kind, primary_key=column == "id") for column, kind in types.items())
    return sa.Table(f"recrawl_{name}", _DECLARED, sa.Column("queue", sa.Text), *columns)


@cache
def _tables_in(schema: str | None) -> sa.MetaData:
    # So that every table has been declared. Those of the queue's ledger have, because the assembly imports it.
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    metadata = sa.MetaData(schema=schema)
    for table in _DECLARED.tables.values():
        table.to_metadata(metadata)
    return metadata


class State:
    """One queue's share of the tables."""

    def __init__(self, database: Database, schema: str | None, queue: str) -> None:
        self.database, self.schema, self.queue = database, schema, queue
        self.metadata = _tables_in(schema)
        self._tables = {table.name: table for table in self.metadata.tables.values()}

    def table(self, declared: sa.Table) -> sa.Table:
        """The declared table, in the schema that this queue uses."""
        return self._tables[declared.name]

    def of_queue(self, queue: str) -> "State":
        return State(self.database, self.schema, queue)

    def ours(self, table: sa.Table, job: str | None = None) -> Condition:
        in_queue = table.c.queue == self.queue
        return in_queue if job is None else in_queue & (table.c.job == job)

    def insert(self, conn: sa.Connection, table: sa.Table, **values: object) -> Value:
        """Returns the new row's id, if the table has one."""
        key = conn.execute(table.insert().values({"queue": self.queue, **values})).inserted_primary_key
        return key[0] if key else None

    def ensure_row(self, table: sa.Table, key: Mapping[str, str]) -> None:
        """Replicas race to insert it, and any winner will do."""
        key = {"queue": self.queue, **key}

        def exists() -> bool:
            with self.database.connect() as conn:
                return conn.scalar(sa.select(table.c.queue).filter_by(**key)) is not None

        try:
            if not exists():
                self.database.write(lambda conn: self.insert(conn, table, **key))
        except DatabaseError:
            if not exists():
                raise
