"""History's rows for commands without a lease. Such a command never waits for the database, nor fails with it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from config.errors import RecrawlError
from jobs.result import Counts, RunResult
from jobs.run.listener import Listener
from jobs.state.history import RENEW_EVERY, record_command, record_command_start, renew_commands
from jobs.state.store import StateStore
from jobs.state.tables import State

log = structlog.get_logger()


class CommandHistory:
    def __init__(self, store: StateStore, limit: int) -> None:
        self._store, self._limit = store, limit
        self._running: dict[str, int] = {}  # the id of each job's row
        # Thousands of commands may end together. One at a time, they leave the other connections to the jobs.
        self._writing = threading.Lock()

    @property
    def has_running_commands(self) -> bool:
        return bool(self._running)

    def record(self, result: RunResult) -> None:
        """For a run's start, and again for its end. The start may be left out."""

        def write(state: State) -> None:
            if result.status == "running":
                self._running[result.job] = record_command_start(state, result)
            else:
                record_command(state, self._running.pop(result.job, None), result, self._limit)

        if error := self._write(write):
            (log.debug if result.status == "running" else log.warning)("run not recorded", job=result.job, error=error)

    def renew(self) -> None:
        """Say that the commands are still running. Otherwise they soon count as having lost their process."""
        if self._running and (error := self._write(lambda state: renew_commands(state, list(self._running.values())))):
            log.debug("runs not renewed", error=error)

    def _write(self, write: Callable[[State], None]) -> str | None:
        try:
            with self._writing:
                if self._store.is_enabled:
                    write(self._store.for_writing())
        except RecrawlError as error:
            return str(error)
        return None


@contextmanager
def recording(history: CommandHistory) -> Iterator[Listener]:
    """For one run by hand. Its start is written in the background, and its end when the block is left."""
    ended, results, threads = threading.Event(), list[RunResult](), list[threading.Thread]()

    def keep(start: RunResult) -> None:
        history.record(start)
        while not ended.wait(RENEW_EVERY):
            history.renew()

    class Recorder(Listener):
        def command_started(self, result: RunResult) -> None:
            threads.append(threading.Thread(target=keep, args=(result,), daemon=True))
            threads[0].start()

        def finished(self, result: RunResult, added: Counts) -> None:
            results.append(result)

    yield Recorder()
    ended.set()
    for thread, result in zip(threads, results, strict=True):
        thread.join()
        history.record(result)
