"""For our tables that have a row for each URL or host, and so are read and written thousands of rows at a time."""

import hashlib
import sqlite3
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.state.tables import State

T = TypeVar("T")
Row = tuple[int | str | None, ...]

LARGEST_ID = 2**63 - 1
ROWS_AT_ONCE = 5000


class IdSet:
    """A set of ids that takes 8 bytes for each. Add them all before you look for any."""

    def __init__(self) -> None:
        self._ids, self._is_sorted = array("q"), True

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Iterable[int]) -> None:
        self._ids.extend(ids)
        self._is_sorted = False

    def among(self, ids: Iterable[int]) -> set[int]:
        if not self._is_sorted:
            self._ids, self._is_sorted = array("q", sorted(self._ids)), True
        ours = self._ids
        return {each for each in ids if ours and ours[bisect_right(ours, each) - 1] == each}


def temporary_database(owner: object) -> sqlite3.Connection:
    """Open an SQLite database that lasts as long as `owner`. It moves from memory to a file once it outgrows 8 MB."""
    database = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, database.close)
    database.execute("PRAGMA cache_size = -8000")
    return database


def chunks(values: Sequence[T], size: int = ROWS_AT_ONCE) -> Iterator[Sequence[T]]:
    return (values[start : start + size] for start in range(0, len(values), size))


def digest(text: str) -> int:
    """An id for a row whose natural key is text. A long list of integers is far quicker to look up."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def upsert(state: State, conn: sa.Connection, table: sa.Table, names: Sequence[str], rows: Sequence[Row]) -> None:
    """Insert or replace rows of integers and text. The first of the columns is their id."""
    dialect, target = state.database.dialect, conn.dialect.identifier_preparer.format_table(table)
    names = [table.c[name].name for name in names]
    for some in chunks(rows):
        source = dialect.rows_as_sql(conn, state.queue, list(zip(*some, strict=True)))
        clause = dialect.on_duplicate(("queue", names[0]), names[1:])
        conn.exec_driver_sql(f"INSERT INTO {target} (queue, {', '.join(names)}) {source} {clause}")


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
