"""The commands on single URLs: why one is waiting, and a fresh start."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from config.times import from_ms, to_ms
from jobs.db.key import Key
from jobs.errors import NotFound
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.forecast import Forecast, JudgedUrl, silent_since
from jobs.queue.ledger.bulk import IdSet
from jobs.queue.ledger.urls import Corrections, FailedUrls, Release, add_correction, read_releases
from jobs.queue.policy.records import UpOrDown
from jobs.queue.policy.rules import Reason
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable


@dataclass(frozen=True, kw_only=True)
class Explanation:
    key: str
    state: str  # pending, visited, skipped, other, or excluded by RECRAWL_URLS_WHERE
    host: str | None
    attempts: int
    last_released_at: datetime | None
    reason: Reason | None = None
    held_as: str | None = None  # the pause or the cooldown that covers its host, such as *.shop.example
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
    """Explain each row that has this URL."""
    rows = _rows_with(queue.verified_urls(with_errors=True), [url])
    forecast = Forecast(queue, now, [] if None in rows.hosts else list(filter(None, rows.hosts)))
    states = {key: _state(forecast.urls, key) for key in rows.keys}
    alone = forecast.survey.judged_alone(rows)
    found = {each.key: each for each in forecast.judged_urls(alone)}
    # Only if a URL competes with its host's other URLs is it worth a pass over the table.
    if any(states[each.key] == "skipped" and forecast.may_compete(each) for each in found.values()):
        for page in forecast.all_pages():
            wanted = page.only([key in found for key in page.rows.keys])
            found.update((each.key, each) for each in forecast.judged_urls(wanted))
    return [_explained(forecast, each, states[each.key]) for each in found.values()]


def _explained(forecast: Forecast, url: JudgedUrl, state: str) -> Explanation:
    explanation = Explanation(
        key=forecast.urls.key.show(url.key),
        state=state,
        host=url.name or None,
        attempts=url.past.attempts,
        failures=url.past.failures,
        last_released_at=from_ms(url.past.released_at) if url.past.released_at else None,
    )
    if explanation.state != "skipped":
        return explanation
    outlook = forecast.outlooks({url.name})[url.name]
    host = outlook.state
    return replace(
        explanation,
        reason=url.reason,
        until=forecast.until(url),
        held_as=forecast.held_as(url),
        next_release_at=forecast.next_release_at(url, outlook),
        next_slot_at=forecast.next_slot_at(url),
        host_state=host.up_or_down,
        host_awaits_crawler=forecast.survey.noted.pending[url.name] > 0,
        error=url.error or None,
        silent_since=silent_since(host),
        max_per_host=forecast.limits(url).max_per_host or None,
        rules=forecast.limits(url).rules,
    )


def revive(queue: CrawlQueue, *, named: Sequence[str], hosts: HostList, since: datetime | None, dry_run: bool) -> int:
    """Forget the failures of the URLs named, or of all that pass both filters. Returns how many URLs that is."""
    urls, state, since_ms = queue.open_urls(), queue.store.for_reading(), to_ms(since) if since else 0
    failed, rows = FailedUrls(state, urls.key), _rows_with(urls, named) if named else None
    revived, corrections = IdSet(), Corrections(state)
    corrections.read_new()  # A URL that was taken back has not failed.

    def stored_failures() -> Iterator[Sequence[int]]:
        if rows:
            yield failed.ids(list(failed.stored_under(rows.keys)))
            return
        for page in failed.pages(released_since=since_ms):
            if not hosts:
                yield list(page)
            elif keys := [key for key in page.values() if key is not None]:
                yield failed.ids(urls.read(keys).of_hosts(hosts).keys)

    def unnoted_failures(row_id: int, release: Release) -> tuple[list[Key], list[Key]]:
        """Find the release's chosen URLs that are skipped, and those whose rows are gone or have been replaced."""
        if release.released_at < since_ms or not urls.key.fits(release.keys[0]):
            return [], []
        names = hosts.covered_names(release.hosts) if hosts else set(release.hosts)
        each_url = zip(release.keys, release.hosts, release.crcs, strict=True)
        keys = [key for key, name, crc in each_url if name in names and (not rows or crc in rows.url_crcs)]
        states = urls.states_of([key for key in keys if not corrections.of(key, row_id)])
        skipped = list(states.skipped)
        return urls.read(skipped).of_hosts(hosts).keys if hosts and skipped else skipped, list(states.gone)

    for ids in filter(None, stored_failures()):
        revived.add(ids)
        if not dry_run:
            state.database.write(partial(failed.forget, ids=ids))
    count = len(revived)
    for row_id, release in read_releases(state):  # No reset has noted these failures yet.
        skipped, gone = unnoted_failures(row_id, release)
        ids = failed.ids([*skipped, *(gone if named else ())])
        count += len(ids) - len(revived.among(ids))
        if not dry_run and (skipped or gone):
            state.database.write(partial(add_correction, state, kind="revived", keys=[*skipped, *gone]))
    return count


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
