"""The request to stop, which a signal makes."""

import threading
import time


class Stop(threading.Event):
    """Once it is set, work that can be resumed ends at its next commit. Other work has some time to finish."""

    def __init__(self, timeout: float = 0) -> None:
        super().__init__()
        self._timeout, self._deadline = timeout, float("inf")

    def set(self) -> None:
        """A second call ends the wait."""
        self._deadline = min(self._deadline, time.monotonic() + (0 if self.is_set() else self._timeout))
        super().set()

    @property
    def seconds_left(self) -> float:
        """It is negative once the time is up."""
        return self._deadline - time.monotonic()

    @property
    def time_is_up(self) -> bool:
        return self.seconds_left <= 0
