"""A claimed run's progress. Each batch commits together with its progress, and only while the lease is still ours."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import commit
from jobs.errors import LeaseLost
from jobs.result import Counts, Position, Run, StepResult
from jobs.state.history import prune, record_end
from jobs.state.job_states import store_changes
from jobs.state.leases import Lease
from jobs.state.runs import add_list, advance_run, delete_list, delete_lists_of, read_runs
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


class Saved(NamedTuple):
    """Progress that is written, and counts once its transaction has committed."""

    progress: Progress
    postponed: dict[int, str]  # its lists of keys, by their new ids
    has_renewed: bool  # the lease


class Checkpoint:
    """How far a claimed run has got. `save` it in the transaction that does the work, and `confirm` it afterwards."""

    def __init__(self, lease: Lease, job: JobState, run: Run, postponed: dict[int, str], *, is_manual: bool) -> None:
        """`job` and `run` are as they were when this try began."""
        self.state, self.lease, self.job, self.run, self.is_manual = lease.state, lease, job, run, is_manual
        self.counts, self.position, self.steps, self.postponed = run.counts, run.position, run.steps, postponed
        self.renewed_at, self.renewed_for = time.monotonic(), lease.duration
        self._updating = threading.Lock()

    def save(self, conn: sa.Connection, progress: Progress, *, renews_lease: bool = True) -> Saved:
        """Write the progress in the caller's transaction, so that it commits with the work or not at all.

        Raises LeaseLost if another process has taken the run over. That is the fence.

        Above READ COMMITTED, a long transaction cannot renew the lease, whose row has changed since it began. It is
        still fenced, because whoever takes the run over changes the run's row.
        """
        if self.state.database.is_in_memory:  # RECRAWL_STATE_ENABLED=false. `confirm` writes it there.
            return Saved(progress, {}, has_renewed=False)
        return self._write(conn, progress, renews_lease=renews_lease)

    def confirm(self, saved: Saved) -> None:
        """Bring this object up to date, after the COMMIT."""
        if self.state.database.is_in_memory:
            self.record(saved.progress)
        else:
            self._apply(saved)

    def record(self, progress: Progress) -> None:
        """Store progress that changed none of the crawler's rows, in a transaction of its own."""
        self._apply(self.state.database.write(lambda conn: self._write(conn, progress, renews_lease=True)))

    def renew_lease(self) -> None:
        """Try once, so that the caller hears of a lock."""
        with self.state.database.transaction() as conn:
            saved = self._write(conn, Progress(), renews_lease=True)
            commit(conn)
        self._apply(saved)

    def note_unbatched_since(self, time: datetime | None) -> None:
        """Tell the jobs that are waiting since when this one has run whole statements. None is for batches."""
        self.state.database.write(lambda conn: store_changes(self.state, conn, self.job, Changes(unbatched_since=time)))

    def close(self, run: Run, history_limit: int) -> Run:
        """Record the end and give the lease back. Safe to repeat. The counts returned are the database's own."""
        state, job = self.state, self.job
        has_tried_every_row = run.state == "partial" or run.last_try.rows_failed > 0

        def write(conn: sa.Connection) -> Run:
            self.lease.give_back(conn)
            stored = next(iter(read_runs(state, conn, [run.id])), run)  # Somebody may have emptied the history.
            ended = replace(run, counts=stored.counts, outcomes=stored.outcomes)
            record_end(state, conn, job, ended, on_try_ended(job, ended, is_manual=self.is_manual))
            if has_tried_every_row and not run.scheduled_at:  # nothing resumes such a run
                delete_lists_of(state, conn, [run.id])
            prune(state, conn, job, history_limit)
            return ended if run.last_try.last_step else replace(ended, steps=stored.steps)

        return state.database.write(write)

    def _write(self, conn: sa.Connection, progress: Progress, *, renews_lease: bool) -> Saved:
        if renews_lease:
            self.lease.renew(conn)
        has_news = progress.position or progress.steps or progress.counts != Counts()
        if has_news and not advance_run(self.state, conn, self.run, progress.counts, progress.position, progress.steps):
            raise LeaseLost
        if progress.revisited:
            delete_list(self.state, conn, progress.revisited)
        postponed = {add_list(self.state, conn, self.run.id, keys): keys for keys in progress.postponed}
        return Saved(progress, postponed, has_renewed=renews_lease)

    def _apply(self, saved: Saved) -> None:
        progress = saved.progress
        if saved.has_renewed:
            self.renewed_at, self.renewed_for = time.monotonic(), self.lease.duration
        with self._updating:  # two batches and a renewal may overlap
            self.counts += progress.counts
            self.position = progress.position or self.position
            self.steps = tuple(progress.steps or self.steps)
            if progress.revisited:
                self.postponed.pop(progress.revisited, None)
            self.postponed |= saved.postponed
