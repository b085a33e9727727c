"""The rows of `recrawl hosts` and `recrawl urls`. Neither holds its whole list in memory."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime

from config.times import to_ms
from jobs.admin.forecast import Forecast
from jobs.queue.ledger.outcomes import Observer
from jobs.queue.policy.decision import Reason
from jobs.queue.policy.host_state import UpOrDown
from jobs.queue.tables.hosts import Host, HostList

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
    learned_limit: int | None
    error: str | None  # of its last skipped row
    rules: tuple[int, ...]  # the lines of those that apply to that row


@dataclass(frozen=True, kw_only=True)
class UrlRow:
    url: str
    key: str
    host: str | None
    attempts: int
    reason: Reason | None  # None if a reset would release it now
    next_release_at: datetime | None  # None if it is parked or waits for its turn, or if no reset is scheduled
    error: str | None
    learned_limit: int | None  # of its host
    rules: tuple[int, ...]  # the lines of those that apply


def hosts(forecast: Forecast, *, limit: int | None = None) -> Iterator[HostRow]:
    """The hosts that have skipped URLs or have had some released, those with the most skipped URLs first."""
    # SQLite adds up and sorts for us. A database with no name moves to a temporary file if it outgrows its cache.
    with closing(sqlite3.connect("")) as totals:
        totals.execute(f"PRAGMA cache_size = -{_SORTING_MEMORY_KB}")
        totals.execute("CREATE TABLE hosts (name TEXT PRIMARY KEY, skipped, held, pending, error) WITHOUT ROWID")
        totals.executemany(
            "INSERT INTO hosts VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
            "skipped = skipped + excluded.skipped, held = held + excluded.held, pending = pending + excluded.pending, "
            "error = COALESCE(excluded.error, error)",
            _partial_counts(forecast),
        )
        query = "SELECT * FROM hosts WHERE name != '' ORDER BY skipped DESC, name LIMIT ?"
        ranked = totals.execute(query, [-1 if limit is None else min(limit, 2**63 - 1)])
        while rows := ranked.fetchmany(_HOSTS_PER_READ):
            states = forecast.host_states({name for name, *_ in rows})
            for name, skipped, held, pending, error in rows:
                yield HostRow(
                    host=name,
                    skipped=skipped,
                    held=held,
                    finished=states[name].finished,
                    failed_again=states[name].failed_again,
                    pending=pending,
                    state=states[name].up_or_down,
                    next_probe_at=forecast.next_probe_at(states[name]),
                    learned_limit=states[name].limit or None,
                    error=error or None,
                    rules=forecast.policy.limits_for(name, error or "").rules,
                )


def skipped_urls(forecast: Forecast, *, reason: Reason | None = None, host: Host | None = None) -> Iterator[UrlRow]:
    """In key order. `host` covers what it covers in `run reset --host`."""
    subdomains = forecast.assembly.settings.cooldown_subdomains
    scope = HostList([(host, forecast.now)], subdomains=subdomains)
    for page in forecast.judge(host, subdomains=subdomains).pages(None, forecast.urls.last_key()):
        wanted = {
            verdict.url.key: verdict
            for verdict in page
            if reason in (None, verdict.reason) and (host is None or Host(verdict.url.host, verdict.url.port) in scope)
        }
        states = forecast.host_states({verdict.url.host for verdict in wanted.values()})
        for key, text in forecast.urls.urls_of(list(wanted)):
            if verdict := wanted.get(key):
                yield UrlRow(
                    url=text,
                    key=forecast.urls.key.show(key),
                    host=verdict.url.host or None,
                    attempts=verdict.url.attempts,
                    reason=verdict.reason,
                    next_release_at=forecast.wait(verdict).next_release_at,
                    error=verdict.url.error or None,
                    learned_limit=states[verdict.url.host].limit or None,
                    rules=verdict.terms.limits.rules,
                )


def _partial_counts(forecast: Forecast) -> Iterator[tuple[str, int, int, int, str | None]]:
    """A host's name, amounts to add to its skipped, held and pending URLs, and an error."""
    for page in forecast.judge().pages(None, forecast.urls.last_key()):
        verdicts = list(page)
        skipped = Counter(verdict.url.host for verdict in verdicts)
        held = Counter(verdict.url.host for verdict in verdicts if verdict.hold)
        errors = {verdict.url.host: verdict.url.error for verdict in verdicts}
        yield from ((name, count, held[name], 0, errors[name]) for name, count in skipped.items())
    if forecast.records:
        for names in forecast.records.hosts.names():
            yield from ((name, 0, 0, 0, None) for name in names)
        observer = Observer(forecast.urls, forecast.assembly.store.for_reading(), to_ms(forecast.now))
        for observation in observer.observations():
            yield from ((name, 0, 0, report.pending, None) for name, report in observation.hosts.items())
