"""A background thread that does one thing again and again."""

import threading
from collections.abc import Callable

import structlog

log = structlog.get_logger()

_AFTER_A_BUG = 30  # seconds


class Loop(threading.Thread):
    def __init__(self, name: str, step: Callable[[], float], stop: threading.Event) -> None:
        """`step` returns the seconds until it should be called again."""
        super().__init__(name=name, daemon=True)
        self._step, self._stopping, self._woken = step, stop, threading.Event()

    def wake(self) -> None:
        self._woken.set()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                pause = self._step()
            except Exception:
                log.exception("unexpected error", thread=self.name)
                pause = _AFTER_A_BUG
            if self._woken.wait(pause):
                self._woken.clear()
