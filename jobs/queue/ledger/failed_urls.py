"""`recrawl_failed_urls`: the past of each URL whose retry has failed, until that URL is finished."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.db.key import Key, KeyIndex, dump_keys, in_integers, load_keys
from jobs.queue.ledger.bulk import LARGEST_ID, chunks, digest, id_pages, upsert
from jobs.queue.policy.records import NO_PAST, Past
from jobs.queue.tables.url_reader import UrlPage
from jobs.state.schema import FAILED_URLS
from jobs.state.tables import State

_COLUMNS = ("key_id", "url_crc", *Past._fields, "first_released_at")


class Stored(NamedTuple):
    """What is stored under a key, whichever URL has that key now."""

    crc: int
    past: Past
    first_released_at: int


class FailedUrls:
    def __init__(self, state: State, key: KeyIndex, *, over: "FailedUrls | None" = None) -> None:
        """For a preview, `state` is in memory and lies `over` the stored URLs, which are then read but not written."""
        self._state, self._key, self._below, self._table = state, key, over, state.table(FAILED_URLS)
        self._ours = state.ours(self._table)

    def pasts_of(self, page: UrlPage) -> list[Past]:
        ids = self.ids(page.keys)
        stored_ids, crcs, *fields = self._read(ids, _COLUMNS[:-1])
        pasts = dict(zip(zip(stored_ids, crcs, strict=True), map(Past, *fields), strict=True))
        return list(map(pasts.get, zip(ids, page.url_crcs, strict=True), repeat(NO_PAST)))

    def stored_under(self, keys: Sequence[Key]) -> dict[Key, Stored]:
        key_of = dict(zip(self.ids(keys), keys, strict=True))
        stored_ids, crcs, *fields, firsts = self._read(list(key_of), _COLUMNS)
        stored = zip(stored_ids, map(Stored, crcs, map(Past, *fields), firsts), strict=True)
        return {key_of[key_id]: each for key_id, each in stored if key_id in key_of}

    def count(self) -> int:
        with self._state.database.long_read() as conn:
            return conn.execute(sa.select(sa.func.count()).where(self._ours)).scalar_one()

    def write(self, conn: sa.Connection, urls: Mapping[Key, Stored]) -> None:
        keys = list(urls)
        texts = [None] * len(keys) if self._are_ids(keys) else [dump_keys([key]) for key in keys]
        rows = [
            (key_id, crc, *past, first, text)
            for key_id, (crc, past, first), text in zip(self.ids(keys), urls.values(), texts, strict=True)
        ]
        upsert(self._state, conn, self._table, (*_COLUMNS, "key_text"), rows)

    def forget(self, conn: sa.Connection, ids: Sequence[int]) -> int:
        return sum(conn.execute(self._table.delete().where(self._among(some))).rowcount for some in chunks(ids))

    def pages(self, *, released_since: int = 0) -> Iterator[dict[int, Key | None]]:
        """Every remembered key by its id. It is None if it was stored before the URL table's key changed."""
        c = self._table.c
        wanted = self._ours & (c.released_at >= released_since)
        for ids in id_pages(self._state, c.key_id, wanted, self._key.longest_list):
            texts = sa.select(c.key_id, c.key_text).where(wanted, c.key_id.between(ids[0], ids[-1]))
            with self._state.database.connect() as conn:
                written = conn.execute(texts.where(c.key_text.is_not(None))).all()
            page: dict[int, Key | None] = {key_id: key_id if self._key.is_integer else None for key_id in ids}
            for key_id, text in written:
                [key] = load_keys(text)
                page[key_id] = key if self._key.fits(key) else None
            yield page

    def ids(self, keys: Sequence[Key]) -> Sequence[int]:
        """An integer key is its own id. Any other gets a digest."""
        if self._are_ids(keys):
            return keys
        return [key if self._are_ids([key]) else digest(dump_keys([key])) for key in keys]

    def _read(self, ids: Sequence[int], names: Sequence[str]) -> list[list[int]]:
        """A list for each column. Of ids that are close together it reads the whole range."""
        columns: list[list[int]] = self._below._read(ids, names) if self._below else [[] for _ in names]
        if ids:
            c, first, last = self._table.c, min(ids), max(ids)
            wanted = self._ours & c.key_id.between(first, last) if last - first < 20 * len(ids) else self._among(ids)
            with self._state.database.connect() as conn:
                found = self._state.database.dialect.columns(
                    conn, sa.select(*(c[name] for name in names)).where(wanted)
                )
            for column, values in zip(columns, found, strict=True):
                column += map(int, values)
        return columns

    def _among(self, ids: Sequence[int]) -> Condition:
        return self._ours & in_integers(self._table.c.key_id, ids, self._state.database.dialect)

    def _are_ids(self, keys: Iterable[Key]) -> bool:
        return self._key.is_integer and max(keys, default=0) <= LARGEST_ID
