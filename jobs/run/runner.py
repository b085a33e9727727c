"""The one path of a database job, for the daemon and for `recrawl run`: claim, run, record."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from threading import Event

import sqlalchemy as sa
import structlog

from config.errors import RecrawlError
from config.settings import StateSettings
from config.times import utc_now
from config.wording import counted
from jobs.db.database import Database
from jobs.db.liveness import Liveness
from jobs.errors import Busy, Contention, Interrupted, LeaseLost, ReadOnly, RowRefused, Unreachable
from jobs.result import Counts, Failure, Report, RunResult, RunStatus
from jobs.run.claims import Claim, NewRun, Work, owed_work
from jobs.run.context import RunContext
from jobs.run.job import DatabaseJob
from jobs.run.lease_keeper import LeaseKeeper
from jobs.run.listener import Listener
from jobs.run.writer import DatabaseWriter, DryRunWriter, Writer
from jobs.state.checkpoint import Checkpoint, retry_delay
from jobs.state.job_states import ensure_job
from jobs.state.leases import ensure_lease, instance_name, own_lease_name
from jobs.state.runs import Run
from jobs.state.store import StateStore
from jobs.state.tables import State

log = structlog.get_logger()

_MANUAL_TRIES = 4
_OTHER_JOB_PATIENCE = 3  # seconds: a job that shares our lease may take it every minute, for a moment


class Runner:
    """Jobs that share a lease must not be given to it from two threads at once."""

    def __init__(
        self,
        database: Database,
        store: StateStore,
        settings: StateSettings,
        *,
        liveness: Liveness,
        listener: Listener,
        stop: Event,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._database, self._store, self._settings = database, store, settings
        self._liveness, self._listener, self._stop, self._clock = liveness, listener, stop, clock
        self._told_of_edit: set[int] = set()

    def run_due(self, job: DatabaseJob, since: datetime) -> float | None:
        """Run what is owed for the scheduled times after `since`.

        Returns the seconds after which to ask again, or None if nothing is left before the next scheduled time.
        """
        state = self._store.for_writing()

        def find_work(conn: sa.Connection) -> Work | None:
            # The clock is read at each look: the wait for a connection or the lease may outlast a scheduled time.
            work = owed_work(state, conn, job.name, job.schedule, since=since, now=self._clock())
            return None if isinstance(work, Run) and self._was_edited(job, work) else work

        def find_work_past_its_retry_delay(conn: sa.Connection) -> Work | None:
            work = find_work(conn)
            return None if isinstance(work, Run) and work.seconds_until_retry else work

        with state.database.connect() as conn:
            work = find_work(conn)
        if work is None:
            return None
        if isinstance(work, Run) and work.seconds_until_retry:
            return work.seconds_until_retry
        began = time.monotonic()
        try:
            checkpoint = self._claim(state, job).take(find_work_past_its_retry_delay)
        except Busy:
            return 1
        if checkpoint is None or self._run_and_record(job, checkpoint, began).status == "success":
            return 0
        return retry_delay(checkpoint.run.tries)

    def run_now(self, job: DatabaseJob, *, only_host: str | None = None) -> RunResult:
        """A manual run. It uses up no scheduled time, and outlasts a lost connection by a few tries."""
        claim = self._claim(self._store.for_writing(), job)
        work: Work = NewRun(only_host=only_host)
        result = None
        for tries in range(1, _MANUAL_TRIES + 1):
            began = time.monotonic()
            try:
                checkpoint = self._take_for_manual_run(claim, work)
                work, result = checkpoint.run, self._run_and_record(job, checkpoint, began)
            except (Unreachable, ReadOnly):
                if result is None:
                    raise
            is_passing = result.error is not None and result.error.code in (Unreachable.code, ReadOnly.code)
            if not is_passing or tries == _MANUAL_TRIES or self._stop.wait(retry_delay(tries)):
                break
        assert result is not None
        return result

    def dry_run(self, job: DatabaseJob, *, only_host: str | None = None) -> RunResult:
        """The run is claimed in scratch state, so it needs no lease and leaves no trace."""
        checkpoint = self._take_for_manual_run(self._claim(self._store.scratch(), job), NewRun(only_host=only_host))
        result = self._run_under_lease(job.name, job.dry_run, checkpoint, DryRunWriter(checkpoint), time.monotonic())
        result = replace(result, dry_run=True)
        self._listener.finished(result, Counts())
        return result

    def _claim(self, state: State, job: DatabaseJob) -> Claim:
        lease_name = own_lease_name(state, job.name) if job.has_own_lease else state.queue
        ensure_lease(state, lease_name)
        ensure_job(state, job.name)
        return Claim(
            state=state,
            job=job.name,
            fingerprint=job.fingerprint,
            lease_name=lease_name,
            lease_duration=self._settings.lease_duration,
            clock=self._clock,
        )

    def _take_for_manual_run(self, claim: Claim, work: Work) -> Checkpoint:
        deadline = time.monotonic() + _OTHER_JOB_PATIENCE
        while True:
            try:
                checkpoint = claim.take(lambda _: work)
                assert checkpoint is not None
                return checkpoint
            except Busy as busy:
                if busy.job == claim.job or time.monotonic() > deadline or self._stop.wait(0.1):
                    raise

    def _was_edited(self, job: DatabaseJob, run: Run) -> bool:
        if run.fingerprint != job.fingerprint and run.id not in self._told_of_edit:
            self._told_of_edit.add(run.id)
            detail = f"It was edited while a run was unfinished. To run it before its next time: recrawl run {job.name}"
            log.warning("run not resumed", job=job.name, detail=detail)
        return run.fingerprint != job.fingerprint

    def _run_and_record(self, job: DatabaseJob, checkpoint: Checkpoint, began: float) -> RunResult:
        writer = DatabaseWriter(self._database, checkpoint, self._stop)
        result = self._record(checkpoint, self._run_under_lease(job.name, job.run, checkpoint, writer, began))
        self._listener.finished(result, result.counts - checkpoint.run.result.counts)
        return result

    def _run_under_lease(
        self, job: str, work: Callable[[RunContext], Report], checkpoint: Checkpoint, writer: Writer, began: float
    ) -> RunResult:
        self._listener.started(job)
        with LeaseKeeper(checkpoint, self._liveness.current(), self._stop) as keeper:
            ctx = RunContext(
                job=job,
                checkpoint=checkpoint,
                writer=writer,
                listener=self._listener,
                clock=self._clock,
                stop=self._stop,
                lease_keeper=keeper,
                liveness=self._liveness,
            )
            status, report, error = _ending(ctx, work)
        before = checkpoint.run.result
        return replace(
            before,
            status=status,
            finished_at=self._clock(),
            duration_seconds=(before.duration_seconds or 0) + time.monotonic() - began,
            instance=instance_name(),
            counts=checkpoint.counts,
            report=report,
            error=error,
        )

    def _record(self, checkpoint: Checkpoint, result: RunResult) -> RunResult:
        close = partial(checkpoint.close, result, self._settings.history_limit)
        try:
            with suppress(Unreachable):  # perhaps only the reply was lost
                return close()
            return close()
        except LeaseLost as error:
            return replace(result, status="interrupted", error=Failure.of(error))
        except RecrawlError as error:
            return replace(result, status="failure", error=result.error or Failure.of(error))


def _ending(ctx: RunContext, work: Callable[[RunContext], Report]) -> tuple[RunStatus, Report, Failure | None]:
    try:
        report = work(ctx)
    except RecrawlError as error:
        return "interrupted" if isinstance(error, Interrupted) else "failure", Report(), Failure.of(error)
    except Exception as error:
        log.exception("unexpected error", job=ctx.job)
        return "failure", Report(), Failure("internal", f"A bug in recrawl ({type(error).__name__}). Please report it.")
    if report.gave_up:
        message = f"The server refuses most rows, so the run stopped early. {report.refusal}"
        return "failure", report, Failure(RowRefused.code, message)
    if report.rows_failed:
        message = f"The server refused {report.rows_failed} of the rows. {report.refusal}"
        if ctx.checkpoint.counts.rows_affected:
            return "partial", report, Failure("rows_failed", message)
        return "failure", report, Failure(RowRefused.code, message)
    if report.rows_locked:
        return (
            "partial",
            report,
            Failure("rows_locked", f"{counted(report.rows_locked, 'row')} stayed locked. {Contention.remedy}"),
        )
    return "success", report, None
