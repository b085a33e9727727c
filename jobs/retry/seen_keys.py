"""The keys of the URLs that a reset has found skipped. It need not look them up again to see if they are finished."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from jobs.db.key import Key
from jobs.state.bulk import LARGEST_ID

_MOST_KEYS = 1_000_000  # which take 8 MB


class SeenKeys:
    """It keeps only integer keys, up to `_MOST_KEYS`. A URL that is left out is looked up in the URL table."""

    def __init__(self) -> None:
        self._keys = array("q")

    def add(self, keys: Sequence[Key]) -> None:
        """`keys` are in order, and come after those added before."""
        if keys and isinstance(keys[-1], int) and keys[-1] <= LARGEST_ID:
            self._keys.extend(keys[: _MOST_KEYS - len(self._keys)])

    def between(self, first: int, last: int) -> set[int]:
        return set(self._keys[bisect_left(self._keys, first) : bisect_right(self._keys, last)])
