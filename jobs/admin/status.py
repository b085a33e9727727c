"""`recrawl status`: the daemons, the queue and the jobs at one moment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TypeVar

from config.errors import RecrawlError
from jobs.admin.drift import can_see_daemons
from jobs.admin.url_counts import UrlCounts, count_urls
from jobs.assembly import Assembly
from jobs.errors import Denied, MappingError
from jobs.queue.ledger.host_states import count_down
from jobs.result import Counts, Outcomes, RunResult
from jobs.run.health import Problem, find_problems, waiting_for
from jobs.run.job import DatabaseJob, Job
from jobs.run.overview import Overview, read_overview
from jobs.run.settings_drift import THE_DAEMONS, find_conflict
from jobs.state.daemons import DaemonRecord
from jobs.state.history import recent_runs
from jobs.state.job_states import UNTIL_RESUMED, JobState

T = TypeVar("T")

_RESETS_SEARCHED = 50  # for one whose releases have outcomes


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    name: str
    schedule: str
    next_run_at: datetime | None
    last_run: RunResult | None
    last_success_at: datetime | None
    overdue: timedelta
    running_on: str | None
    waiting_for: str | None  # the job that is running while this one waits its turn
    is_paused: bool
    paused_until: datetime | None  # None for a pause that lasts until it is resumed
    changes_rows: bool


@dataclass(frozen=True, kw_only=True)
class Status:
    """A field is None if its feature is off, or if it could not be read."""

    jobs: list[JobStatus]
    daemons: Sequence[DaemonRecord] = ()
    knows_daemons: bool = False  # False if they have no table in which to say that they are alive
    problems: Sequence[Problem] = ()
    urls: UrlCounts | None = None
    held: Counts | None = None
    reset_with_outcomes: RunResult | None = None
    cooldowns_active: int | None = None
    hosts_down: int | None = None
    errors: list[RecrawlError] = field(default_factory=list)  # why the crawler's tables could not be read

    @property
    def is_healthy(self) -> bool:
        return bool(self.daemons) and not self.problems


def read_status(assembly: Assembly, jobs: Sequence[Job], now: datetime) -> Status:
    settings = assembly.settings
    if not settings.has_database:
        return Status(jobs=[_job_status(job, jobs, Overview(), None, now) for job in jobs])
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
    overview = read_overview(state, jobs)
    resets = [job.name for job in jobs if isinstance(job, DatabaseJob) and job.counts_held_urls]
    with state.database.connect() as conn:
        last_runs = {job.name: recent_runs(state, conn, job=job.name, limit=1) for job in jobs}
        past_resets = [run for name in resets for run in recent_runs(state, conn, job=name, limit=_RESETS_SEARCHED)]
        hosts_down = count_down(state, conn) if assembly.settings.tracks_retries else None
    return Status(
        jobs=[_job_status(job, jobs, overview, next(iter(last_runs[job.name]), None), now) for job in jobs],
        daemons=overview.daemons,
        knows_daemons=can_see_daemons(assembly),
        problems=[*find_problems(jobs, overview, now), *_failing_elsewhere(jobs, overview, now), *_conflict(overview)],
        held=overview.held,
        reset_with_outcomes=_with_outcomes(past_resets),
        hosts_down=hosts_down,
    )


def _job_status(
    job: Job, jobs: Sequence[Job], overview: Overview, last_run: RunResult | None, now: datetime
) -> JobStatus:
    stored, holder = overview.jobs.get(job.name, JobState()), overview.running.get(job.name)
    # A plain crontab line takes no lease, so only its run says where it is running.
    open_run_instance = last_run.instance if last_run and last_run.status == "running" else None
    has_an_end = stored.is_paused(now) and stored.paused_until != UNTIL_RESUMED
    return JobStatus(
        name=job.name,
        schedule=job.schedule.text,
        next_run_at=job.schedule.next_after(now),
        last_run=last_run,
        last_success_at=stored.last_success_at,
        overdue=stored.overdue(job.schedule, now) if stored.schedule == job.schedule.identity else timedelta(),
        running_on=holder.instance if holder else open_run_instance,
        waiting_for=ahead.job if (ahead := waiting_for(job, jobs, overview, now)) else None,
        is_paused=stored.is_paused(now),
        paused_until=stored.paused_until if has_an_end else None,
        changes_rows=not job.is_command,
    )


def _failing_elsewhere(jobs: Sequence[Job], overview: Overview, now: datetime) -> Iterator[Problem]:
    """A daemon on another host may have crontab jobs that we cannot read."""
    known = {job.name for job in jobs}
    for daemon in overview.daemons:
        for name in sorted(set(daemon.failing_commands) - known):
            if not overview.jobs.get(name, JobState()).is_paused(now):
                message = f"On {daemon.instance} it has failed, or hangs. `recrawl history` has the output."
                yield Problem(job=name, kind="failing", message=message, instance=daemon.instance)


def _conflict(overview: Overview) -> Iterator[Problem]:
    if message := find_conflict(overview.daemons):
        yield Problem(job=THE_DAEMONS, kind="conflict", message=message)


def _with_outcomes(newest_first: Sequence[RunResult]) -> RunResult | None:
    """A reset's releases are all pending until the next reset looks at them, so prefer one that has verdicts."""
    tracked = [run for run in newest_first if run.outcomes != Outcomes()]
    judged = [run for run in tracked if run.outcomes.finished or run.outcomes.failed_again]
    return next(iter(judged or tracked), None)
