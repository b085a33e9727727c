"""Runs a script's blocks in order. No step takes effect twice in a run, whatever happens to the process.

Where it can, a block commits together with the note that it is done. Any other block is noted as in doubt before it
is sent, and as done afterwards.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from config.errors import RecrawlError
from config.jobfiles.sql_blocks import PROGRAM
from config.jobfiles.sql_refusals import WRITING_VERBS
from config.jobfiles.sql_script import Script, Statement
from jobs.db.database import LONG_TIMEOUT, Database, retry_on_lock
from jobs.db.session import PlainSession
from jobs.errors import (
    TRANSIENT,
    DatabaseError,
    InDoubt,
    Interrupted,
    LeaseLost,
    NotResumed,
    TimedOut,
    TooSlow,
    Unreachable,
)
from jobs.position import Position
from jobs.result import Counts, Report, StepResult
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.statements import vetting
from jobs.statements.batchable import Batched
from jobs.statements.plan import PlannedBlock
from jobs.sweep.loop import cursor_on, sweep
from jobs.sweep.throttle import Throttle, Throttles

_LOOK_EVERY, _CANCEL_AGAIN_AFTER = 0.1, 1  # seconds
_WAITS = "The job waits for its next time."
_SERVERS_LIMIT = "That limit is the server's, or the account's. Raise it there, or with a SET at the start of the job."


def refuse_if_in_doubt(steps: Sequence[StepResult], cause: str = "") -> None:
    if numbers := [number for number, step in enumerate(steps, start=1) if step.status == "in_doubt"]:
        first, last, line = numbers[0], numbers[-1], steps[numbers[0] - 1].line
        which = f"Step {first} (line {line}) is" if first == last else f"Steps {first} to {last} (from line {line}) are"
        raise InDoubt(
            f"{which} in doubt: the run was cut off there, and nobody can tell what took effect. {cause}"
            f"Nothing is repeated, so look at the tables. {_WAITS}"
        )


class Execution:
    def __init__(self, ctx: RunContext, script: Script, database: Database, throttles: Throttles) -> None:
        self._ctx, self._checkpoint, self._database = ctx, ctx.checkpoint, database
        self._throttles, self._throttle = throttles, Throttle(ctx, throttles)
        self._statements = script.statements
        self._failed_steps: list[StepResult] = []
        self._cancelled: TimedOut | Interrupted | None = None  # why

    def run(self, blocks: Sequence[PlannedBlock]) -> Report:
        """`blocks` are those that are still to run."""
        if blocks and (why := blocks[0].why_not_resumed):
            done = self._checkpoint.position.step
            raise NotResumed(f"It was cut off after step {done}. The rest is not run, because {why}. {_WAITS}")
        for is_batched, group in groupby(blocks, lambda block: isinstance(block.way, Batched)):
            if not is_batched:
                try:
                    self._run_on_one_session(list(group))
                finally:
                    self._note_failed_steps()  # once the session is closed, and its locks are gone
                if self._checkpoint.position.step < len(self._statements):
                    self._checkpoint.note_whole_since(None)
                continue
            for block in group:
                report = self._run_in_batches(block)
                if report.rows_locked or report.rows_failed:  # the next step must not overtake these rows
                    return report
        return Report()

    def _note_failed_steps(self) -> None:
        if self._failed_steps:
            with suppress(RecrawlError):  # the run's own error says more
                self._checkpoint.record(Progress(steps=self._failed_steps))

    def _run_in_batches(self, block: PlannedBlock) -> Report:
        assert isinstance(block.way, Batched)
        [statement], began, checkpoint = block.statements, time.monotonic(), self._checkpoint
        step = StepResult(line=statement.line, status="failure")
        try:
            report = sweep(
                self._ctx, self._throttles, block.way.change, rows_of_earlier_steps=self._rows_before(statement)
            )
        except (DatabaseError, TimedOut) as error:
            if not isinstance(error, Unreachable):
                self._failed_steps = self._with_batches(statement, step, began)
                self._note_failed_steps()
            raise
        if report.rows_locked or report.rows_failed:
            checkpoint.record(Progress(steps=self._with_batches(statement, step, began)))
        else:
            steps = self._with_batches(statement, replace(step, status="success"), began)
            checkpoint.record(Progress(position=Position(statement.number + 1), steps=steps))
        return report

    def _with_batches(self, statement: Statement, step: StepResult, began: float) -> list[StepResult]:
        """The steps so far. This one has changed whatever rows the run has counted since the step began."""
        rows = self._checkpoint.counts.rows_affected - self._rows_before(statement)
        return [*self._checkpoint.steps[: statement.number], replace(step, rows=rows, duration_seconds=_since(began))]

    def _rows_before(self, statement: Statement) -> int:
        return _rows_changed(self._statements[: statement.number], self._checkpoint.steps[: statement.number])

    def _run_on_one_session(self, blocks: Sequence[PlannedBlock]) -> None:
        cursor_on(self._ctx, key=None)  # it raises if the first of them has begun in batches
        self._throttle.wait()
        self._checkpoint.note_whole_since(self._ctx.clock())
        with self._database.plain_session(self._ctx.seconds_left, self._ctx.check_in) as session:
            with self._watched(session):
                for block in blocks:
                    # A run is stopped or throttled only where it can be resumed.
                    if block is not blocks[0] and not block.why_not_resumed:
                        self._throttle.wait()
                    if self._cancelled:
                        raise self._cut_short(self._cancelled, f"Before step {block.statements[0].number + 1}: ", block)
                    self._run_whole(session, block)
            if session.is_in_transaction:
                raise DatabaseError(
                    "A procedure has left a transaction open, so its work is rolled back.",
                    "Add a COMMIT after the CALL.",
                ).as_final()

    def _run_whole(self, session: PlainSession, block: PlannedBlock) -> None:
        results: list[StepResult] = []
        try:
            if not block.carries_checkpoint:
                self._send_at_most_once(session, block, results)
            elif block.why_not_resumed:
                self._send_with_checkpoint(session, block, results)
            else:
                retry_on_lock(partial(self._send_with_checkpoint, session, block, results))
        except (DatabaseError, TimedOut, Interrupted) as error:
            if not results or isinstance(error, LeaseLost):  # nothing of the user's was sent
                raise
            raise self._failure(block, results, error) from None

    def _send_with_checkpoint(self, session: PlainSession, block: PlannedBlock, results: list[StepResult]) -> None:
        statements = block.statements
        begin, commit = (statements[0], statements[-1]) if len(statements) > 1 else (None, None)
        inner = statements[1:-1] if begin else statements
        results[:] = [StepResult(line=begin.line, status="success")] if begin else []

        def work(_: object) -> Progress:
            for statement in inner:
                self._send(session, statement, results)
            self._raise_if_cancelled()
            if commit:
                results.append(StepResult(line=commit.line, status="success"))
            return self._progress(block, results)

        transaction = session.transaction(begin.text, commit.text) if begin and commit else session.transaction()
        self._checkpoint.commit(transaction, work, renews_lease=self._database.dialect.has_one_writer)

    def _send_at_most_once(self, session: PlainSession, block: PlannedBlock, results: list[StepResult]) -> None:
        step = block.statements[0].number
        in_doubt = [StepResult(line=statement.line, status="in_doubt") for statement in block.statements]
        self._checkpoint.record(Progress(position=Position(step), steps=[*self._checkpoint.steps[:step], *in_doubt]))
        for statement in block.statements:
            self._send(session, statement, results)
            self._raise_if_cancelled()
        progress = self._progress(block, results)
        results.clear()  # a failure from here on is not the block's
        self._checkpoint.record(progress)

    def _send(self, session: PlainSession, statement: Statement, results: list[StepResult]) -> None:
        self._ctx.liveness.progress(next_wait=self._ctx.seconds_left or LONG_TIMEOUT)
        began, step = time.monotonic(), StepResult(line=statement.line, status="failure")
        try:
            rows = session.send(
                f"BEGIN NOT ATOMIC {statement.text}; END" if statement.verb == PROGRAM else statement.text
            )
            step = replace(step, status="rolled_back" if statement.is_rolled_back else "success", rows=rows)
        finally:
            results.append(replace(step, duration_seconds=_since(began)))

    def _progress(self, block: PlannedBlock, results: Sequence[StepResult]) -> Progress:
        earlier = self._checkpoint.steps[: block.statements[0].number]
        return Progress(
            counts=Counts(_rows_changed(block.statements, results)),
            position=Position(block.statements[-1].number + 1),
            steps=[*earlier, *results],
        )

    def _failure(
        self, block: PlannedBlock, results: list[StepResult], error: DatabaseError | TimedOut | Interrupted
    ) -> RecrawlError:
        """Note which step failed, and return the error that ends the run. Only a transient one earns another try."""
        error = self._cancelled or error
        if isinstance(error, Unreachable):
            refuse_if_in_doubt(self._checkpoint.steps, f"{error.cause} ")
            return error  # The checkpoint will tell the next try whether the block has committed.
        *before, failed = results
        # On MySQL, some statements commit what came before them, and some tables cannot roll back.
        is_undone = block.is_atomic or self._database.url.family != "mysql"
        undone = [replace(step, status="rolled_back" if is_undone else "in_doubt") for step in before]
        earlier = self._checkpoint.steps[: block.statements[0].number]
        self._failed_steps = [*earlier, *undone, replace(failed, status="failure", rows=0)]
        where = "" if len(self._statements) == 1 else f"Step {len(self._failed_steps)} (line {failed.line}): "
        if not isinstance(error, DatabaseError):
            return self._cut_short(error, where, block if block.carries_checkpoint else None)
        remedy = _SERVERS_LIMIT if isinstance(error, TooSlow) else vetting.remedy_for(error) or error.remedy
        if isinstance(error, TRANSIENT) and block.carries_checkpoint and not block.why_not_resumed:
            return type(error)(f"{where}{error.cause}", remedy)
        kept = "" if block.is_atomic else "What it had done before the error may stay done. "
        return type(error)(f"{where}{error.cause}", f"{remedy} {kept}{_WAITS}").as_final()

    def _cut_short(self, why: TimedOut | Interrupted, where: str, undone: PlannedBlock | None) -> RecrawlError:
        """`undone` is the block at which the run could go on, because nothing of it has taken effect."""
        error = type(why)(f"{where}{why}")
        if isinstance(why, TimedOut) or (undone and not undone.why_not_resumed):
            return error
        advice = (
            f"What it had done may stay done. Look at the tables, and if need be use `recrawl run {self._ctx.job}`."
        )
        return Interrupted(f"{error} {advice}").as_final()

    def _raise_if_cancelled(self) -> None:
        if self._cancelled:  # A statement that is cancelled may end with no error.
            raise self._cancelled

    @contextmanager
    def _watched(self, session: PlainSession) -> Iterator[None]:
        """Meanwhile a thread cancels the session's statement if the run must end."""
        has_ended, cancelling = threading.Event(), threading.Lock()

        def watch() -> None:
            while not has_ended.wait(_CANCEL_AGAIN_AFTER if self._cancelled else _LOOK_EVERY):
                reason = self._cancelled or self._reason_to_cancel()
                with cancelling:
                    if reason and not has_ended.is_set():
                        self._cancelled = reason
                        session.cancel()

        threading.Thread(target=watch, name="watch statement", daemon=True).start()
        try:
            yield
        finally:
            with cancelling:
                has_ended.set()

    def _reason_to_cancel(self) -> TimedOut | Interrupted | None:
        if self._ctx.stop.time_is_up:
            return Interrupted(
                "It was cancelled because recrawl was told to stop, and it outlasted RECRAWL_STOP_TIMEOUT."
            )
        try:
            self._ctx.check_timeout()
            if len(self._statements) == 1:  # A pause never stops a script halfway.
                with suppress(DatabaseError):
                    self._ctx.check_pause()
        except (TimedOut, Interrupted) as reason:
            return reason
        return None


def _rows_changed(statements: Sequence[Statement], steps: Sequence[StepResult]) -> int:
    """Rows that a SELECT returns do not count, unless a WITH clause in it changes rows."""
    return sum(
        step.rows
        for statement, step in zip(statements, steps, strict=True)
        if step.status == "success" and _changes_rows(statement)
    )


def _changes_rows(statement: Statement) -> bool:
    words = statement.words
    return statement.verb in WRITING_VERBS or (words[:1] == ["WITH"] and "RETURNING" in words)


def _since(began: float) -> float:
    return round(time.monotonic() - began, 3)
