"""What our tables say about the jobs at one moment. `recrawl status`, the gauges and notifications all go by it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import sqlalchemy as sa

from config.times import utc_now
from jobs.db.footprint import Footprint
from jobs.result import Counts, RunResult
from jobs.run.job import DatabaseJob, Job
from jobs.state.daemons import DaemonRecord, live_daemons
from jobs.state.definitions import of_our_jobs, read_definitions
from jobs.state.job_states import JobState, read_jobs
from jobs.state.leases import Holder, live_holders
from jobs.state.owed_runs import oldest_owed
from jobs.state.runs import RUNS, last_complete_run, read_runs
from jobs.state.tables import State

_TRIES_AFTER_A_RESTART = 2


@dataclass(frozen=True)
class Overview:
    jobs: Mapping[str, JobState] = field(default_factory=dict)
    running: Mapping[str, Holder] = field(default_factory=dict)  # by job, on any replica
    held: Counts | None = None  # of the last run that looked at every skipped URL
    daemons: Sequence[DaemonRecord] = ()
    footprints: Mapping[str, Footprint] = field(default_factory=dict)  # by job
    # The last run that says whether the job works. It is read only for jobs that may be failing.
    verdicts: Mapping[str, RunResult] = field(default_factory=dict)
    stalls: Mapping[str, str] = field(default_factory=dict)  # by job


def read_overview(state: State, jobs: Sequence[Job]) -> Overview:
    counting = [job.name for job in jobs if isinstance(job, DatabaseJob) and job.counts_held_urls]
    with state.database.connect() as conn:
        last = last_complete_run(state, conn, counting[0]) if counting else None
        running, daemons = live_holders(state, conn), live_daemons(state, conn)
        states, now = read_jobs(state, conn), utc_now()
        if any(job.schedule.after for job in jobs):
            for name, due_at in oldest_owed(state, conn).items():
                states[name] = replace(states.get(name, JobState()), owed_since=due_at)
        in_doubt = {job.name for job in jobs if job.name in states and _is_behind(job, states[job.name], now)}
        in_doubt.update(*(daemon.failing_commands for daemon in daemons))
        verdicts = _read_verdicts(state, conn, in_doubt) if in_doubt else {}
        footprints = {each.job: each.footprint for each in read_definitions(state, conn) if each.queue == state.queue}
        stalls = {
            job.name: why for job in jobs if isinstance(job, DatabaseJob) and (why := job.find_stall(state, conn))
        }
    return Overview(states, running, last.result.counts if last else None, daemons, footprints, verdicts, stalls)


def _is_behind(job: Job, stored: JobState, now: datetime) -> bool:
    """A job that has succeeded since its last scheduled time is not failing, so its history need not be searched."""
    if job.schedule.after:
        return True
    return not job.schedule.is_off and (stored.last_success_at is None or bool(stored.overdue(job.schedule, now)))


def _read_verdicts(state: State, conn: sa.Connection, jobs: Collection[str]) -> dict[str, RunResult]:
    """An interrupted run says nothing. Nor does one that is under way, unless it has needed several tries."""
    runs = state.table(RUNS)
    c = runs.c
    has_ended = c.status.in_(("success", "partial", "failure"))
    is_retried = (c.status == "running") & (c.tries > _TRIES_AFTER_A_RESTART)
    newest = sa.select(sa.func.max(c.id)).where(of_our_jobs(state, conn, runs), c.job.in_(jobs), c.only_host.is_(None))
    ids = conn.scalars(newest.where(has_ended | is_retried).group_by(c.job)).all()
    return {run.result.job: run.result for run in read_runs(state, conn, ids)} if ids else {}
