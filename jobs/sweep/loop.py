"""The one loop through which rows are changed in batches.

Matching keys are read without locks. Each batch is then written without ever waiting for someone else's lock, and
commits together with its checkpoint. Two batches may be under way at once, but they commit in key order, so the
cursor is exact. Rows that are locked or refused are put off, and the loop comes back to them at the end.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from jobs.db.database import LOCK_PATIENCE, retry_on_lock
from jobs.db.key import Key, KeyIndex, load_keys
from jobs.errors import MappingError, RowRefused
from jobs.result import Cursor, Position, TryResult
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.sweep.batch_writer import BatchWriter, Place
from jobs.sweep.change import Change
from jobs.sweep.pace import Pace
from jobs.sweep.pages import Pager
from jobs.sweep.selection import Batch, EveryRow, Selection, Span
from jobs.sweep.throttle import Throttle, Throttles

_BATCHES_AT_ONCE = 2
_REVISIT_EVERY = 0.2
_OVERSIZE = 10  # times the size of a batch; a list that is longer is cut up before it is tried again
_ENOUGH_TO_JUDGE = 30  # refused rows


def split_refused(keys: Sequence[Key]) -> list[Sequence[Key]]:
    """The middle row alone, and the two sides. The rows that go alone are a sample spread over the table."""
    middle = len(keys) // 2
    return [keys[middle : middle + 1], keys[:middle], keys[middle + 1 :]]


class Refusals:
    """What has become of the rows that were tried alone."""

    def __init__(self) -> None:
        self.passed = self.failed = 0
        self.first: str | None = None

    def note(self, shown_key: str, error: RowRefused) -> None:
        self.failed += 1
        self.first = self.first or f"The first has the key {shown_key}: {error}"

    @property
    def is_time_to_judge(self) -> bool:
        return self.failed % _ENOUGH_TO_JUDGE == 0

    def most_rows_fail(self, *, written: int, untried: int) -> bool:
        """Whether the fault is not in the rows, so that trying each one would only load the server."""
        likely_to_fail = untried * self.failed / (self.failed + self.passed)
        return self.failed + likely_to_fail > written + untried - likely_to_fail


def sweep(
    ctx: RunContext,
    throttles: Throttles,
    change: Change,
    selection: Selection | None = None,
    *,
    rows_of_earlier_steps: int = 0,
) -> TryResult:
    """Apply `change` to the rows that `selection` chooses (by default, to all), from where the run left off."""
    change.table.require_policy(change.command)
    return _Sweep(ctx, Throttle(ctx, throttles), change, selection, rows_of_earlier_steps).run()


def cursor_on(ctx: RunContext, key: KeyIndex | None) -> Cursor | None:
    """The run's stored cursor, or None before its first batch. It must fit `key`, which the run would follow now."""
    position = ctx.checkpoint.position
    if (cursor := position.cursor) is None:
        return None
    if key and cursor.key_names == tuple(key.names) and (cursor.upto is None or key.fits(cursor.upto)):
        return cursor
    ctx.checkpoint.record(Progress(position=Position(position.step)))  # so that no later run tries to finish this one
    raise MappingError(
        f"The table's key changed in mid-run, from ({', '.join(cursor.key_names)}) or in its type, so this run ends. "
        "A NULL in a unique column does that too. The next run starts afresh."
    ).as_final()


