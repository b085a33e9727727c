"""A crontab line as a job: a shell in a process group of its own, with its output sent to the log.

As under cron, it runs on every host that has the line, needs no database, and is neither retried nor caught up.
"""

import codecs
import errno
import fcntl
import hashlib
import os
import pwd
import selectors
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from threading import Event, active_count

import structlog

from config.envfile import PREFIX
from config.jobfiles.crontab import DEFAULT_PATH, Command
from config.times import format_duration, utc_now
from jobs.errors import Busy
from jobs.result import Counts, Failure, Report, RunResult
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.state.leases import instance_name

log = structlog.get_logger()

KILL_AFTER = 5.0  # seconds from SIGTERM to SIGKILL
LONGEST_LINE = 8192  # characters; a longer line is logged in pieces
_LAST_LINES = 20  # of output, kept for a notification
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_RAISE_LIMITS = "Raise the limits on open files and processes, or start fewer lines at the same time."
_STOPPED = Failure("interrupted", "It was ended because recrawl was told to stop. It runs again at its next time.")


@contextmanager
def running_here(lock_name: str, job: str, *, is_manual: bool) -> Iterator[None]:
    """Keeps `recrawl run NAME` and a daemon on this host from running one line at once. Daemons share the lock."""
    with ExitStack() as stack:
        if path := _lock_path(lock_name):
            try:
                file = stack.enter_context(path.open("a"))
                fcntl.flock(file, (fcntl.LOCK_EX if is_manual else fcntl.LOCK_SH) | fcntl.LOCK_NB)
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


class CommandJob(Job):
    def __init__(self, command: Command, crontab: Path | None, timeout: timedelta | None) -> None:
        self.name, self.schedule, self.at_start = command.name, command.schedule, command.at_start
        self._command, self._crontab, self._timeout = command, crontab, timeout

    def run(
        self, *, stop: Event, listener: Listener, is_manual: bool, scheduled_at: datetime | None = None
    ) -> RunResult:
        """Raises Busy if a manual run and a daemon's would overlap."""
        with running_here(f"{os.path.realpath(self._crontab or '')} {self.name}", self.name, is_manual=is_manual):
            listener.started(self.name)
            started_at, began, last_lines = utc_now(), time.monotonic(), deque[str](maxlen=_LAST_LINES)
            error = _execute(self._command, self._timeout, stop, last_lines)
            result = RunResult(
                job=self.name,
                status="success" if error is None else "interrupted" if error is _STOPPED else "failure",
                scheduled_at=scheduled_at,
                started_at=started_at,
                finished_at=utc_now(),
                duration_seconds=time.monotonic() - began,
                instance=instance_name(),
                report=Report(last_output=tuple(last_lines)),
                error=error,
            )
            listener.finished(result, Counts())
        return result


def environment(command: Command, inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {"PATH": DEFAULT_PATH, "HOME": "/", "LOGNAME": str(os.getuid())}
    with suppress(KeyError):  # a container may run under a number that has no account
        account = pwd.getpwuid(os.getuid())
        defaults |= {"HOME": account.pw_dir, "LOGNAME": account.pw_name}
    passed_on = {
        name: value
        for name, value in inherited.items()
        if not name.upper().startswith(PREFIX) and name not in _SYSTEMD_VARIABLES
    }
    # The line was written for cron's shell, whatever shell started us.
    return defaults | passed_on | {"SHELL": "/bin/sh"} | command.variables


def _execute(command: Command, timeout: timedelta | None, stop: Event, last_lines: deque[str]) -> Failure | None:
    env = environment(command, os.environ)
    home = env["HOME"] if "HOME" in command.variables or os.access(env["HOME"], os.X_OK) else "/"
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            [env["SHELL"], "-c", command.script],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            bufsize=0,
            cwd=home,
            env=env,
            start_new_session=True,
        )
    except (OSError, UnicodeError) as error:
        is_over_limit = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
        remedy = _RAISE_LIMITS if is_over_limit else "Check SHELL and HOME in the crontab."
        return Failure("cannot_start", f"Line {command.line} did not start: {error}. {remedy}")

    deadline = time.monotonic() + timeout.total_seconds() if timeout else float("inf")
    with process, selectors.PollSelector() as selector:  # unlike epoll, it needs no descriptor of its own
        pipes = _Pipes(selector, process, command, last_lines)
        # As with cron, the job lasts until its output is closed, also by whatever it left in the background.
        while (pipes.are_open or process.poll() is None) and not stop.is_set() and time.monotonic() < deadline:
            pipes.pump(_seconds_between_looks() if pipes.are_open else 0.02)
        if pipes.are_open or process.poll() is None:
            _end_group(process, pipes)
            if timeout and time.monotonic() >= deadline:
                limit = format_duration(timeout)
                return Failure(
                    "timeout", f"It was ended after {limit}. Raise RECRAWL_CRONTAB_TIMEOUT if it needs longer."
                )
            return _STOPPED
    if status := process.returncode:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return Failure("exit_status", f"The command on line {command.line} {how}. Its output says why.")
    return None


