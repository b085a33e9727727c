"""A claimed run's progress. Each batch commits together with its progress, and only while the lease is still ours."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from jobs.errors import LeaseLost
from jobs.result import Counts, RunResult, StepResult
from jobs.state.history import prune
from jobs.state.job_states import excuse, note_success
from jobs.state.leases import Lease
from jobs.state.owed_runs import owe_followers
from jobs.state.position import Position
from jobs.state.postponed_keys import add_list, delete_list, delete_lists_of, read_lists
from jobs.state.runs import advance_run, end_run, read_run

_LONGEST_RETRY_DELAY = 300


def retry_delay(tries: int) -> float:
    """Seconds to wait before trying again: 1, 2, 4 ... 300."""
    return float(min(2 ** min(tries - 1, 10), _LONGEST_RETRY_DELAY))


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What one commit adds to a run."""

    counts: Counts = field(default_factory=Counts)
    position: Position | None = None
    steps: Sequence[StepResult] | None = None  # all of a script's steps so far
    postponed: Sequence[str] = ()  # lists of keys to come back to
    revisited: int | None = None  # the id of the list that this commit came back to


class Checkpoint:
    def __init__(self, conn: sa.Connection, lease: Lease, run_id: int) -> None:
        self.state, self.lease = lease.state, lease
        self.run = read_run(self.state, conn, run_id)  # as it was when this try began
        self.counts, self.position, self.steps = self.run.result.counts, self.run.position, self.run.result.steps
        self.postponed = read_lists(self.state, conn, run_id)
        self.renewed_at = time.monotonic()
        self._updating = threading.Lock()

    def commit(
        self,
        transaction: AbstractContextManager[sa.Connection],
        work: Callable[[sa.Connection], Progress],
        *,
        renews_lease: bool = True,
    ) -> None:
        """Do `work` in the crawler's database and note the progress that it returns: both happen, or neither.

        Above READ COMMITTED, a long transaction cannot renew the lease, whose row has changed since it began. It is
        still kept from committing late, because whoever takes the run over changes the run's row.
        """
        if self.state.database.is_in_memory:  # with STATE_ENABLED=false there is no transaction across both
            with transaction as conn:
                progress = work(conn)
            self.record(progress)
            return
        with transaction as conn:
            progress = work(conn)
            if renews_lease:
                self.lease.renew(conn)
            postponed = self._write(conn, progress)
        self._committed(progress, postponed, has_renewed=renews_lease)

    def record(self, progress: Progress) -> None:
        """Note progress that changed none of the crawler's rows. An empty one just renews the lease."""

        def write(conn: sa.Connection) -> dict[int, str]:
            self.lease.renew(conn)
            return self._write(conn, progress)

        self._committed(progress, self.state.database.write(write), has_renewed=True)

    def close(self, result: RunResult, history_limit: int) -> RunResult:
        """Record the end and give the lease back. Safe to repeat. The counts returned are the database's own."""
        state, run = self.state, self.run
        delay = retry_delay(run.tries) if result.status in ("failure", "partial") else 0
        has_tried_every_row = result.status == "partial" or result.report.rows_failed > 0

        def write(conn: sa.Connection) -> RunResult:
            self.lease.give_back(conn)
            is_repeat = read_run(state, conn, run.id).result.status == "success"
            end_run(state, conn, run, result, retry_after=delay)
            if result.status == "success" and not run.only_host and not is_repeat:
                success = max(filter(None, (result.finished_at, result.scheduled_at)))  # our clock may be behind
                note_success(state, conn, result.job, success)
                owe_followers(state, conn, result.job, success)
            elif result.status == "interrupted" and result.error and result.error.is_final and result.scheduled_at:
                excuse(state, conn, result.job, result.scheduled_at)  # it was left out on purpose
            if has_tried_every_row and not result.scheduled_at:  # nothing resumes such a run
                delete_lists_of(state, conn, [run.id])
            stored = read_run(state, conn, run.id).result
            prune(state, conn, result.job, history_limit)
            return replace(result, counts=stored.counts, outcomes=stored.outcomes, steps=stored.steps)

        return state.database.write(write)

    def _write(self, conn: sa.Connection, progress: Progress) -> dict[int, str]:
        has_news = progress.position or progress.steps or progress.counts != Counts()
        if has_news and not advance_run(self.state, conn, self.run, progress.counts, progress.position, progress.steps):
            raise LeaseLost
        if progress.revisited:
            delete_list(self.state, conn, progress.revisited)
        return {add_list(self.state, conn, self.run.id, keys): keys for keys in progress.postponed}

    def _committed(self, progress: Progress, postponed: dict[int, str], *, has_renewed: bool) -> None:
        if has_renewed:
            self.renewed_at = time.monotonic()
        with self._updating:  # two batches and a renewal may overlap
            self.counts += progress.counts
            self.position = progress.position or self.position
            self.steps = tuple(progress.steps or self.steps)
            if progress.revisited or postponed:
                self.postponed.pop(progress.revisited or 0, None)
                self.postponed |= postponed
