"""Writing one batch. It never waits for someone else's lock: what it cannot write now, it puts off."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import LOCK_PATIENCE, retry_on_lock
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


class _Written(NamedTuple):
    rows: int
    missed: Sequence[Key] = ()  # keys that someone else had locked, or that no longer matched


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
        change = self._change

        def in_one_statement(conn: sa.Connection) -> _Written:
            return _Written(change.write_unless_locked(conn, change.key.among(batch.keys)))

        def locking_first(conn: sa.Connection) -> _Written:
            written, rows = change.lock_and_write(conn, batch.keys)
            if batch.remember:
                batch.remember(conn, written)
            return _Written(rows, list(set(batch.keys).difference(written)) if len(written) < len(batch.keys) else [])

        # One statement will do where nobody needs to know which rows it wrote. If it meets a lock, lock first.
        if change.can_skip_locking_read and batch.remember is None and not place.progress.revisited:
            with suppress(Contention):
                self._commit(in_one_statement, place, batch.counts, keys=len(batch.keys))
                return
        try:
            self._commit(locking_first, place, batch.counts, keys=len(batch.keys))
        except Contention as error:
            now = time.monotonic()
            self._locked_out = _LockedOut(self._locked_out.since if self._locked_out else now, now, error)
            self._pace.halve()
            # In halves, so that coming back narrows down on a row whose write needs a further lock.
            middle = len(batch.keys) // 2
            self.postpone(batch, place, [batch.keys[:middle], batch.keys[middle:]])

    def write_span(self, span: Span, place: Place) -> int:
        """Returns how many rows it wrote or put off."""
        change = self._change

        def write(conn: sa.Connection) -> _Written:
            return _Written(change.write_span_unless_locked(conn, *span))

        def read_keys() -> list[Key]:
            return [key for page in Pager(change.table, change.key, change.condition).pages(*span) for key in page.keys]

        try:
            return self._commit(write, place, Counts(), count_rows=lambda: len(read_keys()))
        except TooSlow:
            self._start_small_again()
        except (Contention, RowRefused):
            pass
        keys = read_keys()
        self.postpone(Batch(keys=keys), place, self._pace.cut(keys))
        return len(keys)

    def postpone(self, batch: Batch, place: Place, key_lists: list[Sequence[Key]]) -> None:
        """Move past a batch of which nothing is written now, and note the lists to come back to."""
        progress = replace(place.progress, counts=batch.counts, postponed=_dumped(key_lists))
        if place.earlier:
            place.earlier.result()
        if not (remember := batch.remember):
            self._ctx.checkpoint.record(progress)
            return

        def write(conn: sa.Connection) -> Progress:
            remember(conn, [])
            return progress

        retry_on_lock(lambda: self._ctx.writer.commit(write, would=lambda: progress))

    def _commit(
        self,
        write: Callable[[sa.Connection], _Written],
        place: Place,
        left_out: Counts,
        *,
        keys: int = 0,
        count_rows: Callable[[], int] | None = None,
    ) -> int:
        """One transaction, for so many `keys`, or for a span whose rows can be counted. Returns the rows written."""
        rows, work_seconds, ready_at = 0, 0.0, 0.0

        def transaction(conn: sa.Connection) -> Progress:
            nonlocal rows, work_seconds, ready_at
            began = time.monotonic()
            rows, missed = write(conn)
            work_seconds = time.monotonic() - began
            if place.earlier:
                if not wait([place.earlier], max(_WAIT_FOR_EARLIER_BATCH, work_seconds)).done:
                    raise Contention("A batch is waiting for a lock.")
                place.earlier.result()
            ready_at = time.monotonic()
            return replace(place.progress, counts=left_out + Counts(rows), postponed=_dumped([missed]))

        def dry_run() -> Progress:
            nonlocal rows
            rows = count_rows() if count_rows else keys
            return replace(place.progress, counts=left_out + Counts(rows))

        self._ctx.writer.commit(transaction, would=dry_run)
        self._locked_out = None
        self._pace.observe(keys or rows, work=work_seconds, overhead=time.monotonic() - ready_at if ready_at else 0)
        return rows


def _dumped(key_lists: list[Sequence[Key]]) -> list[str]:
    return [dump_keys(keys) for keys in key_lists if keys]
