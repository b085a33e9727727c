"""The second half of the judgement on batches: what the table shows. Only what is provably the same is batched."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from jobs.db.catalogue import Catalogue, may_hide_triggers
from jobs.db.database import Database
from jobs.db.footprint import mentioned
from jobs.db.table import Table, as_text
from jobs.errors import Contention, DatabaseError, Denied, ReadOnly, TooSlow, Unreachable
from jobs.statements.functions import REPEATABLE
from jobs.statements.text import Hazard, Parts, Unbatched, function_hazard
from jobs.sweep.change import Change, Delete, Update, users_condition, without_index

_ROW_ID_NAMES = {"rowid", "oid", "_rowid_", "_rowid"}  # SQLite's and MySQL's other names for an integer primary key
_PG_TABLE = "to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:table)))"
# Text that names the columns of every index that can refuse a row, also a partial one or one on an expression.
_UNIQUE_INDEXES = {
    "postgresql": f"""
        SELECT substring(pg_get_indexdef(indexrelid) FROM ' USING \\w+ (.*)') FROM pg_index
        WHERE (indisunique OR indisexclusion)
          AND (indrelid = {_PG_TABLE} OR indrelid IN (SELECT relid FROM pg_partition_tree({_PG_TABLE})))""",
    "sqlite": """
        SELECT COALESCE(substr(m.sql, instr(m.sql, '(')), c.name)
        FROM pragma_index_list(:table) i, pragma_index_info(i.name) c LEFT JOIN sqlite_master m ON m.name = i.name
        WHERE i."unique" """,
}
_PG_HEIRS = f"""
    SELECT relname FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
    WHERE inhparent = {_PG_TABLE} AND NOT relispartition"""
_MYSQL_REFERENCED = """
    SELECT referenced_column_name FROM information_schema.key_column_usage
    WHERE table_schema = COALESCE(:schema, DATABASE()) AND referenced_table_name = :table"""
_MYSQL_ON_UPDATE = """
    SELECT column_name FROM information_schema.columns
    WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :table AND extra LIKE '%on update%'"""


@dataclass(frozen=True)
class Batched:
    change: Change
    hazards: Sequence[Hazard]  # which `batches: on` has set aside
    is_safe_to_count: bool  # planning or evaluating its condition can call nothing that writes


def choose_mode(
    database: Database, catalogue: Catalogue, parts: Parts, functions: Sequence[str], *, is_asked_for: bool
) -> Batched | Unbatched:
    """`functions` are those of the user's own that the statement may call."""
    with database.connect() as conn:
        name = _ordinary_table(conn, parts.schema, parts.table)
        if name is None:
            return Unbatched(f"`{parts.table}` is a view, or otherwise no ordinary table")
        table = Table(database, conn, parts.schema, name, alias=parts.alias)
        table.require_policy(parts.verb)
        key = table.find_key(conn)
        if key is None:
            return Unbatched(f"`{table.name}` has no usable key", table.key_remedy)
        changed = _changed_columns(conn, table, parts)
        if column := next((name for name in key.names if name.casefold() in changed), None):
            return Unbatched(f"it changes the key column `{column}`")
        if not table.is_transactional:
            return Unbatched(f"`{table.name}` has no transactions, so a batch cannot commit together with its position")
        if _has_heirs(conn, table):
            return Unbatched(f"other tables inherit from `{table.name}`, and may repeat its keys")
        found = (*parts.hazards, *map(function_hazard, functions), *_hazards(conn, catalogue, table, parts, changed))
        hazards = list(dict.fromkeys(found))
    if hazards and not is_asked_for:
        return Unbatched(hazards[0].reason, f"With `-- batches: on` it runs in batches. {assumed(hazards)}")
    condition = users_condition(parts.condition)
    write = Update(assignments=parts.assignments) if parts.verb == "UPDATE" else Delete()
    # On MySQL a hint keeps the server on the key, and `IS TRUE` would hide the zero dates that `IS NULL` finds.
    recheck = condition if database.url.family == "mysql" else without_index(condition)
    # MySQL refuses `text_column = 0` in a write, while a read takes it as true. So the write has the condition too.
    change = Change(table=table, key=key, condition=condition, write=write, recheck=recheck, guard=recheck)
    return _unless_refused(Batched(change, hazards, is_safe_to_count=not (parts.hazards or functions)))


def assumed(hazards: Sequence[Hazard]) -> str:
    return f"That assumes that {'; and that '.join(hazard.assumption for hazard in hazards)}."


def _unless_refused(mode: Batched) -> Batched | Unbatched:
    """A server may call a function while it plans, so a statement that has one is only tried on its key."""
    change, table = mode.change, mode.change.table
    try:
        table.require_policy("UPDATE")  # PostgreSQL applies these policies to a locking read
        with suppress(ReadOnly), table.database.connect() as conn:
            change.verify_locking(conn)
            if mode.is_safe_to_count:
                change.verify_write(conn)
    except (Unreachable, TooSlow, Contention):
        raise
    except Denied:
        remedy = f"Let it SELECT and UPDATE `{table.name}`: a batch locks its rows before it changes them."
        return Unbatched("this account may not lock the rows of a batch", remedy)
    except DatabaseError as error:
        return Unbatched("the server does not accept it in the form of a batch", error.cause)
    return mode


