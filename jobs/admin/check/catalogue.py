"""A look around the database: which tables it has, and which values a column holds."""

import warnings
from collections import Counter
from contextlib import suppress

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.dialect import Column, Condition, SqlType, Value
from jobs.db.table import Table
from jobs.errors import DatabaseError

_SAMPLE_ROWS = 50_000
_MOST_VALUES = 30


def table_names(database: Database, schema: str | None) -> list[str]:
    """All but our own."""
    with database.connect() as conn:
        return [name for name in sa.inspect(conn).get_table_names(schema) if not name.startswith("recrawl_")]


def column_types(database: Database, schema: str | None, table: str) -> dict[str, SqlType]:
    """A table's columns and their types, or none if the account may not look at it."""
    with (
        suppress(DatabaseError, sa.exc.SQLAlchemyError),
        warnings.catch_warnings(action="ignore"),
        database.connect() as conn,
    ):
        return {column["name"]: column["type"] for column in sa.inspect(conn).get_columns(table, schema)}
    return {}


def sample_values(table: Table, column: Column, condition: Condition) -> Counter[str]:
    """The commonest values among the first rows that match, each written as in a setting."""
    [value] = sa.select(column).where(condition).limit(_SAMPLE_ROWS).subquery().c
    query = sa.select(value, sa.func.count()).group_by(value).order_by(sa.func.count().desc()).limit(_MOST_VALUES)
    with table.database.long_read() as conn:
        return Counter({_as_setting(stored): count for stored, count in conn.execute(query)})


def list_values(values: Counter[str]) -> str:
    named = [f"`{value[:40]}`" for value, _ in values.most_common()]
    return ", ".join(named) + (" and perhaps more" if len(values) == _MOST_VALUES else "")


def _as_setting(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "NULL" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)
