"""Runs a script's blocks in order. No step takes effect twice in a run, whatever happens to the process.

Where it can, a block commits together with the note that it is done. Any other block is noted as in doubt before it
is sent, and as done afterwards.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

import structlog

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
    TimedOut,
    TooSlow,
    Unreachable,
)
from jobs.result import Counts, Position, StepResult, TryResult
from jobs.run.context import MOST_LINES, RunContext
from jobs.state.checkpoint import Progress
from jobs.statements import vetting
from jobs.statements.batchable import Batched
from jobs.statements.plan import PlannedBlock, Recovery
from jobs.sweep.loop import cursor_on, sweep
from jobs.sweep.throttle import Throttle, Throttles

log = structlog.get_logger()
_WAITS = "The job waits for its next time."
_NEEDS_NO_TRANSACTION = re.compile("inside a transaction block|invalid transaction termination")
_READS_THE_LAST_RESULT = {"ROW_COUNT", "FOUND_ROWS", "DIAGNOSTICS"}  # which asking for MySQL's warnings would replace
_SERVERS_LIMIT = "That limit is the server's, or the account's. Raise it there, or with a SET at the start of the job."
_LOOK_EVERY, _CANCEL_AGAIN_AFTER = 0.1, 1  # seconds


def refuse_if_in_doubt(steps: Sequence[StepResult], cause: str = "") -> None:
    if numbers := [number for number, step in enumerate(steps, start=1) if step.status == "in_doubt"]:
        first, last, line = numbers[0], numbers[-1], steps[numbers[0] - 1].line
        which = f"Step {first} (line {line}) is" if first == last else f"Steps {first} to {last} (from line {line}) are"
        raise InDoubt(
            f"{which} in doubt: the run was cut off there, and nobody can tell what took effect. {cause}"
            f"Nothing is repeated, so look at the tables. {_WAITS}"
        )


class Execution:
    def __init__(
        self, ctx: RunContext, script: Script, database: Database, throttles: Throttles, mask: Callable[[str], str]
    ) -> None:
        self._ctx, self._checkpoint, self._database, self._mask = ctx, ctx.checkpoint, database, mask
        self._throttles, self._throttle = throttles, Throttle(ctx, throttles)
        self._script, self._statements = script, script.statements
        self._watcher = Watcher(ctx, obeys_a_pause=len(self._statements) == 1)  # A pause stops no script halfway.
        self._asks_for_warnings = not any(_READS_THE_LAST_RESULT.intersection(each.words) for each in self._statements)
        self._failed_steps: list[StepResult] = []
        self._warnings = 0

    def run(self, blocks: Sequence[PlannedBlock]) -> TryResult:
        """`blocks` are those that are still to run."""
        for is_batched, group in groupby(blocks, lambda block: isinstance(block.mode, Batched)):
            if not is_batched:
                try:
                    self._run_on_one_session(list(group))
                finally:
                    self._note_failed_steps()  # once the session is closed, and its locks are gone
                if self._checkpoint.position.step < len(self._statements):
                    self._checkpoint.note_unbatched_since(None)
                continue
            for block in group:
                result = self._run_in_batches(block)
                if result.rows_locked or result.rows_failed:  # the next step must not overtake these rows
                    return result
        return TryResult()

    def _note_failed_steps(self) -> None:
        if self._failed_steps:
            with suppress(RecrawlError):  # the run's own error says more
                self._checkpoint.record(Progress(steps=self._failed_steps))

    def _run_in_batches(self, block: PlannedBlock) -> TryResult:
        assert isinstance(block.mode, Batched)
        [statement], began, checkpoint = block.statements, time.monotonic(), self._checkpoint
        step = StepResult(line=statement.line, status="failure")
        try:
            result = sweep(
                self._ctx, self._throttles, block.mode.change, rows_of_earlier_steps=self._rows_before(statement)
            )
        except (DatabaseError, TimedOut) as error:
            if not isinstance(error, Unreachable):
                self._failed_steps = self._with_batches(statement, step, began)
                self._note_failed_steps()
            error.is_final &= not self._ctx.has_a_try_left  # The next try goes on from the last batch.
            raise
        if result.rows_locked or result.rows_failed:
            checkpoint.record(Progress(steps=self._with_batches(statement, step, began)))
        else:
            steps = self._with_batches(statement, replace(step, status="success"), began)
            checkpoint.record(Progress(position=Position(statement.number + 1), steps=steps))
        return result

    def _with_batches(self, statement: Statement, step: StepResult, began: float) -> list[StepResult]:
        """The steps so far. This one has changed whatever rows the run has counted since the step began."""
        rows = self._checkpoint.counts.rows_affected - self._rows_before(statement)
        return [*self._checkpoint.steps[: statement.number], replace(step, rows=rows, duration_seconds=_since(began))]

    def _rows_before(self, statement: Statement) -> int:
        return _rows_changed(self._statements[: statement.number], self._checkpoint.steps[: statement.number])

    def _run_on_one_session(self, blocks: Sequence[PlannedBlock]) -> None:
        cursor_on(self._ctx, key=None)  # it raises if the first of them has begun in batches
        self._throttle.wait()
        self._checkpoint.note_unbatched_since(self._ctx.clock())
        with self._database.plain_session(self._ctx.seconds_left, self._ctx.check_in) as session:
            for block in blocks:
                if block is not blocks[0] and block.recovery is Recovery.RETRY:  # A run stops only where it can go on.
                    self._throttle.wait()
                self._run_whole(session, block)
            if not self._watcher.reason and session.is_in_transaction:
                raise DatabaseError(
                    "A procedure has left a transaction open, so its work is rolled back.",
                    "Add a COMMIT after the CALL.",
                ).as_final()

    def _run_whole(self, session: PlainSession, block: PlannedBlock) -> None:
        results: list[StepResult] = []
        try:
            match block.recovery:
                case Recovery.RETRY:
                    retry_on_lock(partial(self._send_with_checkpoint, session, block, results))
                case Recovery.FAIL:
                    self._send_with_checkpoint(session, block, results)
                case Recovery.IN_DOUBT:
                    self._send_at_most_once(session, block, results)
        except (DatabaseError, TimedOut, Interrupted) as error:
            if not results or isinstance(error, LeaseLost):  # nothing of the user's was sent
                raise
            raise self._failure(block, results, error) from None

    def _send_with_checkpoint(self, session: PlainSession, block: PlannedBlock, results: list[StepResult]) -> None:
        statements = block.statements
        has_its_own = len(statements) > 1 and not self._script.needs_our_transaction
        begin, commit = (statements[0], statements[-1]) if has_its_own else (None, None)
        inner = statements[1:-1] if begin else statements
        results[:] = [StepResult(line=begin.line, status="success")] if begin else []

        with session.transaction(begin.text, commit.text) if begin and commit else session.transaction() as conn:
            for statement in inner:
                self._send(session, statement, results)
            if commit is None or commit.verb in ("COMMIT", "END"):
                self._check_constraints(session)
            if self._watcher.has_ended_the_session:
                self._watcher.raise_if_over()
            if commit:
                results.append(StepResult(line=commit.line, status="success"))
            renews_lease = self._database.dialect.has_one_writer
            saved = self._checkpoint.save(conn, self._progress(block, results), renews_lease=renews_lease)
        self._checkpoint.confirm(saved)

    def _send_at_most_once(self, session: PlainSession, block: PlannedBlock, results: list[StepResult]) -> None:
        step = block.statements[0].number
        in_doubt = [StepResult(line=statement.line, status="in_doubt") for statement in block.statements]
        self._checkpoint.record(Progress(position=Position(step), steps=[*self._checkpoint.steps[:step], *in_doubt]))
        with session.transaction() if self._script.needs_our_transaction else nullcontext():
            for statement in block.statements:
                self._send(session, statement, results)
            if self._script.needs_our_transaction:
                self._check_constraints(session)
        progress = self._progress(block, results)
        results.clear()  # a failure from here on is not the block's
        self._checkpoint.record(progress)

    def _send(self, session: PlainSession, statement: Statement, results: list[StepResult]) -> None:
        self._ctx.liveness.progress(next_wait=self._ctx.seconds_left or LONG_TIMEOUT)
        began, step = time.monotonic(), StepResult(line=statement.line, status="failure")
        text = f"BEGIN NOT ATOMIC {statement.text}; END" if statement.verb == PROGRAM else statement.text
        try:
            if statement.number:
                self._watcher.raise_if_over()
            with self._watcher.watching(session):
                rows = session.send(text, self._say, with_warnings=self._asks_for_warnings)
            step = replace(step, status="rolled_back" if statement.is_rolled_back else "success", rows=rows)
        finally:
            results.append(replace(step, duration_seconds=_since(began)))

    def _check_constraints(self, session: PlainSession) -> None:
        """Make the deferred checks now, under the time limit. A COMMIT that was cancelled would be in doubt."""
        if (sql := self._database.dialect.check_constraints_sql) and not self._watcher.has_ended_the_session:
            with self._watcher.watching(session):
                session.send(sql, self._say)

    def _say(self, line: str) -> None:
        self._ctx.output.add(line := self._mask(line).replace("\n", " "))
        if line.startswith("WARNING: ") and self._warnings < MOST_LINES:
            self._warnings += 1
            log.warning("output", job=self._ctx.job, line=line)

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
        """Note which step failed, and return the error that ends this try."""
        if isinstance(error, Unreachable) and not self._watcher.has_ended_the_session:
            refuse_if_in_doubt(self._checkpoint.steps, f"{error.cause} ")
            return error  # The checkpoint will tell the next try whether the block has committed.
        *before, failed = results
        # On MySQL, some statements commit what came before them, and some tables cannot roll back.
        is_a_transaction = len(block.statements) > 1 and self._database.url.family != "mysql"
        is_undone = is_a_transaction or block.only_reads or block.recovery is not Recovery.IN_DOUBT
        undone = [replace(step, status="rolled_back" if is_undone else "in_doubt") for step in before]
        earlier = self._checkpoint.steps[: block.statements[0].number]
        self._failed_steps = [*earlier, *undone, replace(failed, status="failure", rows=0)]

        where = "" if len(self._statements) == 1 else f"Step {len(self._failed_steps)} (line {failed.line}): "
        can_go_on = block.recovery is Recovery.RETRY or (is_undone and not earlier)
        return self._ending(self._watcher.reason or error, where, can_go_on=can_go_on)

    def _ending(self, error: DatabaseError | TimedOut | Interrupted, where: str, *, can_go_on: bool) -> RecrawlError:
        """Where nothing has taken effect in part, a transient error earns another try, and so do `retries`."""
        is_retried = can_go_on and (isinstance(error, (*TRANSIENT, Interrupted)) or self._ctx.has_a_try_left)
        kept = "" if can_go_on else " What it had done may stay done, so look at the tables."
        rest = "" if is_retried else f"{kept} {_WAITS} To run it sooner, use `recrawl run {self._ctx.job}`."
        ending: RecrawlError
        if isinstance(error, DatabaseError):
            ending = type(error)(f"{where}{error.cause}", f"{self._remedy_for(error)}{rest}")
        else:
            ending = type(error)(f"{where}{error}{rest}")
        ending.is_final = not is_retried
        return ending

    def _remedy_for(self, error: DatabaseError) -> str:
        if self._script.needs_our_transaction and _NEEDS_NO_TRANSACTION.search(error.cause):
            return "The script is one transaction, so nothing has changed. Give it `-- transaction: off`."
        return _SERVERS_LIMIT if isinstance(error, TooSlow) else vetting.remedy_for(error) or error.remedy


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


class Watcher:
    """Ends a statement that outlasts its time limit, a pause or a stop."""

    def __init__(self, ctx: RunContext, *, obeys_a_pause: bool) -> None:
        self._ctx, self._obeys_a_pause = ctx, obeys_a_pause
        self.reason: TimedOut | Interrupted | None = None  # why the run must end
        self.has_ended_the_session = False

    @contextmanager
    def watching(self, session: PlainSession) -> Iterator[None]:
        """Meanwhile a thread cancels the statement if need be. This does not end before that thread has seen it go."""
        has_ended, cancelling = threading.Event(), threading.Lock()

        def watch() -> None:
            while not has_ended.wait(_CANCEL_AGAIN_AFTER if self.reason else _LOOK_EVERY):
                reason = self.reason or self._reason_to_cancel()
                with cancelling:
                    if reason and not has_ended.is_set():
                        self.reason = reason
                        self.has_ended_the_session |= session.cancel()

        threading.Thread(target=watch, name="watch statement", daemon=True).start()
        try:
            yield
        finally:
            with cancelling:
                has_ended.set()

    def raise_if_over(self) -> None:
        if reason := self.reason or self._reason_to_cancel():
            self.reason = reason
            raise reason

    def _reason_to_cancel(self) -> TimedOut | Interrupted | None:
        if self._ctx.stop.time_is_up:
            return Interrupted(
                "It was cancelled because recrawl was told to stop, and it outlasted RECRAWL_STOP_TIMEOUT."
            )
        try:
            self._ctx.check_timeout()
            if self._obeys_a_pause:
                with suppress(DatabaseError):
                    self._ctx.check_pause()
        except (TimedOut, Interrupted) as reason:
            return reason
        return None
