"""What one daemon knows at one moment, and what that says about each job and about the database."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from jobs.result import RunResult
from jobs.run.health import Problem, find_problems
from jobs.run.job import DatabaseJob, Job
from jobs.run.overview import Overview
from jobs.run.settings_drift import THE_DAEMONS, find_conflict
from jobs.state.job_states import JobState

DATABASE = "the database"  # as a subject, beside the jobs' names, which have no spaces


@dataclass(frozen=True, kw_only=True)
class Situation:
    instance: str
    jobs: Sequence[Job]
    overview: Overview = field(default_factory=Overview)
    failed_here: Mapping[str, RunResult] = field(default_factory=dict)
    succeeded_here: Mapping[str, datetime] = field(default_factory=dict)
    is_shared: bool = False  # the overview is fresh, and our tables can be written
    database_trouble: str | None = None  # the cause and the remedy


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


def assess(situation: Situation, now: datetime) -> dict[str, Trouble | AllClear]:
    """By subject. While the database is down, that is the one trouble of all the jobs that need it."""
    jobs, overview = situation.jobs, situation.overview
    jobs = [
        job for job in jobs if not isinstance(job, DatabaseJob) or (situation.is_shared and not job.schedule.is_off)
    ]
    if not situation.is_shared:
        overview = Overview(jobs=overview.jobs)  # the pauses still hold, but the rest is out of date
    problems = {problem.job: problem for problem in find_problems(jobs, overview, now, situation.failed_here)}

    findings: dict[str, Trouble | AllClear] = {}
    if situation.database_trouble:
        findings[DATABASE] = Trouble(kind="down", message=situation.database_trouble)
    elif situation.is_shared:
        findings[DATABASE] = AllClear(worked_at=now)
        conflict = find_conflict(overview.daemons)
        findings[THE_DAEMONS] = Trouble(kind="conflict", message=conflict) if conflict else AllClear(worked_at=now)
    for job in jobs:
        if problem := problems.get(job.name):
            findings[job.name] = _trouble(job, problem, situation)
            continue
        stored = overview.jobs.get(job.name, JobState())
        successes = filter(None, (stored.last_success_at, situation.succeeded_here.get(job.name)))
        findings[job.name] = AllClear(worked_at=max(successes, default=None), is_paused=stored.is_paused(now))
    return findings


def gone_jobs(situation: Situation, subjects: Iterable[str]) -> set[str]:
    """Those of `subjects` that are jobs which this daemon does not run, and which no other seems to."""
    overview = situation.overview
    known = {DATABASE, THE_DAEMONS, *(job.name for job in situation.jobs), *overview.footprints}
    return set(subjects).difference(known, *(daemon.failing_commands for daemon in overview.daemons))


def _trouble(job: Job, problem: Problem, situation: Situation) -> Trouble:
    run, is_local = problem.failed_run, not isinstance(job, DatabaseJob)
    others = {daemon.instance for daemon in situation.overview.daemons} - {situation.instance}
    return Trouble(
        kind=problem.kind,
        message=problem.message,
        instance=problem.instance,
        last_output=run.report.last_output if run else (),
        failed_at=run.finished_at if run else None,
        is_being_retried=problem.kind == "failing" and job.name in situation.overview.running and not job.is_command,
        is_final=run is not None and run.error is not None and (is_local or run.error.is_final),
        # Only the daemon that ran such a command knows when it works there again.
        is_ours_to_tell=not (is_local and problem.instance in others),
    )
