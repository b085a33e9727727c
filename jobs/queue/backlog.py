"""The skipped URLs, counted in one pass. A dry run, `hosts`, `explain HOST` and the report all count here."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from typing import Literal, NamedTuple

from jobs.queue.ledger.bulk import temporary_database
from jobs.queue.policy.limits import Policy
from jobs.queue.survey import JudgedPage

_HOSTS_IN_MEMORY = 50_000
_LONGEST_KIND = 80  # characters
_MOST_KINDS = 1000
_OTHER_KINDS = "(others)"
# What differs between two errors of one kind: a URL, a host or an address, and any number but an HTTP status.
_PARTICULARS = re.compile(r"\w+://\S+|\b[a-z0-9-]+(?:\.[a-z0-9-]+)+\b(?::\d+)?|\b0x\w+|\d{4,}")
_CREATE = """
    CREATE TABLE hosts (name TEXT PRIMARY KEY, skipped DEFAULT 0, held DEFAULT 0, error,
      finished DEFAULT 0, failed_again DEFAULT 0, pending DEFAULT 0) WITHOUT ROWID"""
_ADD = """
    INSERT INTO hosts (name, skipped, held, error) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET
    skipped = skipped + excluded.skipped, held = held + excluded.held, error = excluded.error"""
_INCLUDE = """
    INSERT INTO hosts (name, finished, failed_again, pending) VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET
    finished = excluded.finished, failed_again = excluded.failed_again, pending = excluded.pending"""
Count = Literal["skipped", "held", "finished", "failed_again", "pending"]


class HostCounts(NamedTuple):
    name: str
    skipped: int
    held: int
    error: str | None  # of its last skipped row


class Backlog:
    """A temporary SQLite database adds up and sorts the hosts, so that the memory stays bounded."""

    def __init__(self, pages: Iterable[JudgedPage], *, details_by: Policy | None = None) -> None:
        """With `details_by`, it also counts the kinds of error, and finds which of that policy's rules apply."""
        self.skipped = 0
        self.held: Counter[str] = Counter()  # by reason
        self.errors: Counter[str] = Counter()  # by kind
        self.rules: set[int] = set()  # their lines
        self._hosts = temporary_database(self)
        self._hosts.execute(_CREATE)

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

    def include(self, outcomes: Iterable[tuple[str, int, int, int]]) -> None:
        """List these hosts even if they have no skipped URL. Each has its finished, failed and pending releases."""
        self._hosts.executemany(_INCLUDE, outcomes)

    def hosts(self, most_of: Count | Literal["skipped - held"], limit: int | None) -> Iterator[HostCounts]:
        query = f"SELECT name, skipped, held, error FROM hosts WHERE name != '' ORDER BY {most_of} DESC, name LIMIT ?"
        yield from map(HostCounts._make, self._hosts.execute(query, [-1 if limit is None else limit]))

    def skipped_of(self, names: Collection[str]) -> dict[str, int]:
        query = "SELECT name, skipped FROM hosts WHERE name IN (SELECT value FROM json_each(?))"
        return dict(self._hosts.execute(query, [json.dumps(list(names))]))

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
