"""The daemon's crontab jobs, as tasks. None of them waits for the database."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import structlog

from config.times import utc_now
from jobs.commands.history import CommandHistory
from jobs.commands.job import CommandJob
from jobs.commands.shell import RAISE_LIMITS
from jobs.errors import Busy
from jobs.result import Counts, Failure, RunResult
from jobs.run.health import takes_its_time
from jobs.run.listener import Listener
from jobs.state.history import RENEW_EVERY
from jobs.state.leases import instance_name
from scheduler.daemon.job_list import JobList
from scheduler.daemon.timetable import Task
from scheduler.observe.own_runs import OwnRuns

log = structlog.get_logger()

_MOST_UNRECORDED = 10_000
_HANGS_AFTER = 3  # skipped times
_SHOWN_AFTER = 0.5  # seconds; a shorter run is written only once


class CommandJobs:
    def __init__(
        self, listener: Listener, own_runs: OwnRuns, is_paused: Callable[[str], bool], stop: threading.Event
    ) -> None:
        self._listener, self._own_runs, self._is_paused, self._stop = listener, own_runs, is_paused, stop
        self._skipped: Counter[str] = Counter()  # times in a row, by job

    def task(self, job: CommandJob) -> Task:
        return Task(
            name=job.name,
            work=partial(self._run, job),
            schedule=job.schedule,
            on_overlap=partial(self._skip, job),
            on_no_thread=partial(self._refuse, job),
            is_watched=False,
        )

    def _skip(self, job: CommandJob) -> None:
        self._listener.skipped(job.name)
        self._skipped[job.name] += 1
        if (count := self._skipped[job.name]) >= _HANGS_AFTER and not takes_its_time(job):
            message = f"It is still running, and {count} of its times have been skipped. If it hangs, end it. "
            message += "A `timeout` ends such a run by itself, and says that any shorter one is normal."
            self._own_runs.note_hanging(_failed_run(job, Failure("still_running", message)))

    def _refuse(self, job: CommandJob) -> None:
        failure = Failure("cannot_start", f"No thread could be started for it. {RAISE_LIMITS}")
        self._listener.finished(_failed_run(job, failure), Counts())

    def _run(self, job: CommandJob) -> None:
        now = utc_now()
        scheduled_at = job.schedule.latest(after=now - timedelta(days=366), until=now)
        if not self._is_paused(job.name):
            try:
                job.run(stop=self._stop, listener=self._listener, is_manual=False, scheduled_at=scheduled_at)
            except Busy:
                self._skip(job)
            else:
                del self._skipped[job.name]


def _failed_run(job: CommandJob, failure: Failure) -> RunResult:
    now = utc_now()
    return RunResult(
        job=job.name, status="failure", started_at=now, finished_at=now, instance=instance_name(), error=failure
    )


class CommandRecorder(Listener):
    """Collects the starts and ends of commands that have no lease, for a task of its own to write to history."""

    def __init__(
        self,
        history: CommandHistory,
        job_list: JobList,
        is_prepared: threading.Event,
        wake: Callable[[float], None],
        on_recorded: Callable[[], None],
    ) -> None:
        """`wake` asks for a call of `write` in so many seconds."""
        self._history, self._is_prepared, self._wake, self._on_recorded = history, is_prepared, wake, on_recorded
        self._job_list = job_list
        self._unrecorded: deque[RunResult] = deque()
        self._started: dict[str, RunResult] = {}  # and neither ended nor recorded
        self._renewed_at = 0.0

    def command_started(self, result: RunResult) -> None:
        self._started[result.job] = result
        self._wake(_SHOWN_AFTER)

    def finished(self, result: RunResult, added: Counts) -> None:
        if result.job not in self._job_list.command_names:
            return
        self._started.pop(result.job, None)
        if len(self._unrecorded) < _MOST_UNRECORDED:
            self._unrecorded.append(result)
            self._wake(0)
        else:
            log.warning("run not recorded", job=result.job, error="The database has not answered for too long.")

    def write(self) -> float | None:
        if not self._is_prepared.is_set():
            return 1 if self._unrecorded or self._started else None
        started = list(self._started.values())  # first, so that the end of the run before each is written before it
        while self._unrecorded:
            self._history.record(self._unrecorded.popleft())
            self._on_recorded()
        for result in started:
            if self._started.get(result.job) is result:
                self._started.pop(result.job, None)
                self._history.record(result)
        if time.monotonic() - self._renewed_at >= RENEW_EVERY / 2:
            self._history.renew()
            self._renewed_at = time.monotonic()
        return RENEW_EVERY if self._history.has_running_commands else None
