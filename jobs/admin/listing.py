"""The rows of `recrawl hosts` and `recrawl urls`. Neither holds its whole list in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from jobs.queue.backlog import Backlog
from jobs.queue.forecast import Forecast, HostRow, silent_since
from jobs.queue.policy.rules import Reason
from jobs.queue.tables.hosts import Host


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
    backlog, ledger = Backlog(forecast.survey.all_pages()), forecast.survey.ledger
    if ledger:
        backlog.include(name for name, _ in ledger.known_hosts())
    yield from forecast.host_rows(backlog.hosts("skipped", limit))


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
