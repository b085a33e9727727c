"""The way for a change that cannot be cut into batches: one statement, which locks as it would under cron."""

from collections.abc import Callable

import sqlalchemy as sa

from jobs.db.database import retry_on_lock
from jobs.errors import PartlyApplied
from jobs.result import Counts, Report
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.sweep.cursor import AFTER_WHOLE_STATEMENT, WHOLE_STATEMENT_BROKE_OFF, stored_cursor
from jobs.sweep.throttle import Throttle, Throttles


def run_whole(
    ctx: RunContext, throttles: Throttles, *, write: Callable[[sa.Connection], int], would_change: Callable[[], int]
) -> Report:
    """`write` returns the rows that it changed, and commits together with the note that it is done.

    A dry run calls `would_change` in its place.
    """

    def step(rows: int) -> Progress:
        return Progress(counts=Counts(rows), position=AFTER_WHOLE_STATEMENT.encode())

    def commit() -> None:
        ctx.writer.commit_whole(
            lambda conn: step(write(conn)), would=lambda: step(would_change()), while_waiting=ctx.check_in
        )

    cursor = stored_cursor(ctx.checkpoint.position, key_names=())
    if cursor == WHOLE_STATEMENT_BROKE_OFF:
        raise PartlyApplied("The statement failed halfway at this run's first try. The log has the server's message.")
    if cursor is None:
        Throttle(ctx, throttles).wait()
        try:
            retry_on_lock(commit)
        except PartlyApplied:  # another try would change those rows a second time
            ctx.checkpoint.record(Progress(position=WHOLE_STATEMENT_BROKE_OFF.encode()))
            raise
    return Report()