def _seconds_between_looks() -> float:
    """Each running command has a thread. Thousands that all looked for a stop five times a second would fill a core."""
    return min(max(active_count() / 200, 0.2), 2)


def _end_group(process: subprocess.Popen[bytes], pipes: "_Pipes") -> None:
    def send(number: int) -> bool:
        process.poll()  # our own zombie would count as a member
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
            return True
        return False

    send(signal.SIGTERM)
    deadline = time.monotonic() + KILL_AFTER
    while send(0) and time.monotonic() < deadline:
        pipes.pump(0.05)
    send(signal.SIGKILL)
    pipes.pump(0)
    pipes.close()


class _Pipes:
    """Feeds the input and logs the output without blocking on either, in bounded memory."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        process: subprocess.Popen[bytes],
        command: Command,
        last_lines: deque[str],
    ) -> None:
        self._last_lines = last_lines
        self._unlogged: deque[tuple[str, str]] = deque()  # streams and lines, from one read at most
        assert process.stdin and process.stdout and process.stderr
        self._selector, self._job, self._stdin = selector, command.name, process.stdin
        self._input = command.stdin.encode(errors="surrogateescape")
        self._unfinished = {"stdout": "", "stderr": ""}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._unfinished}
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ, "stdout")
        selector.register(process.stderr, selectors.EVENT_READ, "stderr")

    @property
    def are_open(self) -> bool:
        return bool(self._unfinished or self._unlogged)

    def pump(self, timeout: float) -> None:
        """It returns after about `timeout` even if the log is slow, so that a stop or a time-out is not missed."""
        deadline = time.monotonic() + timeout
        if not self._unlogged:
            self._read(timeout)
        self._log_until(deadline)

    def _read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._feed()
            elif data := os.read(key.fd, 65536):
                self._split(key.data, self._decoders[key.data].decode(data))
            else:
                self._selector.unregister(key.fileobj)
                self._finish(key.data)

    def close(self) -> None:
        for stream in list(self._unfinished):
            self._finish(stream)
        self._log_until(float("inf"))

    def _log_until(self, deadline: float) -> None:
        while self._unlogged:
            stream, line = self._unlogged.popleft()
            log.info("output", job=self._job, stream=stream, line=line)
            if time.monotonic() > deadline:
                return

    def _feed(self) -> None:
        try:
            self._input = self._input[self._stdin.write(self._input) or 0 :]
        except BrokenPipeError:
            self._input = b""
        if not self._input:
            self._selector.unregister(self._stdin)
            self._stdin.close()

    def _split(self, stream: str, text: str) -> None:
        *lines, rest = (self._unfinished[stream] + text).split("\n")
        while len(rest) > LONGEST_LINE:
            lines.append(rest[:LONGEST_LINE])
            rest = rest[LONGEST_LINE:]
        self._unfinished[stream] = rest
        for line in lines:
            for start in range(0, len(line), LONGEST_LINE):
                self._last_lines.append(piece := line[start : start + LONGEST_LINE].rstrip("\r"))
                self._unlogged.append((stream, piece))

    def _finish(self, stream: str) -> None:
        self._split(stream, self._decoders[stream].decode(b"", final=True) + "\n")
        del self._unfinished[stream]
