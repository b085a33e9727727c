"""Keeps a crontab line from running twice at once on this host."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from config.scratch import own_folder
from jobs.errors import Busy


@contextmanager
def running_here(crontab: Path | None, job: str, *, is_manual: bool) -> Iterator[int | None]:
    """Raises Busy if a run by hand and a daemon's would overlap, or if a process that was killed has left a copy.

    It gives a descriptor for the command to inherit. The lock on that outlasts us, for as long as the command does.
    """
    name = hashlib.sha256(os.fsencode(f"{os.path.realpath(crontab or '')} {job}")).hexdigest()[:32]
    with ExitStack() as stack:
        inherited = None
        try:
            if folder := own_folder():
                shared = stack.enter_context((folder / name).open("a"))
                fcntl.flock(shared, (fcntl.LOCK_EX if is_manual else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                (copies := folder / f"{name}.running").mkdir(exist_ok=True)
                _require_no_orphan(copies)
                ours = stack.enter_context((copies / str(os.getpid())).open("a"))
                fcntl.flock(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(Path(ours.name).unlink, missing_ok=True)
                inherited = ours.fileno()
        except BlockingIOError:
            raise Busy(f"Job {job} is already running on this host. Try again when it has finished.") from None
        except OSError:
            pass  # a full disk must not stop the clean-up script
        yield inherited


def _require_no_orphan(copies: Path) -> None:
    """Each file is named after the process that started a copy. Raises BlockingIOError if only the copy is left."""
    for path in copies.iterdir():
        if not _is_alive(int(path.name)):
            with suppress(FileNotFoundError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False
