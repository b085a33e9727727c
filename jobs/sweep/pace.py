"""How large the next batch is."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from jobs.db.key import Key

BATCH_SECONDS = 0.06  # of locking and writing; the checkpoint and the commit come on top
FIRST_BATCH, _LARGEST_BATCH = 8, 20_000
_SMALL_BATCH = 500  # rows; below this, the size may grow eightfold from one batch to the next, and above it twofold
_FEWEST_AFTER_A_LOCK = 50  # rows
_MOST_PIECES = 20
_SLOW_COMMIT = 0.25  # seconds
_SHORT_ENOUGH_TO_DOUBLE = 1  # second


class _Timed(NamedTuple):
    rows: int
    seconds: float


class Pace:
    """Sizes batches by time. It starts small, since a row may be costly, and one quick batch proves little."""

    def __init__(self, largest: int) -> None:
        """`largest` is the longest list of keys that a statement may have."""
        self._largest = largest
        self._overheads: deque[float] = deque([0] * 4, maxlen=9)
        self._recent: deque[_Timed] = deque(maxlen=9)
        self._fixed_cost = 0.0  # seconds that a batch takes however few rows it has
        self.rows_in_time = FIRST_BATCH  # how many can be written in a batch's time
        # Where commits are slow, a second batch would hold its locks for long while it waits for the first.
        self.commits_are_quick = False

    @property
    def size(self) -> int:
        """The size of the next batch that lists its keys."""
        return min(self.rows_in_time, self._largest)

    def cut(self, keys: Sequence[Key]) -> list[Sequence[Key]]:
        """Into batches of the present size. If those would be very many, the pieces are larger, and are cut again."""
        size = max(self.size, math.ceil(len(keys) / _MOST_PIECES))
        return [keys[start : start + size] for start in range(0, len(keys), size)]

    def observe(self, rows: int, *, work: float, overhead: float) -> None:
        self._overheads.append(overhead)
        self.commits_are_quick = overhead < _SLOW_COMMIT
        if not rows:
            return
        self._recent.append(_Timed(rows, work))
        self._estimate_fixed_cost()
        # Where round trips, commits or the statement itself are slow, small batches would free no lock sooner.
        target = max(BATCH_SECONDS, 2 * median(list(self._overheads)), 2 * self._fixed_cost)
        if rows == self.size == 1 and work < _SHORT_ENOUGH_TO_DOUBLE:
            self._resize(max(2, target / max(work, BATCH_SECONDS / 8)))  # only another size shows what costs the time
        elif work > target or rows >= self.size / 2:
            most = max(2 * self.rows_in_time, min(8 * self.rows_in_time, _SMALL_BATCH))
            self._resize(min(round(rows * target / max(work, 1e-6)), most))

    def halve(self) -> None:
        """Make the batches smaller, because one has met a lock."""
        self._resize(max(self.size / 2, min(self.size, _FEWEST_AFTER_A_LOCK)))

    def shrink_to_one_row(self) -> None:
        self._resize(1)

    def _estimate_fixed_cost(self) -> None:
        """Compare the smallest and the largest of the recent batches. It counts only if none of them was quick."""
        recent = list(self._recent)
        smallest, largest, quickest = min(recent), max(recent), min(each.seconds for each in recent)
        if largest.rows >= 2 * smallest.rows:
            per_row = (largest.seconds - smallest.seconds) / (largest.rows - smallest.rows)
            self._fixed_cost = smallest.seconds - per_row * smallest.rows
        self._fixed_cost = min(self._fixed_cost, quickest)
        if self._fixed_cost < BATCH_SECONDS * 0.75:
            self._fixed_cost = 0

    def _resize(self, size: float) -> None:
        self.rows_in_time = min(max(int(size), 1), _LARGEST_BATCH)
