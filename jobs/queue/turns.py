"""Which of a host's due URLs get its turns, and fit under its cap.

SQLite ranks them for us. A database with no name moves to a temporary file if it outgrows its cache, so the memory
stays bounded however many hosts there are.
"""

import sqlite3
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple


class Contender(NamedTuple):
    """A due URL whose release depends on its host's other URLs."""

    number: int  # how many URLs the pass had seen before it
    host: str
    turns: int | None  # that its host has. None if it needs none, because its slot has come.
    room: int | None  # under its cap. None if there is no cap.
    cap_rule: int
    failures: int
    released_at: int
    tiebreak: float


# Turns go to the least failed. Under a cap, the URL that has waited longest goes first.
_RANK = """
    WITH by_turn AS (
      SELECT *, row_number() OVER (PARTITION BY host ORDER BY failures, released_at, tiebreak) AS place
      FROM contenders WHERE turns IS NOT NULL
      UNION ALL SELECT *, 0 FROM contenders WHERE turns IS NULL)
    INSERT INTO ranked
    SELECT number, host, turns,
      room IS NULL OR row_number() OVER (PARTITION BY host, cap_rule ORDER BY released_at, number) <= room
    FROM by_turn WHERE place <= COALESCE(turns, 0)"""


class Turns:
    """Enter all contenders first, and then ask for the result."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("PRAGMA cache_size = -8000")
        self._database.execute(f"CREATE TABLE contenders ({', '.join(Contender._fields)})")

    def enter(self, contenders: Sequence[Contender]) -> None:
        self._database.executemany("INSERT INTO contenders VALUES (?, ?, ?, ?, ?, ?, ?, ?)", contenders)

    def winners(self, numbers: range) -> list[int]:
        """Find which of the URLs with these numbers are released."""
        query = "SELECT number FROM ranked WHERE fits AND number >= ? AND number < ?"
        return [number for (number,) in self._ranked.execute(query, (numbers.start, numbers.stop))]

    def hosts_at_their_caps(self) -> set[str]:
        """The hosts that had no room for a URL whose slot had come."""
        return {name for (name,) in self._ranked.execute("SELECT host FROM ranked WHERE NOT fits AND turns IS NULL")}

    @cached_property
    def _ranked(self) -> sqlite3.Connection:
        self._database.execute("CREATE TABLE ranked (number INTEGER PRIMARY KEY, host, turns, fits)")
        self._database.execute(_RANK)
        return self._database
