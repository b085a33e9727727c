"""SQLite, where a writer locks the whole file."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from config.database_url import DatabaseUrl
from jobs import errors
from jobs.sql.dialect import Column, Condition, Dialect, Query, begun

MEMORY = DatabaseUrl("sqlite", ":memory:")
_BUSY_MS = 2000
_ERRORS: dict[int, type[errors.DatabaseError]] = {
    sqlite3.SQLITE_BUSY: errors.Contention,
    sqlite3.SQLITE_LOCKED: errors.Contention,
    sqlite3.SQLITE_READONLY: errors.ReadOnly,
    sqlite3.SQLITE_CANTOPEN: errors.LoginRefused,
    sqlite3.SQLITE_NOTADB: errors.LoginRefused,
}


class SQLite(Dialect):
    driver = "sqlite"
    clock_sql = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"
    lanes = 1
    enforces_types = False

    def open(self, url: DatabaseUrl, timeout: float) -> Any:
        if url != MEMORY and not os.path.isfile(url.database):
            raise errors.LoginRefused(
                f"RECRAWL_DATABASE_URL: there is no file {os.path.abspath(url.database)}. "
                "Name the crawler's database; an absolute path takes four slashes (sqlite:////srv/crawl.db)."
            )
        target = url.database if url == MEMORY else f"{Path(url.database).absolute().as_uri()}?mode=rw"
        conn = sqlite3.connect(target, uri=True, timeout=_BUSY_MS / 1000, isolation_level=None, check_same_thread=False)
        conn.text_factory = lambda data: data.decode(errors="replace")  # SQLite stores any bytes as text
        return conn

    def classify(self, error: BaseException) -> type[errors.DatabaseError]:
        if str(error).startswith("no such table"):
            return errors.NoSuchTable
        return _ERRORS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, errors.DatabaseError)

    @contextmanager
    def transaction(self, conn: sa.Connection, frozen_after: int) -> Iterator[None]:
        try:
            with begun(conn, "BEGIN IMMEDIATE"):
                # Now that we hold the lock, COMMIT must not wait long for the crawler's readers.
                conn.exec_driver_sql("PRAGMA busy_timeout = 50")
                yield
        finally:
            if not conn.invalidated:
                conn.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_MS}")

    def migration_lock(self, conn: sa.Connection) -> AbstractContextManager[None]:
        return begun(conn, "BEGIN IMMEDIATE")

    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool:
        return not self.is_read_only(conn)

    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        yield "SQLite has one writer at a time. A crawler without a busy timeout fails during a batch: give it one."

    def is_read_only(self, conn: sa.Connection) -> bool:
        path = Path(conn.exec_driver_sql("PRAGMA database_list").all()[0].file)
        return not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))  # the journal goes beside it

    def rest_after(self, seconds: float) -> float:
        return max(seconds, 0.025)  # a waiting writer only polls, so back-to-back batches would starve it

    def locking(self, query: Query) -> Query:
        return query

    def rows_among(self, columns: Sequence[Column], rows: Sequence[tuple[Any, ...]]) -> Condition:
        # A row-value list alone is not looked up in an index.
        parts = (column.in_({row[place] for row in rows}) for place, column in enumerate(columns))
        return sa.and_(*parts, super().rows_among(columns, rows))
