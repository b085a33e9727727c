"""Whether a job is failing, overdue or stalled. The status, the heartbeat, notifications and gauges all ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from config.times import format_duration
from jobs.db.footprint import Footprint
from jobs.result import RunResult
from jobs.run.job import DatabaseJob, Job
from jobs.run.overview import Overview
from jobs.state.job_states import JobState
from jobs.state.leases import Holder

OVERDUE_AFTER = timedelta(minutes=1)  # long enough for a standby to take over
OVERDUE_AT_WORK_AFTER = timedelta(hours=1)


@dataclass(frozen=True, kw_only=True)
class Problem:
    job: str
    kind: Literal["failing", "overdue", "stalled", "conflict"]
    message: str  # the cause and the remedy
    instance: str | None = None  # where it failed, or is running
    failed_run: RunResult | None = None  # None while another try is under way, or if only another daemon knows it


def find_problems(
    jobs: Sequence[Job], overview: Overview, now: datetime, failed_here: Mapping[str, RunResult] | None = None
) -> list[Problem]:
    """At most one for each job, and none for a job that is paused.

    A daemon passes its own failed runs in `failed_here`, because it may not have been able to store them.
    """
    problems = []
    for job in jobs:
        stored = overview.jobs.get(job.name, JobState())
        if stored.is_paused(now):
            continue
        own_failure = (failed_here or {}).get(job.name)
        if problem := _failing(job, overview, own_failure) or _overdue(job, jobs, overview, now):
            problems.append(problem)
        elif stall := overview.stalls.get(job.name):
            problems.append(Problem(job=job.name, kind="stalled", message=stall))
    return problems


def is_cured(job: Job, failure: RunResult, overview: Overview) -> bool:
    """A crontab command runs on every host, so only a run by hand speaks for a host other than its own."""
    failed_at = failure.finished_at or failure.started_at
    if isinstance(job, DatabaseJob):
        succeeded_at = overview.jobs.get(job.name, JobState()).last_success_at
        return succeeded_at is not None and succeeded_at >= (
            failed_at if job.schedule.after else failure.scheduled_at or failed_at
        )
    last = overview.verdicts.get(job.name)
    return last is not None and last.status == "success" and not last.scheduled_at and last.started_at > failed_at


def waiting_for(job: Job, jobs: Sequence[Job], overview: Overview, now: datetime) -> Holder | None:
    """The running job that keeps this one from its turn, directly or through others that are waiting too."""

    def is_behind(other: Job) -> bool:
        return bool(overview.jobs.get(other.name, JobState()).overdue(other.schedule, now))

    if job.name in overview.running or not is_behind(job):
        return None
    line, others = [job], [other for other in jobs if other is not job]
    for waiting in line:  # it grows on the way
        for other in [other for other in others if _take_turns(waiting, other, overview)]:
            if other.name in overview.running:
                return overview.running[other.name]
            others.remove(other)
            if is_behind(other):
                line.append(other)
    return None


def takes_its_time(job: Job) -> bool:
    """Whether a long run is no sign that it hangs: it has a limit of its own, or no times that it could miss."""
    return job.is_command and bool(job.options.timeout or job.schedule.after)


def _take_turns(one: Job, other: Job, overview: Overview) -> bool:
    if not (isinstance(one, DatabaseJob) and isinstance(other, DatabaseJob)):
        return False
    first, second = (overview.footprints.get(job.name, Footprint()) for job in (one, other))
    return first.overlaps(second) or not (one.has_own_lease or other.has_own_lease)


def _failing(job: Job, overview: Overview, own_failure: RunResult | None) -> Problem | None:
    for run in (own_failure, overview.verdicts.get(job.name)):
        if run is None or run.status == "success" or is_cured(job, run, overview):
            continue
        if run.error:
            return Problem(
                job=job.name, kind="failing", message=run.error.message, instance=run.instance, failed_run=run
            )
        if job.name in overview.running:
            message = "Its run has needed several tries, and another is under way. The daemon's log has the cause."
            return Problem(job=job.name, kind="failing", message=message, instance=run.instance)
    for daemon in overview.daemons:
        if job.name in daemon.failing_commands:
            message = f"On {daemon.instance} it has failed, or hangs. `recrawl history` has the output."
            return Problem(job=job.name, kind="failing", message=message, instance=daemon.instance)
    return None


def _overdue(job: Job, jobs: Sequence[Job], overview: Overview, now: datetime) -> Problem | None:
    """A command without a lease is not caught up, so it is never overdue. Nor is one that may take its time."""
    if not isinstance(job, DatabaseJob) or (takes_its_time(job) and job.name in overview.running):
        return None
    late = overview.jobs.get(job.name, JobState()).overdue(job.schedule, now)
    holder = overview.running.get(job.name) or waiting_for(job, jobs, overview, now)
    if late <= (OVERDUE_AT_WORK_AFTER if holder else OVERDUE_AFTER):
        return None
    if holder is None:
        why = "no run is under way. Check that a daemon is running, and read its log."
    elif holder.job == job.name:
        why = "its run has not ended. Look for a throttle or a lock that holds it up."
    else:
        why = f"it is waiting for job {holder.job} to end. Look for a throttle or a lock that holds that job up."
    message = f"It was due {format_duration(late)} ago, and {why}"
    return Problem(job=job.name, kind="overdue", message=message, instance=holder.instance if holder else None)
