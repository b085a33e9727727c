"""What we store of released URLs.

`recrawl_releases` has those whose outcome is not known yet. Each batch appends one row in its own transaction, and a
later reset looks up just these URLs. `recrawl_failed_urls` has the past of each URL whose retry has failed, until that
URL is finished.

A command that corrects a release must not change a row that a reset may be rewriting. So it appends a row too, whose
`run_id` says which kind of correction it is.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Literal, NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.db.key import Key, KeyIndex, dump_keys, in_integers, load_keys
from jobs.queue.ledger.bulk import LARGEST_ID, chunks, digest, id_pages, upsert
from jobs.queue.policy.records import NO_PAST, Past
from jobs.queue.tables.url_reader import UrlPage
from jobs.state.schema import FAILED_URLS, OPEN_RELEASES
from jobs.state.tables import State

_COLUMNS = ("key_id", "url_crc", *Past._fields, "first_released_at")
_ROWS_PER_READ = 10
# A release that was taken back has no outcome. One that was revived has, but its failure is not held against the URL.
Correction = Literal["taken back", "revived"]
_RUN_IDS: dict[Correction, int] = {"taken back": 0, "revived": -1}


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


class Release(NamedTuple):
    """URLs that one batch released."""

    run_id: int
    released_at: int
    keys: Sequence[Key] = ()
    hosts: Sequence[str] = ()  # for each key; empty text if the URL has no readable host
    crcs: Sequence[int] = ()  # the checksum of each URL

    def only(self, places: Sequence[int]) -> "Release":
        return self._replace(
            keys=[self.keys[place] for place in places],
            hosts=[self.hosts[place] for place in places],
            crcs=[self.crcs[place] for place in places],
        )


def add_release(state: State, conn: sa.Connection, release: Release) -> None:
    table = state.table(OPEN_RELEASES)
    state.insert(conn, table, run_id=release.run_id, released_at=release.released_at, **_lists(release))


def read_releases(state: State) -> Iterator[tuple[int, Release]]:
    """Read the open releases, each with the id of its row, oldest first."""
    table = state.table(OPEN_RELEASES)
    for ids in id_pages(state, table.c.id, state.ours(table) & (table.c.run_id > 0), _ROWS_PER_READ):
        with state.database.connect() as conn:
            rows = conn.execute(table.select().where(table.c.id.in_(ids)).order_by(table.c.id)).all()
        for row in rows:
            keys, hosts, crcs = load_keys(row.key_list), json.loads(row.host_list), json.loads(row.crc_list)
            yield row.id, Release(row.run_id, row.released_at, keys, hosts, crcs)


def shorten_releases(state: State, conn: sa.Connection, still_open: dict[int, Release]) -> None:
    """Keep only the given URLs in each of these rows. A row that has none left is deleted."""
    table = state.table(OPEN_RELEASES)
    if closed := [row_id for row_id, release in still_open.items() if not release.keys]:
        conn.execute(table.delete().where(table.c.id.in_(closed)))
    for row_id, release in still_open.items():
        if release.keys:
            conn.execute(table.update().where(table.c.id == row_id).values(_lists(release)))


def add_correction(state: State, conn: sa.Connection, kind: Correction, keys: Sequence[Key]) -> None:
    """Correct each release of these keys that is open now."""
    if keys:
        lists = {"key_list": dump_keys(keys), "host_list": "null", "crc_list": "null"}
        state.insert(conn, state.table(OPEN_RELEASES), run_id=_RUN_IDS[kind], **lists)


class Corrections:
    """The corrections that are stored. Each applies to the releases whose rows came before its own."""

    def __init__(self, state: State) -> None:
        self._state, self._table = state, state.table(OPEN_RELEASES)
        self._row_ids: set[int] = set()
        self.by_key: dict[Key, tuple[int, Correction]] = {}  # the latest, with the id of its row

    def read_new(self) -> None:
        c, kinds = self._table.c, {run_id: kind for kind, run_id in _RUN_IDS.items()}
        with self._state.database.connect() as conn:
            stored = set(conn.scalars(sa.select(c.id).where(self._state.ours(self._table), c.run_id <= 0)))
            for row_id in sorted(stored - self._row_ids):
                for run_id, key_list in conn.execute(sa.select(c.run_id, c.key_list).where(c.id == row_id)):
                    self.by_key |= dict.fromkeys(load_keys(key_list), (row_id, kinds[run_id]))
        self._row_ids |= stored

    def of(self, key: Key, release_row_id: int) -> Correction | None:
        row_id, kind = self.by_key.get(key, (0, None))
        return kind if row_id > release_row_id else None

    def delete(self, conn: sa.Connection, row_ids: Collection[int]) -> None:
        conn.execute(self._table.delete().where(self._table.c.id.in_(row_ids)))

    @property
    def row_ids(self) -> frozenset[int]:
        return frozenset(self._row_ids)


def _lists(release: Release) -> dict[str, str]:
    lists = {"key_list": release.keys, "host_list": release.hosts, "crc_list": release.crcs}
    return {name: dump_keys(values) for name, values in lists.items()}
