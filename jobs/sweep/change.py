"""What a sweep does: a table, a condition, and a write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from jobs.db.dialect import Command, Condition, Value, explain
from jobs.db.key import Key, KeyIndex
from jobs.db.table import Table


@dataclass(frozen=True)
class Update:
    values: Mapping[str, Value] = field(default_factory=dict)  # by column name
    assignments: str | None = None  # a user's own text, such as `tries = tries + 1`


@dataclass(frozen=True)
class Delete:
    pass


def users_condition(text: str | None) -> Condition:
    """The brackets hold an OR together, and the line break ends a trailing comment."""
    return sa.literal_column(f"({text}\n)") if text else sa.true()


def without_index(condition: Condition) -> Condition:
    """The same condition, spelt so that no planner uses an index for it. Rows are then reached by their keys."""
    return sa.Grouping(condition).bool_op("IS")(sa.literal_column("TRUE"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Change:
    table: Table
    key: KeyIndex
    condition: Condition  # tested when the rows are found, and again when they are locked or written
    write: Update | Delete
    # For when rows are reached by key. By default that is `condition`, kept off its own indexes.
    recheck: Condition | None = None
    # Tested once more in the write to rows that we have locked. It must not read other tables, or it could wait.
    guard: Condition | None = None
    # An index that lists the matching rows in key order, if there is one.
    ordered_index: str | None = None

    @property
    def command(self) -> Command:
        return "UPDATE" if isinstance(self.write, Update) else "DELETE"

    @property
    def still_matches(self) -> Condition:
        return without_index(self.condition) if self.recheck is None else self.recheck

    @property
    def can_skip_locking_read(self) -> bool:
        return self.table.dialect.can_refuse_to_wait and self.table.is_transactional

    def verify_locking(self, conn: sa.Connection) -> None:
        """These two have the server plan our statements, which shows a wrong column or a missing grant."""
        explain(conn, self.table.dialect.locking(sa.select(*self.key.columns).where(sa.literal_column("1 = 0"))))

    def verify_write(self, conn: sa.Connection) -> None:
        explain(conn, WriteStatement(self.table, self.write, sa.and_(self.still_matches, sa.literal_column("1 = 0"))))

    def lock(self, conn: sa.Connection, keys: Sequence[Key]) -> list[Key]:
        """Lock those of `keys` that nobody else holds and that still match, and return them."""
        table, key = self.table, self.key
        query = table.select(key.name, *key.columns).where(key.among(keys), self.still_matches)
        return key.fetch(conn, table.dialect.locking(query))

    def write_locked(self, conn: sa.Connection, keys: Sequence[Key]) -> int:
        """Write the rows that `lock` has returned, and count them."""
        if not keys:
            return 0
        among = self.key.among(keys)
        if self.table.is_transactional:
            return self._write(conn, among if self.guard is None else among & self.guard)
        # Nothing is locked in such a table, and a server with GTIDs refuses to mix it with ours in a transaction.
        conn.exec_driver_sql("COMMIT")
        rows = self._write(conn, among & self.still_matches)
        conn.exec_driver_sql("BEGIN")
        return rows

    def write_unless_locked(self, conn: sa.Connection, rows: Condition) -> int:
        """Write those of `rows` that still match, in one statement. Raises Contention if it meets a lock."""
        return self._write(conn, rows & self.still_matches)

    def write_span_unless_locked(self, conn: sa.Connection, after: int, last: int) -> int:
        # InnoDB locks the row at which a range scan stops. This way it is our last row, not the next batch's first.
        [key] = self.key.columns
        return sum(self.write_unless_locked(conn, rows) for rows in ((key > after) & (key < last), key == last))

    def _write(self, conn: sa.Connection, where: Condition) -> int:
        statement = WriteStatement(self.table, self.write, where, self.table.dialect.index_hint(self.key.name))
        return self.table.dialect.write_without_waiting(conn, statement)


class WriteStatement(sa.Executable, sa.ClauseElement):
    """An UPDATE or DELETE. SQLAlchemy's own cannot take a user's SET list as text."""

    inherit_cache = False

    def __init__(self, table: Table, write: Update | Delete, where: Condition, index_hint: str = "") -> None:
        self.target, self.write, self.where, self.index_hint = table, write, where, index_hint


@compiles(WriteStatement)
def _compile(statement: WriteStatement, compiler: SQLCompiler, **options: Value) -> str:
    table, write, hint = statement.target, statement.write, statement.index_hint
    source = compiler.process(table.source, asfrom=True)
    where = compiler.process(statement.where, **options)
    if isinstance(write, Delete):
        if not hint:
            return f"DELETE FROM {source} WHERE {where}"
        # In MySQL, only the form for several tables takes an index hint.
        name = source if table.source is table.clause else compiler.preparer.quote(table.source.name)
        return f"DELETE FROM {name} USING {source} {hint} WHERE {where}"
    # The user's assignments go first, because in MySQL each one sees the values that earlier ones have set.
    assignments = [compiler.process(sa.literal_column(f"{write.assignments}\n"))] if write.assignments else []
    for column, value in write.values.items():
        bound = compiler.process(sa.bindparam(None, value, table.source.c[column].type), **options)
        assignments.append(f"{compiler.preparer.quote_identifier(column)} = {bound}")
    return f"UPDATE {source} {hint} SET {', '.join(assignments)} WHERE {where}"
