"""The one path of a database job, for the daemon and for `recrawl run`: claim, run, record."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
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
from jobs.errors import (
    Busy,
    Contention,
    InDoubt,
    Interrupted,
    LeaseLost,
    OutOfTurn,
    ReadOnly,
    RowRefused,
    TooLate,
    Unreachable,
)
from jobs.result import Counts, Failure, Report, RunResult, RunStatus
from jobs.run.claims import Claim, Claimed
from jobs.run.context import DatabaseWriter, DryRunWriter, RunContext, Writer
from jobs.run.job import DatabaseJob
from jobs.run.lease_keeper import LeaseKeeper
from jobs.run.listener import Listener
from jobs.run.order import Neighbours, Order
from jobs.run.owed import Work, owed_work, stopped_run
from jobs.state.checkpoint import Checkpoint, retry_delay
from jobs.state.definitions import Definition
from jobs.state.leases import instance_name
from jobs.state.runs import last_begun_run, last_scheduled_run
from jobs.state.store import StateStore
from jobs.state.tables import State

log = structlog.get_logger()

_MANUAL_TRIES = 4
_OTHER_JOB_PATIENCE = 3  # seconds: a job on the same table may run every minute, for a moment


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
        self._order = Order()

    def set_jobs(self, jobs: Sequence[DatabaseJob]) -> None:
        """The jobs for which `run_due` will be called, in their order."""
        self._order.set_jobs(jobs)

    def announce(self) -> None:
        """Tell other processes of those jobs. From then on, one that follows another is owed a run for each success."""
        self._order.announce(self._store.for_writing())

    def run_due(self, job: DatabaseJob, since: datetime) -> float | None:
        """Run what is owed for the scheduled times after `since`, if it is the job's turn.

        Returns the seconds after which to ask again, or None if nothing is left before the next scheduled time.
        """
        state, order = self._store.for_writing(), self._order
        self.announce()
        definition = order.definitions.get(job.name) or order.define(state, job)
        with state.database.connect() as conn:
            work = owed_work(state, conn, definition, job.schedule, since=since, now=self._clock())
        if work is None or work.due_at is None or work.seconds_until_retry:
            order.places.pop(job.name, None)
            return work.seconds_until_retry if work else None
        if job.name not in order.places:  # its tables may have changed since its last run
            definition = order.define(state, job)
            if job.name in order.definitions:
                order.definitions[job.name] = definition
        find_work = partial(self._work_in_turn, state, job, definition, since)
        began = time.monotonic()
        try:
            with state.database.connect() as conn:  # first without a lock, so that waiting delays nobody
                find_work(conn, is_claiming=False)
            claimed = self._claim(state, definition).take(partial(find_work, is_claiming=True))
        except Busy as busy:
            if job.name not in order.places:
                log.debug("run waiting", job=job.name, detail=str(busy))
            order.keep_place(job.name, work.due_at, self._clock())
            return 1
        order.places.pop(job.name, None)
        if claimed is None or self._run_and_record(job, claimed, began).status == "success":
            return 0
        return retry_delay(claimed.checkpoint.run.tries)

    def run_now(self, job: DatabaseJob, *, only_host: str | None = None) -> RunResult:
        """A manual run. It uses up no scheduled time. If an earlier run was stopped halfway, that is finished first."""
        state = self._store.for_writing()
        claim = self._claim(state, self._order.define(state, job))
        while True:
            began = time.monotonic()
            claimed = self._take_by_hand(
                claim, lambda conn: Work(run=stopped_run(state, conn, claim.job), only_host=only_host)
            )
            if claimed.work.run:
                log.info("finishing a stopped run first", job=job.name, started_at=claimed.work.run.result.started_at)
            result = self._run_by_hand(job, claim, claimed, began)
            if claimed.work.run is None or (result.error and result.error.code != InDoubt.code):
                return result

    def dry_run(self, job: DatabaseJob, *, only_host: str | None = None) -> RunResult:
        """The run is claimed in scratch state, so it needs no lease and leaves no trace."""
        state = self._store.scratch()
        claimed = self._take_by_hand(
            self._claim(state, self._order.define(state, job)), lambda _: Work(only_host=only_host)
        )
        result = self._run_under_lease(job, job.dry_run, claimed, DryRunWriter(claimed.checkpoint), time.monotonic())
        result = replace(result, dry_run=True)
        self._listener.finished(result, Counts())
        return result

    def warn_if_edited(self, job: DatabaseJob) -> None:
        state = self._store.for_writing()
        with state.database.connect() as conn:
            run = last_begun_run(state, conn, job.name) if job.fingerprint else None
        if run and run.fingerprint != job.fingerprint and run.result.status != "success" and not run.is_final:
            detail = f"It was edited while a run was unfinished. To run it before its next time: recrawl run {job.name}"
            log.warning("run not resumed", job=job.name, detail=detail)

    def _claim(self, state: State, job: Definition) -> Claim:
        return Claim(state=state, job=job, lease_duration=self._settings.lease_duration, clock=self._clock)

    def _work_in_turn(
        self,
        state: State,
        job: DatabaseJob,
        definition: Definition,
        since: datetime,
        conn: sa.Connection,
        *,
        is_claiming: bool,
    ) -> Work | None:
        """Raises Busy if the job must wait for another."""
        now = self._clock()  # at each look: the wait for a connection or the lease may outlast a scheduled time
        work = owed_work(state, conn, definition, job.schedule, since=since, now=now)
        if work is None or work.due_at is None or work.seconds_until_retry:
            return None
        neighbours = Neighbours(self._order, state, conn, definition, now)
        if refusal := neighbours.refusal(work, job.catch_up):
            neighbours.require_none_running(only_twins=True)
            is_of_this_time = work.run is not None and work.run.result.scheduled_at == work.due_at
            return Work(due_at=work.due_at, run=work.run if is_of_this_time else None, refusal=refusal)
        neighbours.require_none_running()
        neighbours.require_turn(work.due_at, job.catch_up)
        if is_claiming:
            neighbours.shut_out_frozen()
        return work

    def _take_by_hand(self, claim: Claim, find_work: Callable[[sa.Connection], Work]) -> Claimed:
        """It does not wait for its turn, but never runs beside a job on the same table."""

        def find_work_alone(conn: sa.Connection) -> Work:
            neighbours = Neighbours(self._order, claim.state, conn, claim.job, self._clock())
            neighbours.require_none_running()
            neighbours.shut_out_frozen()
            return find_work(conn)

        deadline = time.monotonic() + _OTHER_JOB_PATIENCE
        while True:
            try:
                claimed = claim.take(find_work_alone)
                assert claimed is not None
                return claimed
            except Busy as busy:
                if busy.job == claim.job.job or time.monotonic() > deadline or self._stop.wait(0.1):
                    raise

    def _run_by_hand(self, job: DatabaseJob, claim: Claim, claimed: Claimed, began: float) -> RunResult:
        """It outlasts a lost connection by a few tries."""
        result = self._run_and_record(job, claimed, began)
        for tries in range(1, _MANUAL_TRIES):
            error = result.error
            is_passing = error and not error.is_final and error.code in (Unreachable.code, ReadOnly.code)
            if not is_passing or self._stop.wait(retry_delay(tries)):
                break
            with suppress(Unreachable, ReadOnly):
                began = time.monotonic()
                again = self._take_by_hand(claim, lambda _: Work(run=claimed.checkpoint.run))
                result = self._run_and_record(job, again, began)
        return result

    def _run_and_record(self, job: DatabaseJob, claimed: Claimed, began: float) -> RunResult:
        work, checkpoint = claimed
        if work.refusal:
            result = self._left_out(claimed, work.refusal)
        else:
            writer = DatabaseWriter(self._database, checkpoint, self._stop)
            result = self._run_under_lease(job, job.run, claimed, writer, began)
        result = self._record(checkpoint, result)
        self._listener.finished(result, result.counts - checkpoint.run.result.counts)
        return result

    def _left_out(self, claimed: Claimed, refusal: TooLate) -> RunResult:
        """Leaving out one time is what cron would have done. But a job that never gets to run is failing."""
        work, checkpoint = claimed
        state, run, failure = checkpoint.state, checkpoint.run.result, Failure.of(refusal)
        assert work.due_at is not None
        with state.database.connect() as conn:
            previous = last_scheduled_run(state, conn, run.job, until=work.due_at - timedelta(milliseconds=1))
        status: RunStatus = "failure"
        if work.run and work.run.result.error and work.run.result.status != "interrupted":
            failure = failure._replace(message=f"{work.run.result.error.message} {failure.message}")
        elif previous and previous.result.error and previous.result.error.code in (TooLate.code, OutOfTurn.code):
            again = "Its time before was left out too. If another job holds it up, schedule it later."
            failure = failure._replace(message=f"{failure.message} {again}")
        else:
            status = "interrupted"
        seconds = run.duration_seconds or 0
        return replace(run, status=status, finished_at=self._clock(), duration_seconds=seconds, error=failure)

    def _run_under_lease(
        self, job: DatabaseJob, work: Callable[[RunContext], Report], claimed: Claimed, writer: Writer, began: float
    ) -> RunResult:
        checkpoint = claimed.checkpoint
        self._listener.started(job.name)
        # A command takes some seconds to stop, and no other daemon may start it meanwhile.
        with LeaseKeeper(checkpoint, self._liveness.current(), Event() if job.is_command else self._stop) as keeper:
            ctx = RunContext(
                job=job.name,
                checkpoint=checkpoint,
                writer=writer,
                listener=self._listener,
                clock=self._clock,
                stop=self._stop,
                lease_keeper=keeper,
                liveness=self._liveness,
                is_manual=claimed.work.due_at is None,
                timeout=job.options.timeout,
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
            steps=(report.last_step,) if report.last_step else checkpoint.steps,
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
    if report.failure:
        return report.failure.status, report, report.failure
    if report.gave_up:
        message = f"The server refuses most rows, so the run stopped early. {report.refusal}"
        return "failure", report, Failure(RowRefused.code, message)
    if report.rows_failed:
        message = f"The server refused {report.rows_failed} of the rows. {report.refusal}"
        if ctx.checkpoint.counts.rows_affected:
            return "partial", report, Failure("rows_failed", message)
        return "failure", report, Failure(RowRefused.code, message)
    if report.rows_locked:
        message = f"{counted(report.rows_locked, 'row')} stayed locked. {Contention.remedy}"
        return "partial", report, Failure("rows_locked", message)
    return "success", report, None
