"""What our tables say about every job at one moment. The order of runs and each job's health follow from it alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from typing import NamedTuple

from config.schedule import Schedule
from config.times import parse_zone
from jobs.db.footprint import Footprint
from jobs.result import Run
from jobs.state.daemons import DaemonRecord
from jobs.state.leases import Holder

RESET = "reset"  # the name of that job
GRACE = timedelta(minutes=5)  # by which a run may be late and still count as on time
_WRONG_CLOCK = timedelta(hours=3)


@dataclass(frozen=True, kw_only=True)
class Definition:
    """What a job is, as far as the order of runs depends on it.

    It is stored as JSON, so a new field needs only a default.
    """

    when: str = "off"  # the text of its schedule
    zone: str = "UTC"
    rank: int = 0  # its place in the list of jobs, which settles a tie
    catch_up: bool | None = None  # None if its file does not say
    is_command: bool = False
    is_local: bool = False
    has_timeout: bool = False
    footprint: Footprint = field(default_factory=Footprint)

    @property
    def schedule(self) -> Schedule:
        return _parsed(self.when, self.zone)

    @property
    def catches_up(self) -> bool:
        """Whether a time gets its run however late."""
        if self.catch_up is not None:
            return self.catch_up
        return self.schedule.after is not None and not self.footprint.is_cleanup


@lru_cache(maxsize=4096)
def _parsed(when: str, zone: str) -> Schedule:
    return Schedule.parse(when, parse_zone(zone))


class DueTimes(NamedTuple):
    """The scheduled times that one run stands for."""

    first: datetime
    last: datetime


@dataclass(frozen=True, kw_only=True)
class JobState:
    """One row of `recrawl_job_states`, with its lease and its open runs. `transitions.py` has all that changes it."""

    name: str
    queues: tuple[str, ...] = ()  # An SQL job that has the same name and text in several queues is one job.
    definition: Definition = field(default_factory=Definition)
    fingerprint: str | None = None
    is_ours: bool = True  # it belongs to this process's queue
    has_daemon: bool = True  # somebody is there to run it

    schedule_identity: str | None = None
    scheduled_since: datetime | None = None  # Earlier times do not count. None until a daemon has had the job.
    paused_until: datetime | None = None
    last_success_at: datetime | None = None
    succeeded_by_hand_at: datetime | None = None
    # These two are for `@after`: the other job's last success, and its first since this job's own.
    # For any other job, the second is the first time of an earlier schedule that no success has followed.
    last_trigger_at: datetime | None = None
    first_trigger_at: datetime | None = None

    served_until: datetime | None = None  # the last time that has had a waiting run, or has been missed
    waiting: DueTimes | None = None  # of the run that waits for its first try
    begun: DueTimes | None = None  # of `scheduled_run`, unless that is over
    scheduled_run: Run | None = None  # the last one, unless it has succeeded
    manual_run: Run | None = None  # likewise
    unbatched_since: datetime | None = None  # since when it has been running whole statements

    lease: str | None = None  # the lease's name
    lease_token: int | None = None
    holder: Holder | None = None  # of that lease, which another job may share

    failure: Run | None = None  # the last scheduled run that went wrong, unless a success has followed
    stall: str | None = None  # why its runs, which succeed, lead to nothing
    tries: Counter[str] = field(default_factory=Counter)  # all that have ended, by their status
    rows: int = 0  # that all its runs have changed
    last_rows: int | None = None

    @property
    def schedule(self) -> Schedule:
        return self.definition.schedule

    @property
    def is_the_reset(self) -> bool:
        return self.name == RESET

    @property
    def is_registered(self) -> bool:
        """Whether a daemon has stored its schedule, and its lease if it needs one."""
        return self.scheduled_since is not None and (self.definition.is_local or self.lease_token is not None)

    @property
    def running_run(self) -> Run | None:
        return next((run for run in self.open_runs if run.state == "running"), None)

    @property
    def running_on(self) -> str | None:
        holder = self.holder
        return holder.instance if holder and holder.job == self.name and holder.seconds_left > 0 else None

    @property
    def open_runs(self) -> list[Run]:
        return [run for run in (self.scheduled_run, self.manual_run) if run]

    @property
    def queued(self) -> DueTimes | None:
        """The times of the run that waits for its turn, be it for its first try or for a further one."""
        if self.running_on or not self.begun:
            return self.waiting
        return DueTimes(self.begun.first, (self.waiting or self.begun).last)

    @property
    def half_done_run(self) -> Run | None:
        """An SQL job's run of which some rows have had their batch and others have not. It is finished first."""
        return next(
            (run for run in self.open_runs if self.fingerprint and self.can_resume(run) and run.is_half_done), None
        )

    @property
    def run_to_resume(self) -> Run | None:
        """The run that goes on at the job's next turn. With None, a new one begins."""
        return self.half_done_run or (self.scheduled_run if self.begun and not self.waiting else None)

    def can_resume(self, run: Run) -> bool:
        return run.fingerprint == self.fingerprint

    def is_paused(self, now: datetime) -> bool:
        return self.paused_until is not None and self.paused_until > now

    def behind_since(self, now: datetime) -> datetime | None:
        """The first of its scheduled times that no success has followed."""
        if self.schedule.after:
            return self.first_trigger_at
        known = self._trusted([self.scheduled_since, self.last_success_at], now)
        first = self.schedule.next_after(max(known)) if known and self.scheduled_since else None
        return first if first and first <= now else None

    def behind_since_any_schedule(self, now: datetime) -> datetime | None:
        """The same, but an edit of its schedule does not make up for a time that it has missed."""
        return self.first_trigger_at or self.behind_since(now)

    def new_times(self, now: datetime) -> DueTimes | None:
        """The times that have passed, and have neither had a waiting run nor been missed."""
        if self.scheduled_since is None:
            return None
        if self.schedule.after:
            last = self.last_trigger_at
            if last is None or (self.served_until and last <= self.served_until):
                return None
            first = self.first_trigger_at or last
            return DueTimes(last if self.served_until and first <= self.served_until else first, last)
        served = max(self._trusted([self.scheduled_since, self.served_until], now), default=now - GRACE)
        first_time = self.schedule.next_after(served)
        if first_time is None or first_time > now:
            return None
        return DueTimes(first_time, self.schedule.latest(after=served, until=now) or first_time)

    def has_times_from_the_future(self, now: datetime) -> bool:
        """Whether a clock was ahead. If even the schedule began in the future, it is rather ours that is behind."""
        failed_at = self.failure.started_at if self.failure else None
        times = [time for time in (self.served_until, self.last_success_at, self.last_trigger_at, failed_at) if time]
        return bool(self._trusted([self.scheduled_since], now)) and self._trusted(times, now) != times

    def _trusted(self, times: Sequence[datetime | None], now: datetime) -> list[datetime]:
        """Leave out the times that lie far ahead. They came from a clock that was wrong, and count for nothing."""
        return [
            time for time in times if time and (time <= now + GRACE or time <= now + tolerated_skew(self.schedule, now))
        ]


@dataclass(frozen=True)
class Snapshot:
    jobs: Sequence[JobState] = ()  # of every queue in the database
    daemons: Sequence[DaemonRecord] = ()  # those of our queue that are alive, the oldest first

    @cached_property
    def ours(self) -> Mapping[str, JobState]:
        return {job.name: job for job in self.jobs if job.is_ours}


def tolerated_skew(schedule: Schedule, now: datetime) -> timedelta:
    """How far the clock can be put back without any time being repeated. As in cron, a frequent job follows it."""
    return timedelta() if schedule.is_frequent(now) else _WRONG_CLOCK
