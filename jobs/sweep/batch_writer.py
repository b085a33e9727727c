"""Writing one batch. It never waits for someone else's lock: what it cannot write now, it puts off.

`BatchWriter._commit_batch` is the transaction itself.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import LOCK_PATIENCE
from jobs.db.dialect import commit
from jobs.db.key import Key, dump_keys
from jobs.errors import Contention, RowRefused, TooSlow
from jobs.result import Counts
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.sweep.change import Change
from jobs.sweep.pace import Pace
from jobs.sweep.pages import Pager
from jobs.sweep.selection import Batch, Span

_WAIT_FOR_EARLIER_BATCH = 0.25  # seconds with our rows locked; after that, let them go and come back later


@dataclass(frozen=True)
class Place:
    """A batch's place in the run."""

    progress: Progress  # what it adds to the checkpoint: a new cursor, or the end of a postponed list
    earlier: Future[None] | None = None  # a batch that is still under way, and must commit first


class _LockedOut(NamedTuple):
    since: float
    until: float
    error: Contention


class BatchWriter:
    def __init__(self, ctx: RunContext, change: Change, pace: Pace) -> None:
        self._ctx, self._change, self._pace = ctx, change, pace
        self._locked_out: _LockedOut | None = None
        self._has_timed_out = False

    def has_timed_out_since_asked(self) -> bool:
        has_timed_out, self._has_timed_out = self._has_timed_out, False
        return has_timed_out

    @property
    def lasting_lock(self) -> Contention | None:
        """The error, if batches have met locks for a long time with not one going through."""
        locked_out = self._locked_out
        return locked_out.error if locked_out and locked_out.until - locked_out.since > LOCK_PATIENCE else None

    def write(self, batch: Batch, place: Place) -> None:
        """Raises RowRefused, with nothing committed, if the server refuses one of the rows."""
        if not batch.keys:
            self.postpone(batch, place, [])
            return
        try:
            self._write(batch, place)
        except TooSlow:
            if len(batch.keys) == 1:
                raise
            self._start_small_again()
            self.postpone(batch, place, self._pace.cut(batch.keys))

    def _start_small_again(self) -> None:
        self._has_timed_out = True
        self._pace.shrink_to_one_row()

    def _write(self, batch: Batch, place: Place) -> None:
        # One statement will do where nobody needs to know which rows it wrote. If it meets a lock, lock first.
        if self._change.can_skip_locking_read and batch.remember is None and not place.progress.revisited:
            with suppress(Contention):
                self._commit_batch(batch, place, locks_first=False)
                return
        try:
            self._commit_batch(batch, place, locks_first=True)
        except Contention as error:
            now = time.monotonic()
            self._locked_out = _LockedOut(self._locked_out.since if self._locked_out else now, now, error)
            self._pace.halve()
            # In halves, so that coming back narrows down on a row whose write needs a further lock.
            middle = len(batch.keys) // 2
            self.postpone(batch, place, [batch.keys[:middle], batch.keys[middle:]])

    def write_span(self, span: Span, place: Place) -> int:
        """Write a span, or put its rows off if that fails. Returns how many rows that is."""
        try:
            return self._commit_batch(span, place, locks_first=False)
        except TooSlow:
            self._start_small_again()
        except (Contention, RowRefused):
            pass
        keys = self._keys_in(span)
        self.postpone(Batch(keys=keys), place, self._pace.cut(keys))
        return len(keys)

    def postpone(self, batch: Batch, place: Place, key_lists: list[Sequence[Key]]) -> None:
        """Move past a batch of which nothing is written now, and note the lists to come back to."""
        progress = replace(place.progress, counts=batch.counts, postponed=_dumped(key_lists))
        if place.earlier:
            place.earlier.result()
        remember = batch.remember
        if remember is None or self._ctx.is_dry_run:
            self._ctx.checkpoint.record(progress)
            return

        def write(conn: sa.Connection) -> Progress:
            remember(conn, [])
            return progress

        self._ctx.write(write)

    def _commit_batch(self, batch: Batch | Span, place: Place, *, locks_first: bool) -> int:
        """Make a batch's whole transaction: begin, lock, write, checkpoint, commit. Returns the rows written.

        The rows and the checkpoint commit together. So a resumed run goes on after the last rows that were changed.
        """
        if self._ctx.is_dry_run:
            return self._count_instead(batch, place)
        change, checkpoint, asked_at = self._change, self._ctx.checkpoint, time.monotonic()
        missed: list[Key] = []  # that someone else had locked, or that no longer matched

        with self._ctx.database.transaction() as conn:  # BEGIN
            began_at = time.monotonic()
            if isinstance(batch, Span):
                rows = change.write_span_unless_locked(conn, *batch)
            elif not locks_first:
                rows = change.write_unless_locked(conn, change.key.among(batch.keys))
            else:
                locked = change.lock(conn, batch.keys)
                rows = change.write_locked(conn, locked)
                if batch.remember:
                    batch.remember(conn, locked)
                if len(locked) < len(batch.keys):
                    missed = list(set(batch.keys).difference(locked))
            work_seconds = time.monotonic() - began_at

            _wait_for(place.earlier, max(_WAIT_FOR_EARLIER_BATCH, work_seconds))
            ready_at = time.monotonic()
            progress = replace(place.progress, counts=batch.counts + Counts(rows), postponed=_dumped([missed]))
            saved = checkpoint.save(conn, progress)  # It raises if the lease is no longer ours.
            commit(conn)

        checkpoint.confirm(saved)
        self._ctx.rest_after(time.monotonic() - asked_at)
        self._locked_out = None
        size = rows if isinstance(batch, Span) else len(batch.keys)
        self._pace.observe(size, work=work_seconds, overhead=time.monotonic() - ready_at)
        return rows

    def _count_instead(self, batch: Batch | Span, place: Place) -> int:
        """Note the rows that a dry run's batch would write."""
        rows = len(self._keys_in(batch) if isinstance(batch, Span) else batch.keys)
        self._ctx.checkpoint.record(replace(place.progress, counts=batch.counts + Counts(rows)))
        self._pace.observe(rows, work=0, overhead=0)
        return rows

    def _keys_in(self, span: Span) -> list[Key]:
        pager = Pager(self._change.table, self._change.key, self._change.condition)
        return [key for page in pager.pages(*span) for key in page.keys]


def _wait_for(earlier: Future[None] | None, seconds: float) -> None:
    """Let the batch before this one commit first, so that the cursor never passes rows that are not written."""
    if earlier:
        if not wait([earlier], seconds).done:
            raise Contention("A batch is waiting for a lock.")
        earlier.result()


def _dumped(key_lists: list[Sequence[Key]]) -> list[str]:
    return [dump_keys(keys) for keys in key_lists if keys]
