"""Putting a report together, from the daily totals, the hosts' states and the URLs that are skipped now."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from config.retry_rules import Rules
from config.times import from_ms, to_ms
from jobs.assembly import Assembly
from jobs.errors import MappingError
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.ledger.days import HostDay, Outage
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.open_releases import read_releases
from jobs.queue.ledger.paused_hosts import read_paused_hosts
from jobs.queue.policy.records import DAY, HostState
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.report import advice
from jobs.report.backlog import Backlog, read_backlog
from jobs.report.rows import ErrorRow, HostSummary, OutageRow, Review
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


def review(assembly: Assembly, rules: Rules, days: range, now: datetime) -> Review:
    state, queue, settings = assembly.store.for_reading(), assembly.queue(rules), assembly.settings
    days_before = range(days[0] - len(days), days[0])
    totals, backlog = Totals(state, range(days_before[0], days.stop)), _backlog(queue)
    period, outcomes = totals.period(days), totals.hosts(days)
    hosts = _hosts(state, outcomes, backlog.by_host)
    outages = outage_rows(state, _latest_outages(totals.outages(days), hosts[:_ROWS_SHOWN]))
    errors = backlog.by_error.most_common(_ROWS_SHOWN) if settings.has_errors else []
    paused = read_paused_hosts(state, now, subdomains=settings.cooldown_subdomains)
    return Review(
        queue=settings.urls_table,
        tracks_retries=settings.tracks_retries,
        period=period,
        previous=totals.period(days_before),
        skipped_now=backlog.by_host.total(),
        skipped_on_down_hosts=sum(host.skipped for host in hosts if host.down_since),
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


def _host_row(name: str, state: HostState, outcomes: HostDay, skipped: int) -> HostSummary:
    silent_since = from_ms(state.silent_since) if state.silent_since else None
    return HostSummary(
        host=name,
        skipped=skipped,
        finished=outcomes.finished,
        failed_again=outcomes.failed_again,
        state=state.up_or_down,
        down_since=silent_since,
        silent_since=silent_since,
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


def _backlog(queue: CrawlQueue) -> Backlog:
    """It is empty if the table has no URL column or no key, which a reset without retry rules does not need."""
    try:
        urls = queue.open_urls(with_errors=True)
        urls.reader()
    except MappingError:
        if queue.settings.tracks_retries:
            raise
        return Backlog()
    return read_backlog(urls)


def _hosts(state: State, outcomes: Mapping[str, HostDay], skipped: Counter[str]) -> list[HostSummary]:
    """The hosts that have skipped URLs, in the order of `recrawl hosts`."""
    names = heapq.nsmallest(_HOSTS_WEIGHED, skipped.keys() - {""}, key=lambda name: (-skipped[name], name))
    states = HostStates(state).read(names)
    return [_host_row(name, states[name], outcomes.get(name, HostDay()), skipped[name]) for name in names]


def _latest_outages(outages: Iterable[Outage], hosts: Sequence[HostSummary]) -> list[Outage]:
    """One for each host that has had any. One that lasts may have begun before the period."""
    latest = {outage.host: outage for outage in sorted(outages)}
    latest |= {host.host: Outage(host.host, to_ms(host.down_since), 0) for host in hosts if host.down_since}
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
