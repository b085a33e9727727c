"""When a job runs. Four scheduling rules decide it, from one snapshot and the time. See docs/sql-jobs.md.

They rest on two facts. Running a job on time is what cron did, and leaving out a job that only deletes keeps rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from config.times import format_duration
from jobs.errors import OUT_OF_TURN, TOO_LATE, Unreachable
from jobs.result import Failure, Run
from jobs.state.snapshot import GRACE, DueTimes, JobState, Snapshot
from jobs.state.transitions import Changes, on_due, on_left_out, on_missed

LONGEST_WAIT = timedelta(hours=1)
_SHORT_WAIT = 60  # seconds between two tries, for which a run that has lost its connection keeps its place

Place = tuple[datetime, int, tuple[str, ...]]


@dataclass(frozen=True)
class Decision:
    job: JobState  # with a waiting run for any times that have just come
    changes: Changes = field(default_factory=Changes)  # to store, unless the run starts
    action: Literal["start", "wait", "leave out"] | None = None  # for its waiting run, if it has one
    reason: str = ""  # why that run waits, as a sentence
    waiting_for: str | None = None  # the job that is in its way
    refusal: Failure | None = None  # why that run is left out
    missed: DueTimes | None = None  # the new times, if they came too late to get a run


def plan(snapshot: Snapshot, now: datetime) -> dict[str, Decision]:
    """Decide what becomes of each of our jobs. Those of other queues count only as their neighbours."""
    enqueued = [_enqueue(job, now) for job in snapshot.jobs if not job.definition.is_local]
    jobs = [decision.job for decision in enqueued]
    waiting = [job for job in jobs if _keeps_later_runs_waiting(job, jobs, now)]
    return {each.job.name: _decide(each, jobs, waiting, now) for each in enqueued if each.job.is_ours}


def missed_because(job: str, time: datetime, now: datetime) -> Failure:
    cause = f"Its time was {format_duration(now - time)} ago, while it was paused or no daemon could run it."
    return _refusal(TOO_LATE, cause, job)


def is_in_the_way(running: JobState, job: JobState, now: datetime) -> bool:
    """Whether a job is running, and `job` must not run beside it."""
    if not running.running_on:
        return False
    if running.lease == job.lease:
        return True
    if job.is_the_reset and _began_long_ago(running.running_run, now):
        return False
    has_run_whole_for_long = running.unbatched_since is not None and abs(now - running.unbatched_since) >= GRACE
    return _share_a_table(running, job) and not has_run_whole_for_long


def _enqueue(job: JobState, now: datetime) -> Decision:
    """Rule 1: on time, or not at all."""
    times = None if job.is_paused(now) else job.new_times(now)
    if times is None:
        return Decision(job)
    if _is_too_late(job, times, now):
        return Decision(replace(job, **on_missed(times)), on_missed(times), missed=times)
    changes = on_due(job, times)
    return Decision(replace(job, **changes), changes)


def _is_too_late(job: JobState, times: DueTimes, now: datetime) -> bool:
    return not job.definition.catches_up and now - times.last > GRACE


def _decide(enqueued: Decision, jobs: Sequence[JobState], waiting: Sequence[JobState], now: datetime) -> Decision:
    """Decide whether the job's waiting run starts, waits or is left out."""
    job = enqueued.job
    if not (times := job.queued):
        return enqueued

    def wait(reason: str, other: JobState | None = None) -> Decision:
        return replace(enqueued, action="wait", reason=reason, waiting_for=other.name if other else None)

    def leave_out(code: str, cause: str, *first: str) -> Decision:
        changes, refusal = enqueued.changes | on_left_out(job), _refusal(code, cause, *first, job.name)
        return replace(enqueued, changes=changes, action="leave out", refusal=refusal)

    resumed = job.run_to_resume
    if resumed and not job.can_resume(resumed):
        return leave_out(TOO_LATE, "Its SQL was edited while this run was unfinished.")
    if _has_waited_too_long(job, times, now):
        return leave_out(TOO_LATE, f"It had not had its turn {format_duration(now - times.last)} after its time.")
    if job.is_paused(now):
        return wait(f"It is paused. `recrawl resume {job.name}` lets it go on.")
    if resumed and resumed.seconds_until_retry:
        return wait(f"Its next try is in {format_duration(timedelta(seconds=resumed.seconds_until_retry))}.")
    if other := next((other for other in jobs if is_in_the_way(other, job, now)), None):
        which = "its previous run" if other is job else f"job {other.name}"
        return wait(f"It waits for {which}, which is running on {other.running_on}.", other)
    rivals = _that_may_delay_the_reset(job, jobs, waiting, now) if job.is_the_reset else waiting
    if other := _first_ahead(job, rivals):
        return wait(f"It waits for job {other.name}, which uses the same table and is ahead of it.", other)
    needed = _needed_first(job, jobs, now)
    if other := next((other for other in needed if not other.running_on), None):
        cause = f"It only deletes, and job {other.name}, which comes before it, has not succeeded."
        return leave_out(OUT_OF_TURN, cause, other.name)
    if needed:
        return wait(f"It only deletes, so it waits for job {needed[0].name} to succeed.", needed[0])
    return replace(enqueued, action="start")


