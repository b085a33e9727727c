"""What the rest of the program asks of a database. The defaults are standard SQL."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import sqlalchemy as sa

from config.database_url import DatabaseUrl
from jobs.errors import DatabaseError

Query: TypeAlias = sa.Select[*tuple[Any, ...]]
Condition: TypeAlias = sa.ColumnElement[bool]
Column: TypeAlias = sa.ColumnClause[Any]
Write: TypeAlias = sa.Update | sa.Delete

PREFIX_OPTION = "statement_prefix"  # an execution option: text to send in front of the statement


class Dialect(ABC):
    driver: str
    clock_sql: str  # the server's time, in milliseconds since the epoch
    lanes = 2  # batches that may be under way at once
    enforces_types = True
    indexes_end_in_key = False  # a secondary index is ordered by the primary key after its own columns

    @abstractmethod
    def open(self, url: DatabaseUrl, timeout: float) -> Any:
        """A driver connection in autocommit mode, which gives up on a reply after `timeout` seconds."""

    @abstractmethod
    def classify(self, error: BaseException) -> type[DatabaseError]: ...

    @abstractmethod
    def transaction(self, conn: sa.Connection, frozen_after: int) -> AbstractContextManager[None]:
        """Commits on success. It hardly waits for locks, and the server ends it if we go quiet inside it."""

    @abstractmethod
    def migration_lock(self, conn: sa.Connection) -> AbstractContextManager[None]: ...

    @abstractmethod
    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool: ...

    @abstractmethod
    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        """Set-ups in which the crawler can still be hurt."""

    @abstractmethod
    def is_read_only(self, conn: sa.Connection) -> bool: ...

    def describe(self, error: BaseException) -> str:
        return str(error).strip().partition("\n")[0]

    def rest_after(self, seconds: float) -> float:
        """How long the crawler must be left alone after a batch that took `seconds`."""
        return 0

    def busy_threads(self, conn: sa.Connection) -> int:
        """Statements that the server is running, other than this one."""
        return 0

    def replica_lag(self, conn: sa.Connection) -> float | None:
        """Seconds behind the primary; None when unknown."""
        return None

    def is_transactional(self, inspector: sa.Inspector, table: str, schema: str | None) -> bool:
        return True

    def unordered_indexes(self, conn: sa.Connection, table: str, schema: str | None) -> set[str]:
        """Indexes that cannot return whole keys in order, where reflection does not tell."""
        return set()

    def through(self, query: Query, table: sa.TableClause, index: str) -> Query:
        return query

    def locking(self, query: Query) -> Query:
        return query.with_for_update(skip_locked=True, key_share=True)

    def write(self, conn: sa.Connection, statement: Write, index: str) -> int:
        """Change rows that we have locked, reaching them through `index`."""
        return conn.execute(statement).rowcount

    def rows_among(self, columns: Sequence[Column], rows: Sequence[tuple[Any, ...]]) -> Condition:
        return sa.tuple_(*columns).in_(rows)

    def values(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[Any]:
        """A query's integers and text, row after row, as fast as can be: rows in any order, numbers perhaps as text."""
        return [value for row in conn.execute(query.limit(limit)) for value in row]

    def integers(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[int]:
        return list(map(int, self.values(conn, query, limit)))

    def on_duplicate(self, key: Sequence[str], columns: Sequence[str]) -> str:
        changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
        return f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"


@contextmanager
def begun(conn: sa.Connection, begin: str) -> Iterator[None]:
    conn.exec_driver_sql(begin)
    try:
        yield
        conn.exec_driver_sql("COMMIT")
    finally:
        conn.rollback()  # after COMMIT there is nothing left to undo


def require_grant(conn: sa.Connection, statement: Query | Write | sa.Insert) -> None:
    """The server checks the grants for a statement that it only plans."""
    statement = statement if isinstance(statement, sa.Insert) else statement.where(sa.false())
    conn.execute(statement, execution_options={PREFIX_OPTION: "EXPLAIN "}).close()
