"""What ties a database's tables to each other: views, triggers, foreign keys and partitions.

Names are case-folded and have no schema. Two tables may thus be taken for one, which errs on the safe side.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import Database, retry_on_lock
from jobs.db.dialect import Value
from jobs.db.table import Table, as_text


class Trigger(NamedTuple):
    """A rule of PostgreSQL counts as one too."""

    table: str
    event: str  # insert, update, delete or truncate
    body: str  # empty if this account may not see it


class ForeignKey(NamedTuple):
    child: str
    parent: str
    on_update: str  # such as "cascade"; empty if this account may not see it
    on_delete: str

    def changes_child(self, event: str) -> bool:
        return (self.on_update if event == "update" else self.on_delete) not in ("no action", "restrict")


@dataclass(frozen=True)
class Catalogue:
    tables: frozenset[str] = frozenset()  # the views too
    without_transactions: frozenset[str] = frozenset()
    # For each view, text that names what it reads. It is empty if this account may not see it.
    views: Mapping[str, str] = field(default_factory=dict)
    triggers: tuple[Trigger, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    heirs: tuple[tuple[str, str], ...] = ()  # a table, and a partition of it or a table that inherits from it
    functions: frozenset[str] = frozenset()  # with the operators, and without the server's own

    def with_relatives(self, table: str) -> set[str]:
        """The table, and those that hold some of the same rows."""
        above, below = {table}, {table}
        while more := {parent for parent, child in self.heirs if child in above} - above:
            above |= more
        while more := {child for parent, child in self.heirs if parent in below} - below:
            below |= more
        return above | below

    def triggers_on(self, table: str, event: str) -> list[Trigger]:
        tables = self.with_relatives(table)
        return [trigger for trigger in self.triggers if trigger.table in tables and trigger.event == event]

    def children(self, table: str, event: str) -> set[str]:
        """The tables whose rows a foreign key changes when rows of `table` are updated, or deleted."""
        tables = self.with_relatives(table)
        return {key.child for key in self.foreign_keys if key.parent in tables and key.changes_child(event)}


class _Queries(NamedTuple):
    """Their columns are the fields of the types above."""

    tables: str  # the name, and whether it has transactions
    views: str
    triggers: str
    foreign_keys: str
    heirs: str | None = None
    functions: str | None = None


_TRIGGER_GRANT = re.compile(r"(GRANT|REVOKE) .*\b(?:TRIGGER|ALL PRIVILEGES)\b.* ON (.*?)\.(.*?) (?:TO|FROM) ")
_PG_IS_OWN = "NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)"
_PG_IS_PURE = "p.provolatile = 'i' AND p.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))"
_PG_ACTION = "CASE WHEN {} IN ('a', 'r') THEN 'no action' ELSE 'cascade' END"
_QUERIES = {
    "mysql": _Queries(
        tables="""
            SELECT table_name, COALESCE(engine, '') NOT IN ('MyISAM', 'Aria', 'MEMORY', 'MRG_MYISAM', 'CSV', 'ARCHIVE')
            FROM information_schema.tables WHERE table_schema = :schema""",
        views="SELECT table_name, view_definition FROM information_schema.views WHERE table_schema = :schema",
        triggers="""
            SELECT event_object_table, event_manipulation, action_statement FROM information_schema.triggers
            WHERE event_object_schema = :schema""",
        foreign_keys="""
            SELECT DISTINCT k.table_name, k.referenced_table_name, r.update_rule, r.delete_rule
            FROM information_schema.key_column_usage k LEFT JOIN (
              SELECT DISTINCT constraint_name, update_rule, delete_rule FROM information_schema.referential_constraints
              WHERE constraint_schema = :schema) r ON r.constraint_name = k.constraint_name
            WHERE k.table_schema = :schema AND k.referenced_table_name IS NOT NULL""",
        functions="""
            SELECT routine_name FROM information_schema.routines
            WHERE routine_schema = :schema AND routine_type = 'FUNCTION'""",
    ),
    "postgresql": _Queries(
        tables=f"""
            SELECT relname, relkind <> 'f' FROM pg_class
            WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND relnamespace {_PG_IS_OWN}""",
        # Asking for a view's own text would wait for locks on its tables.
        views=f"""
            SELECT v.relname, string_agg(DISTINCT COALESCE(c.relname, p.proname), ' ')
            FROM pg_class v JOIN pg_rewrite r ON r.ev_class = v.oid AND r.ev_type = '1'
            JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
            LEFT JOIN pg_class c ON d.refclassid = 'pg_class'::regclass AND c.oid = d.refobjid
            LEFT JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
            WHERE v.relnamespace {_PG_IS_OWN} GROUP BY v.relname""",
        triggers=f"""
            SELECT c.relname, event, p.prosrc
            FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid JOIN pg_proc p ON p.oid = t.tgfoid
            JOIN (VALUES (4, 'insert'), (8, 'delete'), (16, 'update'), (32, 'truncate')) e (flag, event)
              ON t.tgtype & flag > 0
            WHERE NOT t.tgisinternal OR t.tgconstraint = 0
            UNION ALL
            SELECT c.relname, CASE r.ev_type WHEN '2' THEN 'update' WHEN '3' THEN 'insert' ELSE 'delete' END, ''
            FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class
            WHERE r.ev_type <> '1' AND c.relnamespace {_PG_IS_OWN}""",
        foreign_keys=f"""
            SELECT c.relname, p.relname, {_PG_ACTION.format("k.confupdtype")}, {_PG_ACTION.format("k.confdeltype")}
            FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid JOIN pg_class p ON p.oid = k.confrelid""",
        heirs="""
            SELECT p.relname, c.relname FROM pg_inherits
            JOIN pg_class p ON p.oid = inhparent JOIN pg_class c ON c.oid = inhrelid WHERE c.relkind <> 'i'""",
        functions=f"""
            SELECT unnest(ARRAY[p.proname, o.oprname]) FROM pg_proc p LEFT JOIN pg_operator o ON o.oprcode = p.oid
            WHERE p.pronamespace {_PG_IS_OWN} AND p.prorettype <> 'trigger'::regtype AND NOT ({_PG_IS_PURE})""",
    ),
    "sqlite": _Queries(
        tables="SELECT name, 1 FROM sqlite_master WHERE type IN ('table', 'view')",
        views="SELECT name, sql FROM sqlite_master WHERE type = 'view'",
        # A trigger's event is known only from its text, before the BEGIN.
        triggers="""
            SELECT tbl_name, column1, substr(sql, instr(upper(sql), 'BEGIN'))
            FROM sqlite_master, (VALUES ('INSERT'), ('UPDATE'), ('DELETE'))
            WHERE type = 'trigger' AND ' ' || upper(sql) GLOB '*[^A-Z_]' || column1 || '[^A-Z_]*BEGIN*'""",
        foreign_keys="""
            SELECT DISTINCT t.name, k."table", k.on_update, k.on_delete
            FROM sqlite_master t, pragma_foreign_key_list(t.name) k WHERE t.type = 'table'""",
    ),
}


def read_catalogue(database: Database, words: Collection[str] = ()) -> Catalogue:
    """A MySQL server may hold many databases. Ours is read, and any whose name is among the case-folded `words`."""

    def read() -> Catalogue:
        with database.connect() as conn:
            return _read(conn, _QUERIES[database.url.family], _schemas(conn, words))

    return retry_on_lock(read, database.timeout)


def may_hide_triggers(conn: sa.Connection, table: Table) -> bool:
    """MySQL lists a table's triggers only for an account with the TRIGGER grant, and so does an older MariaDB."""
    version = conn.dialect.server_version_info or ()
    is_older = version < (10, 6, 16) or (10, 7) <= version < (10, 11, 6) or (11, 0) <= version < (11, 2)
    if conn.dialect.name != "mysql" or (getattr(conn.dialect, "is_mariadb", False) and not is_older):
        return False
    schema, is_granted = table.schema or conn.dialect.default_schema_name, False
    for line in conn.exec_driver_sql("SHOW GRANTS").scalars():  # it includes the roles that are active
        grant = _TRIGGER_GRANT.match(re.sub('[`"]', "", line))
        if grant and grant[3] in ("*", table.name):
            covers_schema = grant[2] == "*" or conn.scalar(sa.select(sa.literal(schema).like(grant[2])))
            is_granted = grant[1] == "GRANT" if covers_schema else is_granted
    return not is_granted


def _schemas(conn: sa.Connection, words: Collection[str]) -> Collection[str | None]:
    if conn.dialect.name != "mysql":
        return [None]
    named = [name for name in sa.inspect(conn).get_schema_names() if name.casefold() in words]
    return {conn.dialect.default_schema_name, *named}


def _read(conn: sa.Connection, queries: _Queries, schemas: Collection[str | None]) -> Catalogue:
    def rows(query: str | None) -> list[list[Value]]:
        found = (row for schema in schemas for row in conn.execute(sa.text(query), {"schema": schema})) if query else ()
        return [[value if isinstance(value, int) else as_text(value).casefold() for value in row] for row in found]

    tables = rows(queries.tables)
    return Catalogue(
        tables=frozenset(name for name, _ in tables),
        without_transactions=frozenset(name for name, has_transactions in tables if not has_transactions),
        views={row[0]: row[1] for row in rows(queries.views)},
        triggers=tuple(map(Trigger._make, rows(queries.triggers))),
        foreign_keys=tuple(map(ForeignKey._make, rows(queries.foreign_keys))),
        heirs=tuple((parent, child) for parent, child in rows(queries.heirs)),
        functions=frozenset(name for (name,) in rows(queries.functions) if name),
    )
