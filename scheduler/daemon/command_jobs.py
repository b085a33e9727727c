"""The daemon's crontab jobs, as tasks. None of them waits for the database."""

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import structlog

from config.times import utc_now
from jobs.commands.history import CommandHistory
from jobs.commands.job import CommandJob
from jobs.errors import Busy
from jobs.result import Counts, RunResult
from jobs.run.listener import Listener
from scheduler.daemon.job_list import JobList
from scheduler.daemon.timetable import Task

log = structlog.get_logger()

_MOST_UNRECORDED = 10_000


class CommandJobs:
    def __init__(self, listener: Listener, is_paused: Callable[[str], bool], stop: threading.Event) -> None:
        self._listener, self._is_paused, self._stop = listener, is_paused, stop

    def task(self, job: CommandJob) -> Task:
        return Task(
            name=job.name,
            work=partial(self._run, job),
            schedule=job.schedule,
            on_overlap=partial(self._listener.skipped, job.name),
            is_watched=False,
        )

    def _run(self, job: CommandJob) -> None:
        now = utc_now()
        scheduled_at = job.schedule.latest(after=now - timedelta(days=366), until=now)
        if not self._is_paused(job.name):
            try:
                job.run(stop=self._stop, listener=self._listener, is_manual=False, scheduled_at=scheduled_at)
            except Busy:
                self._listener.skipped(job.name)


class CommandRecorder(Listener):
    """Collects the ended runs of commands, for a task of its own to write to history."""

    def __init__(
        self, history: CommandHistory, job_list: JobList, is_prepared: threading.Event, wake: Callable[[], None]
    ) -> None:
        self._history, self._is_prepared, self._wake = history, is_prepared, wake
        self._job_list = job_list
        self._unrecorded: deque[RunResult] = deque()

    def finished(self, result: RunResult, added: Counts) -> None:
        if result.job not in self._job_list.command_names:
            return
        if len(self._unrecorded) < _MOST_UNRECORDED:
            self._unrecorded.append(result)
            self._wake()
        else:
            log.warning("run not recorded", job=result.job, error="The database has not answered for too long.")

    def write(self) -> float | None:
        while self._unrecorded and self._is_prepared.is_set():
            self._history.record(self._unrecorded.popleft())
        return 1 if self._unrecorded else None
