"""What a write to a table sets off besides its own assignments. Only the server's catalogue is read."""

import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from config.jobfiles.sql_script import TableName
from jobs.db.table import Table, as_text
from jobs.errors import Denied

_PG_TABLE = "to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table)))"
_MYSQL_SCHEMA = "COALESCE(:schema, DATABASE())"
_TRIGGERS = {
    # In tgtype, 1 stands for FOR EACH ROW, 8 for DELETE and 16 for UPDATE. A partition may have triggers of its own.
    "postgresql": f"""
        SELECT p.prosrc, t.tgtype & 1 = 0 OR t.tgoldtable IS NOT NULL OR t.tgnewtable IS NOT NULL
        FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
        WHERE (t.tgrelid = {_PG_TABLE} OR t.tgrelid IN (SELECT relid FROM pg_partition_tree({_PG_TABLE})))
          AND NOT t.tgisinternal AND t.tgtype & CASE :command WHEN 'DELETE' THEN 8 ELSE 16 END > 0""",
    "mysql": f"""
        SELECT action_statement, 0 FROM information_schema.triggers
        WHERE event_object_schema = {_MYSQL_SCHEMA} AND event_object_table = :table
          AND event_manipulation = :command""",
    "sqlite": """
        SELECT sql, 0 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :table COLLATE NOCASE
          AND sql LIKE '%' || :command || '%'""",
}
_PG_RULES = f"SELECT 1 FROM pg_rewrite WHERE ev_class = {_PG_TABLE}"
_PG_HEIRS = f"""
    SELECT 1 FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid
    WHERE i.inhparent = {_PG_TABLE} AND NOT c.relispartition"""
_PG_ANCESTORS = f"""
    WITH RECURSIVE up(id) AS (
      SELECT {_PG_TABLE}::oid UNION SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = id)
    SELECT id FROM up"""
_MYSQL_ON_UPDATE = f"""
    SELECT column_name FROM information_schema.columns
    WHERE table_schema = {_MYSQL_SCHEMA} AND table_name = :table AND extra LIKE '%on update%'"""
_ROW_ID_NAMES = {"rowid", "oid", "_rowid_", "_rowid"}  # SQLite's and MySQL's other names for an integer primary key


class Trigger(NamedTuple):
    body: str
    is_per_statement: bool


def triggers(conn: sa.Connection, table: Table, command: str) -> list[Trigger]:
    """MySQL shows them only to an account with the TRIGGER grant."""
    rows = conn.execute(sa.text(_TRIGGERS[table.database.url.family]), _naming(table) | {"command": command})
    return [Trigger(as_text(body), bool(is_per_statement)) for body, is_per_statement in rows]


def has_rules(conn: sa.Connection, table: Table) -> bool:
    return _is_postgres(conn) and conn.execute(sa.text(_PG_RULES), _naming(table)).first() is not None


def has_heirs(conn: sa.Connection, table: Table) -> bool:
    """Tables that INHERIT from it. Unlike partitions, they may repeat its keys."""
    return _is_postgres(conn) and conn.execute(sa.text(_PG_HEIRS), _naming(table)).first() is not None


def shares_rows(conn: sa.Connection, table: Table, other: TableName) -> bool:
    """Whether one of the two is a partition or an heir of the other."""
    if not _is_postgres(conn):
        return False
    ours, theirs = (conn.scalars(sa.text(_PG_ANCESTORS), _naming(each)).all() for each in (table, other))
    return ours[0] in theirs or theirs[0] in ours


def columns_that_follow(conn: sa.Connection, table: Table, assigned: Collection[str]) -> set[str]:
    """The columns that the server changes when an UPDATE assigns these. All names are case-folded."""
    following: set[str] = set()
    if table.database.url.family == "mysql":
        following |= {as_text(name).casefold() for name in conn.scalars(sa.text(_MYSQL_ON_UPDATE), _naming(table))}
    if _ROW_ID_NAMES.intersection(assigned).difference(name.casefold() for name in table.info):
        following |= {name.casefold() for name in table.primary}
    for trigger in triggers(conn, table, "UPDATE"):
        following |= {name.casefold() for name in table.info if _sets_column(trigger.body, name)}
    # A generated column can only use those that stand before it, so one pass in the table's order finds them all.
    for name, column in table.info.items():
        if computed := column.get("computed"):
            formula = computed["sqltext"]
            if not formula or any(_mentions(formula, source) for source in (*assigned, *following)):
                following.add(name.casefold())
    return following


class Cascades:
    """Follows the foreign keys along which a DELETE from `table`, or an UPDATE of `columns`, changes other rows."""

    def __init__(self, conn: sa.Connection, table: Table, columns: Collection[str] | None) -> None:
        """`columns` are case-folded, and None for a DELETE."""
        self._inspector, self._table, self._columns = sa.inspect(conn), table, columns

    def reach(self, other: TableName) -> bool:
        """Whether the write may change rows of `other`."""
        return self._depends(other, {other}, any_key=False)

    def come_back(self) -> bool:
        """Whether rows of the table itself refer to rows that the write changes."""
        return self._depends(TableName(self._table.schema, self._table.name), set(), any_key=True)

    def _depends(self, child: TableName, seen: set[TableName], *, any_key: bool) -> bool:
        for key in self._foreign_keys(child):
            actions = {key.get("options", {}).get(event, "").upper() for event in ("ondelete", "onupdate")}
            if not (any_key or actions & {"CASCADE", "SET NULL", "SET DEFAULT"}):
                continue
            parent = TableName(key["referred_schema"], key["referred_table"])
            if parent.name.casefold() == self._table.name.casefold():
                if self._columns is None or any(name.casefold() in self._columns for name in key["referred_columns"]):
                    return True
            elif parent not in seen:
                seen.add(parent)
                if self._depends(parent, seen, any_key=False):
                    return True
        return False

    def _foreign_keys(self, table: TableName) -> list[sa.engine.interfaces.ReflectedForeignKeyConstraint]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about types that SQLAlchemy does not know
                return self._inspector.get_foreign_keys(table.name, table.schema)
        except (sa.exc.NoSuchTableError, sa.exc.UnreflectableTableError):
            return []
        except sa.exc.DBAPIError as error:
            if self._table.dialect.classify(error.orig or error) is not Denied:
                raise
            return []  # MySQL describes a table only to an account with a grant on it


def _is_postgres(conn: sa.Connection) -> bool:
    return conn.dialect.name == "postgresql"


def _naming(table: Table | TableName) -> dict[str, str | None]:
    return {"schema": table.schema, "table": table.name}


def _mentions(sql: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE) is not None


def _sets_column(trigger_body: str, name: str) -> bool:
    """Finds `NEW.name := ...` as a statement, and `name = ...` in a SET list. Comparisons follow other words."""
    before, column = r"(?:\b(?:SET|BEGIN|THEN|ELSE|LOOP)\b|[;,])", rf"""(?:NEW\.)?["`]?{re.escape(name)}["`]?"""
    without_comments = re.sub(r"--.*", "", trigger_body)
    return re.search(rf"{before}\s*{column}\s*:?=", without_comments, re.IGNORECASE) is not None
