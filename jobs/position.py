"""How far a run has got. It is stored with each commit, so that another process can go on from there."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Cursor:
    """The rows in (after, upto] are still to do. `upto` is fixed at the start, so every run comes to an end."""

    key_names: tuple[str, ...]
    after: Any  # a key, or None, as is the next
    upto: Any

    @property
    def is_finished(self) -> bool:
        return bool(self.after == self.upto)


@dataclass(frozen=True)
class Position:
    step: int = 0  # how many statements are done
    cursor: Cursor | None = None  # within the next one, if that runs in batches and has begun


START = Position()
