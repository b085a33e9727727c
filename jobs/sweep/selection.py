"""A selection cuts the matching rows into batches, and may leave some of them out."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import sqlalchemy as sa

from jobs.db.key import Key
from jobs.result import Counts
from jobs.sweep.change import Change
from jobs.sweep.pace import Pace
from jobs.sweep.pages import Page, Pager, read_ahead

# Where at least this share of the integer keys match, the server finds the rows sooner than we can list them.
_DENSE = 1 / 8
_SPANS_BETWEEN_READS = 10  # then a page shows whether the matching rows are still dense
_WIDEST_SPAN = 4  # times the rows of a batch; that bounds its time if every key turns out to match


# It is called in a batch's transaction, with the keys that were written.
Remember = Callable[[sa.Connection, Sequence[Key]], None]


class Span(NamedTuple):
    """Whichever rows match among the integer keys in (after, last]. It is a batch whose keys nobody has read."""

    after: int
    last: int

    @property
    def counts(self) -> Counts:
        """It leaves no row out."""
        return Counts()


@dataclass(frozen=True, kw_only=True)
class Batch:
    keys: Sequence[Key]  # the rows to write
    examined: int = 0  # those, and the rows among them that were left out
    last: Key | None = None  # the last row examined, to which the cursor moves
    counts: Counts = field(default_factory=Counts)  # of the rows that were left out
    # Writes what the selection remembers, given the keys that were written. It is called in the transaction that
    # moves the cursor: with no keys, if the batch has to be put off.
    remember: Remember | None = None


Batches = Generator[Batch | Span | None, None, None]


class Selection(Protocol):
    def batches(self, after: Key | None, upto: Key, pace: Pace) -> Batches:
        """Batches in key order, of up to `pace.size` keys. Yield None after each read, so that a throttle can act."""

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """Make a batch of keys that were chosen before and put off. Leave out those that no longer match."""


class EveryRow:
    """Leaves nothing out, as a plain statement does."""

    def __init__(self, change: Change, remember: Remember | None = None) -> None:
        self._change, self.remember = change, remember
        self._pager = Pager(change.table, change.key, change.condition, change.ordered_index)

    def batches(self, after: Key | None, upto: Key, pace: Pace) -> Batches:
        keys: list[Key] = []

        def take() -> Batch:
            taken = keys[: pace.size]
            del keys[: len(taken)]
            return Batch(keys=taken, examined=len(taken), last=taken[-1], remember=self.remember)

        while True:
            density = None
            with closing(read_ahead(self._pages_until_dense(after, upto))) as pages:
                for page in pages:
                    keys += page.keys
                    density, after = self._density(page), page.keys[-1] if page.keys else after
                    if len(keys) < pace.size:  # less than a batch waits for the next page
                        yield None
                    while len(keys) >= pace.size:
                        yield take()
            while keys:
                yield take()
            if density is None or after is None:
                return
            for _ in range(_SPANS_BETWEEN_READS):
                if after < upto:
                    width = round(pace.rows_in_time * min(1 / density, _WIDEST_SPAN))
                    span = Span(after, min(after + width, upto))
                    after = span.last
                    yield span

    def _pages_until_dense(self, after: Key | None, upto: Key) -> Iterator[Page]:
        for page in self._pager.pages(after, upto):
            yield page
            if self._density(page):
                return

    def _density(self, page: Page) -> float | None:
        """The share of a full page's keys that match, if spans can be used there."""
        if self.remember or not (self._change.key.is_integer and self._change.can_skip_locking_read and page.is_full):
            return None
        density: float = len(page.keys) / (page.keys[-1] - page.keys[0] + 1)
        return density if density >= _DENSE else None

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        return Batch(keys=self._pager.read(keys, self._change.still_matches).keys, remember=self.remember)


class ListedRows:
    """Chooses only the rows whose keys it is given. A run with it cannot be resumed."""

    def __init__(self, pages: Iterator[Sequence[Key]], every_row: EveryRow) -> None:
        self._pages, self._every_row = pages, every_row

    def batches(self, after: Key | None, upto: Key, pace: Pace) -> Batches:
        for keys in self._pages:
            while keys:
                taken = keys[: pace.size]
                keys = keys[len(taken) :]
                yield Batch(keys=taken, examined=len(taken), last=taken[-1], remember=self._every_row.remember)
            yield None

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        return self._every_row.batch_again(keys)
