"""What the daemon's view says about each job and about the database: trouble, or all clear."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from jobs.run.health import JobHealth, health_of_jobs
from jobs.run.settings_drift import THE_DAEMONS, find_conflict
from scheduler.observe.view import DaemonView

DATABASE = "the database"  # as a subject, beside the jobs' names, which have no spaces


@dataclass(frozen=True, kw_only=True)
class Trouble:
    kind: Literal["failing", "overdue", "stalled", "conflict", "down"]
    message: str  # the cause and the remedy
    instance: str | None = None
    last_output: tuple[str, ...] = ()
    failed_at: datetime | None = None
    is_being_retried: bool = False
    is_ours_to_tell: bool = True
    is_final: bool = False  # a run has failed for good, as a line does under cron


@dataclass(frozen=True, kw_only=True)
class AllClear:
    """No trouble is seen. That alone does not end one: the next try may simply be under way."""

    worked_at: datetime | None = None
    is_paused: bool = False
    is_gone: bool = False  # there is no job of that name any longer


def assess(view: DaemonView, now: datetime) -> dict[str, Trouble | AllClear]:
    """Judge each subject. While the database is down, that is the one trouble of all the jobs that need it."""
    snapshot = view.snapshot
    findings: dict[str, Trouble | AllClear] = {}
    if view.database and view.database.trouble:
        findings[DATABASE] = Trouble(kind="down", message=view.database.trouble)
    elif view.is_shared:
        findings[DATABASE] = AllClear(worked_at=now)
        conflict = find_conflict(snapshot.daemons)
        findings[THE_DAEMONS] = Trouble(kind="conflict", message=conflict) if conflict else AllClear(worked_at=now)
    for name, health in health_of_jobs(snapshot, now).items():
        job = health.job
        if job.has_daemon and (job.definition.is_local or (view.is_shared and not job.schedule.is_off)):
            findings[name] = _finding(health, view, now)
    return findings


def gone_jobs(view: DaemonView, subjects: Iterable[str]) -> set[str]:
    """Find which of `subjects` are jobs that no daemon has."""
    known = (name for name, job in view.snapshot.ours.items() if job.has_daemon)
    return set(subjects).difference([DATABASE, THE_DAEMONS], known)


def _finding(health: JobHealth, view: DaemonView, now: datetime) -> Trouble | AllClear:
    job, run = health.job, health.job.failure
    if health.trouble is None:
        return AllClear(worked_at=job.last_success_at, is_paused=job.is_paused(now))
    others = {daemon.instance for daemon in view.snapshot.daemons} - {view.instance}
    return Trouble(
        kind=health.trouble,
        message=health.message,
        instance=health.instance,
        last_output=run.last_try.last_output if run else (),
        failed_at=run.finished_at if run else None,
        is_being_retried=run is not None and job.running_on is not None and not job.definition.is_command,
        is_final=run is not None and run.error is not None and run.error.is_final,
        # Only the daemon that ran a local command knows when it works there again.
        is_ours_to_tell=not (job.definition.is_local and health.instance in others),
    )
