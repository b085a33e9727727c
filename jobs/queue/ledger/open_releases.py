"""`recrawl_releases`: released URLs whose outcome is not known yet.

Each batch appends one row in its own transaction. A later reset looks up just these URLs, so what it costs to learn
the outcomes follows the number of releases, and not the size of the table.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.key import Key, dump_keys, load_keys
from jobs.queue.ledger.bulk import id_pages
from jobs.state.schema import OPEN_RELEASES
from jobs.state.tables import State

_ROWS_PER_READ = 10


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
    for ids in id_pages(state, table.c.id, state.ours(table), _ROWS_PER_READ):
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


def _lists(release: Release) -> dict[str, str]:
    lists = {"key_list": release.keys, "host_list": release.hosts, "crc_list": release.crcs}
    return {name: dump_keys(values) for name, values in lists.items()}
