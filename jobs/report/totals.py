"""The stored daily totals, added up for a period."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import accumulate

from jobs.queue.cooldown_expiry import CooldownJob
from jobs.queue.ledger.days import Day, HostDay, Outage, add_hosts, read_days
from jobs.queue.reset import ResetJob
from jobs.state.job_days import JobDay, date_of, read_job_days
from jobs.state.tables import State


@dataclass(frozen=True, kw_only=True)
class DayRow:
    day: date
    released: int
    finished: int
    failed_again: int
    skipped: int | None  # the most that one reset found; None if no reset was completed
    is_tracked: bool  # False if that day's resets noted no outcomes


@dataclass(frozen=True, kw_only=True)
class Period:
    first_day: date
    last_day: date
    released: int
    finished: int
    failed_again: int
    median_seconds: int | None  # from a finished URL's first release
    p90_seconds: int | None
    skipped_first: int | None  # on the first and on the last day that has a count
    skipped_last: int | None
    cron_releases: int  # the sum of the days' skipped URLs
    outages_began: int
    outages_ended: int

    @property
    def is_empty(self) -> bool:
        return self.skipped_first is None and not (self.released or self.finished or self.failed_again)


@dataclass(frozen=True, kw_only=True)
class JobRow:
    job: str
    runs: int
    failures: int
    missed: int
    rows: int


class Totals:
    def __init__(self, state: State, days: range) -> None:
        with state.database.connect() as conn:
            self._tracked_days = read_days(state, conn, days)
            self._days: Mapping[int, Day] = defaultdict(Day, self._tracked_days)
            self._jobs: Mapping[tuple[str, int], JobDay] = defaultdict(JobDay, read_job_days(state, conn, days[0]))

    def row(self, day: int) -> DayRow:
        resets = self._jobs[ResetJob.name, day]
        return DayRow(
            day=date_of(day),
            released=resets.rows + self._jobs[CooldownJob.name, day].rows,
            finished=self._days[day].finished_after.total(),
            failed_again=self._days[day].failed_again,
            skipped=resets.most_found,
            is_tracked=day in self._tracked_days or not resets.runs,
        )

    def period(self, days: range) -> Period:
        rows = list(map(self.row, days))
        skipped = [row.skipped for row in rows if row.skipped is not None]
        delays: Counter[int] = Counter()
        for day in days:
            delays.update(self._days[day].finished_after)
        return Period(
            first_day=rows[0].day,
            last_day=rows[-1].day,
            released=sum(row.released for row in rows),
            finished=delays.total(),
            failed_again=sum(row.failed_again for row in rows),
            median_seconds=_percentile(delays, 50),
            p90_seconds=_percentile(delays, 90),
            skipped_first=skipped[0] if skipped else None,
            skipped_last=skipped[-1] if skipped else None,
            cron_releases=sum(skipped),
            outages_began=sum(self._days[day].outages_began for day in days),
            outages_ended=sum(self._days[day].outages_ended for day in days),
        )

    def hosts(self, days: Iterable[int]) -> dict[str, HostDay]:
        return add_hosts(self._days[day].hosts for day in days)

    def host_on(self, name: str, day: int) -> HostDay:
        return self._days[day].hosts.get(name, HostDay())

    def outages(self, days: Iterable[int]) -> list[Outage]:
        """List each outage once, with its end if that is among these days."""
        ends: defaultdict[tuple[str, int], int] = defaultdict(int)
        for day in days:
            for host, began_at, ended_at in self._days[day].outages:
                ends[host, began_at] = max(ends[host, began_at], ended_at)
        return [Outage(host, began_at, ended_at) for (host, began_at), ended_at in ends.items()]

    def jobs(self, days: range) -> list[JobRow]:
        totals: defaultdict[str, JobDay] = defaultdict(JobDay)
        for (job, day), total in self._jobs.items():
            if day in days and total.runs:
                totals[job] = totals[job].plus(total)
        return [
            JobRow(job=job, runs=total.runs, failures=total.failures, missed=total.missed, rows=total.rows)
            for job, total in sorted(totals.items())
        ]


def _percentile(counts: Counter[int], percent: int) -> int | None:
    values, wanted = sorted(counts), counts.total() * percent / 100
    up_to_each = accumulate(counts[value] for value in values)
    return next((value for value, count in zip(values, up_to_each, strict=True) if count >= wanted), None)
