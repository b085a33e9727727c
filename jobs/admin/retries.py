"""Why a URL is waiting, and giving URLs a fresh start."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from jobs.admin.forecast import Forecast
from jobs.assembly import Assembly
from jobs.crawl.hosts import Host, HostList
from jobs.crawl.url_reader import UrlPage
from jobs.crawl.urls import UrlTable
from jobs.db.key import Key
from jobs.errors import NotFound
from jobs.result import Reason
from jobs.retry.judge import JudgedPage
from jobs.state.attempts import Attempts
from jobs.state.host_states import UpOrDown
from jobs.state.tables import from_ms, to_ms


@dataclass(frozen=True, kw_only=True)
class Explanation:
    key: str
    state: str  # pending, visited, skipped, other, or excluded by RECRAWL_URLS_WHERE
    host: str | None
    attempts: int
    last_released_at: datetime | None
    reason: Reason | None = None
    until: datetime | None = None  # when no cooldown, backoff or wait for a probe holds it any longer
    next_release_at: datetime | None = None
    host_state: UpOrDown | None = None  # this field and the next are None unless the URL is skipped
    host_awaits_crawler: bool | None = None  # whether the host's last release is still pending


def explain(parts: Assembly, url: str, now: datetime) -> list[Explanation]:
    """One for each row that has this URL."""
    forecast = Forecast(parts, now)
    found = forecast.judge().without_host_limits(_rows_with(forecast.urls, [url]))
    return [_explained(forecast, found, row) for row in range(len(found.keys))]


def _explained(forecast: Forecast, page: JudgedPage, row: int) -> Explanation:
    key, host, released_at = page.keys[row], page.host(row), page.released_at[row]
    explanation = Explanation(
        key=forecast.urls.key.show(key),
        state=_state(forecast.urls, key),
        host=host and host.name,
        attempts=page.attempts[row],
        last_released_at=from_ms(released_at) if released_at else None,
    )
    if explanation.state != "skipped":
        return explanation
    if host and not page.reasons[row] and forecast.limits_hosts:  # Then it depends on the host's other URLs.
        pages = forecast.judge(host).pages(None, forecast.urls.last_key())
        page = next((other for other in pages if key in other.keys), page)
        row = page.keys.index(key)
    name = page.host_names[row]
    state = forecast.host_states({name})[name]
    wait = forecast.wait(page, row, state)
    return replace(
        explanation,
        reason=page.reasons[row],
        until=wait.until,
        next_release_at=wait.next_release_at,
        host_state=state.up_or_down,
        host_awaits_crawler=state.pending_rounds > 0,
    )


def revive(
    parts: Assembly, *, named: Sequence[str], host: Host | None, since: datetime | None, now: datetime, dry_run: bool
) -> int:
    """Forget the attempts of the URLs named, or of all that pass both filters. Returns how many URLs that is."""
    urls, state = parts.urls(), parts.store.for_reading()
    attempts = Attempts(state, urls.key)

    def wanted() -> Iterator[Sequence[int]]:
        if named:
            yield attempts.known_ids(_rows_with(urls, named).keys)
            return
        scope = HostList([(host, now)], subdomains=parts.settings.cooldown_subdomains)
        for page in attempts.pages(released_since=to_ms(since) if since else None):
            ids = {key: key_id for key_id, key in page.items() if key is not None}
            if host is None:
                yield list(page)
            elif ids:
                rows = urls.read(list(ids))
                yield [
                    ids[key] for key, of in zip(rows.keys, rows.hosts, strict=True) if key in ids and of and of in scope
                ]

    chunks = filter(None, wanted())
    return sum(len(ids) if dry_run else state.database.write(partial(attempts.forget, ids=ids)) for ids in chunks)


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
        "excluded": urls.statuses.is_skipped,
        "pending": urls.statuses.is_pending,
        "visited": urls.statuses.is_visited,
    }
    with urls.database.connect() as conn:
        return next(
            (name for name, test in tests.items() if urls.table.exists(conn, urls.key.among([key]) & test)), "other"
        )
