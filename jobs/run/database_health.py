"""Whether the database is all right. Every task of the daemon reports here, and this alone logs an outage."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from config.errors import RecrawlError
from jobs.errors import Bug, Contention, Denied, NoSuchTable, Unreachable

log = structlog.get_logger()

# While one of these tasks fails, no job can work. Any other task's failure is its job's own trouble.
READING, REGISTERING, PREPARING = _NEEDED_BY_ALL = ("read state", "record daemon", "prepare database")
SILENT_AFTER = 5  # seconds without a reply, after which the database counts as down
_LOG_AGAIN_AFTER = 300  # seconds


class DatabaseHealth:
    def __init__(self) -> None:
        self.is_prepared = threading.Event()  # The settings fit it, and our tables are there.
        self._errors: dict[str, RecrawlError] = {}  # by task
        self._failures: Counter[str] = Counter()  # in a row, by task
        self._logged_at: dict[str, float] = {}  # by the error's code, so that a new cause is told at once
        self._asking_since: float | None = None
        self._has_been_asked = False
        self._changing = threading.Lock()

    @property
    def is_up(self) -> bool | None:
        """Whether it answered the last read, even if with a refusal. None until it has been asked."""
        if self._is_silent:
            return False
        error = self.error_of(READING)
        has_answered = error is None or isinstance(error, Contention | Denied | NoSuchTable | Bug)
        return has_answered if self._has_been_asked else None

    @property
    def trouble(self) -> str | None:
        """Why no job can use it, and what to do about that."""
        if self._is_silent and not self.error_of(READING):
            return f"The database does not answer. {Unreachable.remedy}"
        return next((str(error) for error in map(self.error_of, _NEEDED_BY_ALL) if error), None)

    def error_of(self, task: str) -> RecrawlError | None:
        return self._errors.get(task)

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Put this around the daemon's regular read, so that a server which has gone silent is noticed."""
        self._asking_since = time.monotonic()
        try:
            yield
        finally:
            self._asking_since, self._has_been_asked = None, True

    def failed(self, task: str, error: RecrawlError) -> int:
        """Note a task's failure, and return how many it has had in a row."""
        with self._changing:
            self._errors[task] = error
            self._failures[task] += 1
            is_news = time.monotonic() - self._logged_at.get(error.code, float("-inf")) > _LOG_AGAIN_AFTER
            is_harmless = task == READING and isinstance(error, Contention)  # On SQLite, any long write does that.
            if is_news and not is_harmless:
                self._logged_at[error.code] = time.monotonic()
                details = {"error_code": error.code, "error": str(error), "action": "retrying", **error.traceback}
                log.error("database unavailable", **details)
            return self._failures[task]

    def worked(self, task: str) -> None:
        with self._changing:
            del self._failures[task]
            if self._errors.pop(task, None) and not self._errors and self._logged_at:
                self._logged_at.clear()
                log.info("database is back")

    @property
    def _is_silent(self) -> bool:
        since = self._asking_since
        return since is not None and time.monotonic() - since > SILENT_AFTER
