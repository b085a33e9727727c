"""The rows of `recrawl hosts` and `recrawl urls`. Neither holds its whole list in memory."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

from jobs.admin.forecast import Forecast, silent_since
from jobs.queue.policy.records import UpOrDown
from jobs.queue.policy.rules import Reason
from jobs.queue.tables.hosts import Host

_HOSTS_PER_READ = 1000
_SORTING_MEMORY_KB = 16_000


@dataclass(frozen=True, kw_only=True)
class HostRow:
    host: str
    skipped: int
    held: int  # skipped URLs that a reset would not release now
    finished: int  # this and the next two count released URLs, and are 0 unless retries are tracked
    failed_again: int
    pending: int
    state: UpOrDown
    next_probe_at: datetime | None
    silent_since: datetime | None
    error: str | None  # of its last skipped row
    rules: tuple[int, ...]  # the lines of those that apply to that row


@dataclass(frozen=True, kw_only=True)
class UrlRow:
    url: str
    key: str
    host: str | None
    attempts: int
    reason: Reason | None  # None if a reset would release it now
    next_release_at: datetime | None  # None if its hold is no matter of time, or if no reset is scheduled
    error: str | None
    silent_since: datetime | None  # of its host
    rules: tuple[int, ...]  # the lines of those that apply


def hosts(forecast: Forecast, *, limit: int | None = None) -> Iterator[HostRow]:
    """The hosts that have skipped URLs or have had some released, those with the most skipped URLs first."""
    # SQLite adds up and sorts for us. A database with no name moves to a temporary file if it outgrows its cache.
    with closing(sqlite3.connect("")) as totals:
        totals.execute(f"PRAGMA cache_size = -{_SORTING_MEMORY_KB}")
        totals.execute("CREATE TABLE hosts (name TEXT PRIMARY KEY, skipped, held, error) WITHOUT ROWID")
        totals.executemany(
            "INSERT INTO hosts VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
            "skipped = skipped + excluded.skipped, held = held + excluded.held, "
            "error = COALESCE(excluded.error, error)",
            _partial_counts(forecast),
        )
        query = "SELECT * FROM hosts WHERE name != '' ORDER BY skipped DESC, name LIMIT ?"
        ranked = totals.execute(query, [-1 if limit is None else min(limit, 2**63 - 1)])
        while rows := ranked.fetchmany(_HOSTS_PER_READ):
            states = forecast.host_states({name for name, *_ in rows})
            for name, skipped, held, error in rows:
                yield HostRow(
                    host=name,
                    skipped=skipped,
                    held=held,
                    finished=states[name].finished,
                    failed_again=states[name].failed_again,
                    pending=forecast.pending(name),
                    state=states[name].up_or_down,
                    next_probe_at=forecast.next_probe_at(states[name]),
                    silent_since=silent_since(states[name]),
                    error=error or None,
                    rules=forecast.policy.limits_for(name, error or "").rules,
                )


def skipped_urls(forecast: Forecast, *, reason: Reason | None = None, hosts: Sequence[Host] = ()) -> Iterator[UrlRow]:
    """List skipped URLs in key order. `hosts` cover what they cover in `run reset --host`."""
    scope = forecast.queue.host_list(hosts)
    for page in forecast.survey.all_pages():
        wanted = {
            url.key: url
            for url in forecast.judged_urls(page)
            if reason in (None, url.reason) and (not hosts or (url.host and url.host in scope))
        }
        states = forecast.host_states({url.name for url in wanted.values()})
        for key, text in forecast.urls.urls_of(list(wanted)):
            if url := wanted.get(key):
                yield UrlRow(
                    url=text,
                    key=forecast.urls.key.show(key),
                    host=url.name or None,
                    attempts=url.past.attempts,
                    reason=url.reason,
                    next_release_at=forecast.next_release_at(url),
                    error=url.error or None,
                    silent_since=silent_since(states[url.name]),
                    rules=forecast.limits(url).rules,
                )


def _partial_counts(forecast: Forecast) -> Iterator[tuple[str, int, int, str | None]]:
    """A host's name, amounts to add to its skipped and its held URLs, and an error."""
    survey = forecast.survey
    for page in survey.all_pages():
        names = page.rows.names
        held, errors = Counter(compress(names, page.reasons)), dict(zip(names, page.rows.errors, strict=True))
        yield from ((name, count, held[name], errors[name]) for name, count in Counter(names).items())
    yield from ((name, 0, 0, None) for name, _ in (survey.ledger.known_hosts() if survey.ledger else ()))
