"""Narrowing a batch that the server refuses down to the rows that are to blame."""

from collections.abc import Sequence

from jobs.db.key import Key
from jobs.errors import RowRefused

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
        """Then the fault is not in the rows, and trying each one would only load the server."""
        likely_to_fail = untried * self.failed / (self.failed + self.passed)
        return self.failed + likely_to_fail > written + untried - likely_to_fail
