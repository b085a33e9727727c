"""`recrawl_days`: what became of released URLs on each day. The totals commit with the outcomes that they count."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter

from jobs.queue.ledger.outcomes import Observation
from jobs.state.job_days import DAYS_KEPT, day_number
from jobs.state.schema import DAYS
from jobs.state.tables import State

HOSTS_A_DAY, _OUTAGES_A_DAY = 500, 100  # are kept by name. The day's own counts cover all.


class HostDay(NamedTuple):
    finished: int = 0
    failed_again: int = 0

    def plus(self, other: "HostDay") -> "HostDay":
        return HostDay(self.finished + other.finished, self.failed_again + other.failed_again)


class Outage(NamedTuple):
    host: str
    began_at: int
    ended_at: int  # 0 if it was found to begin


@dataclass(frozen=True, kw_only=True)
class Day:
    """It is stored as JSON, so a new field needs only a default."""

    version: int = 1
    finished_after: Counter[int] = field(default_factory=Counter)  # URLs, by the seconds since their first release
    failed_again: int = 0
    outages_began: int = 0
    outages_ended: int = 0
    hosts: dict[str, HostDay] = field(default_factory=dict)
    outages: tuple[Outage, ...] = ()

    @classmethod
    def of(cls, observation: Observation, outages: Sequence[Outage], now: int) -> "Day":
        finished_after: Counter[int] = Counter()
        for released_at, count in observation.finished_by_first_release.items():
            finished_after[_rounded(now - released_at)] += count
        reports = observation.hosts.items()
        ended = sum(1 for outage in outages if outage.ended_at)
        return cls(
            finished_after=finished_after,
            failed_again=observation.failed_by_run.total(),
            outages_began=len(outages) - ended,
            outages_ended=ended,
            hosts={
                name: HostDay(host.finished, host.failed)
                for name, host in reports
                if name and (host.finished or host.failed)
            },
            outages=tuple(outages),
        )

    def plus(self, other: "Day") -> "Day":
        """Add two days up. Only the busiest hosts and their outages are kept."""
        hosts = add_hosts([self.hosts, other.hosts])
        busiest = heapq.nlargest(HOSTS_A_DAY, hosts, key=lambda name: sum(hosts[name]))
        outages = heapq.nlargest(
            _OUTAGES_A_DAY, self.outages + other.outages, key=lambda outage: sum(hosts.get(outage.host, ()))
        )
        return Day(
            finished_after=self.finished_after + other.finished_after,
            failed_again=self.failed_again + other.failed_again,
            outages_began=self.outages_began + other.outages_began,
            outages_ended=self.outages_ended + other.outages_ended,
            hosts={name: hosts[name] for name in busiest},
            outages=tuple(outages),
        )


_JSON = TypeAdapter(Day)


def add_hosts(days: Iterable[Mapping[str, HostDay]]) -> dict[str, HostDay]:
    total: dict[str, HostDay] = {}
    for hosts in days:
        for name, host in hosts.items():
            total[name] = total[name].plus(host) if name in total else host
    return total


def add_to_day(state: State, conn: sa.Connection, now: int, news: Day) -> None:
    """Add to today's totals, and create their row if there is none. The queue's lease keeps other writers out."""
    table, day = state.table(DAYS), day_number(now)
    stored = read_days(state, conn, range(day, day + 1))
    if stored and news == Day():
        return
    text = _JSON.dump_json(stored.get(day, Day()).plus(news)).decode()
    if stored:
        conn.execute(table.update().where(state.ours(table), table.c.day == day).values(totals=text))
        return
    state.insert(conn, table, day=day, totals=text)
    # By count and not by age, so that a clock which jumps ahead deletes nothing.
    newest_first = sa.select(table.c.day).where(state.ours(table)).order_by(table.c.day.desc())
    if (old := conn.scalar(newest_first.offset(DAYS_KEPT).limit(1))) is not None:
        conn.execute(table.delete().where(state.ours(table), table.c.day <= old))


def read_days(state: State, conn: sa.Connection, days: range) -> dict[int, Day]:
    table = state.table(DAYS)
    query = sa.select(table.c.day, table.c.totals).where(state.ours(table), table.c.day.between(days[0], days[-1]))
    return {day: _JSON.validate_json(text) for day, text in conn.execute(query)}


def _rounded(delay_ms: int) -> int:
    """Round a delay to seconds with two digits of the largest unit, so that a day has few different ones."""
    seconds = max(0, delay_ms) / 1000
    unit = 3600 if seconds >= 3600 else 60 if seconds >= 60 else 1
    return round(float(f"{round(seconds / unit, 1):.2g}") * unit)
