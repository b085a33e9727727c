"""The rows of `recrawl hosts` and `recrawl urls`. Neither holds its whole list in memory."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

from jobs.admin.forecast import Forecast
from jobs.assembly import Assembly
from jobs.queue.ledger.outcomes import observe
from jobs.queue.policy.decision import Reason
from jobs.queue.policy.host_control import UpOrDown
from jobs.queue.tables.hosts import Host, HostList
from jobs.state.tables import to_ms

_HOSTS_PER_READ = 1000
_SORTING_MEMORY_KB = 32_000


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


@dataclass(frozen=True, kw_only=True)
class UrlRow:
    url: str
    key: str
    host: str | None
    attempts: int
    reason: Reason | None  # None if a reset would release it now
    next_release_at: datetime | None  # None if it is parked or waits for its turn, or if no reset is scheduled


def hosts(assembly: Assembly, now: datetime, *, limit: int | None = None) -> Iterator[HostRow]:
    """The hosts that have skipped URLs or have had some released, those with the most skipped URLs first."""
    forecast = Forecast(assembly, now)
    # SQLite adds up and sorts for us. A database with no name moves to a temporary file if it outgrows its cache.
    with closing(sqlite3.connect("")) as totals:
        totals.execute(f"PRAGMA cache_size = -{_SORTING_MEMORY_KB}")
        totals.execute("CREATE TABLE hosts (name TEXT PRIMARY KEY, skipped INT, held INT, pending INT) WITHOUT ROWID")
        totals.executemany(
            "INSERT INTO hosts VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
            "skipped = skipped + excluded.skipped, held = held + excluded.held, pending = pending + excluded.pending",
            _partial_counts(assembly, forecast, now),
        )
        query = "SELECT * FROM hosts WHERE name != '' ORDER BY skipped DESC, name LIMIT ?"
        ranked = totals.execute(query, [-1 if limit is None else min(limit, 2**63 - 1)])
        while rows := ranked.fetchmany(_HOSTS_PER_READ):
            states = forecast.host_states({name for name, *_ in rows})
            for name, skipped, held, pending in rows:
                yield HostRow(
                    host=name,
                    skipped=skipped,
                    held=held,
                    finished=states[name].finished,
                    failed_again=states[name].failed_again,
                    pending=pending,
                    state=states[name].up_or_down,
                    next_probe_at=forecast.next_probe_at(states[name]),
                )


def skipped_urls(
    assembly: Assembly, now: datetime, *, reason: Reason | None = None, host: Host | None = None
) -> Iterator[UrlRow]:
    """In key order. `host` covers what it covers in `run reset --host`."""
    forecast, subdomains = Forecast(assembly, now), assembly.settings.cooldown_subdomains
    scope = HostList([(host, now)], subdomains=subdomains)
    for page in forecast.judge(host, subdomains=subdomains).pages(None, forecast.urls.last_key()):
        wanted = {
            verdict.url.key: verdict
            for verdict in page
            if reason in (None, verdict.reason) and (host is None or Host(verdict.url.host, verdict.url.port) in scope)
        }
        for key, text in forecast.urls.urls_of(list(wanted)):
            if verdict := wanted.get(key):
                yield UrlRow(
                    url=text,
                    key=forecast.urls.key.show(key),
                    host=verdict.url.host or None,
                    attempts=verdict.url.attempts,
                    reason=verdict.reason,
                    next_release_at=forecast.wait(verdict).next_release_at,
                )


def _partial_counts(assembly: Assembly, forecast: Forecast, now: datetime) -> Iterator[tuple[str, int, int, int]]:
    """A host's name, and amounts to add to its skipped, held and pending URLs."""
    for page in forecast.judge().pages(None, forecast.urls.last_key()):
        skipped = Counter(verdict.url.host for verdict in page)
        held = Counter(verdict.url.host for verdict in page if verdict.hold)
        yield from ((name, count, held[name], 0) for name, count in skipped.items())
    if forecast.records:
        for names in forecast.records.hosts.names():
            yield from ((name, 0, 0, 0) for name in names)
        for observation in observe(forecast.urls, assembly.store.for_reading(), to_ms(now), pause=lambda: None):
            yield from ((name, 0, 0, report.pending) for name, report in observation.hosts.items())