class _Sweep:
    def __init__(
        self,
        ctx: RunContext,
        throttle: Throttle,
        change: Change,
        selection: Selection | None,
        rows_of_earlier_steps: int,
    ) -> None:
        self._rows_of_earlier_steps = rows_of_earlier_steps
        self._ctx, self._throttle, self._change = ctx, throttle, change
        self._checkpoint, self._pace = ctx.checkpoint, Pace(change.key.longest_list)
        self._selection = selection or EveryRow(change)
        self._batches = BatchWriter(ctx, change, self._pace)
        self._refusals = Refusals()
        self._inherited_lists = set(ctx.checkpoint.postponed)  # from an earlier try
        self._refused_lists: set[int] = set()  # postponed lists of one row, which this try has seen refused

    def run(self) -> TryResult:
        change, key_names = self._change, tuple(self._change.key.names)
        cursor = cursor_on(self._ctx, change.key)
        if cursor is None:
            cursor = Cursor(key_names, None, retry_on_lock(Pager(change.table, change.key, change.condition).last_key))
        if not cursor.is_finished:
            self._advance(cursor)
            self._checkpoint.record(self._progress_to(cursor, cursor.upto))
        gave_up = not self._revisit()
        return TryResult(
            rows_locked=0 if gave_up else self._count_still_to_write(),
            rows_failed=self._refusals.failed,
            refusal=self._refusals.first,
            gave_up=gave_up,
        )

    def _advance(self, cursor: Cursor) -> None:
        under_way: deque[Future[None]] = deque()
        batches = self._selection.batches(cursor.after, cursor.upto, self._pace)
        with closing(batches), ThreadPoolExecutor(_BATCHES_AT_ONCE, "batch") as threads:
            self._throttle.wait()
            for batch in batches:
                if batch:
                    place = Place(self._progress_to(cursor, batch.last), earlier=under_way[-1] if under_way else None)
                    under_way.append(threads.submit(self._write_new_batch, batch, place))
                while len(under_way) >= self._batches_at_once():
                    under_way.popleft().result()
                if locked_out := self._batches.lasting_lock:
                    raise locked_out
                self._throttle.wait()
            for future in under_way:
                future.result()

    def _progress_to(self, cursor: Cursor, last: Key | None) -> Progress:
        return Progress(position=Position(self._checkpoint.position.step, replace(cursor, after=last)))

    def _batches_at_once(self) -> int:
        table = self._change.table
        # With an idle share nothing may overlap, or the run would not really be idle.
        if self._throttle.idle_share or not table.is_transactional or not self._pace.commits_are_quick:
            return 1
        return 1 if table.dialect.has_one_writer else min(_BATCHES_AT_ONCE, max(1, table.database.max_connections - 2))

    def _write_new_batch(self, batch: Batch | Span, place: Place) -> None:
        if isinstance(batch, Span):
            self._ctx.listener.advanced(self._ctx.job, self._batches.write_span(batch, place))
            return
        try:
            self._batches.write(batch, place)
        except RowRefused:
            self._batches.postpone(batch, place, split_refused(batch.keys))
        self._ctx.listener.advanced(self._ctx.job, batch.examined)

    def _revisit(self) -> bool:
        """Come back to the postponed keys, and to those alone: others may match again by now.

        Returns False if it gave up because most rows are refused.
        """
        deadline = None
        while (lists := self._still_to_write()) and not (deadline and time.monotonic() > deadline):
            was_work = False
            for number in self._in_order(lists):
                if self._batches.lasting_lock:
                    return True
                self._throttle.wait()
                keys = load_keys(lists[number])
                if len(keys) > _OVERSIZE * self._pace.size:  # its rows have turned out to be slow to write
                    self._batches.postpone(Batch(keys=keys), Place(Progress(revisited=number)), self._pace.cut(keys))
                    was_work = True
                elif not self._write_postponed(number, keys):
                    was_work = True
                    if len(keys) == 1 and self._most_rows_fail():
                        return False
            # Our patience is for waiting on locks, so it starts again after a round that was work.
            if was_work or self._batches.has_timed_out_since_asked() or deadline is None:
                deadline = time.monotonic() + LOCK_PATIENCE
            elif self._still_to_write():
                self._ctx.sleep(_REVISIT_EVERY)
        return True

    def _in_order(self, lists: dict[int, str]) -> list[int]:
        """Rows that stand alone go first, as a sample. But those that an earlier try left are likely the bad ones."""

        def rank(number: int) -> tuple[bool, int]:
            return number in self._inherited_lists and len(load_keys(lists[number])) == 1, len(lists[number])

        return sorted(lists, key=rank)

    def _write_postponed(self, number: int, keys: Sequence[Key]) -> bool:
        """Returns False if the server refuses the rows."""
        batch, place = self._selection.batch_again(keys), Place(Progress(revisited=number))
        try:
            self._batches.write(batch, place)
        except RowRefused as error:
            if len(keys) > 1:
                self._batches.postpone(batch, place, split_refused(batch.keys))
            else:  # its list stays, so that a resumed run tries the row again
                self._refused_lists.add(number)
                self._refusals.note(self._change.key.show(keys[0]), error)
            return False
        self._refusals.passed += len(keys) == 1
        return True

    def _still_to_write(self) -> dict[int, str]:
        lists = self._checkpoint.postponed.items()
        return {number: keys for number, keys in lists if number not in self._refused_lists}

    def _count_still_to_write(self) -> int:
        return sum(len(load_keys(keys)) for keys in self._still_to_write().values())

    def _most_rows_fail(self) -> bool:
        if not self._refusals.is_time_to_judge:
            return False
        untried = self._count_still_to_write()
        return untried > 0 and self._refusals.most_rows_fail(
            written=self._checkpoint.counts.rows_affected - self._rows_of_earlier_steps, untried=untried
        )
