"""The tasks that the daemon runs beside its jobs when it has a database. As a listener, it wakes them after a run."""

from collections.abc import Callable, Collection
from threading import Event

from config.times import utc_now
from jobs.assembly import Assembly
from jobs.result import Counts, Outcomes, Run
from jobs.run.listener import Listener
from jobs.run.plan import plan
from jobs.run.run_queue import RunQueue
from scheduler.daemon.job_list import JobList
from scheduler.daemon.monitor import Monitor
from scheduler.daemon.registration import Registration
from scheduler.daemon.timetable import POLL_SECONDS, Task, Timetable
from scheduler.observe.own_runs import OwnRuns
from scheduler.observe.queue_counter import QueueCounter

_LOOK, _SETTLE, _COUNT_URLS, _RECORD_DAEMON = "read state", "settle the line", "count URLs", "record daemon"
_WHILE_A_RUN_WAITS = 1  # seconds between looks; the job that it waits for may be on another daemon


class DatabaseWatch(Listener):
    def __init__(
        self, assembly: Assembly, *, timetable: Timetable, job_list: JobList, own_runs: OwnRuns, is_prepared: Event
    ) -> None:
        self._timetable, self._job_list, self._own_runs = timetable, job_list, own_runs
        self.monitor = Monitor(assembly.database, assembly.store, is_prepared)
        self.queue_counter = QueueCounter(assembly)
        self.registration = Registration(job_list, assembly.store)
        self._recorded_as_failing: Collection[str] = frozenset()
        self._was_read = False

    def start(self, run_queue: RunQueue, settle: Callable[[], None]) -> None:
        self._timetable.add(Task(name=_SETTLE, work=settle))
        self._timetable.begin(Task(name=_LOOK, work=lambda: self._look(run_queue)))

    def start_with_tables(self) -> None:
        """Call it once our tables are there."""
        self._timetable.begin(Task(name=_RECORD_DAEMON, work=self._record_daemon))
        if self._job_list.config.settings.metrics_address:  # nothing else shows the counts
            self._timetable.begin(Task(name=_COUNT_URLS, work=self.queue_counter.count))
        self.look_again()

    def look_again(self) -> None:
        self._timetable.wake(_LOOK)

    def note_new_jobs(self) -> None:
        self._timetable.wake(_RECORD_DAEMON)
        self.look_again()

    def finished(self, run: Run, added: Counts) -> None:
        self.look_again()
        if added.rows_affected or added.cooldowns_expired or run.report.outcomes_noted != Outcomes():
            self._timetable.wake(_COUNT_URLS)

    def _look(self, run_queue: RunQueue) -> float:
        """One snapshot serves all the jobs, so an idle one need not poll."""
        was_read, self._was_read = self._was_read, self.monitor.read(run_queue)
        own = [job.name for job in self._job_list.jobs if not job.is_local]
        if not self._was_read:
            for name in own if was_read else ():  # so that they report the database
                self._timetable.wake(name)
            return 1
        snapshot = self.monitor.snapshot
        decisions = plan(snapshot, utc_now())
        for name in own:
            if name in decisions and decisions[name].action == "start":
                self._timetable.wake(name)
        if not run_queue.is_up_to_date(snapshot, decisions):
            self._timetable.wake(_SETTLE)
        self.queue_counter.note(snapshot)
        self.registration.compare_with(snapshot.daemons)
        self._own_runs.forget_what_is_over(snapshot)
        if self._failing_commands() != self._recorded_as_failing:
            self._timetable.wake(_RECORD_DAEMON)
        is_waiting = any(decision.waiting_for for decision in decisions.values())
        return min(_WHILE_A_RUN_WAITS, POLL_SECONDS) if is_waiting else POLL_SECONDS

    def _record_daemon(self) -> float:
        before, self._recorded_as_failing = self._recorded_as_failing, self._failing_commands()
        was_recorded = self.registration.is_recorded
        again = self.registration.record(self._recorded_as_failing)
        if before != self._recorded_as_failing or not was_recorded:
            self.look_again()
        return again

    def _failing_commands(self) -> frozenset[str]:
        return frozenset(job.name for job in self._job_list.jobs if job.is_local).intersection(self._own_runs.failed)
