"""The commands on single URLs: why one is waiting, a fresh start, and marking by hand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import InvalidOperation
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from config.errors import UsageError
from config.times import from_ms, to_ms
from jobs.admin.forecast import Forecast
from jobs.assembly import Assembly
from jobs.db.key import Key
from jobs.errors import NotFound
from jobs.queue.ledger.attempts import Attempts
from jobs.queue.policy.decision import Reason
from jobs.queue.policy.host_state import UpOrDown
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.queue.verdicts import Verdict


class Marked(NamedTuple):
    rows: int
    missing: list[str]


def mark(urls: UrlTable, state: str, texts: Sequence[str]) -> Marked:
    """Each key in a transaction of its own, so that we never wait for one row while we hold another."""
    if urls.statuses.visited_is_skipped_too:
        raise UsageError("Finished and skipped rows have the same status here, so a status cannot mark one. Use SQL.")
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
    host_state: UpOrDown | None = None  # this field and those after it are None unless the URL is skipped
    host_awaits_crawler: bool | None = None  # whether the host's last release is still pending
    error: str | None = None
    learned_limit: int | None = None  # of its host
    max_per_host: int | None = None
    rules: tuple[int, ...] = ()  # the lines of those that apply


def explain(forecast: Forecast, url: str) -> list[Explanation]:
    """One for each row that has this URL."""
    found = forecast.judge().without_host_limits(_rows_with(forecast.urls, [url]))
    return [_explained(forecast, verdict) for verdict in found]


def _explained(forecast: Forecast, verdict: Verdict) -> Explanation:
    url = verdict.url
    explanation = Explanation(
        key=forecast.urls.key.show(url.key),
        state=_state(forecast.urls, url.key),
        host=url.host or None,
        attempts=url.attempts,
        last_released_at=from_ms(url.released_at) if url.released_at else None,
    )
    if explanation.state != "skipped":
        return explanation
    if url.host and not verdict.hold and forecast.policy.limits_hosts:  # Then it depends on the host's other URLs.
        pages = forecast.judge(Host(url.host)).pages(None, forecast.urls.last_key())
        verdict = next((other for page in pages for other in page if other.url.key == url.key), verdict)
    state, wait = forecast.host_states({url.host})[url.host], forecast.wait(verdict)
    return replace(
        explanation,
        reason=verdict.reason,
        until=wait.until,
        next_release_at=wait.next_release_at,
        host_state=state.up_or_down,
        host_awaits_crawler=state.pending_rounds > 0,
        error=url.error or None,
        learned_limit=state.limit or None,
        max_per_host=verdict.terms.limits.max_per_host or None,
        rules=verdict.terms.limits.rules,
    )


def revive(
    assembly: Assembly, *, named: Sequence[str], host: Host | None, since: datetime | None, now: datetime, dry_run: bool
) -> int:
    """Forget the attempts of the URLs named, or of all that pass both filters. Returns how many URLs that is."""
    urls, state = assembly.urls(), assembly.store.for_reading()
    attempts = Attempts(state, urls.key)

    def wanted() -> Iterator[Sequence[int]]:
        if named:
            yield attempts.known_ids(_rows_with(urls, named).keys)
            return
        scope = HostList([(host, now)], subdomains=assembly.settings.cooldown_subdomains)
        for page in attempts.pages(released_since=to_ms(since) if since else None):
            ids = {key: key_id for key_id, key in page.items() if key is not None}
            if host is None:
                yield list(page)
            elif ids:
                rows = urls.read(list(ids))
                hosts = dict(zip(rows.keys, rows.hosts, strict=True))
                yield [key_id for key, key_id in ids.items() if (its_host := hosts.get(key)) and its_host in scope]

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
        "visited": urls.statuses.is_visited,
        "excluded": urls.statuses.is_skipped,
        "pending": urls.statuses.is_pending,
    }
    with urls.database.connect() as conn:
        return next(
            (name for name, test in tests.items() if urls.table.exists(conn, urls.key.among([key]) & test)), "other"
        )
