"""SQLite, where a writer locks the whole file."""

import os
import re
import sqlite3
import string
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

from config.database.url import MEMORY, DatabaseUrl
from jobs import errors
from jobs.db.dialect import (
    Column,
    Condition,
    Connect,
    Dialect,
    DriverConnection,
    Limits,
    Query,
    Say,
    Value,
    explain,
    show_rows,
)
from jobs.db.lossy_text import decode_text

_MOST_MEMORY_KB = 4000
_BUSY_MS = 2000
_ERRORS: dict[int, type[errors.DatabaseError]] = {
    sqlite3.SQLITE_BUSY: errors.Contention,
    sqlite3.SQLITE_LOCKED: errors.Contention,
    sqlite3.SQLITE_READONLY: errors.ReadOnly,
    sqlite3.SQLITE_CONSTRAINT: errors.RowRefused,
    sqlite3.SQLITE_CANTOPEN: errors.LoginRefused,
    sqlite3.SQLITE_NOTADB: errors.LoginRefused,
}


class _Connection(sqlite3.Connection):
    def create_function(self, name: str, *args: Value, **options: Value) -> None:
        """SQLAlchemy would replace SQLite's floor() with Python's, which returns an integer and fails on NULL."""
        if name != "floor":
            super().create_function(name, *args, **options)


class _Compiler(SQLiteCompiler):
    """A parameter is named after its column, but SQLite takes no punctuation in a parameter's name."""

    bindname_escape_characters = MappingProxyType(
        {char: f"_{ord(char)}_" for char in string.punctuation + string.whitespace if char != "_"}
    )


class SQLite(Dialect):
    driver = "sqlite"
    clock_sql = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
    paramstyle = "named"  # SQLAlchemy finds positional parameters by searching the statement, users' text included
    begin_sql = "BEGIN IMMEDIATE"
    has_one_writer = True
    enforces_types = False

    def open(self, url: DatabaseUrl, limits: Limits, *, is_plain: bool) -> DriverConnection:
        if url != MEMORY and not os.path.isfile(url.database):
            raise errors.LoginRefused(
                f"RECRAWL_DATABASE_URL: there is no file {os.path.abspath(url.database)}.",
                "Name the crawler's database; an absolute path takes four slashes (sqlite:////srv/crawl.db).",
            )
        # A database with no name is in memory, but moves to a temporary file if it outgrows its cache.
        target = "" if url == MEMORY else f"{Path(url.database).absolute().as_uri()}?mode=rw"
        conn = sqlite3.connect(
            target,
            uri=True,
            timeout=limits.statement if is_plain else _BUSY_MS / 1000,
            factory=_Connection,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=0,  # lists of keys are written into the statements, so a cache would only fill the memory
        )
        conn.text_factory = decode_text
        if url == MEMORY:
            conn.execute(f"PRAGMA cache_size = -{_MOST_MEMORY_KB}")
        return conn

    def send(self, conn: DriverConnection, sql: str, say: Say) -> int:
        if re.match(r"(?i)PRAGMA\s+(\w+\.)?incremental_vacuum", sql) and not conn.in_transaction:
            conn.executescript(sql)  # A cursor would stop after the first page.
            return 0
        changed_before = conn.total_changes
        returned = show_rows(conn.execute(sql), say)
        return int(conn.execute("SELECT changes()").fetchone()[0]) if conn.total_changes > changed_before else returned

    def cancel(self, conn: DriverConnection, connect: Connect) -> bool:
        conn.interrupt()
        return False

    def is_in_transaction(self, conn: DriverConnection) -> bool:
        return bool(conn.in_transaction)

    def set_up_engine(self, engine: sa.Engine) -> None:
        engine.dialect.statement_compiler = _Compiler

    def set_reply_timeout(self, conn: DriverConnection, seconds: float) -> None:
        """SQLite runs in this process, so it needs no network time-out."""

    def reading(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        return nullcontext()

    def classify(self, error: BaseException) -> type[errors.DatabaseError]:
        if str(error).startswith("no such table"):
            return errors.NoSuchTable
        return _ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, errors.DatabaseError)

    @contextmanager
    def transaction(self, conn: sa.Connection, limits: Limits) -> Iterator[None]:
        try:
            with _immediate(conn):
                if not limits.long_statement:
                    # Now that we hold the lock, COMMIT must not wait long for the crawler's readers.
                    conn.exec_driver_sql("PRAGMA busy_timeout = 50")
                yield
        finally:
            if not conn.invalidated:
                conn.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_MS}")

    def migration_lock(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        return _immediate(conn)

    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool:
        return not self.is_read_only(conn)

    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        yield "SQLite has one writer at a time. A crawler without a busy timeout fails during a batch: give it one."

    def is_read_only(self, conn: sa.Connection) -> bool:
        path = Path(conn.exec_driver_sql("PRAGMA database_list").all()[0].file)
        return not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))  # the journal goes beside it

    def scans_a_table(self, conn: sa.Connection, query: Query) -> bool:
        return any(step["detail"].startswith("SCAN") for step in explain(conn, query, "EXPLAIN QUERY PLAN"))

    def rest_after(self, seconds: float) -> float:
        return max(seconds, 0.025)  # a waiting writer only polls, so back-to-back batches would starve it

    def locking(self, query: Query) -> Query:
        return query

    def rows_among(self, columns: Sequence[Column], rows: Sequence[tuple[Value, ...]]) -> Condition:
        # A row-value list alone is not looked up in an index.
        parts = (column.in_({row[place] for row in rows}) for place, column in enumerate(columns))
        return sa.and_(*parts, super().rows_among(columns, rows))


@contextmanager
def _immediate(conn: sa.Connection) -> Iterator[None]:
    """Begin a transaction that takes the write lock at once. The driver knows whether a ROLLBACK is due."""
    driver: DriverConnection = conn.connection.driver_connection
    conn.exec_driver_sql("BEGIN IMMEDIATE")
    try:
        yield
    finally:
        if not conn.invalidated:
            driver.rollback()
