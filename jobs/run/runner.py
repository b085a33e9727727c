"""The one path of a job under a stored lease, for the daemon and for `recrawl run`: claim, run, record."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

import structlog

from config.errors import RecrawlError
from config.settings import StateSettings
from config.times import retry_delay, utc_now
from config.wording import counted
from jobs.db.database import Database
from jobs.db.liveness import Liveness
from jobs.errors import ROWS_LOCKED, Bug, Busy, Contention, LeaseLost, ReadOnly, RowRefused, Unreachable
from jobs.result import Counts, Failure, Run, RunState, TryResult
from jobs.run.context import LeaseKeeper, RunContext
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.run.plan import plan
from jobs.run.run_queue import RunQueue
from jobs.run.stop import Stop
from jobs.state.checkpoint import Checkpoint
from jobs.state.store import StateStore
from jobs.state.tables import State

log = structlog.get_logger()
Work = Callable[[RunContext], TryResult]
_MANUAL_TRIES = 4
_OTHER_JOB_PATIENCE = 3  # seconds: a job on the same table may run every minute, for a moment


class Runner:
    """A job must not be given to it from two threads at once."""

    def __init__(
        self,
        database: Database,
        store: StateStore,
        settings: StateSettings,
        *,
        liveness: Liveness,
        listener: Listener,
        stop: Stop,
        clock: Callable[[], datetime] = utc_now,
    ) -> None:
        self._database, self._store, self._settings = database, store, settings
        self._liveness, self._listener, self._stop, self._clock = liveness, listener, stop, clock
        self.run_queue = RunQueue(store, settings, listener, clock)

    def run_due(self, job: Job, *, with_preflight: bool = False) -> Run | None:
        """Make a try at the job's waiting run, if it is its turn."""

        def work(ctx: RunContext) -> TryResult:
            if with_preflight:
                job.preflight()
            return job.run(ctx)

        run_queue, began = self.run_queue, time.monotonic()
        run_queue.register_jobs()
        snapshot = run_queue.snapshot()  # first without a lock, so that a standby delays nobody
        decisions = plan(snapshot, self._clock())
        is_its_turn = job.name in decisions and decisions[job.name].action == "start"
        if not is_its_turn and run_queue.is_up_to_date(snapshot, decisions):
            return None
        with suppress(Busy):
            if checkpoint := run_queue.claim(job):
                return self._run_and_record(job, work, checkpoint, began)
        return None

    def run_now(self, job: Job, *, only_host: str | None = None) -> Run:
        """A manual run. It uses up no scheduled time. If an earlier run was stopped halfway, that is finished first."""
        while True:
            began = time.monotonic()
            checkpoint = self._claim_by_hand(self._store.for_writing(), job, only_host)
            if is_earlier := checkpoint.run.tries > 1:
                log.info("finishing a stopped run first", job=job.name, started_at=checkpoint.run.started_at)
            run = self._run_by_hand(job, checkpoint, began)
            if run.error or not is_earlier:
                return run

    def dry_run(self, job: Job, *, only_host: str | None = None) -> Run:
        return self.run_unrecorded(job, only_host=only_host, is_dry_run=True)

    def run_unrecorded(self, job: Job, *, only_host: str | None = None, is_dry_run: bool = False) -> Run:
        """Make a run that is claimed in scratch tables. So it waits for no other job, and is not in history."""
        checkpoint = self._claim_by_hand(self._store.scratch(), job, only_host)
        run = self._try(
            job, job.dry_run if is_dry_run else job.run, checkpoint, time.monotonic(), is_dry_run=is_dry_run
        )
        self.run_queue.end_claim(job)
        run = replace(run, dry_run=is_dry_run)
        self._listener.finished(run, Counts())
        return run

    def _claim_by_hand(self, state: State, job: Job, only_host: str | None, resumed: int | None = None) -> Checkpoint:
        deadline = time.monotonic() + _OTHER_JOB_PATIENCE
        while True:
            try:
                return self.run_queue.claim_by_hand(state, job, only_host=only_host, resumed=resumed)
            except Busy as busy:
                if busy.job == job.name or time.monotonic() > deadline or self._stop.wait(0.1):
                    raise

    def _run_by_hand(self, job: Job, checkpoint: Checkpoint, began: float) -> Run:
        """It outlasts a lost connection by a few tries."""
        run = self._run_and_record(job, job.run, checkpoint, began)
        for tries in range(1, _MANUAL_TRIES):
            may_pass = run.error and not run.error.is_final and run.error.code in (Unreachable.code, ReadOnly.code)
            if not may_pass or self._stop.wait(retry_delay(tries)):
                break
            with suppress(Unreachable, ReadOnly):
                began = time.monotonic()
                checkpoint = self._claim_by_hand(checkpoint.state, job, run.only_host, run.id)
                run = self._run_and_record(job, job.run, checkpoint, began)
        return run

    def _run_and_record(self, job: Job, work: Work, checkpoint: Checkpoint, began: float) -> Run:
        try:
            run = self._record(checkpoint, self._try(job, work, checkpoint, began))
        finally:
            self.run_queue.end_claim(job)
        self._listener.finished(run, run.counts - checkpoint.run.counts)
        return run

    def _try(self, job: Job, work: Work, checkpoint: Checkpoint, began: float, *, is_dry_run: bool = False) -> Run:
        """Call the job while a thread renews the lease, and return the run as this try has left it."""
        self._listener.started(job.name)
        with LeaseKeeper(checkpoint, self._liveness.current()) as keeper:
            ctx = RunContext(
                job=job.name,
                checkpoint=checkpoint,
                database=self._database,
                is_dry_run=is_dry_run,
                listener=self._listener,
                clock=self._clock,
                stop=self._stop,
                lease_keeper=keeper,
                liveness=self._liveness,
                options=job.options,
            )
            result = _result_of(work, ctx)
        result = replace(result, last_output=result.last_output or ctx.output.last_lines)
        state, error = _ending(result, checkpoint.counts)
        if error and job.options.retries is not None and not (error.is_transient or ctx.has_a_try_left):
            error = error._replace(is_final=True)
        before = checkpoint.run
        return replace(
            before,
            state=state,
            finished_at=self._clock(),
            duration_seconds=(before.duration_seconds or 0) + time.monotonic() - began,
            seconds_until_retry=job.options.wait_after(before.tries) if state in ("failure", "partial") else 0,
            counts=checkpoint.counts,
            steps=(result.last_step,) if result.last_step else checkpoint.steps,
            last_try=result,
            error=error,
        )

    def _record(self, checkpoint: Checkpoint, run: Run) -> Run:
        close = partial(checkpoint.close, run, self._settings.history_limit)
        try:
            with suppress(Unreachable):  # perhaps only the reply was lost
                return close()
            return close()
        except LeaseLost as error:
            return replace(run, state="interrupted", error=Failure.of(error))
        except RecrawlError as error:
            return replace(run, state="failure", error=run.error or Failure.of(error))


def _result_of(work: Work, ctx: RunContext) -> TryResult:
    try:
        return work(ctx)
    except RecrawlError as error:
        return TryResult(failure=Failure.of(error))
    except Exception as error:
        log.exception("unexpected error", job=ctx.job)
        return TryResult(failure=Failure.of(Bug(error)))


def _ending(result: TryResult, counts: Counts) -> tuple[RunState, Failure | None]:
    if result.failure:
        return result.failure.state, result.failure
    if result.gave_up:
        message = f"The server refuses most rows, so the run stopped early. {result.refusal}"
        return "failure", Failure(RowRefused.code, message)
    if result.rows_failed:
        message = f"The server refused {result.rows_failed} of the rows. {result.refusal}"
        if counts.rows_affected:
            return "partial", Failure("rows_failed", message)
        return "failure", Failure(RowRefused.code, message)
    if result.rows_locked:
        return "partial", Failure(
            ROWS_LOCKED, f"{counted(result.rows_locked, 'row')} stayed locked. {Contention.remedy}"
        )
    return "success", None
