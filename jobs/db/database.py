"""The one way to a database. Every wait is bounded, and driver errors become ours here."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import sqlalchemy as sa
import structlog

from config.database.url import MEMORY, DatabaseUrl
from config.errors import SettingsError
from jobs.db.dialect import Dialect, DriverConnection, Limits, commit
from jobs.db.liveness import Liveness
from jobs.db.pool import ConnectionPool
from jobs.db.session import PlainSession
from jobs.errors import (
    Contention,
    DatabaseError,
    LimitReached,
    LoginRefused,
    NoSuchTable,
    RowRefused,
    TooSlow,
    Unreachable,
)

log = structlog.get_logger()

T = TypeVar("T")

LOCK_PATIENCE = 10.0  # seconds for which we keep coming back to something that is locked
LONG_TIMEOUT = 6 * 3600  # seconds for a statement that goes through a whole table
_LONGEST_CONNECTION = 300  # seconds
_UNTIL_A_CLOSE_COUNTS = 0.3  # seconds
_REPLY_MARGIN = 1  # seconds that we wait beyond the server's own limit, so that its message comes first


class Database:
    """Nothing is looked up or opened until it is used, so a process with no database URL can still have one of these.

    Never ask for a connection while holding another: there may be only two in the whole process.
    """

    def __init__(
        self,
        locate: Callable[[], DatabaseUrl],
        *,
        timeout: float = 30,
        frozen_after: int = 5,
        max_connections: int = 1,
        liveness: Liveness | None = None,
        mask: Callable[[str], str] = str,
    ) -> None:
        """`locate` is called at each connect. A transaction that is quiet for `frozen_after` seconds is ended.

        `mask` takes the secrets out of the server's error text.
        """
        self._locate, self._limits, self._mask = locate, Limits(timeout, frozen_after), mask
        self._liveness = liveness or Liveness(allowance=0)
        self.timeout, self.max_connections = timeout, max_connections
        # Long statements always leave one connection free, for the leases and the short jobs.
        self._long_turns = threading.BoundedSemaphore(max(1, max_connections - 1))
        self._changing_pool = threading.Lock()
        self._pool: ConnectionPool | None = None
        self._place: str | None = None
        self._connected_at = time.monotonic()
        self.moves = 0  # how often the settings have led to another database, or the SQLite file has been replaced

    @classmethod
    def in_memory(cls) -> "Database":
        return cls(lambda: MEMORY)

    @cached_property
    def url(self) -> DatabaseUrl:
        return self._locate()

    def follow_settings(self) -> DatabaseUrl:
        """Look up where the database is now. If it has moved, no connection to the old one is handed out again.

        Old connections are replaced in any case, because a host's name may lead to another server by now.
        """
        url = self._locate()
        if url.family != self.url.family:
            raise SettingsError("RECRAWL_DATABASE_URL_FILE: it now names another kind of database. Restart recrawl.")
        place = f"{url.canonical} {_file_id(url)}"
        with self._changing_pool:
            has_moved, self.url, self._place = self._place not in (None, place), url, place
            self.moves += has_moved
            if self._pool and has_moved:  # SQLAlchemy remembers the server's version and the default schema.
                self._pool.engine.dispose()
                self._pool = None
            if self._pool and time.monotonic() - self._connected_at > _LONGEST_CONNECTION:
                self._connected_at = time.monotonic()
                self._pool.replace_all()
        if has_moved:
            log.info("database has moved", database=str(url))
        return url

    @property
    def is_in_memory(self) -> bool:
        return self.url == MEMORY

    @property
    def dialect(self) -> Dialect:
        return self._connections().dialect

    @property
    def engine(self) -> sa.Engine:
        return self._connections().engine

    @property
    def clock(self) -> sa.ColumnElement[int]:
        return sa.literal_column(f"({self.dialect.clock_sql})", sa.BigInteger)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection for reads. On PostgreSQL, a statement that fails spoils the rest of the block."""
        with self._checked_out(self._limits) as conn, self.dialect.reading(conn, self._limits):
            yield conn

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Begin a transaction. It is rolled back unless `commit` is called."""
        with self._checked_out(self._limits) as conn, self.dialect.transaction(conn, self._limits):
            yield conn

    @contextmanager
    def long_transaction(self, while_waiting: Callable[[], None]) -> Iterator[sa.Connection]:
        """The same for a write that goes through a whole table. It waits for locks, as it would under cron."""
        with (
            self._long_turn(LONG_TIMEOUT, while_waiting) as limits,
            self._checked_out(limits) as conn,
            self.dialect.transaction(conn, limits),
        ):
            yield conn

    @contextmanager
    def long_read(self, seconds: float = LONG_TIMEOUT) -> Iterator[sa.Connection]:
        """A connection for a read that goes through a whole table."""
        with (
            self._long_turn(seconds, self._liveness.progress) as limits,
            self._checked_out(limits) as conn,
            self.dialect.reading(conn, limits),
        ):
            yield conn

    @contextmanager
    def plain_session(self, seconds: float | None, while_waiting: Callable[[], None]) -> Iterator[PlainSession]:
        """A session for a user's statements, of which each may take `seconds`. Its holder may connect once more."""
        reply_within = seconds + self.timeout if seconds else LONG_TIMEOUT
        with self._long_turn(reply_within, while_waiting) as limits, self._checked_out(limits, is_plain=True) as conn:
            try:
                yield PlainSession(conn, self.dialect, limits, connect=self.connect, translate=self._translate)
            finally:
                conn.invalidate()

    @contextmanager
    def migrating(self) -> Iterator[sa.Connection]:
        """A connection for DDL, while no other process migrates."""
        limits = Limits(statement=20, frozen=20, long_statement=LONG_TIMEOUT)  # A migration may copy millions of rows.
        with self._checked_out(limits) as conn, self.dialect.migration_lock(conn, limits):
            yield conn
            commit(conn)

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Call `work` in a transaction, and commit. It is tried again while it meets locks."""

        def once() -> T:
            with self.transaction() as conn:
                result = work(conn)
                commit(conn)
            return result

        return retry_on_lock(once)

    def close(self) -> None:
        if self._pool:
            self._pool.engine.dispose()

    def _connections(self) -> ConnectionPool:
        with self._changing_pool:
            self._pool = self._pool or ConnectionPool(
                _dialect(self.url.family), self._open, size=self.max_connections, timeout=self._limits.statement
            )
            return self._pool

    @contextmanager
    def _long_turn(self, seconds: float, while_waiting: Callable[[], None]) -> Iterator[Limits]:
        while not self._long_turns.acquire(timeout=1):  # whoever has the turn is bounded by a time-out too
            while_waiting()
        try:
            yield replace(self._limits, long_statement=max(self._limits.statement, seconds))
        finally:
            self._long_turns.release()

    @contextmanager
    def _checked_out(self, limits: Limits, *, is_plain: bool = False) -> Iterator[sa.Connection]:
        pool = self._connections()
        self._liveness.progress()
        try:
            with pool.connect(is_plain=is_plain) as conn:
                pool.dialect.set_reply_timeout(conn.connection.driver_connection, limits.in_force + _REPLY_MARGIN)
                self._liveness.progress(next_wait=limits.long_statement or 0)
                yield conn
        except sa.exc.TimeoutError:
            raise Unreachable(
                f"{self.url}: all {self.max_connections} of our connections stayed busy.",
                "Look at the server's load, or raise RECRAWL_DATABASE_MAX_CONNECTIONS.",
            ) from None
        except sa.exc.DBAPIError as driver_error:
            error = self._translate(driver_error)
            # A database in memory lives in its one connection.
            if not (isinstance(error, Contention | RowRefused) or self.is_in_memory):
                pool.replace_all()
            raise error from None
        finally:
            self._liveness.progress()

    def _open(self, is_plain: bool) -> DriverConnection:
        try:
            url = MEMORY if self.is_in_memory else self.follow_settings()
            try:
                return self.dialect.open(url, self._limits, is_plain=is_plain)
            except Exception as error:
                if self.dialect.classify(error) is not LimitReached:
                    raise
            time.sleep(_UNTIL_A_CLOSE_COUNTS)  # This connection may replace one that the server has not let go of yet.
            return self.dialect.open(url, self._limits, is_plain=is_plain)
        except UnicodeError:
            raise SettingsError("RECRAWL_DATABASE_URL: it, or the password, is not valid UTF-8. Retype it.") from None
        except ValueError as error:  # a TLS file has changed since the start
            raise SettingsError(f"RECRAWL_DATABASE_URL: {error}") from None

    def _translate(self, error: sa.exc.DBAPIError) -> DatabaseError:
        cause = error.orig or error
        kind = self.dialect.classify(cause)
        if error.connection_invalidated and kind is not TooSlow:  # some time-outs end the session
            kind = Unreachable
        remedy, password = kind.remedy, self.url.password or ""
        if kind is LoginRefused and password != password.strip("'\" \r"):
            remedy += " The password is taken literally, with any quotes or spaces round it."
        if kind is NoSuchTable and "recrawl_" in str(cause):
            remedy = "Run `recrawl migrate`, which creates any of recrawl's tables that is missing."
        return kind(f"{self.url}: {self._mask(self.dialect.describe(cause)).rstrip('.')}.", remedy)


def retry_on_lock(attempt: Callable[[], T], patience: float | None = None) -> T:
    deadline = time.monotonic() + (patience or LOCK_PATIENCE)
    while True:
        try:
            return attempt()
        except Contention:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _file_id(url: DatabaseUrl) -> int | None:
    with suppress(OSError):
        return os.stat(url.database).st_ino if url.family == "sqlite" else None
    return None


def _dialect(family: str) -> Dialect:
    """A process loads only the driver that it uses, since each takes several MB."""
    if family == "mysql":
        from jobs.db.mysql import MySQL

        return MySQL()
    if family == "sqlite":
        from jobs.db.sqlite import SQLite

        return SQLite()
    try:
        from jobs.db.postgres import Postgres
    except ImportError:
        raise SettingsError(
            "RECRAWL_DATABASE_URL: PostgreSQL needs the `postgres` extra. Install recrawl again as '.[postgres]'."
        ) from None
    return Postgres()