def _first_ahead(job: JobState, waiting: Sequence[JobState]) -> JobState | None:
    """Rule 2: in turn. Find the first of the waiting runs that is ahead of the job on one of its tables."""
    ahead = (other for other in waiting if _share_a_table(other, job) and _place(other) < _place(job))
    return min(ahead, key=_place, default=None)


def _that_may_delay_the_reset(
    reset: JobState, jobs: Sequence[JobState], waiting: Sequence[JobState], now: datetime
) -> list[JobState]:
    """The waiting runs that may keep the reset waiting. Each may do so for five minutes at most."""
    is_late = now - _place(reset)[0] >= GRACE
    return [
        other
        for other in waiting
        if _place(other) < _place(reset)
        and not _began_long_ago(other.run_to_resume, now)
        and (not is_late or _decide(Decision(other), jobs, waiting, now).action == "start")
    ]


def _began_long_ago(run: Run | None, now: datetime) -> bool:
    return run is not None and abs(now - run.started_at) >= GRACE


def _has_waited_too_long(job: JobState, times: DueTimes, now: datetime) -> bool:
    """Rule 3: an hour at most. A command's further tries have no turn to wait for, and count from the last."""
    resumed = job.run_to_resume
    since = resumed.finished_at if job.definition.is_command and resumed else None
    return not job.definition.catches_up and now - (since or times.last) > LONGEST_WAIT


def _needed_first(job: JobState, jobs: Sequence[JobState], now: datetime) -> list[JobState]:
    """Rule 4: a clean-up needs the others to have succeeded. These are the ones that have not."""
    if not job.definition.footprint.is_cleanup:
        return []

    def is_needed(other: JobState) -> bool:
        if not (other.definition.footprint.changes_rows and _share_a_table(other, job)):
            return False
        behind_since = other.behind_since_any_schedule(now)
        return behind_since is not None and (behind_since, other.definition.rank, other.queues) < _place(job)

    return list(filter(is_needed, jobs))


def _keeps_later_runs_waiting(job: JobState, jobs: Sequence[JobState], now: datetime) -> bool:
    """Rule 2, who is in the queue: nobody waits behind a run that may not start for long, or at all."""
    if not (times := job.queued) or job.running_on or job.is_paused(now) or not job.has_daemon:
        return False
    resumed = job.run_to_resume
    if resumed and resumed.seconds_until_retry > (0 if _has_ended_by_itself(resumed) else _SHORT_WAIT):
        return False
    waits_for_a_long_statement = any(
        other.running_on and not is_in_the_way(other, job, now) for other in _needed_first(job, jobs, now)
    )
    return not (waits_for_a_long_statement or _has_waited_too_long(job, times, now))


def _place(job: JobState) -> Place:
    """A run's place is the first time that it stands for, and a clean-up's is the last.

    A try that ends by itself gives that place up. The next try goes to the back, and a later time has its own place.
    """
    times = job.waiting if job.waiting and _has_ended_by_itself(job.scheduled_run) else job.queued
    assert times is not None
    time = times.last if job.definition.footprint.is_cleanup else times.first
    resumed = job.run_to_resume
    if resumed and resumed.finished_at and _has_ended_by_itself(resumed):
        time = max(time, resumed.finished_at)
    return time, job.definition.rank, job.queues


def _has_ended_by_itself(run: Run | None) -> bool:
    """Whether its last try has failed or was partial, and was not cut off by a stop or a lost connection."""
    if run is None or run.error is None:
        return False
    return run.state in ("failure", "partial") and run.error.code != Unreachable.code


def _share_a_table(one: JobState, other: JobState) -> bool:
    return one.definition.footprint.overlaps(other.definition.footprint)


def _refusal(code: str, cause: str, *jobs_to_run: str) -> Failure:
    commands = " && ".join(f"recrawl run {name}" for name in jobs_to_run)
    remedy = f"It waits for its next time. If it is safe to run it now, use `{commands}`."
    return Failure(code, f"{cause} {remedy}", is_final=True)
