"""`recrawl status`: the daemons, the queue and the jobs at one moment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from config.errors import RecrawlError
from jobs.admin.drift import can_see_daemons
from jobs.assembly import Assembly
from jobs.errors import Denied, MappingError
from jobs.queue.ledger.hosts import count_down, read_paused_hosts
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.queue.tables.urls import UrlTable
from jobs.result import Counts, Outcomes, Run
from jobs.run.health import JobHealth, health_of_jobs
from jobs.run.job import Job
from jobs.run.registry import preview
from jobs.run.settings_drift import THE_DAEMONS, find_conflict
from jobs.state.daemons import DaemonRecord
from jobs.state.history import recent_runs
from jobs.state.runs import last_complete_run

T = TypeVar("T")

_RESETS_SEARCHED = 50  # for one whose releases have outcomes


@dataclass(frozen=True)
class UrlCounts:
    by_state: dict[str, int]  # of the rows inside the filter
    filtered_out: int
    skipped_filtered_out: int  # no reset releases these

    def __str__(self) -> str:
        text = ", ".join(f"{count:,} {state}" for state, count in self.by_state.items())
        if self.filtered_out:
            text += (
                f"; {self.filtered_out:,} filtered out by RECRAWL_URLS_WHERE ({self.skipped_filtered_out:,} skipped)"
            )
        return text


def count_urls(urls: UrlTable, *, has_filter: bool) -> UrlCounts:
    if not has_filter:
        return UrlCounts(urls.count(), 0, 0)
    # NOT would miss the rows for which the filter is NULL.
    is_outside = sa.case((urls.in_scope, 0), else_=1) == 1
    skipped = sa.func.count(sa.case((urls.statuses.is_skipped, 1)))
    with urls.database.long_read() as conn:
        outside, skipped_outside = conn.execute(sa.select(sa.func.count(), skipped).where(is_outside)).one()
    return UrlCounts(urls.count(), outside, skipped_outside)


class Problem(NamedTuple):
    job: str
    kind: str
    message: str  # the cause and the remedy


@dataclass(frozen=True, kw_only=True)
class Status:
    """A field is None if its feature is off, or if it could not be read."""

    health: Mapping[str, JobHealth]  # also of the jobs that only a daemon on another host has
    last_runs: Mapping[str, Run] = field(default_factory=dict)
    daemons: Sequence[DaemonRecord] = ()
    knows_daemons: bool = False  # False if they have no table in which to say that they are alive
    urls: UrlCounts | None = None
    held: Counts | None = None
    reset_with_outcomes: Run | None = None
    cooldowns_active: int | None = None
    hosts_down: int | None = None
    paused_hosts: Mapping[Host, datetime] = field(default_factory=dict)  # with the ends of their pauses
    errors: list[RecrawlError] = field(default_factory=list)  # why the crawler's tables could not be read

    @property
    def problems(self) -> list[Problem]:
        of_jobs = [Problem(name, each.trouble, each.message) for name, each in self.health.items() if each.trouble]
        conflict = find_conflict(self.daemons)
        return [*of_jobs, Problem(THE_DAEMONS, "conflict", conflict)] if conflict else of_jobs

    @property
    def is_healthy(self) -> bool:
        return bool(self.daemons) and not self.problems


def read_status(assembly: Assembly, jobs: Sequence[Job], now: datetime) -> Status:
    settings = assembly.settings
    if not settings.has_database:
        return Status(health={job.name: JobHealth(job.new_state(rank)) for rank, job in enumerate(jobs)})
    status, errors = _from_our_tables(assembly, jobs, now), list[RecrawlError]()

    def unless_unreadable(read: Callable[[], T], *, is_needed: bool = True) -> T | None:
        try:
            return read()
        except (MappingError, Denied) as error:
            if is_needed:
                errors.append(error)
            return None

    urls = unless_unreadable(
        lambda: count_urls(assembly.urls(), has_filter=bool(settings.urls_where)), is_needed=settings.has_queue_jobs
    )
    cooling = unless_unreadable(lambda: len(assembly.cooldowns().active(now))) if settings.cooldown_enabled else None
    return replace(status, urls=urls, cooldowns_active=cooling, errors=errors)


def _from_our_tables(assembly: Assembly, jobs: Sequence[Job], now: datetime) -> Status:
    state = assembly.readable_state()
    snapshot = preview(state, jobs, now)
    with state.database.connect() as conn:
        last_runs = {job.name: run for job in jobs for run in recent_runs(state, conn, job=job.name, limit=1)}
        past_resets = recent_runs(state, conn, job=ResetJob.name, limit=_RESETS_SEARCHED)
        last_complete = last_complete_run(state, conn, ResetJob.name)
        hosts_down = count_down(state, conn) if assembly.settings.tracks_retries else None
    return Status(
        health=health_of_jobs(snapshot, now),
        last_runs=last_runs,
        daemons=snapshot.daemons,
        knows_daemons=can_see_daemons(assembly),
        held=last_complete.counts if last_complete else None,
        reset_with_outcomes=_with_outcomes(past_resets),
        hosts_down=hosts_down,
        paused_hosts={Host(*entry): end for entry, end in read_paused_hosts(state, now, subdomains=False).ends.items()},
    )


def _with_outcomes(newest_first: Sequence[Run]) -> Run | None:
    """A reset's releases are all pending until the next reset looks at them, so prefer one with known outcomes."""
    tracked = [run for run in newest_first if run.outcomes != Outcomes()]
    judged = [run for run in tracked if run.outcomes.finished or run.outcomes.failed_again]
    return next(iter(judged or tracked), None)
