"""Has the server look at a statement without running it, so that a wrong name or a missing grant shows at once."""

import re
from collections.abc import Collection, Iterator

import sqlalchemy as sa

from config.jobfiles.sql_refusals import ONLY_THE_CLIENT
from config.jobfiles.sql_script import Statement
from jobs.db.database import Database
from jobs.db.dialect import Value
from jobs.db.footprint import mentioned
from jobs.db.table import Table, as_text
from jobs.errors import DatabaseError, MappingError
from jobs.statements.text import Parts
from jobs.sweep.change import Change, users_condition

_SET_NAMES = "Start the job with the SET NAMES of the client that ran it"
_NO_PARAMETERS = {"no_parameters": True}  # or the driver would look for placeholders, and trip over a `%`
_LATIN1_COLUMNS = """
    SELECT column_name FROM information_schema.columns
    WHERE table_schema = DATABASE() AND LOWER(table_name) IN :tables AND character_set_name = 'latin1'"""


def ask_for_a_plan(database: Database, sql: str) -> None:
    """Raises the server's objection. The statement must call no function of the user's: planning may call it."""
    with database.connect() as conn:
        if database.url.family == "mysql":
            conn.execute(sa.text("PREPARE recrawl_plan FROM :sql"), {"sql": sql})  # EXPLAIN would run some subqueries
        elif database.url.family == "postgresql":
            _plan_on_postgres(database, conn, sql)
        else:
            conn.exec_driver_sql(f"EXPLAIN {sql}", execution_options=_NO_PARAMETERS).close()


def matches_a_row(rows: Change, statement: Parts) -> bool:
    """Whether the statement's condition holds for any of the rows that `rows` finds in the same table."""
    database = rows.table.database
    with database.long_read() as conn:
        table = Table(database, conn, rows.table.schema, rows.table.name, alias=statement.alias)
        keys = [table.source.c[name] for name in rows.key.names]
        found = sa.select(*rows.key.columns).where(rows.condition).correlate(None)
        return table.exists(conn, sa.and_(users_condition(statement.condition), sa.tuple_(*keys).in_(found)))


def refuse_ambiguous_text(database: Database, statement: Statement, tables: Collection[str]) -> None:
    """Under cron, MySQL's client often talks latin1. It then finds UTF-8 bytes in a latin1 column, and we would not."""
    if database.url.family != "mysql" or all(token.text.isascii() for token in statement.tokens if token.is_string):
        return
    query = sa.text(_LATIN1_COLUMNS).bindparams(sa.bindparam("tables", list(tables), expanding=True))
    with database.connect() as conn:
        columns = [as_text(name).casefold() for name in conn.scalars(query)]
    names = " ".join(token.text for token in statement.tokens if not token.is_string)
    if used := sorted(columns if statement.verb in ("INSERT", "REPLACE") else mentioned(columns, names)):
        raise MappingError(
            f"It has text beyond ASCII, and `{used[0]}` is a latin1 column, so the result depends on the client's "
            f"character set. {_SET_NAMES}: `SET NAMES latin1;` if cron ran it with no locale, or else "
            "`SET NAMES utf8mb4;`."
        )


def remedy_for(error: DatabaseError) -> str | None:
    """The remedy, if the error comes from our being another client than the one that cron ran."""
    if "Illegal mix of collations" in error.cause:
        return f"{_SET_NAMES}, such as `SET NAMES latin1;`, or name the column's collation with COLLATE."
    if re.search("no such (function|module|table: generate_series)", error.cause):
        return f"It may belong to the sqlite3 program, and not to SQLite. {ONLY_THE_CLIENT}"
    return None


def _plan_on_postgres(database: Database, conn: sa.Connection, sql: str) -> None:
    """The plan names the tables that are written. Where one lacks a row-level policy, a run would find no rows."""
    conn.exec_driver_sql("SET TRANSACTION READ ONLY")
    # A rule can turn one statement into several, or into a NOTIFY, which has a word in place of a plan.
    plans = conn.exec_driver_sql(f"EXPLAIN (VERBOSE, FORMAT JSON) {sql}", execution_options=_NO_PARAMETERS).scalar_one()
    for node in _nodes([each["Plan"] for each in plans if isinstance(each, dict)]):
        if node["Node Type"] == "ModifyTable" and node["Operation"] in ("Update", "Delete"):
            schema, name = node["Schema"], node["Relation Name"]
            if database.dialect.row_security(conn, name, schema) is not None:
                Table(database, conn, schema, name).require_policy(node["Operation"].upper())


def _nodes(plans: list[dict[str, Value]]) -> Iterator[dict[str, Value]]:
    for node in plans:
        yield node
        yield from _nodes(node.get("Plans", []))
