"""Each job's health. `recrawl status`, the gauges, the notifications and the heartbeat only show it."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from config.schedule import Schedule
from config.times import format_duration
from jobs.result import Run
from jobs.run.plan import LONGEST_WAIT, Decision, missed_because, plan
from jobs.state.snapshot import DueTimes, JobState, Snapshot

OVERDUE_AFTER = timedelta(minutes=1)  # long enough for a standby to take over
HANGING = "If it hangs, end it. A `timeout` ends such a run by itself, and says that any shorter one is normal."


@dataclass(frozen=True)
class JobHealth:
    job: JobState
    trouble: Literal["failing", "overdue", "stalled"] | None = None
    message: str = ""  # the trouble's cause and remedy
    instance: str | None = None  # where it failed, or is running
    overdue: timedelta = timedelta()  # how long it has been behind, if it is in trouble
    why_waiting: str = ""
    waiting_for: str | None = None


def health_of_jobs(snapshot: Snapshot, now: datetime) -> dict[str, JobHealth]:
    """Judge each of our jobs. One that is paused is never in trouble."""
    decisions, found = plan(snapshot, now), {}
    for name, job in snapshot.ours.items():
        decision = decisions.get(name, Decision(job))
        health = JobHealth(job) if job.is_paused(now) or not job.has_daemon else _judged(decision, snapshot, now)
        if health.trouble in ("failing", "overdue"):
            behind_since = job.behind_since(now) or (job.failure.scheduled_at if job.failure else None)
            health = replace(health, overdue=max(timedelta(), now - (behind_since or now)))
        found[name] = replace(health, why_waiting=decision.reason, waiting_for=decision.waiting_for)
    return found


def is_trouble(run: Run, schedule: Schedule, now: datetime) -> bool:
    """Whether a run that the schedule started makes its job count as failing, until the job next succeeds."""
    if run.state == "missed":
        return not schedule.is_frequent(now)
    return run.has_gone_wrong and not (run.state == "cut_off" and schedule.text == "@reboot")  # That one starts again.


def _judged(decision: Decision, snapshot: Snapshot, now: datetime) -> JobHealth:
    job = decision.job
    if job.failure and job.failure.error:
        return JobHealth(job, "failing", job.failure.error.message, job.failure.instance)
    for daemon in snapshot.daemons:
        if job.name in daemon.failing_commands:
            message = f"On {daemon.instance} it has failed, or hangs. `recrawl history` has the output."
            return JobHealth(job, "failing", message, daemon.instance)
    up_since = snapshot.daemons[0].started_at if snapshot.daemons else now
    if job.running_on:
        health = _while_running(job, up_since, now)
    elif times := job.queued:
        health = _while_queued(decision, _lateness(job, times, up_since, now))
    else:
        health = _while_idle(job, up_since, now)
    return health or (JobHealth(job, "stalled", job.stall) if job.stall else JobHealth(job))


def _while_running(job: JobState, up_since: datetime, now: datetime) -> JobHealth | None:
    times, definition = job.begun or job.waiting, job.definition
    if times is None or (late := _lateness(job, times, up_since, now)) <= LONGEST_WAIT:
        return None
    opening = f"It was due {format_duration(late)} ago, and its run has not ended."
    if not definition.is_command:
        return JobHealth(job, "overdue", f"{opening} Look for a throttle or a lock that holds it up.", job.running_on)
    # A command that follows another job has no time to miss, until the other succeeds again.
    keeps_a_run_waiting = job.last_trigger_at is not None and job.last_trigger_at > times.last
    if definition.has_timeout or (job.schedule.after and not keeps_a_run_waiting):
        return None
    return JobHealth(job, "failing", f"{opening} {HANGING}", job.running_on)


def _while_queued(decision: Decision, late: timedelta) -> JobHealth | None:
    if late <= (LONGEST_WAIT if decision.action == "wait" else OVERDUE_AFTER):
        return None
    why = "No run is under way. Check that a daemon is running, and read its log."
    if decision.waiting_for:
        why = f"{decision.reason} Look for a throttle or a lock that holds that job up."
    return JobHealth(decision.job, "overdue", f"It was due {format_duration(late)} ago. {why}")


def _while_idle(job: JobState, up_since: datetime, now: datetime) -> JobHealth | None:
    """A time may have passed without a stored run, as those of a local command do while no daemon is up."""
    behind_since = job.behind_since(now)
    if behind_since is None or behind_since >= min(up_since, now - OVERDUE_AFTER) or job.schedule.is_frequent(now):
        return None
    return JobHealth(job, "overdue", missed_because(job.name, behind_since, now).message)


def _lateness(job: JobState, times: DueTimes, up_since: datetime, now: datetime) -> timedelta:
    """Downtime alone is no trouble for a frequent job."""
    is_excused = times.first < up_since < now and job.schedule.is_frequent(now)
    return now - (up_since if is_excused else times.first)
