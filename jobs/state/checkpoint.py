"""A claimed run's progress. Each batch commits together with its progress, and only while the lease is still ours."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime

import sqlalchemy as sa

from jobs.errors import LeaseLost
from jobs.position import Position
from jobs.result import Counts, Run, StepResult
from jobs.state.history import prune, record_end
from jobs.state.job_states import store_changes
from jobs.state.leases import Lease
from jobs.state.postponed_keys import add_list, delete_list, delete_lists_of
from jobs.state.runs import advance_run, read_runs
from jobs.state.snapshot import JobState
from jobs.state.transitions import Changes, on_try_ended


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What one commit adds to a run."""

    counts: Counts = field(default_factory=Counts)
    position: Position | None = None
    steps: Sequence[StepResult] | None = None  # all of a script's steps so far
    postponed: Sequence[str] = ()  # lists of keys to come back to
    revisited: int | None = None  # the id of the list that this commit came back to


class Checkpoint:
    def __init__(self, lease: Lease, job: JobState, run: Run, postponed: dict[int, str], *, is_manual: bool) -> None:
        """`job` and `run` are as they were when this try began."""
        self.state, self.lease, self.job, self.run, self.is_manual = lease.state, lease, job, run, is_manual
        self.counts, self.position, self.steps, self.postponed = run.counts, run.position, run.steps, postponed
        self.renewed_at, self.renewed_for = time.monotonic(), lease.duration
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

    def note_unbatched_since(self, time: datetime | None) -> None:
        """Tell the jobs that are waiting since when this one has run whole statements. None is for batches."""
        self.state.database.write(lambda conn: store_changes(self.state, conn, self.job, Changes(unbatched_since=time)))

    def close(self, run: Run, history_limit: int) -> Run:
        """Record the end and give the lease back. Safe to repeat. The counts returned are the database's own."""
        state, job = self.state, self.job
        has_tried_every_row = run.state == "partial" or run.report.rows_failed > 0

        def write(conn: sa.Connection) -> Run:
            self.lease.give_back(conn)
            stored = next(iter(read_runs(state, conn, [run.id])), run)  # Somebody may have emptied the history.
            ended = replace(run, counts=stored.counts, outcomes=stored.outcomes)
            record_end(state, conn, job, ended, on_try_ended(job, ended, is_manual=self.is_manual))
            if has_tried_every_row and not run.scheduled_at:  # nothing resumes such a run
                delete_lists_of(state, conn, [run.id])
            prune(state, conn, job, history_limit)
            return ended if run.report.last_step else replace(ended, steps=stored.steps)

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
            self.renewed_at, self.renewed_for = time.monotonic(), self.lease.duration
        with self._updating:  # two batches and a renewal may overlap
            self.counts += progress.counts
            self.position = progress.position or self.position
            self.steps = tuple(progress.steps or self.steps)
            if progress.revisited or postponed:
                self.postponed.pop(progress.revisited or 0, None)
                self.postponed |= postponed
