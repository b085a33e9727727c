"""Writes the runs of local commands to our tables, in the background. No command waits for a server."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import sqlalchemy as sa
import structlog

from config.errors import RecrawlError
from jobs.errors import TRANSIENT
from jobs.result import Run
from jobs.run.database_health import DatabaseHealth
from jobs.run.plan import LONGEST_WAIT
from jobs.state.history import prune, record_end
from jobs.state.job_states import dump_failure, lock_job
from jobs.state.leases import renew_process_lease
from jobs.state.runs import insert_run
from jobs.state.schema import JOB_STATES
from jobs.state.snapshot import JobState
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.state.transitions import Changes, on_success, on_trouble

log = structlog.get_logger()
_RENEW_EVERY, _LEASE = 5, timedelta(seconds=15)
_TASK = "record commands"
_MOST_UNRECORDED = 10_000
_LONGEST_HOLD_UP = 2  # seconds, as is the next
_TOGETHER_WITHIN = 0.1  # in which the other lines of the same minute are added


class LocalRecorder:
    """It has one thread, so thousands of commands that end together leave the other connections to the jobs."""

    def __init__(self, store: StateStore, limit: int, health: DatabaseHealth, on_recorded: Callable[[], None]) -> None:
        """Nothing is written until the database is prepared."""
        self._store, self._limit, self._health, self._on_recorded = store, limit, health, on_recorded
        self._unrecorded: deque[tuple[Run, bool]] = deque()
        self._run_ids: dict[tuple[str, datetime], int] = {}  # of the runs that are stored as running
        self._has_work, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_writing, name=_TASK, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, run: Run, is_trouble: bool = False) -> None:
        """Call it at a run's end. At its start, call `add_start`."""
        if not self._store.is_enabled:
            return
        if len(self._unrecorded) < _MOST_UNRECORDED:
            self._unrecorded.append((run, is_trouble))
            self._has_work.set()
        else:
            log.warning("run not recorded", job=run.job, error="The database has not answered for too long.")

    def add_start(self, run: Run) -> None:
        """On SQLite it waits until this is written. The command may write to the same file, with no busy timeout."""
        self.add(run)
        if not (self._store.is_enabled and self._health.is_prepared.is_set() and self._store.has_one_writer):
            return
        deadline = time.monotonic() + _LONGEST_HOLD_UP
        time.sleep(_TOGETHER_WITHIN)
        while self._unrecorded and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        """Make one more try at what is left."""
        self._is_closing = True
        self._has_work.set()
        self._thread.join()

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            self._has_work.wait(_RENEW_EVERY if self._health.is_prepared.is_set() else 0.5)
            self._has_work.clear()
            is_last = self._is_closing
            if not (self._health.is_prepared.is_set() and (self._unrecorded or self._run_ids)):
                continue
            try:
                self._write_all(self._store.for_writing())
            except RecrawlError as error:
                self._health.failed(_TASK, error)
            else:
                self._health.worked(_TASK)

    def _write_all(self, state: State) -> None:
        state.database.write(partial(renew_process_lease, state, duration=_LEASE))
        for _ in range(len(self._unrecorded)):
            run, is_trouble = self._unrecorded[0]
            try:
                self._write(state, run, is_trouble)
            except TRANSIENT:
                raise
            except RecrawlError as error:
                log.warning("run not recorded", job=run.job, error=str(error))
                self._run_ids.pop((run.job, run.started_at), None)
            self._unrecorded.popleft()

    def _write(self, state: State, run: Run, is_trouble: bool) -> None:
        job, key = JobState(name=run.job, queues=(state.queue,)), (run.job, run.started_at)

        def end(conn: sa.Connection) -> None:
            lock_job(state, conn, run.job)  # so that replicas take turns here
            stored = replace(run, id=self._run_ids[key])
            changes = on_trouble(stored) if is_trouble else Changes()
            record_end(state, conn, job, stored, on_success(stored) if run.state == "success" else changes)
            prune(state, conn, job, self._limit)

        if key not in self._run_ids:
            state.ensure_row(state.table(JOB_STATES), {"job": run.job})
            self._run_ids[key] = state.database.write(partial(insert_run, state, run=run, is_local=True)).id
        if run.state != "running":
            state.database.write(end)
            del self._run_ids[key]
            self._on_recorded()


def take_cut_off_run(state: State, job: JobState, retries: int, now: datetime) -> Run | None:
    """The job's run that a stop has cut off, if it has retries left. Of several daemons that ask, one gets it."""
    run = job.failure
    if not (run and run.state == "cut_off" and run.tries <= retries and run.scheduled_at and run.finished_at):
        return None
    if now - run.finished_at > LONGEST_WAIT or job.schedule.latest(after=run.scheduled_at, until=now):
        return None
    jobs = state.table(JOB_STATES)
    update = jobs.update().where(state.ours(jobs, job.name), jobs.c.failure == dump_failure(run))
    used_up = update.values(failure=dump_failure(replace(run, tries=retries + 1)))
    return run if state.database.write(lambda conn: conn.execute(used_up).rowcount) else None
