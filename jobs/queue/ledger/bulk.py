"""For our tables that have a row for each URL or host, and so are read and written thousands of rows at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.state.tables import State

LARGEST_ID = 2**63 - 1


def digest(text: str) -> int:
    """An id for a row whose natural key is text. A long list of integers is far quicker to look up."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def quoter(conn: sa.Connection) -> Callable[[str], str]:
    """Turns text into an SQL literal for `upsert`."""
    return partial(conn.dialect.statement_compiler(conn.dialect, None).render_literal_value, type_=sa.String())


def upsert(state: State, conn: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Iterable[str]) -> None:
    """Insert or replace rows. The first of `columns` is their id, and each row is SQL literals with commas between.

    The statement is written out, because binding the values would take longer than running it.
    """
    queue = quoter(conn)(state.queue)
    values = f"),({queue},".join(rows)
    conn.exec_driver_sql(
        f"INSERT INTO {conn.dialect.identifier_preparer.format_table(table)} (queue, {', '.join(columns)}) "
        f"VALUES ({queue},{values}) {state.database.dialect.on_duplicate(('queue', columns[0]), columns[1:])}"
    )


def id_pages(state: State, column: sa.Column[int], wanted: Condition, size: int) -> Iterator[list[int]]:
    """The ids of the wanted rows, in order. No connection is held between pages."""
    after = -LARGEST_ID - 1
    while True:
        with state.database.connect() as conn:
            query = sa.select(column).where(wanted, column > after).order_by(column)
            ids = sorted(state.database.dialect.integers(conn, query, size))
        if ids:
            yield ids
        if len(ids) < size:
            return
        after = ids[-1]
