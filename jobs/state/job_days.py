"""`recrawl_job_days`: each job's daily totals. A run is added to them as it is pruned from history."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta

import sqlalchemy as sa
from pydantic import TypeAdapter

from config.times import EPOCH, from_ms, to_ms
from jobs.result import Run
from jobs.state.runs import find_our_jobs, newest_runs
from jobs.state.schema import JOB_DAYS
from jobs.state.tables import State

DAYS_KEPT = 400
_DAY_MS = 86_400_000


def day_number(ms: int) -> int:
    """Days are those of UTC, so that a change of zone moves no total."""
    return ms // _DAY_MS


def date_of(day: int) -> date:
    return EPOCH.date() + timedelta(days=day)


@dataclass(frozen=True, kw_only=True)
class JobDay:
    """It is stored as JSON, so a new field needs only a default."""

    version: int = 1
    runs: int = 0
    failures: int = 0
    missed: int = 0  # scheduled times that got no run
    rows: int = 0
    most_found: int | None = None  # the most rows that one complete run changed or held

    @classmethod
    def of(cls, run: Run) -> "JobDay":
        status, counts = run.status, run.counts
        is_complete = status in ("success", "partial") and not run.only_host
        return cls(
            runs=1,
            missed=int(run.state in ("missed", "left_out")),
            failures=int(status == "failure"),
            rows=counts.rows_affected,
            most_found=counts.rows_affected + counts.held.total() if is_complete else None,
        )

    def plus(self, other: "JobDay") -> "JobDay":
        return JobDay(
            runs=self.runs + other.runs,
            failures=self.failures + other.failures,
            missed=self.missed + other.missed,
            rows=self.rows + other.rows,
            most_found=max((each.most_found for each in (self, other) if each.most_found is not None), default=None),
        )


JobDays = dict[tuple[str, int], JobDay]  # by job and day
_JSON = TypeAdapter(JobDay)


def add_runs(state: State, conn: sa.Connection, runs: Iterable[Run]) -> None:
    """The caller has the job's lease, or has locked its row."""
    table = state.table(JOB_DAYS)
    for (job, day), news in _totals_of(runs).items():
        is_the_day = state.ours(table, job) & (table.c.day == day)
        if stored := conn.scalar(sa.select(table.c.totals).where(is_the_day)):
            text = _JSON.dump_json(_JSON.validate_json(stored).plus(news)).decode()
            conn.execute(table.update().where(is_the_day).values(totals=text))
        else:
            state.insert(conn, table, job=job, day=day, totals=_JSON.dump_json(news).decode())
            conn.execute(table.delete().where(state.ours(table, job), table.c.day <= day - DAYS_KEPT))


def read_job_days(state: State, conn: sa.Connection, first_day: int) -> JobDays:
    """Add up the runs that have been pruned, and those that are still in history."""
    table = state.table(JOB_DAYS)
    query = sa.select(table.c.job, table.c.day, table.c.totals).order_by(table.c.queue, table.c.job, table.c.day)
    query = query.where(find_our_jobs(state, conn, table), table.c.day >= first_day)
    pruned, before = conn.execute(query).all(), None
    while pruned != before:  # A run that is pruned between the two reads would be missed.
        runs = newest_runs(state, conn, job=None, limit=None, since=from_ms(first_day * _DAY_MS))
        pruned, before = conn.execute(query).all(), pruned
    totals = _totals_of(runs)
    for job, day, text in pruned:
        totals[job, day] = totals[job, day].plus(_JSON.validate_json(text))
    return dict(totals)


def _totals_of(runs: Iterable[Run]) -> defaultdict[tuple[str, int], JobDay]:
    totals: defaultdict[tuple[str, int], JobDay] = defaultdict(JobDay)
    for run in runs:
        key = run.job, day_number(to_ms(run.started_at))
        totals[key] = totals[key].plus(JobDay.of(run))
    return totals
