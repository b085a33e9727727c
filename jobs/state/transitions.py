"""Every way in which a job's state changes, as pure functions. docs/architecture.md draws a run's states.

Each returns only the fields that it changes, and `store_changes` writes only those. So a run that ends does not undo
what another process has stored meanwhile, such as a pause or a new waiting run.
"""

from dataclasses import replace
from datetime import datetime
from typing import TypedDict

from config.schedule import Schedule
from jobs.result import Run
from jobs.state.snapshot import DueTimes, JobState


class Changes(TypedDict, total=False):
    """New values for some fields of `JobState`."""

    schedule_identity: str
    scheduled_since: datetime
    paused_until: datetime | None
    last_success_at: datetime | None
    succeeded_by_hand_at: datetime | None
    last_trigger_at: datetime | None
    first_trigger_at: datetime | None
    served_until: datetime | None
    waiting: DueTimes | None
    begun: DueTimes | None
    scheduled_run: Run | None
    manual_run: Run | None
    unbatched_since: datetime | None
    failure: Run | None
    stall: str | None


def on_registered(job: JobState, since: datetime, now: datetime) -> Changes:
    """A daemon has the job. A new or edited schedule makes up for no time from before `since`."""
    schedule, earlier = job.schedule, job.schedule_identity or "off"
    if job.scheduled_since and schedule.is_respelling_of(earlier, since=job.scheduled_since, now=now):
        return {} if earlier == schedule.identity else {"schedule_identity": schedule.identity}
    changes = Changes(
        schedule_identity=schedule.identity, scheduled_since=since, last_trigger_at=None, first_trigger_at=None
    )
    if schedule.is_off:
        return changes | Changes(waiting=None, begun=None, failure=None)
    if not schedule.after:  # A clean-up must still know of a time that the job has missed.
        was = Schedule.of_identity(earlier)
        as_it_was = replace(job, definition=replace(job.definition, when=was.text, zone=str(was.zone)))
        changes["first_trigger_at"] = as_it_was.behind_since_any_schedule(since)
    return changes


def on_due(job: JobState, times: DueTimes) -> Changes:
    """Scheduled times have come, so a run is waiting. If one is waiting already, it stands for these times too."""
    return {"served_until": times.last, "waiting": DueTimes((job.waiting or times).first, times.last)}


def on_missed(times: DueTimes) -> Changes:
    """Scheduled times have passed too long ago to get a run."""
    return {"served_until": times.last}


def on_left_out(job: JobState) -> Changes:
    """The waiting run is given up, and so is one that was to be resumed. One that is running goes on."""
    return {"waiting": None} if job.running_on else {"waiting": None, "begun": None}


def on_already_run() -> Changes:
    """The waiting run's time has had a run before, as when the clock was put back."""
    return {"waiting": None}


def on_new_run(job: JobState, run: Run) -> Changes:
    """A new run has its first try. The job lets go of any earlier run that had not succeeded."""
    if run.scheduled_at is None:
        return {"manual_run": run, "unbatched_since": None}
    return {"scheduled_run": run, "manual_run": None, "begun": job.queued, "waiting": None, "unbatched_since": None}


def on_resumed() -> Changes:
    """A run has a further try."""
    return {"unbatched_since": None}


def on_try_ended(job: JobState, run: Run, *, is_manual: bool) -> Changes:
    """A try has ended, in whatever way. `job` is as it was when the try began."""
    changes = Changes(unbatched_since=None)
    gets_no_more_tries = run.error is not None and run.error.is_final
    if run.scheduled_at and (run.state == "success" or gets_no_more_tries):
        changes["begun"] = None
    if run.has_gone_wrong and (run.scheduled_at or not is_manual):
        changes |= on_trouble(run)

    # A half-done run is finished before the waiting one begins. Each waiting run earns it one more try.
    was_in_the_way = not is_manual and job.waiting is not None
    if was_in_the_way and gets_no_more_tries:
        changes["waiting"] = None
    if run.state == "success":
        changes |= Changes(scheduled_run=None) if run.scheduled_at else Changes(manual_run=None)
        if not (run.only_host or was_in_the_way):
            changes |= on_success(run)
    return changes


def on_success(run: Run) -> Changes:
    """A run has done all of the job's work, which ends any trouble."""
    # Our clock may be behind that of the replica which began the run.
    succeeded_at = max(filter(None, (run.finished_at, run.scheduled_at)), default=run.started_at)
    changes = Changes(last_success_at=succeeded_at, first_trigger_at=None, failure=None, stall=run.last_try.stall)
    return changes if run.scheduled_at else changes | Changes(succeeded_by_hand_at=succeeded_at)


def on_trouble(run: Run) -> Changes:
    """A run has gone wrong, so the job counts as failing until it next succeeds."""
    return {"failure": run}


def on_clock_put_right(
    job: JobState, now: datetime, *, served_until: datetime | None, last_success_at: datetime | None
) -> Changes:
    """The clock was ahead, so the times after `now` are forgotten. The other two are the last real ones in history."""

    def if_past(time: datetime | None) -> datetime | None:
        return time if time and time <= now else None

    return {
        "served_until": if_past(job.served_until) or served_until,
        "last_success_at": if_past(job.last_success_at) or last_success_at,
        "succeeded_by_hand_at": if_past(job.succeeded_by_hand_at),
        "last_trigger_at": if_past(job.last_trigger_at),
        "first_trigger_at": if_past(job.first_trigger_at),
        "waiting": job.waiting if job.waiting and job.waiting.last <= now else None,
        "begun": job.begun if job.begun and job.begun.last <= now else None,
        "failure": job.failure if job.failure and job.failure.started_at <= now else None,
    }
