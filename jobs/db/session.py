"""A session for a user's own SQL. As under the server's own client, it is new and has the server's defaults."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from jobs.db.dialect import Connect, Dialect, DriverConnection, Limits, Say
from jobs.errors import DatabaseError


class PlainSession:
    def __init__(
        self,
        conn: sa.Connection,
        dialect: Dialect,
        limits: Limits,
        *,
        connect: Connect,
        translate: Callable[[sa.exc.DBAPIError], DatabaseError],
    ) -> None:
        # The user's SQL may change the search path, which must not hide our own tables from a checkpoint.
        self._conn = conn.execution_options(schema_translate_map={None: conn.dialect.default_schema_name})
        self._driver: DriverConnection = conn.connection.driver_connection
        self._dialect, self._limits, self._connect, self._translate = dialect, limits, connect, translate

    @property
    def is_in_transaction(self) -> bool:
        return self._dialect.is_in_transaction(self._driver)

    def send(self, sql: str, say: Say = lambda _: None, *, with_warnings: bool = False) -> int:
        """Returns the rows that the statement changed, or returned."""
        with self._translating():
            rows = self._dialect.send(self._driver, sql, say)
        if with_warnings:
            with suppress(DatabaseError), self._translating():  # The statement has completed in any case.
                self._dialect.ask_for_warnings(self._driver, say)
        return rows

    def cancel(self) -> bool:
        """From another thread, end the statement that is running. True if the session was seen to end with it."""
        with suppress(DatabaseError), self._translating():
            return self._dialect.cancel(self._driver, self._connect)
        return False

    @contextmanager
    def transaction(self, begin: str | None = None, commit: str = "COMMIT") -> Iterator[sa.Connection]:
        """`begin` and `commit` may be the user's own statements. The connection is for our checkpoint."""
        self.send(begin or self._dialect.begin_sql)
        try:
            with self._translating(), self._dialect.freed_if_frozen(self._conn, self._limits):
                yield self._conn
                self.send(commit)
        except BaseException:
            with suppress(DatabaseError):  # then the session is closed, which rolls back too
                self.send("ROLLBACK")
            raise

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise self._translate(error) from None
        except self._conn.dialect.loaded_dbapi.Error as error:
            raise self._translate(sa.exc.DBAPIError(None, None, error)) from None
