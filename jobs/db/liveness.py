"""Notices a thread that has stopped making progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Watch:
    """One thread's piece of work, and the time by which it must next show progress."""

    name: str
    deadline: float

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() > self.deadline


class Liveness:
    def __init__(self, allowance: float) -> None:
        """A thread is stuck after `allowance` seconds without progress, on top of any wait that it has announced."""
        self._allowance = allowance
        self._watches: dict[int, Watch] = {}

    @contextmanager
    def watching(self, name: str) -> Iterator[None]:
        """Watch the calling thread until the block ends."""
        self._watches[threading.get_ident()] = Watch(name, time.monotonic() + self._allowance)
        try:
            yield
        finally:
            del self._watches[threading.get_ident()]

    def current(self) -> Watch | None:
        return self._watches.get(threading.get_ident())

    def progress(self, *, next_wait: float = 0) -> None:
        """The calling thread has got further, and may now wait for up to `next_wait` seconds."""
        if watch := self.current():
            watch.deadline = time.monotonic() + self._allowance + next_wait

    def stuck(self) -> list[str]:
        return sorted(watch.name for watch in list(self._watches.values()) if watch.is_stuck)
