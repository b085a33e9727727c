"""The skipped URLs, counted in one pass. A dry run, `hosts`, `explain HOST` and the report all count here."""

import re
import sqlite3
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Literal, NamedTuple

from jobs.queue.policy.limits import Policy
from jobs.queue.survey import JudgedPage

_HOSTS_IN_MEMORY, _SORTING_MEMORY_KB = 50_000, 16_000
_LONGEST_KIND = 80  # characters
_MOST_KINDS = 1000
_OTHER_KINDS = "(others)"
# What differs between two errors of one kind: a URL, a host or an address, and any number but an HTTP status.
_PARTICULARS = re.compile(r"\w+://\S+|\b[a-z0-9-]+(?:\.[a-z0-9-]+)+\b(?::\d+)?|\b0x\w+|\d{4,}")
_ADD = """
    INSERT INTO hosts VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET
    skipped = skipped + excluded.skipped, held = held + excluded.held, error = COALESCE(excluded.error, error)"""


class HostCounts(NamedTuple):
    name: str
    skipped: int
    held: int
    error: str | None  # of its last skipped row


class Backlog:
    """SQLite adds up and sorts the hosts. A database with no name moves to a temporary file as it grows."""

    def __init__(self, pages: Iterable[JudgedPage], *, details_by: Policy | None = None) -> None:
        """With `details_by`, it also counts the kinds of error, and finds which of that policy's rules apply."""
        self.skipped = 0
        self.held: Counter[str] = Counter()  # by reason
        self.errors: Counter[str] = Counter()  # by kind
        self.rules: set[int] = set()  # their lines
        self._hosts = sqlite3.connect("")
        weakref.finalize(self, self._hosts.close)
        self._hosts.execute(f"PRAGMA cache_size = -{_SORTING_MEMORY_KB}")
        self._hosts.execute("CREATE TABLE hosts (name TEXT PRIMARY KEY, skipped, held, error) WITHOUT ROWID")

        skipped, held, errors = Counter[str](), Counter[str](), dict[str, str]()  # by host, until they are stored
        for page in pages:
            rows = page.rows
            self.skipped += len(rows.keys)
            self.held.update(filter(None, page.reasons))
            skipped.update(rows.names)
            held.update(compress(rows.names, page.reasons))
            errors.update(zip(rows.names, rows.errors, strict=True))
            if len(skipped) > _HOSTS_IN_MEMORY:
                self._store(skipped, held, errors)
            if details_by:
                self._count_errors(rows.errors)
                self.rules.update(*(each.rules for each in set(details_by.limits_for_each(rows.names, rows.errors))))
        self._store(skipped, held, errors)

    def include(self, names: Iterable[str]) -> None:
        """List these hosts too, even if they have no skipped URL."""
        self._hosts.executemany(_ADD, ((name, 0, 0, None) for name in names))

    def hosts(self, most_of: Literal["skipped", "held", "skipped - held"], limit: int | None) -> Iterator[HostCounts]:
        query = f"SELECT * FROM hosts WHERE name != '' ORDER BY {most_of} DESC, name LIMIT ?"
        return map(HostCounts._make, self._hosts.execute(query, [-1 if limit is None else limit]))

    def _store(self, skipped: Counter[str], held: Counter[str], errors: dict[str, str]) -> None:
        self._hosts.executemany(_ADD, ((name, skipped[name], held[name], errors[name]) for name in sorted(skipped)))
        for counts in (skipped, held, errors):
            counts.clear()

    def _count_errors(self, errors: list[str]) -> None:
        for error, count in Counter(errors).items():
            kind = kind_of(error)
            has_room = kind in self.errors or len(self.errors) < _MOST_KINDS
            self.errors[kind if has_room else _OTHER_KINDS] += count


def kind_of(error: str) -> str:
    first_line = error.strip().partition("\n")[0]
    return _PARTICULARS.sub("...", first_line[: 2 * _LONGEST_KIND]).strip()[:_LONGEST_KIND]
