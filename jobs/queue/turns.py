"""Which of a host's due URLs get its turns, and fit under its cap.

SQLite ranks them for us. A database with no name moves to a temporary file if it outgrows its cache, so the memory
stays bounded however many hosts there are.
"""

import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from jobs.db.dialect import Value
from jobs.db.key import Key, dump_keys, load_keys
from jobs.queue.ledger.bulk import LARGEST_ID
from jobs.queue.policy.decision import Reason
from jobs.queue.tables.hosts import Host

# `turns` is NULL for a URL that needs none, because its slot has come. `room` is NULL where there is no cap.
_COLUMNS = "key, host, port, crc, reason, turns, room, pool, failures, released_at, draw"
# Turns go to the least failed. Under a cap, the URL that has waited longest goes first.
_RANKED = """
    CREATE TABLE ranked AS
    WITH in_line AS (
      SELECT rowid AS seen, *, row_number() OVER (PARTITION BY host ORDER BY failures, released_at, draw) AS place
      FROM entries WHERE turns IS NOT NULL
      UNION ALL SELECT rowid, *, 0 FROM entries WHERE turns IS NULL)
    SELECT seen, key, host, port, crc, reason, turns,
      room IS NULL OR row_number() OVER (PARTITION BY host, pool ORDER BY released_at, seen) <= room AS fits
    FROM in_line WHERE place <= COALESCE(turns, 0)"""


class Chosen(NamedTuple):
    """A URL that is to be released."""

    key: Key
    host: Host | None
    crc: int
    lifted: Reason | None = None  # the hold under which it was counted until it got its turn


class Turns:
    def __init__(self) -> None:
        self._entries = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._entries.close)
        self._entries.execute("PRAGMA cache_size = -8000")
        self._entries.execute(f"CREATE TABLE entries ({_COLUMNS})")

    def enter(self, entries: Sequence[tuple[Value, ...]]) -> None:
        """Enter URLs for their hosts' turns. Each has a value for each of `_COLUMNS`."""
        last_key = entries[-1][0] if entries else 0
        if not isinstance(last_key, int) or last_key > LARGEST_ID:  # SQLite cannot hold such keys as integers.
            entries = [(dump_keys([key]), *rest) for key, *rest in entries]
        self._entries.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", entries)

    def winners(self) -> Iterator[Chosen]:
        """The URLs that get a turn, in the order of their keys."""
        query = "SELECT key, host, port, crc, reason FROM ranked WHERE fits ORDER BY seen"
        for key, name, port, crc, reason in self._ranked.execute(query):
            yield Chosen(key if isinstance(key, int) else load_keys(key)[0], Host(name, port), crc, reason)

    def hosts_at_their_caps(self) -> set[str]:
        """The hosts that had no room for a URL whose slot had come."""
        return {name for (name,) in self._ranked.execute("SELECT host FROM ranked WHERE NOT fits AND turns IS NULL")}

    @cached_property
    def _ranked(self) -> sqlite3.Connection:
        self._entries.execute(_RANKED)
        return self._entries
