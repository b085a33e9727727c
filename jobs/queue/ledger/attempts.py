"""`recrawl_url_states`: how often, and when first and last, each URL that is not finished has been released."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Condition, Query
from jobs.db.key import Key, KeyIndex, dump_keys, in_integers, load_keys
from jobs.queue.ledger.bulk import LARGEST_ID, digest, id_pages, quoter, upsert
from jobs.queue.policy.decision import Url
from jobs.queue.tables.url_reader import UrlPage
from jobs.state.schema import ATTEMPTS
from jobs.state.tables import State

Pasts = list[tuple[int, int]]  # for each row of a page, its attempts and its last release
_NEVER_RELEASED = (0, 0)


class Attempt(NamedTuple):
    url: Url  # as it was read
    attempts: int  # this one included
    first_released_at: int = 0  # for a URL that brings its past from another key


class Stored(NamedTuple):
    """What is stored under a key, whichever URL has that key now."""

    crc: int = 0
    attempts: int = 0
    released_at: int = 0


def no_pasts(page: UrlPage) -> Pasts:
    return [_NEVER_RELEASED] * len(page.keys)


def url_at(page: UrlPage, pasts: Pasts, place: int) -> Url:
    (name, port), (attempts, released_at) = page.hosts[place] or ("", None), pasts[place]
    return Url(page.keys[place], name, port, page.url_crcs[place], attempts, released_at, page.errors[place])


class Attempts:
    def __init__(self, state: State, key: KeyIndex) -> None:
        self._state, self._key, self._table = state, key, state.table(ATTEMPTS)
        self._dialect, self._ours = state.database.dialect, state.ours(self._table)

    def read(self, page: UrlPage) -> list[Url]:
        """The page's URLs, each with its past."""
        pasts = self.pasts_of(page)
        return [url_at(page, pasts, place) for place in range(len(pasts))]

    def pasts_of(self, page: UrlPage) -> Pasts:
        ids = self.ids(page.keys)
        stored_ids, crcs, attempts, times = self._read(ids, are_in_order=self._are_ids(page.keys))
        pasts = dict(zip(zip(stored_ids, crcs, strict=True), zip(attempts, times, strict=True), strict=True))
        return list(map(pasts.get, zip(ids, page.url_crcs, strict=True), repeat(_NEVER_RELEASED)))

    def stored_under(self, keys: Sequence[Key]) -> dict[Key, Stored]:
        """Of those keys that have one."""
        key_of = dict(zip(self.ids(keys), keys, strict=True))
        stored_ids, *columns = self._read(list(key_of), are_in_order=False) if keys else [()] * 4
        return dict(zip(map(key_of.get, stored_ids), map(Stored, *columns), strict=True))

    def first_releases(self, keys: Sequence[Key]) -> dict[Key, int]:
        """Of those keys that have had more than one."""
        c, key_of = self._table.c, dict(zip(self.ids(keys), keys, strict=True))
        if not key_of:
            return {}
        query = sa.select(c.key_id, c.first_released_at).where(self._among(list(key_of)))
        with self._state.database.connect() as conn:
            rows = conn.execute(query.where(c.first_released_at < c.released_at))
            return {key_of[key_id]: released_at for key_id, released_at in rows}

    def count(self) -> int:
        with self._state.database.long_read() as conn:
            return conn.execute(sa.select(sa.func.count()).where(self._ours)).scalar_one()

    def write(self, conn: sa.Connection, rows: Sequence[Attempt], released_at: int) -> None:
        """A URL that has a row already gets an UPDATE, which is cheaper on MySQL than an upsert.

        If `revive` has deleted that row since it was read, the UPDATE does not bring it back.
        """
        keys_by_attempts: defaultdict[int, list[Key]] = defaultdict(list)
        for url, attempts, _ in rows:
            if url.released_at:
                keys_by_attempts[attempts].append(url.key)
        for attempts, keys in keys_by_attempts.items():
            update = self._table.update().where(self._among(self.ids(keys)))
            conn.execute(update.values(attempts=attempts, released_at=released_at))
        if new := [row for row in rows if not row.url.released_at]:
            self._upsert(conn, new, released_at)

    def pages(self, *, released_since: int | None = None) -> Iterator[dict[int, Key | None]]:
        """Every remembered key by its id. It is None if it was stored before the URL table's key changed."""
        c = self._table.c
        wanted = self._ours if released_since is None else self._ours & (c.released_at >= released_since)
        for ids in id_pages(self._state, c.key_id, wanted, self._key.longest_list):
            texts = sa.select(c.key_id, c.key_text).where(wanted, c.key_id.between(ids[0], ids[-1]))
            with self._state.database.connect() as conn:
                written = conn.execute(texts.where(c.key_text.is_not(None))).all()
            page: dict[int, Key | None] = (
                dict(zip(ids, ids, strict=True)) if self._key.is_integer else dict.fromkeys(ids)
            )
            for key_id, text in written:
                [key] = load_keys(text)
                page[key_id] = key if self._key.fits(key) else None
            yield page

    def forget(self, conn: sa.Connection, ids: Sequence[int]) -> int:
        return conn.execute(self._table.delete().where(self._among(ids))).rowcount

    def known_ids(self, keys: Sequence[Key]) -> list[int]:
        return self._integers(sa.select(self._table.c.key_id).where(self._among(self.ids(keys)))) if keys else []

    def ids(self, keys: Sequence[Key]) -> Sequence[int]:
        """An integer key is its own id. Any other gets a digest."""
        if self._are_ids(keys):
            return keys
        return [key if self._are_ids([key]) else digest(dump_keys([key])) for key in keys]

    def _read(self, ids: Sequence[int], *, are_in_order: bool) -> list[Iterable[int]]:
        """Ids, CRCs, attempts and release times. For ids that are in order and close together, it reads their range."""
        c, is_close_range = self._table.c, are_in_order and ids[-1] - ids[0] < 20 * len(ids)
        wanted = self._ours & c.key_id.between(ids[0], ids[-1]) if is_close_range else self._among(ids)
        query = sa.select(c.key_id, c.url_crc, c.attempts, c.released_at).where(wanted)
        with self._state.database.connect() as conn:
            return [map(int, column) for column in self._dialect.columns(conn, query)]

    def _upsert(self, conn: sa.Connection, rows: Sequence[Attempt], released_at: int) -> None:
        keys, quote = [row.url.key for row in rows], quoter(conn)
        texts = ["NULL"] * len(keys) if self._are_ids(keys) else [quote(dump_keys([key])) for key in keys]
        values = (
            f"{key_id:d},{text},{url.crc:d},{attempts:d},{released_at:d},{first_released_at or released_at:d}"
            for key_id, text, (url, attempts, first_released_at) in zip(self.ids(keys), texts, rows, strict=True)
        )
        columns = ("key_id", "key_text", "url_crc", "attempts", "released_at", "first_released_at")
        upsert(self._state, conn, self._table, columns, values)

    def _integers(self, query: Query) -> list[int]:
        with self._state.database.connect() as conn:
            return self._dialect.integers(conn, query)

    def _among(self, ids: Sequence[int]) -> Condition:
        # The BETWEEN changes no result. Until PostgreSQL has statistics for the table, it would otherwise read all of
        # the queue's rows to find these few.
        key_id = self._table.c.key_id
        return self._ours & key_id.between(min(ids), max(ids)) & in_integers(key_id, ids)

    def _are_ids(self, keys: Iterable[Key]) -> bool:
        return self._key.is_integer and max(keys, default=0) <= LARGEST_ID
