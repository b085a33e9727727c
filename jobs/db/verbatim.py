"""Sends a user's whole statement to the server exactly as it was written."""

from collections.abc import Iterator

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.dialect import Value, tidy_up
from jobs.db.table import Table

_NO_PARAMETERS = {"no_parameters": True}  # or the driver would look for placeholders, and trip over a `%`
_MAY_NOT_EXPLAIN_A_VIEW = 1345


def plan(database: Database, sql: str) -> None:
    """Raise if the server finds fault with the syntax, a name or a grant. Nothing is written."""
    with database.connect() as conn:
        if database.url.family == "mysql":
            _plan_on_mysql(conn, sql)
        elif database.url.family == "postgresql":
            _plan_on_postgres(database, conn, sql)
        else:
            _send(conn, f"EXPLAIN {sql}").close()


def execute(conn: sa.Connection, sql: str) -> int:
    """Returns the number of rows that the server reports."""
    _use_no_more(conn)
    with _send(conn, sql) as result:
        if result.returns_rows:
            return sum(1 for _ in result)
        # Python's SQLite driver does not count the rows of a statement that starts with WITH.
        if result.rowcount < 0:
            return int(conn.exec_driver_sql("SELECT changes()").scalar_one())
        return result.rowcount


def _plan_on_mysql(conn: sa.Connection, sql: str) -> None:
    if ":=" in sql:  # even planning it creates the variable
        _use_no_more(conn)
    conn.exec_driver_sql("BEGIN")  # the server may call a stored function while it plans
    try:
        _send(conn, f"EXPLAIN {sql}").close()
    except sa.exc.DBAPIError as error:
        # That takes grants on the tables behind the view, which running the statement does not.
        if not error.orig or error.orig.args[0] != _MAY_NOT_EXPLAIN_A_VIEW:
            raise
    finally:
        tidy_up(conn, "ROLLBACK")


def _plan_on_postgres(database: Database, conn: sa.Connection, sql: str) -> None:
    """The plan names the tables that are written. Where one lacks a row-level policy, a run would find no rows."""
    # A rule can turn one statement into several, or into a NOTIFY, which has a word in place of a plan.
    plans = _send(conn, f"EXPLAIN (VERBOSE, FORMAT JSON) {sql}").scalar_one()
    for step in _steps([each["Plan"] for each in plans if isinstance(each, dict)]):
        if step["Node Type"] == "ModifyTable" and step["Operation"] in ("Update", "Delete"):
            schema, name = step["Schema"], step["Relation Name"]
            if database.dialect.row_security(conn, name, schema) is not None:
                Table(database, conn, schema, name).require_policy(step["Operation"].upper())


def _steps(plans: list[dict[str, Value]]) -> Iterator[dict[str, Value]]:
    for step in plans:
        yield step
        yield from _steps(step.get("Plans", []))


def _send(conn: sa.Connection, sql: str) -> sa.CursorResult[Value]:
    return conn.exec_driver_sql(sql, execution_options=_NO_PARAMETERS)


def _use_no_more(conn: sa.Connection) -> None:
    """Under cron each run had a session of its own. So no variable that a statement sets may reach the next one."""
    conn.connection.invalidate(soft=True)
