"""The daemon's jobs that run under a stored lease, as tasks.

A task's time only says when to look. What is due is read from the database, so a late look loses nothing.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial

import structlog

from config.errors import RecrawlError, SettingsError
from config.times import retry_delay, utc_now
from jobs.assembly import Assembly
from jobs.errors import Bug, Contention, Denied, MappingError, ReadOnly
from jobs.result import Counts, Failure, Run
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.run.runner import Runner
from jobs.run.stop import Stop
from scheduler.daemon.timetable import POLL_SECONDS, Task
from scheduler.observe.own_runs import OwnRuns

log = structlog.get_logger()
_PREPARING, _SETTLING = "preparing the database", "settling the line"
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
                log.error(
                    "database unavailable",
                    error_code=error.code,
                    error=str(error),
                    action="retrying",
                    **_traceback(error),
                )
            return min(retry_delay(self._failures[task]), POLL_SECONDS)

    def clear(self, task: str) -> None:
        with self._changing:
            del self._failures[task]
            if self._errors.pop(task, None) and not self._errors:
                self._logged_at.clear()
                log.info("database is back")


def preflight(job: Job) -> None:
    """Refuse wrong settings before anything is changed."""
    if job.is_in_use:
        with _reporting_bugs():
            job.preflight()
            with suppress(ReadOnly):  # that may pass, and the runs report it
                job.verify_grants()


@contextmanager
def _reporting_bugs() -> Iterator[None]:
    """Turn an unexpected exception into an error of ours, so that it counts as trouble like any other."""
    try:
        yield
    except RecrawlError:
        raise
    except Exception as error:
        raise Bug(error) from error


def _traceback(error: RecrawlError) -> dict[str, BaseException | None]:
    """What to add to a log line. Only a bug has a traceback that is of any use."""
    return {"exc_info": error.__cause__} if isinstance(error, Bug) else {}


class DatabaseJobs:
    def __init__(
        self,
        assembly: Assembly,
        runner: Runner,
        listener: Listener,
        own_runs: OwnRuns,
        stop: Stop,
        is_prepared: threading.Event,
    ) -> None:
        self._assembly, self._runner, self._listener = assembly, runner, listener
        self._own_runs, self._stop, self._is_prepared = own_runs, stop, is_prepared
        self.has_tried = threading.Event()  # to prepare, with whatever result
        self.fatal: RecrawlError | None = None
        self._refused: set[str] = set()  # the jobs whose preflight has failed, and which have not succeeded since
        self._accounted_until: dict[str, datetime] = {}  # by job
        self._outage = _DatabaseOutage()

    @property
    def unprepared_because(self) -> str | None:
        error = self._outage.error_of(_PREPARING)
        return str(error) if error else None

    def prepare(self, jobs: Sequence[Job], then: Callable[[], None]) -> float | None:
        """A task that repeats until the database has answered. A refusal stops a daemon that has nothing else to do."""
        if self._is_prepared.is_set():
            return None
        try:
            with _reporting_bugs():
                self._preflight_at_start(jobs)
                self._runner.run_queue.register_jobs()
        except RecrawlError as error:
            can_go_on = self._has_work([job for job in jobs if job.is_local]) and not isinstance(error, SettingsError)
            if isinstance(error, Bug):
                for job in (job for job in jobs if not (job.is_local or job.schedule.is_off)):
                    self._own_runs.note_failure(Run.refused(job.name, Failure.of(error), utc_now()))
            if error.exit_status != 2 or can_go_on:
                return self._outage.failed(_PREPARING, error)
            self.fatal = error
            self._stop.set()
            return None
        finally:
            self.has_tried.set()
        self._outage.clear(_PREPARING)
        log.info("database ready", database=str(self._assembly.database.url), state=self._assembly.store.is_enabled)
        self._is_prepared.set()
        then()
        return None

    def task(self, job: Job) -> Task:
        self._accounted_until.setdefault(job.name, utc_now())
        return Task(name=job.name, work=partial(self._serve, job), schedule=job.schedule)

    def forget(self, job: str) -> None:
        self._accounted_until.pop(job, None)
        self._outage.clear(job)

    def settle(self) -> None:
        """A task. It lets a time join the line also while the job's own task is at work."""
        try:
            self._runner.run_queue.enqueue_due()
        except RecrawlError as error:
            self._outage.failed(_SETTLING, error)
        else:
            self._outage.clear(_SETTLING)

    def _has_work(self, jobs: Sequence[Job]) -> bool:
        settings = self._assembly.settings
        has_a_receiver = bool(settings.notify_url or settings.notify_url_file)
        return has_a_receiver or any(job.is_command or not job.schedule.is_off for job in jobs)

    def _preflight_at_start(self, jobs: Sequence[Job]) -> None:
        """A job that is refused is no reason to stop the others."""
        refusals: dict[str, RecrawlError] = {}
        for job in jobs:
            try:
                preflight(job)
            except (MappingError, Denied, Bug) as refusal:
                refusals[job.name] = refusal
        if refusals and not self._has_work([job for job in jobs if job.name not in refusals]):
            raise next(iter(refusals.values()))
        for name in refusals.keys() - self._refused:
            error = refusals[name]
            action = "going on with the other jobs"
            log.error("job cannot run", job=name, error=str(error), action=action, **_traceback(error))
            self._own_runs.note_failure(Run.refused(name, Failure.of(error), utc_now()))
        self._refused = set(refusals)

    def _serve(self, job: Job) -> float | None:
        now = utc_now()
        if not self._is_prepared.is_set():
            if trouble := self._outage.error_of(_PREPARING):
                self._report_unclaimed(job, trouble)
            return 1
        try:
            with _reporting_bugs():
                run = self._runner.run_due(job, with_preflight=job.name in self._refused)
        except RecrawlError as error:
            if not isinstance(error, Contention):  # After a lock, the time may still join the line.
                self._report_unclaimed(job, error)
            return self._outage.failed(job.name, error)
        self._accounted_until[job.name] = now
        self._outage.clear(job.name)
        if run and run.state == "success":
            self._refused.discard(job.name)
        return run.seconds_until_retry if run and run.seconds_until_retry else None

    def _report_unclaimed(self, job: Job, error: RecrawlError) -> None:
        """A scheduled time that finds no database to be claimed in is still a failed run, and is reported once."""
        now = utc_now()
        if time := job.schedule.latest(after=self._accounted_until.get(job.name, now), until=now):
            self._accounted_until[job.name] = now
            self._listener.finished(Run.refused(job.name, Failure.of(error), now, scheduled_at=time), Counts())
