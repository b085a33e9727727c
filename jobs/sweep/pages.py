"""Finding the rows that match a condition, in key order and without locks. No single read takes long."""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from jobs.db.database import retry_on_lock
from jobs.db.dialect import Column, Condition, Value
from jobs.db.key import Key, KeyIndex
from jobs.db.table import Table
from jobs.errors import TooSlow

T = TypeVar("T")

PAGE_ROWS = 5000  # matching rows that one read returns
STRIDE_ROWS = 100_000  # rows that one read may pass over, once the condition has proved cheap
_FIRST_STRIDE = 1000
_READ_SECONDS = 1  # that a read should take at most
_MAX_STRIDES = 1000
# An index in another order than the key's is read and sorted anew for each chunk, which only pays for so many rows.
_MOST_ROWS_BY_INDEX, _CHUNK_ROWS = 500_000, 50_000


class Page(NamedTuple):
    keys: list[Key]
    columns: list[list[Value]]  # for each column that was asked for, its values in the order of `keys`

    @property
    def is_full(self) -> bool:
        return len(self.keys) == PAGE_ROWS


@dataclass(frozen=True, eq=False)
class Pager:
    table: Table
    key: KeyIndex
    condition: Condition
    ordered_index: str | None = None  # lists the matching rows in key order, so that a read passes over no others
    columns: Sequence[Column] = ()  # of integers or text, to read beside the key

    def last_key(self) -> Key | None:
        """No matching row comes after it. None if the table is empty."""
        newest_first = [column.desc() for column in self.key.columns]
        query = self.table.select(self.key.name, *self.key.columns).order_by(*newest_first).limit(1)
        with self.table.database.connect() as conn:
            row = conn.execute(query.where(self.condition) if self.table.is_partial(self.key) else query).first()
        return self.key.of(row) if row else None

    def pages(self, after: Key | None, upto: Key) -> Iterator[Page]:
        """The matching rows in (after, upto]. A page may be empty, so that the caller is never kept waiting long."""
        if after == upto:
            return
        if not self.ordered_index:
            with suppress(TooSlow):  # then the rest is read in strides, which can be made short
                if retry_on_lock(lambda: self.has_few_rows_by_index):
                    for page in self._pages_by_index(after, upto):
                        yield page
                        after = page.keys[-1] if page.keys else after
                    return
        yield from self._pages_in_strides(after, upto)

    def read(self, keys: Sequence[Key], *conditions: Condition) -> Page:
        """Read those of `keys` that exist and meet `conditions`, in key order."""
        return retry_on_lock(lambda: self._read(sa.and_(*conditions, self.key.among(keys)), self.key.name, None))

    @cached_property
    def has_few_rows_by_index(self) -> bool:
        """Whether an index finds the matching rows, and they are few enough for that to beat a full pass."""
        matching = sa.select(*self.key.columns).where(self.condition)
        with self.table.database.connect() as conn:
            if self.table.dialect.scans_a_table(conn, matching):
                return False
            some = matching.limit(_MOST_ROWS_BY_INDEX).subquery()
            return conn.execute(sa.select(sa.func.count()).select_from(some)).scalar_one() < _MOST_ROWS_BY_INDEX

    def _pages_in_strides(self, after: Key | None, upto: Key) -> Iterator[Page]:
        """A stride is sized by the time that the one before it took, because a condition may be costly."""
        index, stride = self.ordered_index, None if self.ordered_index else _FIRST_STRIDE
        while after != upto:
            edge = retry_on_lock(partial(self._edge, after, upto, stride)) if stride else upto
            slowest = 0.0
            try:
                while after != edge:
                    condition, began = self.condition & self.key.between(after, edge), time.monotonic()
                    page = retry_on_lock(partial(self._read, condition, index or self.key.name, PAGE_ROWS))
                    slowest = max(slowest, time.monotonic() - began)
                    after = page.keys[-1] if page.is_full else edge
                    yield page
            except TooSlow:
                if stride == 1:
                    raise
                index, stride = None, max(1, min(stride or STRIDE_ROWS, _FIRST_STRIDE) // 30)
                continue
            if stride:
                stride = max(1, min(round(stride * _READ_SECONDS / max(slowest, 1e-6)), 10 * stride, STRIDE_ROWS))

    def _pages_by_index(self, after: Key | None, upto: Key) -> Iterator[Page]:
        # The LIMIT cuts nothing. It stops the planner from following the key's index for the sake of the order.
        matching = sa.select(*self.key.columns).where(self.condition).limit(sa.literal_column(str(2**62))).subquery()
        key = replace(self.key, columns=tuple(matching.c))

        def chunk() -> list[Key]:
            with self.table.database.connect() as conn:
                return key.fetch(conn, sa.select(matching).where(key.between(after, upto)), _CHUNK_ROWS)

        while True:
            keys, size = retry_on_lock(chunk), min(PAGE_ROWS, self.key.longest_list)
            for start in range(0, len(keys), size):
                yield self.read(keys[start : start + size]) if self.columns else Page(keys[start : start + size], [])
            if len(keys) < _CHUNK_ROWS:
                return
            after = keys[-1]

    def _edge(self, after: Key | None, upto: Key, stride: int) -> Key:
        """A key at most `stride` rows on."""
        # Close integers need no query. Far-apart ones do, or the work would follow the span of the keys.
        if self.key.is_integer and after is not None and upto - after <= max(stride, _FIRST_STRIDE) * _MAX_STRIDES:
            return min(after + stride, upto)
        query = self.table.select(self.key.name, *self.key.columns).where(self.key.between(after, upto))
        with self.table.database.connect() as conn:
            row = conn.execute(query.order_by(*self.key.columns).limit(1).offset(stride - 1)).first()
        return self.key.of(row) if row else upto

    def _read(self, condition: Condition, index: str, limit: int | None) -> Page:
        key = self.key
        query = self.table.select(index, *key.columns).where(condition)
        with self.table.database.connect() as conn:
            if not self.columns:
                return Page(key.fetch(conn, query, limit), [])
            query = query.add_columns(*(column.label(None) for column in self.columns)).order_by(*key.columns)
            rows: Sequence[Sequence[Value]]
            if key.is_integer:
                keys, *others = self.table.dialect.columns(conn, query, limit)
                rows = sorted(zip(map(int, keys), *others, strict=True))
            else:
                rows = conn.execute(query.limit(limit)).all()
        places = range(len(key.columns), len(key.columns) + len(self.columns))
        return Page(list(map(key.of, rows)), [[row[place] for row in rows] for place in places])


def read_ahead(pages: Iterator[T]) -> Generator[T, None, None]:
    """The server finds the next page while the caller works through this one."""
    with ThreadPoolExecutor(1, "read") as reader:
        coming = reader.submit(next, pages, None)
        while (page := coming.result()) is not None:
            coming = reader.submit(next, pages, None)
            yield page
