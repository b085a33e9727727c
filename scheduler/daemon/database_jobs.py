"""The daemon's database jobs, as tasks.

A task's time only says when to look. What is owed a run is read from the database, so a late look loses nothing.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

import structlog

from config.errors import RecrawlError, SettingsError
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.errors import Denied, MappingError, ReadOnly
from jobs.result import Counts, RunResult
from jobs.run.job import DatabaseJob
from jobs.run.listener import Listener
from jobs.state.checkpoint import retry_delay
from jobs.state.job_states import register, tolerated_skew
from jobs.state.runs import newest_runs
from scheduler.daemon.proven_settings import ProvenSettings
from scheduler.daemon.timetable import POLL_SECONDS, Task

log = structlog.get_logger()


_WHILE_NOTHING_IS_OWED = 60  # seconds between looks; DatabaseWatch wakes a job that falls behind meanwhile
_PREPARING = "preparing the database"
_REPEAT_AFTER = 300  # seconds


class _DatabaseOutage:
    """Logs a failing database once for all jobs: from the first one's failure until the last of them works again."""

    def __init__(self) -> None:
        self._errors: dict[str, RecrawlError] = {}
        self._failures: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}  # by the error's code, so that a new cause is told at once
        self._changing = threading.Lock()

    def error_of(self, task: str) -> RecrawlError | None:
        return self._errors.get(task)

    def failed(self, task: str, error: RecrawlError) -> float:
        """Returns the seconds after which to try again."""
        with self._changing:
            self._errors[task] = error
            self._failures[task] += 1
            if time.monotonic() - self._logged_at.get(error.code, float("-inf")) > _REPEAT_AFTER:
                self._logged_at[error.code] = time.monotonic()
                log.error("database unavailable", error_code=error.code, error=str(error), action="retrying")
            return min(retry_delay(self._failures[task]), POLL_SECONDS)

    def clear(self, task: str) -> None:
        with self._changing:
            del self._failures[task]
            if self._errors.pop(task, None) and not self._errors:
                self._logged_at.clear()
                log.info("database is back")


class _OwedSince(NamedTuple):
    """The times of this schedule are owed a run from then on."""

    schedule: str
    time: datetime


def preflight(jobs: Sequence[DatabaseJob]) -> None:
    """Refuse wrong settings before anything is changed."""
    for job in jobs:
        if job.is_in_use:
            job.preflight()
            with suppress(ReadOnly):  # that may pass, and the runs report it
                job.verify_grants()


class DatabaseJobs:
    def __init__(
        self,
        assembly: Assembly,
        listener: Listener,
        stop: threading.Event,
        is_prepared: threading.Event,
        proven: ProvenSettings,
    ) -> None:
        self._proven = proven
        self._assembly, self._listener, self._stop, self._is_prepared = assembly, listener, stop, is_prepared
        self._runner = assembly.runner(listener, stop)
        self.has_tried = threading.Event()  # to prepare, with whatever result
        self.fatal: RecrawlError | None = None
        self._started_at = utc_now()
        self._since: dict[str, _OwedSince] = {}  # by job
        self._outage = _DatabaseOutage()

    @property
    def unprepared_because(self) -> str | None:
        error = self._outage.error_of(_PREPARING)
        return str(error) if error else None

    def prepare(self, jobs: Sequence[DatabaseJob], then: Callable[[], None]) -> float | None:
        """A task that repeats until the database has answered. Settings that have never worked stop the daemon."""
        if self._is_prepared.is_set():
            return None
        try:
            for job in jobs:
                self._preflight_at_start(job)
            self._assembly.store.for_writing()
            for job in jobs:
                self._owed_since(job, self._started_at)
            if any(job.schedule.after for job in jobs):  # before any success that they would miss
                self._runner.announce()
        except RecrawlError as error:
            if error.exit_status != 2 or (self._proven.have_worked and not isinstance(error, SettingsError)):
                return self._outage.failed(_PREPARING, error)
            self.fatal = error
            self._stop.set()
            return None
        finally:
            self.has_tried.set()
        self._outage.clear(_PREPARING)
        self._proven.note_that_they_work()
        log.info("database ready", database=str(self._assembly.database.url), state=self._assembly.store.is_enabled)
        self._is_prepared.set()
        then()
        return None

    def set_jobs(self, jobs: Sequence[DatabaseJob]) -> None:
        self._runner.set_jobs(jobs)

    def task(self, job: DatabaseJob) -> Task:
        # Jobs that share the queue's lease also share a thread, because a process may always take its own lease again.
        executor = "default" if job.has_own_lease else "queue"
        return Task(
            name=job.name, work=partial(self._serve, job, _Slots(job)), schedule=job.schedule, executor=executor
        )

    def forget(self, job: str) -> None:
        self._since.pop(job, None)
        self._outage.clear(job)

    def _preflight_at_start(self, job: DatabaseJob) -> None:
        """A job that is refused stops the daemon, unless it has run before as it is.

        Then the database has changed since, which is no reason to stop the other jobs.
        """
        try:
            preflight([job])
        except (MappingError, Denied) as error:
            if not (self._proven.have_worked or self._has_run_unedited(job)):
                raise
            log.error("job cannot run", job=job.name, error=str(error), action="going on with the other jobs")

    def _has_run_unedited(self, job: DatabaseJob) -> bool:
        if job.fingerprint is None:
            return False
        self._assembly.store.upgrade()
        state = self._assembly.store.for_reading()
        with state.database.connect() as conn:
            return any(run.fingerprint == job.fingerprint for run in newest_runs(state, conn, job=job.name, limit=1))

    def _serve(self, job: DatabaseJob, slots: "_Slots") -> float | None:
        now = utc_now()
        if not self._is_prepared.is_set():
            if trouble := self._outage.error_of(_PREPARING):
                slots.report_missed(trouble, now, self._listener)
            return 1
        try:
            since = self._owed_since(job, slots.added_at)
            if not slots.has_been_served:
                self._runner.warn_if_edited(job)
                slots.has_been_served = True
            again = None if job.schedule.is_off else self._runner.run_due(job, since)
        except RecrawlError as error:
            slots.report_missed(error, utc_now(), self._listener)
            return self._outage.failed(job.name, error)
        slots.accounted_until = now
        self._outage.clear(job.name)
        if job.schedule.is_off:
            return None
        return _WHILE_NOTHING_IS_OWED if again is None else min(again, POLL_SECONDS)

    def _owed_since(self, job: DatabaseJob, added_at: datetime) -> datetime:
        known, now = self._since.get(job.name), utc_now()
        clock_was_put_back = known is not None and known.time > now + tolerated_skew(job.schedule, now)
        if known is None or known.schedule != job.schedule.identity or clock_was_put_back:
            time = register(self._assembly.store.for_writing(), job.name, job.schedule, min(added_at, now))
            self._since[job.name] = known = _OwedSince(job.schedule.identity, time)
        return known.time


class _Slots:
    """A scheduled time that finds no database to be claimed in is still a failed run, and is reported once."""

    def __init__(self, job: DatabaseJob) -> None:
        self._job = job
        self.added_at = self.accounted_until = utc_now()
        self.has_been_served = False

    def report_missed(self, error: RecrawlError, now: datetime, listener: Listener) -> None:
        if missed := self._job.schedule.latest(after=self.accounted_until, until=now):
            self.accounted_until = now
            listener.finished(RunResult.refused(self._job.name, error, now, scheduled_at=missed), Counts())
