"""The tasks that the daemon runs beside its jobs when it has a database.

One reads our tables every few seconds, and wakes each job whose turn it is. So a scrape, a probe or a crontab command
never has to query the database.
"""

from collections.abc import Collection
from dataclasses import replace
from threading import Event

import sqlalchemy as sa

from config.errors import RecrawlError
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.errors import reporting_bugs
from jobs.result import Counts, Outcomes, Run
from jobs.run.database_health import PREPARING, READING, REGISTERING, SILENT_AFTER, DatabaseHealth
from jobs.run.listener import Listener
from jobs.run.plan import plan
from jobs.run.run_queue import RunQueue
from jobs.state.snapshot import JobState, Snapshot
from scheduler.daemon.job_list import JobList
from scheduler.daemon.registration import Registration
from scheduler.daemon.timetable import POLL_SECONDS, Task, Timetable
from scheduler.observe.own_runs import OwnRuns
from scheduler.observe.queue_counter import QueueCounter
from scheduler.observe.view import DatabaseView

_ENQUEUE, _COUNT_URLS = "enqueue due runs", "count URLs"
_WHILE_A_RUN_WAITS = 1  # seconds between reads; the job that it waits for may be on another daemon


class DatabaseWatch(Listener):
    def __init__(
        self, assembly: Assembly, health: DatabaseHealth, *, timetable: Timetable, job_list: JobList, own_runs: OwnRuns
    ) -> None:
        self._assembly, self._health = assembly, health
        self._timetable, self._job_list, self._own_runs = timetable, job_list, own_runs
        self._queue_counter = QueueCounter(assembly)
        self.registration = Registration(job_list, assembly.store, health)
        self.snapshot, self.has_snapshot = Snapshot(), False  # the last that could be read
        self._recorded_as_failing: Collection[str] = frozenset()
        self._was_read, self._has_tried_to_read = False, Event()

    def view(self) -> DatabaseView:
        trouble = self._health.trouble
        return DatabaseView(
            is_up=self._health.is_up,
            trouble=trouble,
            is_refused=self._health.error_of(PREPARING) is not None,
            has_been_read=self.has_snapshot,
            is_shared=self.has_snapshot and self.registration.is_recorded and not trouble,
            has_settings_conflict=self.registration.has_conflict,
            queue=self._queue_counter.counts,
        )

    def is_paused(self, job: str) -> bool:
        """Whether it was paused when last read. It waits for the first reading, unless the database is down."""
        self._has_tried_to_read.wait(SILENT_AFTER)
        self._has_tried_to_read.set()
        return self.snapshot.ours.get(job, JobState(name=job)).is_paused(utc_now())

    def start(self, run_queue: RunQueue) -> None:
        self._timetable.add(Task(name=_ENQUEUE, work=lambda: self._enqueue_due(run_queue)))
        self._timetable.begin(Task(name=READING, work=lambda: self._read_and_wake_jobs(run_queue)))

    def start_with_tables(self) -> None:
        """Call it once our tables are there."""
        self._timetable.begin(Task(name=REGISTERING, work=self._record_daemon))
        if self._job_list.config.settings.metrics_address:  # nothing else shows the counts
            self._timetable.begin(Task(name=_COUNT_URLS, work=self._queue_counter.count))
        self.read_again()

    def read_again(self) -> None:
        self._timetable.wake(READING)

    def note_new_jobs(self) -> None:
        self._timetable.wake(REGISTERING)
        self.read_again()

    def finished(self, run: Run, added: Counts) -> None:
        self.read_again()  # It may be another job's turn now.
        if added.rows_affected or added.cooldowns_expired or run.last_try.outcomes_noted != Outcomes():
            self._timetable.wake(_COUNT_URLS)

    def _read_and_wake_jobs(self, run_queue: RunQueue) -> float:
        """Read a snapshot, and wake whichever task has something to do. Returns the seconds until the next read."""
        was_read, self._was_read = self._was_read, self._read(run_queue)
        own = [job.name for job in self._job_list.jobs if not job.is_local]
        if not self._was_read:
            for name in own if was_read else ():  # so that each reports the time that it cannot serve
                self._timetable.wake(name)
            return 1
        snapshot = self.snapshot
        decisions = plan(snapshot, utc_now())
        for name in own:
            if name in decisions and decisions[name].action == "start":
                self._timetable.wake(name)
        if not run_queue.is_up_to_date(snapshot, decisions):
            self._timetable.wake(_ENQUEUE)
        self._queue_counter.note(snapshot)
        self.registration.compare_with(snapshot.daemons)
        self._own_runs.forget_what_is_over(snapshot)
        if self._failing_commands() != self._recorded_as_failing:
            self._timetable.wake(REGISTERING)
        is_waiting = any(decision.waiting_for for decision in decisions.values())
        return min(_WHILE_A_RUN_WAITS, POLL_SECONDS) if is_waiting else POLL_SECONDS

    def _read(self, run_queue: RunQueue) -> bool:
        """Ask the database, and return whether that gave a new snapshot."""
        is_prepared = self._health.is_prepared.is_set()
        with self._health.asking():
            try:
                with reporting_bugs():
                    if not (is_prepared and self._assembly.store.is_enabled):  # No snapshot would ask it.
                        with self._assembly.database.connect() as conn:
                            conn.execute(sa.select(1))
                    if is_prepared:
                        self.snapshot, self.has_snapshot = run_queue.snapshot(), True
                        self._has_tried_to_read.set()
            except RecrawlError as error:
                self._health.failed(READING, error)
                self.snapshot = replace(self.snapshot, jobs=[replace(job, holder=None) for job in self.snapshot.jobs])
                self._has_tried_to_read.set()
                return False
            self._health.worked(READING)
        return is_prepared

    def _enqueue_due(self, run_queue: RunQueue) -> None:
        """Give a time its waiting run. The job's own task cannot, while it is at work on an earlier one."""
        try:
            run_queue.enqueue_due()
        except RecrawlError as error:
            self._health.failed(_ENQUEUE, error)
        else:
            self._health.worked(_ENQUEUE)

    def _record_daemon(self) -> float:
        before, self._recorded_as_failing = self._recorded_as_failing, self._failing_commands()
        was_recorded = self.registration.is_recorded
        again = self.registration.record(self._recorded_as_failing)
        if before != self._recorded_as_failing or not was_recorded:
            self.read_again()
        return again

    def _failing_commands(self) -> frozenset[str]:
        return frozenset(job.name for job in self._job_list.jobs if job.is_local).intersection(self._own_runs.failed)
