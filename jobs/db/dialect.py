"""What the rest of the program asks of a database. The defaults are standard SQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import sqlalchemy as sa

from config.database.url import DatabaseUrl
from jobs.errors import DatabaseError

# These stand for what a driver hands us, whose types are only known when the program runs.
Value: TypeAlias = Any
DriverConnection: TypeAlias = Any

Query: TypeAlias = sa.Select[*tuple[Value, ...]]
Condition: TypeAlias = sa.ColumnElement[bool]
Column: TypeAlias = sa.ColumnElement[Value]
SqlType: TypeAlias = sa.types.TypeEngine[Value]
Command: TypeAlias = Literal["SELECT", "UPDATE", "DELETE"]

Connect: TypeAlias = Callable[[], AbstractContextManager[sa.Connection]]
Say: TypeAlias = Callable[[str], None]
_ROWS_SHOWN, _LONGEST_VALUE = 10, 2000
_IS_COMMITTED = "is_committed"
SERVER_CODEC = "server_codec"  # an attribute of SQLAlchemy's dialect, where the server cannot store all of Unicode
PREFIX_OPTION = "statement_prefix"  # an execution option: text to send in front of the statement


@dataclass(frozen=True)
class Limits:
    """Time limits, in seconds. The server enforces them, so they hold even if this process freezes or dies."""

    statement: float  # an ordinary statement; also the longest wait for a lock
    frozen: int  # silence on our side inside a transaction
    long_statement: float | None = None  # set only while a statement goes through a whole table

    @property
    def in_force(self) -> float:
        return self.long_statement or self.statement


class Dialect(ABC):
    driver: str
    clock_sql: str  # the server's time, in milliseconds since the epoch
    paramstyle = "pyformat"
    begin_sql = "BEGIN"
    check_constraints_sql: str | None = None  # makes the checks that would otherwise wait for the COMMIT
    has_one_writer = False  # a transaction that writes shuts all others out
    enforces_types = True
    indexes_end_in_key = False  # a secondary index is ordered by the primary key after its own columns
    needs_bounds_on_key_lists = False  # or else it may scan the whole table for a long list of keys
    can_refuse_to_wait = True  # an UPDATE or DELETE can be told to fail rather than wait for a locked row

    @abstractmethod
    def open(self, url: DatabaseUrl, limits: Limits, *, is_plain: bool) -> DriverConnection:
        """A connection in autocommit mode. A plain one keeps the server's defaults, as the server's own client does."""

    @abstractmethod
    def send(self, conn: DriverConnection, sql: str, say: Say) -> int:
        """Run a user's statement as it stands. Returns the rows that it changed or returned.

        The server's notices and the first rows of a result go to `say`.
        """

    def ask_for_warnings(self, conn: DriverConnection, say: Say) -> None:  # noqa: B027
        """Pass on the last statement's warnings, if the server does not send them by itself."""

    @abstractmethod
    def cancel(self, conn: DriverConnection, connect: Connect) -> bool:
        """From another thread, end the statement that `conn` is running. `connect` gives a second connection.

        It may end the session too, and then returns True once the server has let go of it.
        """

    @abstractmethod
    def is_in_transaction(self, conn: DriverConnection) -> bool: ...

    def freed_if_frozen(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        """Have the server end the transaction that has just begun, if we fall silent."""
        return nullcontext()

    @abstractmethod
    def set_reply_timeout(self, conn: DriverConnection, seconds: float) -> None:
        """From now on, give up on a reply after this long."""

    @abstractmethod
    def classify(self, error: BaseException) -> type[DatabaseError]: ...

    @abstractmethod
    def reading(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        """Statements that need no common transaction, each of which sees what is committed when it starts."""

    @abstractmethod
    def transaction(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]:
        """Begin a transaction, which `commit` ends. It hardly waits for locks, unless it is for a long statement."""

    @abstractmethod
    def migration_lock(self, conn: sa.Connection, limits: Limits) -> AbstractContextManager[None]: ...

    @abstractmethod
    def can_create_tables(self, conn: sa.Connection, schema: str | None) -> bool: ...

    @abstractmethod
    def hazards(self, conn: sa.Connection, status_is_indexed: bool) -> Iterator[str]:
        """Set-ups in which the crawler can still be hurt."""

    @abstractmethod
    def is_read_only(self, conn: sa.Connection) -> bool: ...

    @abstractmethod
    def scans_a_table(self, conn: sa.Connection, query: Query) -> bool:
        """Whether the server's plan for `query` goes through a whole table or index."""

    def set_up_engine(self, engine: sa.Engine) -> None:  # noqa: B027
        """Called once, before the first connection."""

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

    def schema_of(self, conn: sa.Connection, table: str) -> str | None:
        """The schema in which the search path finds a table, if the server has such a path."""
        return None

    def publications(self, conn: sa.Connection, schema: str | None) -> list[str]:
        """The publications that would replicate a new table's rows without its definition."""
        return []

    def strangers(self, conn: sa.Connection, table: str, schema: str | None) -> list[str]:
        """The roles that stand for anybody, and may write to a table of ours. It need not exist yet."""
        return []

    def is_transactional(self, conn: sa.Connection, table: str, schema: str | None) -> bool:
        return True

    def unordered_indexes(self, conn: sa.Connection, table: str, schema: str | None) -> set[str]:
        """Indexes that cannot return whole keys in order, where reflection does not tell."""
        return set()

    def row_security(self, conn: sa.Connection, table: str, schema: str | None) -> set[Command] | None:
        """The commands for which a policy gives this account any rows. None if row-level security does not apply."""
        return None

    def lossy_text_columns(self, conn: sa.Connection, table: str, schema: str | None) -> dict[str, str]:
        """The columns in whose character set two values can stand for one character, each with that set's name."""
        return {}

    def index_hint(self, index: str) -> str:
        """Text that follows a table's name, and keeps the server on `index`."""
        return ""

    def locking(self, query: Query) -> Query:
        """Locks the rows that nobody else holds, and leaves out the others."""
        return query.with_for_update(skip_locked=True, key_share=True)

    def write_without_waiting(self, conn: sa.Connection, statement: sa.Executable) -> int:
        """Returns the rows changed. Where `can_refuse_to_wait`, it raises rather than wait for a lock."""
        return conn.execute(statement).rowcount

    def rows_among(self, columns: Sequence[Column], rows: Sequence[tuple[Value, ...]]) -> Condition:
        return sa.tuple_(*columns).in_(rows)

    def columns(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[Sequence[Value]]:
        """Read columns of integers or text, as fast as can be. Rows may come in any order, and numbers as text."""
        rows = conn.execute(query.limit(limit)).all()
        return [[row[place] for row in rows] for place in range(len(query.selected_columns))]

    def integers(self, conn: sa.Connection, query: Query, limit: int | None = None) -> list[int]:
        return list(map(int, self.columns(conn, query, limit)[0]))

    def rows_as_sql(self, conn: sa.Connection, first: str, columns: Sequence[Sequence[Value]]) -> str:
        """Write rows out for an INSERT, because binding the values would take longer than running it.

        Each row starts with the text `first`. A column holds either integers, or text and NULL.
        """
        start = f"({literals(conn, [first])[0]},"
        rows = map(",".join, zip(*(literals(conn, column) for column in columns), strict=True))
        return f"VALUES {start}{f'),{start}'.join(rows)})"

    def on_duplicate(self, key: Sequence[str], columns: Sequence[str]) -> str:
        changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
        return f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"


@contextmanager
def begun(conn: sa.Connection, begin: str) -> Iterator[None]:
    """Start a transaction with the statement `begin`. It is rolled back unless `commit` is called."""
    conn.info[_IS_COMMITTED] = False
    try:
        conn.exec_driver_sql(begin)
        yield
    finally:
        if not conn.invalidated and not conn.info[_IS_COMMITTED]:
            tidy_up(conn, "ROLLBACK")


def commit(conn: sa.Connection) -> None:
    conn.exec_driver_sql("COMMIT")
    conn.info[_IS_COMMITTED] = True


def tidy_up(conn: sa.Connection, statement: str) -> None:
    """Put a connection back in order, or else close it. Whatever happened before this keeps its own outcome."""
    if not conn.invalidated:
        try:
            conn.exec_driver_sql(statement)
        except sa.exc.DBAPIError:
            conn.invalidate()


def explain(conn: sa.Connection, statement: sa.Executable, keyword: str = "EXPLAIN") -> list[dict[str, Value]]:
    """The server's plan for a statement that it does not run."""
    with conn.execute(statement, execution_options={PREFIX_OPTION: f"{keyword} "}) as result:
        cursor = result.cursor  # SQLAlchemy would give the plan's columns the names of the statement's own
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def show_rows(rows: Iterable[Sequence[object]], say: Say) -> int:
    """Say the first rows of a result, and count them all."""
    count = 0
    for count, row in enumerate(rows, start=1):
        if count <= _ROWS_SHOWN:
            say(" | ".join(map(_as_shown, row)))
    return count


def _as_shown(value: object) -> str:
    if isinstance(value, bytes):
        return value[:_LONGEST_VALUE].decode(errors="replace")
    return "NULL" if value is None else str(value)[:_LONGEST_VALUE]


def literals(conn: sa.Connection, values: Sequence[Value]) -> list[str]:
    """Write integers, or else text and None, as SQL."""
    if isinstance(values[0], int):
        return list(map(int.__repr__, values))
    compiler, kind = conn.dialect.statement_compiler(conn.dialect, None), sa.String()
    return ["NULL" if value is None else compiler.render_literal_value(value, kind) for value in values]
