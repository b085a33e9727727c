"""The tasks that the daemon runs beside its jobs when it has a database. As a listener, it wakes them after a run."""

from collections.abc import Collection, Sequence
from threading import Event

from config.times import utc_now
from jobs.assembly import Assembly
from jobs.catalog import database_jobs
from jobs.result import Counts, Outcomes, RunResult
from jobs.run.health import is_cured
from jobs.run.job import DatabaseJob
from jobs.run.listener import Listener
from jobs.state.job_states import JobState
from scheduler.daemon.job_list import JobList
from scheduler.daemon.monitor import Monitor
from scheduler.daemon.registration import Registration
from scheduler.daemon.timetable import POLL_SECONDS, Task, Timetable
from scheduler.observe.own_runs import OwnRuns
from scheduler.observe.queue_counter import QueueCounter

_READ_STATE, _COUNT_URLS, _RECORD_DAEMON = "read state", "count URLs", "record daemon"


class DatabaseWatch(Listener):
    def __init__(
        self,
        assembly: Assembly,
        *,
        timetable: Timetable,
        job_list: JobList,
        own_runs: OwnRuns,
        is_prepared: Event,
    ) -> None:
        self._timetable, self._job_list, self._own_runs = timetable, job_list, own_runs
        self.monitor = Monitor(assembly.database, assembly.store, is_prepared)
        self.queue_counter = QueueCounter(assembly)
        self.registration = Registration(job_list, assembly.store)
        self._recorded_as_failing: Collection[str] = frozenset()
        self._paused: set[str] = set()
        self._running: set[str] = set()
        self._was_read = False

    def start(self) -> None:
        self._timetable.begin(Task(name=_READ_STATE, work=self._read_state))

    def start_with_tables(self) -> None:
        """Call it once our tables are there."""
        self._timetable.begin(Task(name=_RECORD_DAEMON, work=self._record_daemon))
        if self._job_list.config.settings.metrics_address:  # nothing else shows the counts
            self._timetable.begin(Task(name=_COUNT_URLS, work=self.queue_counter.count))
        self._timetable.wake(_READ_STATE)

    def read_again(self) -> None:
        self._timetable.wake(_READ_STATE)

    def finished(self, result: RunResult, added: Counts) -> None:
        self._timetable.wake(_READ_STATE)
        if added.rows_affected or added.cooldowns_expired or result.report.outcomes_noted != Outcomes():
            self._timetable.wake(_COUNT_URLS)

    def _read_state(self) -> float:
        jobs = self._job_list.jobs
        is_read = self.monitor.read(jobs)
        self._wake_jobs_that_may_have_work(database_jobs(jobs), is_read=is_read)
        if not is_read:
            return 1
        overview, by_name = self.monitor.overview, {job.name: job for job in jobs}
        self.registration.compare_with(overview.daemons)
        for name, failure in self._own_runs.failed.items():
            if name not in by_name or is_cured(by_name[name], failure, overview):
                self._own_runs.forget(failure)
        if self._failing_commands() != self._recorded_as_failing:
            self._timetable.wake(_RECORD_DAEMON)
        return POLL_SECONDS

    def _wake_jobs_that_may_have_work(self, jobs: Sequence[DatabaseJob], *, is_read: bool) -> None:
        """One reading serves them all, so an idle job need not poll. They also report a database that has failed."""
        now, stored = utc_now(), self.monitor.overview.jobs
        paused = {name for name, state in stored.items() if state.is_paused(now)}
        running = set(self.monitor.overview.running)
        for job in jobs:
            is_behind = is_read and bool(stored.get(job.name, JobState()).overdue(job.schedule, now))
            may_be_orphaned = job.schedule.after and job.name in self._running - running
            if is_behind or may_be_orphaned or job.name in self._paused - paused or (self._was_read and not is_read):
                self._timetable.wake(job.name)
        self._paused, self._running, self._was_read = paused, running, is_read

    def _record_daemon(self) -> float:
        before, self._recorded_as_failing = self._recorded_as_failing, self._failing_commands()
        again = self.registration.record(self._recorded_as_failing)
        if before != self._recorded_as_failing:
            self._timetable.wake(_READ_STATE)
        return again

    def _failing_commands(self) -> frozenset[str]:
        return self._job_list.command_names.intersection(self._own_runs.failed)
