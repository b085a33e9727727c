"""Putting a report together, from the daily totals, the hosts' states and the URLs that are skipped now."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from config.times import from_ms, to_ms
from jobs.errors import MappingError
from jobs.queue.backlog import Backlog
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.forecast import Forecast, HostRow
from jobs.queue.ledger.days import HostDay, Outage
from jobs.queue.ledger.hosts import HostStates, read_paused_hosts
from jobs.queue.ledger.urls import read_releases
from jobs.queue.policy.records import DAY
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.report import advice
from jobs.report.rows import ErrorRow, OutageRow, Report
from jobs.report.totals import Totals
from jobs.state.job_days import DAYS_KEPT, day_number
from jobs.state.runs import last_complete_run
from jobs.state.tables import State

_ROWS_SHOWN = 10  # of hosts, of outages and of errors
_HOSTS_WEIGHED = 1000  # for advice


def days_of(since: datetime, now: datetime) -> range:
    """Whole days, up to today. A week ago gives seven, of which today is one."""
    today = day_number(to_ms(now))
    count = math.ceil((to_ms(now) - to_ms(since)) / DAY)
    return range(today + 1 - min(max(count, 1), DAYS_KEPT), today + 1)


def make_report(queue: CrawlQueue, days: range, now: datetime) -> Report:
    state, settings = queue.store.for_reading(), queue.settings
    days_before = range(days[0] - len(days), days[0])
    totals = Totals(state, range(days_before[0], days.stop))
    period, outcomes = totals.period(days), totals.hosts(days)
    backlog, hosts = _backlog(queue, now)
    hosts = [host._replace(**outcomes.get(host.host, HostDay())._asdict()) for host in hosts]
    outages = outage_rows(state, _latest_outages(totals.outages(days), hosts[:_ROWS_SHOWN]))
    errors = backlog.errors.most_common(_ROWS_SHOWN) if settings.has_errors else []
    paused = read_paused_hosts(state, now, subdomains=settings.cooldown_subdomains)
    return Report(
        queue=settings.urls_table,
        tracks_retries=settings.tracks_retries,
        period=period,
        previous=totals.period(days_before),
        skipped_now=backlog.skipped,
        skipped_on_down_hosts=sum(host.skipped for host in hosts if host.silent_since),
        advice=[
            *advice.about_the_crawler(period, _long_pending(state)),
            *advice.about_the_settings(period, queue.policy),
            *advice.about_hosts([each for each in hosts if Host(each.host) not in paused], queue.policy, settings, now),
        ],
        days=list(map(totals.row, days)),
        hosts=hosts[:_ROWS_SHOWN],
        timeline={host.host: [totals.host_on(host.host, day) for day in days] for host in hosts[:_ROWS_SHOWN]},
        outages=list(outages),
        errors=[ErrorRow(kind=kind, skipped=count) for kind, count in errors],
        jobs=totals.jobs(days),
    )


def outage_rows(state: State, outages: Iterable[Outage]) -> Iterator[OutageRow]:
    """List outages, newest first. One is left out if neither the totals nor its host's state say how it ended."""
    newest_first = sorted(outages, key=lambda outage: -outage.began_at)
    hosts = HostStates(state).read({outage.host for outage in newest_first})
    for name, began_at, ended_at in newest_first:
        row, host = OutageRow(host=name, began_at=from_ms(began_at), ended_at=None), hosts[name]
        if ended_at:
            yield replace(row, ended_at=from_ms(ended_at))
        elif host.silent_since == began_at:
            yield row


def _backlog(queue: CrawlQueue, now: datetime) -> tuple[Backlog, list[HostRow]]:
    """Count the skipped URLs, and list the hosts that have the most, as `recrawl hosts` does."""
    try:
        forecast = Forecast(queue, now)
    except MappingError:  # A reset without retry rules needs no URL column and no key.
        if queue.settings.tracks_retries:
            raise
        return Backlog([]), []
    backlog = Backlog(forecast.survey.all_pages(), details_by=queue.policy)
    return backlog, list(forecast.host_rows(backlog.hosts("skipped", _HOSTS_WEIGHED)))


def _latest_outages(outages: Iterable[Outage], hosts: Sequence[HostRow]) -> list[Outage]:
    """One for each host that has had any. One that lasts may have begun before the period."""
    latest = {outage.host: outage for outage in sorted(outages)}
    latest |= {host.host: Outage(host.host, to_ms(host.silent_since), 0) for host in hosts if host.silent_since}
    return [latest[host.host] for host in hosts if host.host in latest]


def _long_pending(state: State) -> Counter[str]:
    """Count, by host, the releases that were over a day old and still open at the last reset."""
    with state.database.connect() as conn:
        last = last_complete_run(state, conn, ResetJob.name)
    waiting: Counter[str] = Counter()
    if last is None:
        return waiting
    for _, release in read_releases(state):
        if release.released_at > to_ms(last.started_at) - DAY:
            break
        waiting.update(release.hosts)
    return waiting
