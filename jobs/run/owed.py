"""Which run a job is owed. Times that were missed collapse into the latest one."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from config.schedule import Schedule
from jobs.errors import TooLate
from jobs.state.definitions import Definition
from jobs.state.job_states import JobState, read_jobs, tolerated_skew
from jobs.state.runs import Run, is_overtaken, last_begun_run, last_scheduled_run
from jobs.state.tables import State


@dataclass(frozen=True, kw_only=True)
class Work:
    due_at: datetime | None = None  # the scheduled time for whose sake it is done; None by hand
    run: Run | None = None  # to resume. If it is from an earlier time, the run for `due_at` follows it.
    only_host: str | None = None
    refusal: TooLate | None = None  # then the run is only recorded

    @property
    def seconds_until_retry(self) -> float:
        return self.run.seconds_until_retry if self.run and not self.run.is_final else 0


def owed_work(
    state: State, conn: sa.Connection, job: Definition, schedule: Schedule, *, since: datetime, now: datetime
) -> Work | None:
    """The latest scheduled time after `since` if it has no run yet, else its run if that is unfinished."""
    last = last_scheduled_run(state, conn, job.job, until=now + tolerated_skew(schedule, now))
    last_slot = (last and last.result.scheduled_at) or since
    if due := schedule.latest(after=max(since, last_slot), until=now):
        work = Work(due_at=due, run=stopped_run(state, conn, job))
        if work.run and work.run.is_final and (work.run.result.finished_at or now) >= due:
            return None  # it has had its try for this time
    elif last and _gets_another_try(last, job) and (schedule.next_after(last_slot) or now) > now:
        if is_overtaken(state, conn, last):  # by a replica whose clock is ahead of ours
            return None
        work = Work(due_at=last_slot, run=last)
    else:
        return None
    return None if read_jobs(state, conn).get(job.job, JobState()).is_paused(now) else work


def stopped_run(state: State, conn: sa.Connection, job: Definition) -> Run | None:
    """An SQL job's run that must come to an end before another begins.

    Either some rows have had its batches and others have not, or it has yet to say that a step is in doubt.
    """
    run = last_begun_run(state, conn, job.job) if job.fingerprint else None
    if run is None or run.fingerprint != job.fingerprint:
        return None
    has_tried_every_row = run.result.status in ("success", "partial") or run.result.report.rows_failed > 0
    is_half_done = run.position.cursor is not None and not has_tried_every_row
    return run if is_half_done or (run.has_a_step_in_doubt and not run.is_final) else None


def _gets_another_try(run: Run, job: Definition) -> bool:
    return run.result.status != "success" and not run.is_final and run.fingerprint == job.fingerprint
