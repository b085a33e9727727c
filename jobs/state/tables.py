"""One queue's share of our tables."""

from collections.abc import Mapping
from functools import cache

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.dialect import Condition, Value
from jobs.errors import DatabaseError
from jobs.state.schema import TABLES


@cache
def _tables_in(schema: str | None) -> sa.MetaData:
    metadata = sa.MetaData(schema=schema)
    for table in TABLES.tables.values():
        table.to_metadata(metadata)
    return metadata


class State:
    def __init__(self, database: Database, schema: str | None, queue: str) -> None:
        self.database, self.schema, self.queue = database, schema, queue
        self.metadata, self._moves = _tables_in(schema), database.moves
        self._tables = {table.name: table for table in self.metadata.tables.values()}

    @property
    def is_outdated(self) -> bool:
        """Whether the database has moved since this was opened. The new one may hold something else."""
        return self._moves != self.database.moves

    def table(self, declared: sa.Table) -> sa.Table:
        """The declared table, in the schema that this queue uses."""
        return self._tables[declared.name]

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
