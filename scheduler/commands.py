"""A crontab line as a job: no overlap with itself, and a row in history when the database allows."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import structlog

from config.errors import RecrawlError
from config.settings import Settings
from jobs.errors import Busy
from jobs.queue import Queue
from jobs.result import RunResult
from jobs.state.history import add_run

log = structlog.get_logger()


@contextmanager
def running_here(settings: Settings, job: str, *, manual: bool) -> Iterator[None]:
    """Keeps `recrawl run` and a daemon on this host apart. Daemons share the lock: each runs its own commands."""
    with ExitStack() as stack:
        if path := _lock_path(f"{os.path.realpath(settings.crontab or '')} {job}"):
            try:
                file = stack.enter_context(path.open("a"))
                fcntl.flock(file, (fcntl.LOCK_EX if manual else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(f"Job {job} is already running on this host. Try again when it has finished.") from None
            except OSError:
                pass  # a full disk must not stop the clean-up script
        yield


def _lock_path(name: str) -> Path | None:
    with suppress(OSError):  # a read-only container has no temporary folder
        folder = Path(tempfile.gettempdir(), f"recrawl-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
    return None


def record(queue: Queue, result: RunResult, *, migrate: bool = False) -> None:
    try:
        if migrate:
            queue.migrate()
        add_run(queue.state, result, queue.settings.history_limit)
    except RecrawlError as error:
        log.warning("run not recorded", job=result.job, error=str(error))
