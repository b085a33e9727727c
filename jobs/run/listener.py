"""How logs, metrics, the progress bar and the daemon hear of runs."""

from collections.abc import Callable

import structlog

from jobs.result import Counts, Run, Throttled

log = structlog.get_logger()


class Listener:
    """Its methods are called from the jobs' own threads, so they must return at once."""

    def started(self, job: str) -> None:
        pass

    def advanced(self, job: str, rows: int) -> None:
        """`rows` more rows have been changed or passed over."""

    def throttled(self, job: str, reason: Throttled | None) -> None:
        """The run is waiting for `reason`. None means that it is working again."""

    def skipped(self, job: str) -> None:
        """A crontab command was due, and was not started because it is still running."""

    def finished(self, run: Run, added: Counts) -> None:
        """A resumed run reports its totals; `added` is this try's part of them."""


class Listeners(Listener):
    """Tells each of several listeners. A bug in one reaches neither the others nor the job."""

    def __init__(self, *listeners: Listener) -> None:
        self._listeners = listeners

    def started(self, job: str) -> None:
        self._tell(lambda listener: listener.started(job))

    def advanced(self, job: str, rows: int) -> None:
        self._tell(lambda listener: listener.advanced(job, rows))

    def throttled(self, job: str, reason: Throttled | None) -> None:
        self._tell(lambda listener: listener.throttled(job, reason))

    def skipped(self, job: str) -> None:
        self._tell(lambda listener: listener.skipped(job))

    def finished(self, run: Run, added: Counts) -> None:
        self._tell(lambda listener: listener.finished(run, added))

    def _tell(self, event: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            try:
                event(listener)
            except Exception:
                log.exception("unexpected error", listener=type(listener).__name__)
