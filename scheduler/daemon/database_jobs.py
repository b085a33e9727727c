"""The daemon's tasks for the jobs that run under a stored lease: the reset, the cooldown job and SQL jobs.

Two things wake such a task: APScheduler at the job's time, and `DatabaseWatch` when it sees that the job's turn has
come. Either way `_run_if_due` asks our tables what is due, so a call that is late or needless does no harm.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

import structlog

from config.errors import RecrawlError, SettingsError
from config.times import retry_delay, utc_now
from jobs.assembly import Assembly
from jobs.errors import Bug, Contention, Denied, MappingError, ReadOnly, reporting_bugs
from jobs.result import Counts, Failure, Run
from jobs.run.database_health import PREPARING, DatabaseHealth
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.run.runner import Runner
from jobs.run.stop import Stop
from scheduler.daemon.timetable import POLL_SECONDS, Task
from scheduler.observe.own_runs import OwnRuns

log = structlog.get_logger()


def preflight(job: Job) -> None:
    """Refuse wrong settings before anything is changed."""
    if job.is_in_use:
        with reporting_bugs():
            job.preflight()
            with suppress(ReadOnly):  # that may pass, and the runs report it
                job.verify_grants()


class DatabaseJobs:
    def __init__(
        self,
        assembly: Assembly,
        health: DatabaseHealth,
        runner: Runner,
        listener: Listener,
        own_runs: OwnRuns,
        stop: Stop,
    ) -> None:
        self._assembly, self._health, self._runner = assembly, health, runner
        self._listener, self._own_runs, self._stop = listener, own_runs, stop
        self.has_tried_to_prepare = threading.Event()
        self.fatal: RecrawlError | None = None  # why the daemon has stopped itself
        self._refused: set[str] = set()  # the jobs whose preflight has failed, and which have not succeeded since
        self._accounted_until: dict[str, datetime] = {}  # Each job's times up to here are in our tables, or reported.

    def task(self, job: Job) -> Task:
        self._accounted_until.setdefault(job.name, utc_now())
        return Task(name=job.name, work=partial(self._run_if_due, job), schedule=job.schedule)

    def forget(self, job: str) -> None:
        self._accounted_until.pop(job, None)
        self._health.worked(job)

    def _run_if_due(self, job: Job) -> float | None:
        """Make a try at the job's run if one is due. Returns the seconds after which to call this again, if soon."""
        now = utc_now()
        if not self._health.is_prepared.is_set():
            if trouble := self._health.error_of(PREPARING):
                self._report_unclaimed(job, trouble)
            return 1
        try:
            with reporting_bugs():
                run = self._runner.run_due(job, with_preflight=job.name in self._refused)
        except RecrawlError as error:
            if not isinstance(error, Contention):  # After a lock, the time may still get its run.
                self._report_unclaimed(job, error)
            return self._failed(job.name, error)
        self._accounted_until[job.name] = now
        self._health.worked(job.name)
        if run and run.state == "success":
            self._refused.discard(job.name)
        return run.seconds_until_retry if run and run.seconds_until_retry else None

    def prepare(self, jobs: Sequence[Job], then: Callable[[], None]) -> float | None:
        """Check the jobs against the database, and store them. This task repeats until that has worked.

        Wrong settings stop a daemon that has nothing else to do.
        """
        if self._health.is_prepared.is_set():
            return None
        try:
            with reporting_bugs():
                self._preflight_at_start(jobs)
                self._runner.run_queue.register_jobs()
        except RecrawlError as error:
            for job in jobs if isinstance(error, Bug) else ():
                if not (job.is_local or job.schedule.is_off):
                    self._note_refusal(job.name, error)
            can_go_on = self._has_work([job for job in jobs if job.is_local]) and not isinstance(error, SettingsError)
            if error.exit_status != 2 or can_go_on:
                return self._failed(PREPARING, error)
            self.fatal = error
            self._stop.set()
            return None
        finally:
            self.has_tried_to_prepare.set()
        self._health.worked(PREPARING)
        log.info("database ready", database=str(self._assembly.database.url), state=self._assembly.store.is_enabled)
        self._health.is_prepared.set()
        then()
        return None

    def _preflight_at_start(self, jobs: Sequence[Job]) -> None:
        """Check each job. One that is refused is no reason to stop the others."""
        refusals: dict[str, RecrawlError] = {}
        for job in jobs:
            try:
                preflight(job)
            except (MappingError, Denied, Bug) as refusal:
                refusals[job.name] = refusal
        if refusals and not self._has_work([job for job in jobs if job.name not in refusals]):
            raise next(iter(refusals.values()))
        for name in refusals.keys() - self._refused:
            error, action = refusals[name], "going on with the other jobs"
            log.error("job cannot run", job=name, error=str(error), action=action, **error.traceback)
            self._note_refusal(name, error)
        self._refused = set(refusals)

    def _has_work(self, jobs: Sequence[Job]) -> bool:
        """Whether a daemon with only these jobs would be of any use."""
        return self._assembly.settings.has_receivers or any(job.is_command or not job.schedule.is_off for job in jobs)

    def _failed(self, task: str, error: RecrawlError) -> float:
        """Note a failure, and return the seconds after which to try again."""
        return min(retry_delay(self._health.failed(task, error)), POLL_SECONDS)

    def _note_refusal(self, job: str, error: RecrawlError) -> None:
        """Make the job count as failing at once, and not only at its next time."""
        self._own_runs.note_failure(Run.refused(job, Failure.of(error), utc_now()))

    def _report_unclaimed(self, job: Job, error: RecrawlError) -> None:
        """Report a scheduled time that has found no database to be claimed in, once, as a failed run."""
        now = utc_now()
        if time := job.schedule.latest(after=self._accounted_until.get(job.name, now), until=now):
            self._accounted_until[job.name] = now
            self._listener.finished(Run.refused(job.name, Failure.of(error), now, scheduled_at=time), Counts())
