"""A crontab command's row in history. The command itself never waits for the database, nor fails with it."""

import threading

import structlog

from config.errors import RecrawlError
from jobs.result import RunResult
from jobs.state.history import record_command
from jobs.state.store import StateStore

log = structlog.get_logger()


class CommandHistory:
    def __init__(self, store: StateStore, limit: int) -> None:
        self._store, self._limit = store, limit
        # Thousands of commands may end together. One at a time, they leave the other connections to the jobs.
        self._writing = threading.Lock()

    def record(self, result: RunResult) -> None:
        if not self._store.is_enabled:
            return
        try:
            with self._writing:
                record_command(self._store.for_writing(), result, self._limit)
        except RecrawlError as error:
            log.warning("run not recorded", job=result.job, error=str(error))
