"""The rows of `recrawl hosts` and `recrawl urls`. Neither holds its whole list in memory."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from jobs.db.key import Key
from jobs.queue.backlog import Count
from jobs.queue.forecast import Forecast, HostOutlook, HostRow, JudgedUrl
from jobs.queue.policy.rules import Reason
from jobs.queue.survey import JudgedPage
from jobs.queue.tables.hosts import Host
from jobs.sweep.pages import read_ahead

_MOST_OUTLOOKS = 30_000  # that are kept from one page to the next


class UrlRow(NamedTuple):
    url: str
    key: str
    host: str | None
    attempts: int
    reason: Reason | None  # None if a reset would release it now
    next_release_at: datetime | None  # None if its hold is no matter of time, or if no reset is scheduled
    error: str | None
    silent_since: datetime | None  # of its host
    rules: tuple[int, ...]  # the lines of those that apply


def hosts(forecast: Forecast, *, most_of: Count = "skipped", limit: int | None = None) -> Iterator[HostRow]:
    """List the hosts that have skipped URLs or have had some released, those with the highest count first."""
    backlog, ledger, pending = forecast.backlog, forecast.survey.ledger, forecast.survey.noted.pending
    if ledger:
        backlog.include((name, host.finished, host.failed_again, pending[name]) for name, host in ledger.known_hosts())
    yield from forecast.host_rows(backlog.hosts(most_of, limit))


def skipped_urls(forecast: Forecast, *, reason: Reason | None = None, hosts: Sequence[Host] = ()) -> Iterator[UrlRow]:
    """List skipped URLs in key order. `hosts` cover what they cover in `run reset --host`."""
    scope, show = forecast.queue.host_list(hosts), forecast.urls.key.show
    outlooks: dict[str, HostOutlook] = {}

    def with_texts(page: JudgedPage) -> tuple[list[JudgedUrl], dict[Key, str]]:
        page = page.only(page.rows.are_of(scope)) if hosts else page
        page = page.only([each == reason for each in page.reasons]) if reason else page
        return list(forecast.judged_urls(page)), dict(forecast.urls.urls_of(page.rows.keys))

    for urls, texts in read_ahead(map(with_texts, forecast.all_pages())):
        if len(outlooks) > _MOST_OUTLOOKS:
            outlooks.clear()
        outlooks |= forecast.outlooks({url.name for url in urls}.difference(outlooks))
        for url in urls:
            if url.key in texts:  # The crawler may have deleted it just now.
                host = outlooks[url.name]
                yield UrlRow(
                    texts[url.key],
                    show(url.key),
                    url.name or None,
                    url.past.attempts,
                    url.reason,
                    forecast.next_release_at(url, host),
                    url.error or None,
                    host.silent_since,
                    forecast.limits(url).rules,
                )
