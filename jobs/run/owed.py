"""Which run a job is owed. Times that were missed collapse into the latest one."""

from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from config.schedule import Schedule
from jobs.errors import TooLate
from jobs.state.definitions import Definition
from jobs.state.job_states import JobState, read_jobs, tolerated_skew
from jobs.state.owed_runs import newest_owed, oldest_owed
from jobs.state.runs import Run, is_overtaken, last_begun_run, last_scheduled_run
from jobs.state.tables import State

_FAR_AHEAD = datetime(9000, 1, 1, tzinfo=UTC)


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
    work = (
        _after_a_success(state, conn, job) if schedule.after else _by_the_clock(state, conn, job, schedule, since, now)
    )
    return None if work is None or read_jobs(state, conn).get(job.job, JobState()).is_paused(now) else work


def _after_a_success(state: State, conn: sa.Connection, job: Definition) -> Work | None:
    """Each success gets a run of its own. Tries at a run that has failed end when the next is owed."""
    last, due = last_scheduled_run(state, conn, job.job, until=_FAR_AHEAD), oldest_owed(state, conn).get(job.job)
    if last and _gets_another_try(last, job) and not (due and last.result.status in ("failure", "partial")):
        return Work(due_at=last.result.scheduled_at, run=last)
    stopped = stopped_run(state, conn, job)
    # A stopped run that has failed for good gets one more try for each new success.
    if due is None or _has_had_its_try(stopped, newest_owed(state, conn, job.job) or due):
        return None
    return Work(due_at=due, run=stopped)


def _has_had_its_try(stopped: Run | None, due: datetime) -> bool:
    return stopped is not None and stopped.is_final and (stopped.result.finished_at or due) >= due


def _by_the_clock(
    state: State, conn: sa.Connection, job: Definition, schedule: Schedule, since: datetime, now: datetime
) -> Work | None:
    last = last_scheduled_run(state, conn, job.job, until=now + tolerated_skew(schedule, now))
    last_slot = (last and last.result.scheduled_at) or since
    if due := schedule.latest(after=max(since, last_slot), until=now):
        work = Work(due_at=due, run=stopped_run(state, conn, job))
        return None if _has_had_its_try(work.run, due) else work
    if last and _gets_another_try(last, job) and (schedule.next_after(last_slot) or now) > now:
        # A replica whose clock is ahead of ours may have overtaken it.
        return None if is_overtaken(state, conn, last) else Work(due_at=last_slot, run=last)
    return None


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
