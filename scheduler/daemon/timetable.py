"""APScheduler, set up to run the daemon's tasks with cron's meaning of a schedule and an eye on the system clock."""

import threading
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import structlog
from apscheduler.events import EVENT_JOB_EXECUTED, EVENT_JOB_MAX_INSTANCES, JobEvent, JobExecutionEvent
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from config.schedule import Schedule
from config.times import utc_now
from jobs.db.liveness import Liveness
from jobs.state.snapshot import tolerated_skew

log = structlog.get_logger()

POLL_SECONDS = 5.0  # between looks at the database: how soon an orphaned run, or the end of a pause, is noticed
_STALE_AFTER = 15  # seconds without a pass of the scheduler's loop
_SMALLEST_STEP = 0.5  # seconds by which the clock must jump for us to act
_NEVER_REPEAT_WITHIN = timedelta(seconds=5)  # a step back this small repeats no command, however frequent
_AFTER_A_BUG = 30  # seconds
_MOST_THREADS = 10_000  # so that no task waits for a thread. They are started as they are needed.
_NEVER = datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str  # a job's name, or words with a space between them, which no job's name has
    work: Callable[[], float | None]  # returns the seconds after which to call it again, if before its next time
    schedule: Schedule | None = None
    # Called when its time comes while it is still at work. Without this, it is called again as soon as it has ended.
    on_overlap: Callable[[], None] | None = None
    is_watched: bool = True  # False for work that has no time-out of ours, and so cannot be called stuck


class _Trigger(BaseTrigger):  # type: ignore[misc]
    """APScheduler's own cron trigger differs from cron in weekdays, day fields and clock changes."""

    def __init__(self, schedule: Schedule | None) -> None:
        self._schedule = schedule

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        """Missed times collapse into one. A task with no coming time stays, so that it can be woken."""
        return (self._schedule and self._schedule.next_after(max(previous_fire_time or now, now))) or _NEVER


class _WatchedStore(MemoryJobStore):  # type: ignore[misc]
    """The scheduler's loop asks for due jobs on each pass, which shows that it is alive."""

    def __init__(self) -> None:
        super().__init__()
        self.asked_at = time.monotonic()

    def get_due_jobs(self, now: datetime) -> object:
        self.asked_at = time.monotonic()
        return super().get_due_jobs(now)


class Timetable:
    def __init__(self, liveness: Liveness, stop: threading.Event) -> None:
        self._liveness, self._stop, self._store = liveness, stop, _WatchedStore()
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            jobstores={"default": self._store},
            executors={"default": ThreadPoolExecutor(_MOST_THREADS)},
            job_defaults={"misfire_grace_time": None, "coalesce": True, "max_instances": 1},
        )
        self._scheduler.add_listener(self._after_work, EVENT_JOB_EXECUTED)
        self._scheduler.add_listener(self._on_overlap, EVENT_JOB_MAX_INSTANCES)
        self._tasks: dict[str, Task] = {}
        self._due_again: set[str] = set()
        self._at_work: set[str] = set()
        self._changing = threading.RLock()  # a change of a task's time reads it first
        self._clock_offset = time.time() - time.monotonic()

    @property
    def is_alive(self) -> bool:
        return time.monotonic() - self._store.asked_at < _STALE_AFTER

    def start(self) -> None:
        """Start APScheduler. Its threads, and the commands that they start, inherit the caller's signal mask."""
        self._scheduler.start()

    def stop(self) -> None:
        """Call no more tasks. Work that is under way goes on."""
        self._scheduler.pause()

    def is_at_work(self, names: Set[str]) -> bool:
        return not names.isdisjoint(self._at_work.copy())

    def add(self, task: Task) -> None:
        """Add a task, or replace one. An unchanged schedule keeps its next time, so no run is lost or repeated."""
        with self._changing:
            before, self._tasks[task.name] = self._tasks.get(task.name), task
            if not (before and _identity(before) == _identity(task)):
                self._scheduler.add_job(
                    self._call, _Trigger(task.schedule), [task.name], id=task.name, replace_existing=True
                )

    def begin(self, task: Task) -> None:
        """Add it, and call it now."""
        self.add(task)
        self.wake(task.name)

    def remove(self, name: str) -> None:
        with self._changing:
            if self._tasks.pop(name, None):
                self._scheduler.remove_job(name)

    def wake(self, name: str, *, after: float = 0) -> None:
        """Call the task in `after` seconds, unless it is due sooner. There may be no such task."""
        with self._changing:
            job, due = self._scheduler.get_job(name), utc_now() + timedelta(seconds=after)
            if job and due < job.next_run_time:
                job.modify(next_run_time=due)

    def tick(self) -> None:
        """Call every second. Asleep, APScheduler would not notice a clock step or a resume from suspend."""
        offset = time.time() - time.monotonic()
        step, self._clock_offset = offset - self._clock_offset, offset
        if step < -_SMALLEST_STEP:
            self._follow_clock_back(timedelta(seconds=-step))
        if step > _SMALLEST_STEP or time.monotonic() - self._store.asked_at > _STALE_AFTER / 3:
            self._scheduler.wakeup()

    def _follow_clock_back(self, step: timedelta) -> None:
        now = utc_now()
        with self._changing:
            for task in self._tasks.values():
                if task.schedule and step > max(tolerated_skew(task.schedule, now), _NEVER_REPEAT_WITHIN):
                    self._scheduler.reschedule_job(task.name, trigger=_Trigger(task.schedule))
                if not task.on_overlap:  # it works out for itself what is due, so an extra call does no harm
                    self.wake(task.name)

    def _call(self, name: str) -> float | None:
        # This look-up waits until the scheduler has set the task's next time, which would otherwise undo a `wake`.
        task = self._tasks.get(name) if self._scheduler.get_job(name) else None
        self._at_work.add(name)
        self._due_again.discard(name)
        try:
            if task is None or self._stop.is_set():
                return None
            if not task.is_watched:
                return task.work()
            with self._liveness.watching(name):
                return task.work()
        except Exception:
            log.exception("unexpected error", task=name)
            return None if task and task.on_overlap else _AFTER_A_BUG
        finally:
            self._at_work.discard(name)

    def _after_work(self, event: JobExecutionEvent) -> None:
        after = 0 if event.job_id in self._due_again else event.retval
        if after is not None:
            self.wake(event.job_id, after=after)

    def _on_overlap(self, event: JobEvent) -> None:
        if (task := self._tasks.get(event.job_id)) and task.on_overlap:
            task.on_overlap()
            return
        self._due_again.add(event.job_id)
        self.wake(event.job_id, after=1)  # in case it has ended just now


def _identity(task: Task) -> str | None:
    return task.schedule.identity if task.schedule else None
