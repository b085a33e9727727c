"""The life of a connection: one bounded set for the process, tested before each use, and replaced after a failure."""

from collections.abc import Callable
from contextvars import ContextVar

import sqlalchemy as sa
import structlog
from sqlalchemy.pool import ConnectionPoolEntry

from jobs.db.dialect import PREFIX_OPTION, Dialect, DriverConnection, Value

log = structlog.get_logger()

_PING_SECONDS = 5
_wants_plain = ContextVar("wants_plain", default=False)


class ConnectionPool:
    def __init__(
        self, dialect: Dialect, connect: Callable[[bool], DriverConnection], *, size: int, timeout: float
    ) -> None:
        """`connect` is told whether the connection is to be a plain one."""
        self.dialect, self._ping_timeout = dialect, min(timeout, _PING_SECONDS)
        self._generation = 0
        self.engine = sa.create_engine(
            f"{dialect.driver}://",
            creator=lambda: connect(_wants_plain.get()),
            paramstyle=dialect.paramstyle,
            isolation_level="AUTOCOMMIT",  # the dialects begin and end transactions themselves
            skip_autocommit_rollback=True,
            poolclass=sa.QueuePool,
            pool_size=size,
            max_overflow=0,
            pool_timeout=2 * timeout,
            pool_use_lifo=True,
            hide_parameters=True,
            execution_options={"preserve_rowcount": True},  # also for statements of our own making
        )
        _accept_unknown_types(self.engine)
        dialect.set_up_engine(self.engine)
        sa.event.listen(self.engine, "checkout", self._test)
        sa.event.listen(self.engine, "before_cursor_execute", _add_prefix, retval=True)

    def connect(self, *, is_plain: bool) -> sa.Connection:
        """A plain connection is always a new one, in the place of one of the others. Invalidate it after use."""
        token = _wants_plain.set(is_plain)
        try:
            return self.engine.connect()
        finally:
            _wants_plain.reset(token)

    def replace_all(self) -> None:
        """No connection that is open now is handed out again. After a failover they would lead to the old server."""
        self._generation += 1

    def _test(self, conn: DriverConnection, entry: ConnectionPoolEntry, _proxy: object) -> None:
        """Raising DisconnectionError makes SQLAlchemy close this connection, and open another in its place."""
        if "generation" not in entry.info:  # it has just been opened
            entry.info["generation"] = self._generation
            return
        if entry.info["generation"] != self._generation or _wants_plain.get():
            raise sa.exc.DisconnectionError
        try:
            self.dialect.set_reply_timeout(conn, self._ping_timeout)
            self.engine.dialect.do_ping(conn)
        except self.engine.dialect.loaded_dbapi.Error as error:
            log.warning("connection lost", error=self.dialect.describe(error), action="opening a new one")
            self.replace_all()
            raise sa.exc.DisconnectionError from None


def _add_prefix(
    _conn: object,
    _cursor: object,
    sql: str,
    parameters: Value,
    context: sa.engine.default.DefaultExecutionContext | None,
    _many: bool,
) -> tuple[str, Value]:
    return (context.execution_options.get(PREFIX_OPTION, "") if context else "") + sql, parameters


class _UnknownType(sa.types.NullType):
    """A type that is newer than SQLAlchemy, such as MySQL's `VECTOR(384)`, whatever arguments it has."""

    def __init__(self, *_arguments: object, **_options: object) -> None:
        pass


class _TypesByName(dict[str, type]):
    def __missing__(self, name: str) -> type:
        return _UnknownType


def _accept_unknown_types(engine: sa.Engine) -> None:
    """Reflecting a table must not fail on a column that we do not use."""
    engine.dialect.ischema_names = _TypesByName(engine.dialect.ischema_names)  # type: ignore[attr-defined]