def _hazards(
    conn: sa.Connection, catalogue: Catalogue, table: Table, parts: Parts, changed: set[str]
) -> Iterator[Hazard]:
    name, event = table.name.casefold(), parts.verb.lower()
    own_names = {column.casefold() for column in table.info} | _ROW_ID_NAMES
    for word in sorted(parts.columns_read - own_names):
        if word.upper() not in REPEATABLE[table.database.url.family]:  # such as UTC_TIMESTAMP, with no brackets
            yield Hazard(f"`{word}` is no column of `{table.name}`", f"`{word}` is the same for a row each time")
    reached = _reached_by_cascades(catalogue, name) if event == "delete" else set()
    harmless = f"what a trigger does for one row of `{table.name}` makes no difference to another"
    if catalogue.triggers_on(name, event):
        yield Hazard(f"`{table.name}` has a trigger or a rule", f"{harmless}, and it may fire once for each batch")
    elif may_hide_triggers(conn, table):
        yield Hazard(f"MySQL shows the triggers of `{table.name}` only to an account with the TRIGGER grant", harmless)
    for child in sorted(reached):
        if catalogue.triggers_on(child, "delete") or catalogue.triggers_on(child, "update"):
            yield Hazard(f"a foreign key leads to `{child}`, which has a trigger", harmless)
    relatives = catalogue.with_relatives(name)
    if any(key.child in relatives and key.parent in relatives | reached for key in catalogue.foreign_keys):
        yield Hazard(
            f"a foreign key ties the rows of `{table.name}` to each other", "no row that it changes is tied to another"
        )
    for column in sorted(mentioned(changed, " ".join(_unique_indexes(conn, table)))):
        yield Hazard(f"a unique index or a key covers `{column}`", f"no two rows collide on `{column}`, in any order")
    if table.has_row_security:
        yield Hazard(f"`{table.name}` has row-level security", "its policies look only at the row itself")
    if conn.dialect.name == "postgresql" and not _writes_iso_dates(conn):
        yield Hazard("the server's DateStyle is not ISO, which batches use", "it turns no date or time into text")


def _ordinary_table(conn: sa.Connection, schema: str | None, name: str) -> str | None:
    """The name as the catalogue spells it. SQLite ignores case, and so do some MySQL servers."""
    inspector = sa.inspect(conn)
    tables = inspector.get_table_names(schema)
    if name in tables:
        return name
    family = conn.dialect.name
    ignores_case = family == "sqlite" or (family == "mysql" and conn.scalar(sa.text("SELECT @@lower_case_table_names")))
    if not ignores_case or name in inspector.get_view_names(schema):
        return None
    return next((other for other in tables if other.casefold() == name.casefold()), None)


def _changed_columns(conn: sa.Connection, table: Table, parts: Parts) -> set[str]:
    """The assigned columns, and those that the server changes along with them. The names are case-folded."""
    changed = {name.casefold() for name in parts.assigned_columns}
    if changed and conn.dialect.name == "mysql":
        changed |= {name.casefold() for name in _texts(conn, _MYSQL_ON_UPDATE, table)}
    if _ROW_ID_NAMES.intersection(changed).difference(name.casefold() for name in table.info):
        changed |= {name.casefold() for name in table.primary}
    formulas = {
        name.casefold(): column["computed"]["sqltext"] for name, column in table.info.items() if "computed" in column
    }
    more = changed
    while more:
        more = {name for name, sql in formulas.items() if not sql or mentioned(changed, sql)} - changed
        changed |= more
    return changed


def _reached_by_cascades(catalogue: Catalogue, table: str) -> set[str]:
    reached = catalogue.children(table, "delete")
    while more := {child for parent in reached for child in catalogue.children(parent, "delete")} - reached:
        reached |= more
    return reached


def _unique_indexes(conn: sa.Connection, table: Table) -> list[str]:
    if query := _UNIQUE_INDEXES.get(conn.dialect.name):
        return [*table.primary, *_texts(conn, query, table)]
    name = conn.dialect.identifier_preparer.format_table(sa.table(table.name, schema=table.schema))
    parts = conn.exec_driver_sql(f"SHOW INDEX FROM {name}").mappings()
    unique = [as_text(part["Column_name"] or part["Expression"]) for part in parts if not int(part["Non_unique"])]
    # A foreign key of MySQL's may also refer to a column that is not unique.
    return unique + _texts(conn, _MYSQL_REFERENCED, table)


def _has_heirs(conn: sa.Connection, table: Table) -> bool:
    """Tables that INHERIT from it. Unlike partitions, they may repeat its keys."""
    return conn.dialect.name == "postgresql" and bool(_texts(conn, _PG_HEIRS, table))


def _writes_iso_dates(conn: sa.Connection) -> bool:
    return bool(conn.scalar(sa.text("SELECT reset_val ILIKE 'ISO%' FROM pg_settings WHERE name = 'DateStyle'")))


def _texts(conn: sa.Connection, query: str, table: Table) -> list[str]:
    return list(map(as_text, conn.scalars(sa.text(query), {"schema": table.schema, "table": table.name})))
