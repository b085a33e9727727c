"""The commands on single URLs: why one is waiting, a fresh start, and marking by hand."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import InvalidOperation
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from config.errors import UsageError
from config.times import from_ms, to_ms
from jobs.assembly import Assembly
from jobs.db.key import Key
from jobs.errors import NotFound
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.forecast import Forecast, JudgedUrl, silent_since
from jobs.queue.ledger.bulk import chunks
from jobs.queue.ledger.urls import FailedUrls
from jobs.queue.policy.records import UpOrDown
from jobs.queue.policy.rules import Reason
from jobs.queue.survey import JudgedPage
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.sweep.change import Change, Update
from jobs.sweep.pages import Pager

_TAKEN_BACK_AT_ONCE = 250


class Marked(NamedTuple):
    rows: int
    missing: list[str]


def mark(urls: UrlTable, state: str, texts: Sequence[str]) -> Marked:
    """Set rows' statuses, each in its own transaction, so that we never wait for one row while we hold another."""
    _refuse_equal_statuses(urls)
    value = (urls.statuses.require_visited() if state == "visited" else urls.statuses.skipped)[0]
    urls.verify()
    index, keys = urls.key, {}
    for text in texts:
        try:
            keys[text] = index.parse(text)
        except (ValueError, InvalidOperation):
            columns = ", ".join(
                f"{name} ({type(kind).__name__})" for name, kind in zip(index.names, index.types, strict=True)
            )
            raise UsageError(f"`{text}` is not a key of `{urls.table.name}`. Give a value for: {columns}.") from None
    update = sa.update(urls.table.clause).values({urls.status.name: value}).where(urls.in_scope)
    counts = {
        text: urls.database.write(lambda conn: conn.execute(update.where(index.among([key]))).rowcount)  # noqa: B023
        for text, key in keys.items()
    }
    return Marked(sum(counts.values()), [text for text, count in counts.items() if not count])


def pending_pages(urls: UrlTable, hosts: HostList) -> Iterator[list[Key]]:
    """The keys of these hosts' pending URLs."""
    pages = urls.reader().pages(
        urls.statuses.is_pending & urls.in_scope, None, None, Pager(urls.table, urls.key, sa.true()).last_key()
    )
    return (page.of_hosts(hosts).keys for page in pages)


def take_back(urls: UrlTable, hosts: HostList) -> int:
    """Set these hosts' pending URLs to skipped, in short batches. A row that the crawler holds is left to it."""
    _refuse_equal_statuses(urls)
    urls.verify()
    write = Update({urls.status.name: urls.statuses.skipped[0]})
    change = Change(table=urls.table, key=urls.key, condition=urls.statuses.is_pending, write=write)
    rows = 0
    for keys in (keys for page in pending_pages(urls, hosts) for keys in chunks(page, _TAKEN_BACK_AT_ONCE)):
        rows += urls.database.write(lambda conn: change.write_locked(conn, change.lock(conn, keys)))  # noqa: B023
        time.sleep(urls.database.dialect.rest_after(0))
    return rows


def _refuse_equal_statuses(urls: UrlTable) -> None:
    if urls.statuses.visited_is_skipped_too:
        raise UsageError("Finished and skipped rows have the same status here, so a status cannot mark one. Use SQL.")


@dataclass(frozen=True, kw_only=True)
class Explanation:
    key: str
    state: str  # pending, visited, skipped, other, or excluded by RECRAWL_URLS_WHERE
    host: str | None
    attempts: int
    last_released_at: datetime | None
    reason: Reason | None = None
    until: datetime | None = None  # when that hold ends at the latest
    next_release_at: datetime | None = None
    host_state: UpOrDown | None = None  # this field and those after it are None unless the URL is skipped
    host_awaits_crawler: bool | None = None  # whether the host's last release is still pending
    error: str | None = None
    silent_since: datetime | None = None  # of its host
    failures: int = 0
    next_slot_at: datetime | None = None
    max_per_host: int | None = None
    rules: tuple[int, ...] = ()  # the lines of those that apply


def explain(queue: CrawlQueue, url: str, now: datetime) -> list[Explanation]:
    """One for each row that has this URL."""
    rows = _rows_with(queue.verified_urls(with_errors=True), [url])
    forecast = Forecast(queue, now, [] if None in rows.hosts else [host for host in rows.hosts if host])
    wanted = set(rows.keys)
    found = {each.key: each for each in forecast.judged_urls(JudgedPage(rows, [None] * len(rows.keys)))}
    for page in forecast.survey.all_pages():  # A URL's turn depends on its host's other URLs.
        found.update((each.key, each) for each in forecast.judged_urls(page) if each.key in wanted)
    return [_explained(forecast, each) for each in found.values()]


def _explained(forecast: Forecast, url: JudgedUrl) -> Explanation:
    explanation = Explanation(
        key=forecast.urls.key.show(url.key),
        state=_state(forecast.urls, url.key),
        host=url.name or None,
        attempts=url.past.attempts,
        failures=url.past.failures,
        last_released_at=from_ms(url.past.released_at) if url.past.released_at else None,
    )
    if explanation.state != "skipped":
        return explanation
    host = forecast.host_states({url.name})[url.name]
    return replace(
        explanation,
        reason=url.reason,
        until=forecast.until(url),
        next_release_at=forecast.next_release_at(url),
        next_slot_at=forecast.next_slot_at(url),
        host_state=host.up_or_down,
        host_awaits_crawler=forecast.survey.noted.pending[url.name] > 0,
        error=url.error or None,
        silent_since=silent_since(host),
        max_per_host=forecast.limits(url).max_per_host or None,
        rules=forecast.limits(url).rules,
    )


def revive(assembly: Assembly, *, named: Sequence[str], hosts: HostList, since: datetime | None, dry_run: bool) -> int:
    """Forget the failures of the URLs named, or of all that pass both filters. Returns how many URLs that is."""
    urls, state = assembly.urls(), assembly.store.for_reading()
    failed = FailedUrls(state, urls.key)

    def wanted() -> Iterator[Sequence[int]]:
        if named:
            yield failed.ids(list(failed.stored_under(_rows_with(urls, named).keys)))
            return
        for page in failed.pages(released_since=to_ms(since) if since else 0):
            if not hosts:
                yield list(page)
            elif keys := [key for key in page.values() if key is not None]:
                yield failed.ids(urls.read(keys).of_hosts(hosts).keys)

    pages = filter(None, wanted())
    return sum(len(ids) if dry_run else state.database.write(partial(failed.forget, ids=ids)) for ids in pages)


def _rows_with(urls: UrlTable, named: Sequence[str]) -> UrlPage:
    keys = []
    with urls.database.long_read() as conn:  # the URL column may have no index
        for url in named:
            if not (found := urls.key.fetch(conn, sa.select(*urls.key.columns).where(urls.url_column == url))):
                raise NotFound(f"`{urls.table.name}` has no row with the URL {url}. Give it exactly as it is stored.")
            keys += found
    return urls.read(keys)


def _state(urls: UrlTable, key: Key) -> str:
    tests = {
        "skipped": urls.matches,
        "visited": urls.statuses.is_visited,
        "excluded": urls.statuses.is_skipped,
        "pending": urls.statuses.is_pending,
    }
    with urls.database.connect() as conn:
        return next(
            (name for name, test in tests.items() if urls.table.exists(conn, urls.key.among([key]) & test)), "other"
        )
