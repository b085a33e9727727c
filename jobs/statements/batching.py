"""Decides against the real table whether an SQL job runs in batches. Its text alone was judged when it was read."""

from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa

from config.jobfiles.sql_script import Parts, TableName, Whole
from jobs.db import side_effects
from jobs.db.database import Database
from jobs.db.key import Key, KeyIndex
from jobs.db.table import Table
from jobs.errors import Contention, DatabaseError, Denied, ReadOnly, RowRefused, Unreachable
from jobs.sweep.change import Change, Changed, Delete, Update, users_condition, without_index


def as_change(database: Database, parts: Parts) -> Change | Whole:
    """The server has planned the user's statement, so its names are known to be right."""
    with database.connect() as conn:
        name = _ordinary_table(conn, TableName(parts.schema, parts.table))
        if name is None:
            return Whole(f"`{parts.table}` is a view, or otherwise no ordinary table")
        table = Table(database, conn, name.schema, name.name, alias=parts.alias)
        table.require_policy(parts.verb)
        key = table.find_key(conn)
        if key is None:
            return Whole(f"`{table.name}` has no usable key", remedy=table.key_remedy)
        if reason := _reason_against(conn, table, key, parts):
            return Whole(reason)
    change = _change(table, key, parts)
    try:
        table.require_policy("UPDATE")  # PostgreSQL applies these policies to a locking read
        with suppress(ReadOnly), database.connect() as conn:
            change.verify(conn)
    except (Unreachable, Contention):
        raise
    except Denied:
        remedy = f"Let it SELECT and UPDATE `{table.name}`: a batch locks its rows before it changes them."
        return Whole("this account may not lock the rows of a batch", remedy=remedy)
    except DatabaseError as error:
        return Whole("the server does not accept it in the form of a batch", remedy=error.cause)
    return change


def _ordinary_table(conn: sa.Connection, table: TableName) -> TableName | None:
    """The name as the catalogue spells it. SQLite ignores case, and so do some MySQL servers."""
    inspector = sa.inspect(conn)
    tables = inspector.get_table_names(table.schema)
    if table.name in tables:
        return table
    if conn.dialect.name == "postgresql" or table.name in inspector.get_view_names(table.schema):
        return None
    return next((TableName(table.schema, name) for name in tables if name.casefold() == table.name.casefold()), None)


def _reason_against(conn: sa.Connection, table: Table, key: KeyIndex, parts: Parts) -> str | None:
    if not table.is_transactional:
        return f"`{table.name}` has no transactions, so a batch cannot commit together with its position"
    if side_effects.has_heirs(conn, table):
        return f"other tables inherit from `{table.name}`, and may repeat its keys"
    triggers = side_effects.triggers(conn, table, parts.verb)
    if side_effects.has_rules(conn, table) or any(trigger.is_per_statement for trigger in triggers):
        return f"`{table.name}` has a rule or a statement trigger, which would fire for each batch"

    changed = None
    if parts.verb == "UPDATE":
        assigned = {name.casefold() for name in parts.assigned_columns}
        following = side_effects.columns_that_follow(conn, table, assigned)
        changed = assigned | following
        if column := next((name for name in key.names if name.casefold() in changed), None):
            return f"it changes the key column `{column}`"
        # Rows that all get the same constant cannot make room for each other, so their order does not matter.
        computed = (assigned - {name.casefold() for name in parts.constant_columns}) | following
        unique = (name for index in table.indexes if index.unique for name in index.columns)
        if column := next((name for name in unique if name.casefold() in computed), None):
            return f"it computes the unique column `{column}`, so the order of the rows matters"

    cascades = side_effects.Cascades(conn, table, changed)
    if cascades.come_back():
        return f"a foreign key ties the rows of `{table.name}` to each other"
    for written in parts.subquery_tables:
        other = _ordinary_table(conn, written)
        if other is None:
            return f"a subquery reads `{written.name}`, a view or the like, which may show the rows that it changes"
        if triggers or cascades.reach(other) or side_effects.shares_rows(conn, table, other):
            return f"a subquery reads `{other.name}`, which a trigger, a foreign key or a partition may change with it"
    return None


def _change(table: Table, key: KeyIndex, parts: Parts) -> Change:
    condition = users_condition(parts.condition)
    write = Update(assignments=parts.assignments) if parts.verb == "UPDATE" else Delete()
    if parts.subquery_tables and table.database.url.family == "mysql":
        return _MySQLChangeWithSubquery(table=table, key=key, condition=condition, write=write)
    # MySQL refuses `text_column = 0` in a write, while a read takes it as true. So the write has the condition too.
    return Change(table=table, key=key, condition=condition, write=write, guard=without_index(condition))


class _MySQLChangeWithSubquery(Change):
    """InnoDB locks what a subquery reads in a write's condition. So here the condition is only ever used in reads."""

    @property
    def can_skip_locking_read(self) -> bool:
        return False

    def lock_and_write(self, conn: sa.Connection, keys: Sequence[Key]) -> Changed:
        matching = self.table.select(self.key.name, sa.func.count()).select_from(self.table.source)
        conn.execute(matching.where(self.key.among(keys), self.still_matches)).close()
        # In strict mode, what is a warning in a read would have made the user's own statement fail.
        warnings = [text for level, _, text in conn.exec_driver_sql("SHOW WARNINGS") if level == "Warning"]
        if warnings and "STRICT" in conn.exec_driver_sql("SELECT @@sql_mode").scalar_one():
            raise RowRefused(f"{warnings[0]}.", "Correct the condition, or the row.")
        return super().lock_and_write(conn, keys)
