"""Running a crontab line: a shell in a session of its own, with its output sent to the log, and one copy at a time."""

import codecs
import errno
import hashlib
import os
import pwd
import re
import selectors
import signal
import socket
import struct
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import active_count
from typing import NamedTuple

import structlog

from config.envfile import PREFIX
from config.jobfiles.crontab import DEFAULT_PATH, Command
from config.secrets import masker
from config.settings import Settings
from config.times import format_duration
from jobs.errors import Busy
from jobs.result import Failure, TryResult
from jobs.run.context import Output

KILL_AFTER = 5.0  # seconds from SIGTERM to SIGKILL
_RAISE_LIMITS = "Raise the limits on open files and processes (`ulimit -n` and `-u`), or start fewer lines at once."
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
log = structlog.get_logger()

LONGEST_LINE = 8192  # characters; a longer line is logged in pieces
_LONGEST_SECRET = 2000
_PEER = struct.Struct("3i")  # the process, user and group that SO_PEERCRED gives


class Ending(NamedTuple):
    """Why a command must be ended, and how long it gets between SIGTERM and SIGKILL."""

    failure: Failure
    grace: float = KILL_AFTER


@dataclass(frozen=True)
class Shell:
    command: Command
    settings: Settings

    def run(self, must_end: Callable[[], Ending | None], *, lock: int | None) -> TryResult:
        """`must_end` is asked several times a second. The command inherits the descriptor `lock`."""
        env = environment(self.command, _our_environment())
        try:
            process = self._start(env, lock)
        except OSError as error:
            is_over_limit = error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
            remedy = _RAISE_LIMITS if is_over_limit else "Check SHELL and HOME in the crontab."
            return TryResult(
                failure=Failure("cannot_start", f"Line {self.command.line} did not start: {error}. {remedy}")
            )
        began, ending = time.monotonic(), None
        with process, selectors.PollSelector() as selector:  # unlike epoll, it needs no descriptor of its own
            pipes = _Pipes(selector, process, self.command, masker(self.settings, env))
            # As with cron, the job lasts until its output is closed, also by whatever it left in the background.
            while (pipes.are_open or process.poll() is None) and not (ending := must_end() or self._time_out(began)):
                pipes.pump(_seconds_between_looks() if pipes.are_open else 0.02)
            if ending:
                _end_session(process, pipes, ending.grace)
        return TryResult(
            last_output=pipes.output.last_lines,
            is_mailed=self.command.is_mailed,
            failure=ending.failure if ending else self._exit(process.returncode),
        )

    def _start(self, env: dict[str, str], lock: int | None) -> subprocess.Popen[bytes]:
        has_a_home = "HOME" in self.command.variables or os.access(_as_written(env["HOME"]), os.X_OK)
        return subprocess.Popen(
            [_as_written(env["SHELL"]), b"-c", _as_written(self.command.script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd=_as_written(env["HOME"] if has_a_home else "/"),
            env={_as_written(name): _as_written(value) for name, value in env.items()},
            pass_fds=[] if lock is None else [lock],
            start_new_session=True,
        )

    def _time_out(self, began: float) -> Ending | None:
        own = self.command.options.timeout
        limit = own or self.settings.crontab_timeout
        if not limit or time.monotonic() - began < limit.total_seconds():
            return None
        remedy = f"Raise {'its `timeout`' if own else 'RECRAWL_CRONTAB_TIMEOUT'} if it needs longer."
        return Ending(Failure("timeout", f"It was ended after {format_duration(limit)}. {remedy}"))

    def _exit(self, status: int) -> Failure | None:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return Failure("exit_status", f"The command on line {self.command.line} {how}.") if status else None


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


def _as_written(text: str) -> bytes:
    """The file's own bytes, whatever our locale can spell."""
    return text.encode(errors="surrogateescape")


def _seconds_between_looks() -> float:
    """How long a command's thread sleeps. Thousands that all woke five times a second would fill a core."""
    return min(max(active_count() / 200, 0.2), 2)


def _our_environment() -> dict[str, str]:
    """The environment that we were started with. Without a locale, Python adds an LC_CTYPE that cron would not."""
    environ = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    with suppress(OSError):
        at_start = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
        environ |= {name: value for name, _, value in at_start if name == "LC_CTYPE"}
    return environ


class _Pipes:
    """Feeds the input and logs the output without blocking on either, in bounded memory."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        process: subprocess.Popen[bytes],
        command: Command,
        mask: Callable[[str], str],
    ) -> None:
        self._mask, self.output = mask, Output()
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
        *lines, rest = self._mask(self._unfinished[stream] + text).split("\n")
        while len(rest) > LONGEST_LINE + _LONGEST_SECRET:  # The rest of a secret may be still to come.
            lines.append(rest[:LONGEST_LINE])
            rest = rest[LONGEST_LINE:]
        self._unfinished[stream] = rest
        for line in lines:
            for start in range(0, len(line), LONGEST_LINE):
                self.output.add(piece := line[start : start + LONGEST_LINE].rstrip("\r"))
                self._unlogged.append((stream, piece))

    def _finish(self, stream: str) -> None:
        self._split(stream, self._decoders[stream].decode(b"", final=True) + "\n")
        del self._unfinished[stream]


def _end_session(process: subprocess.Popen[bytes], pipes: _Pipes, grace: float) -> None:
    """It returns once no process is left. `timeout` and its like make process groups of their own."""

    def send(number: int) -> bool:
        members = in_session(process.pid)
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return bool(members)

    send(signal.SIGTERM)
    deadline = time.monotonic() + grace
    while send(0 if time.monotonic() < deadline else signal.SIGKILL):
        look_again_at = time.monotonic() + 0.05
        while time.monotonic() < look_again_at:
            pipes.pump(0.05)
    pipes.pump(0)
    pipes.close()


def session_of(pid: int) -> int | None:
    """Find a process's session. None if there is no such process, or if it is a zombie."""
    try:
        state, _, _, session, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else int(session)


def in_session(session: int) -> list[int]:
    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if session_of(pid) == session]


@contextmanager
def running_here(crontab: Path | None, job: str, *, is_manual: bool) -> Iterator[int | None]:
    """Raises Busy if a run by hand and a daemon's would overlap, or if a process that was killed has left a copy.

    Each copy holds a listening socket in Linux's abstract namespace. Unlike a lock file, nobody can delete that.
    It gives a descriptor for the command to inherit, which outlasts us for as long as the command does.
    """
    with ExitStack() as stack:
        inherited = None
        with suppress(OSError):  # A lack of descriptors must not stop the clean-up script.
            line = f"{os.readlink('/proc/self/ns/pid')} {os.path.realpath(crontab or '')} {job}"
            prefix = f"recrawl-{hashlib.sha256(os.fsencode(line)).hexdigest()[:32]}"
            name = f"{prefix}-{uuid.uuid4().hex}-{'manual' if is_manual else 'daemon'}"
            ours = stack.enter_context(socket.socket(socket.AF_UNIX))
            ours.bind(f"\0{name}")
            ours.listen()
            stack.callback(ours.shutdown, socket.SHUT_RDWR)  # also for what the command has left in the background
            inherited = ours.fileno()
            listed = Path("/proc/net/unix").read_text(errors="replace")
            if any(_is_in_the_way(other, is_manual) for other in {*re.findall(rf"@({prefix}\S+)", listed)} - {name}):
                raise Busy(f"Job {job} is already running on this host. Try again when it has finished.")
        yield inherited


def _is_in_the_way(name: str, is_manual: bool) -> bool:
    """Two daemons may each run the line, as two hosts would."""
    with socket.socket(socket.AF_UNIX) as other:
        other.setblocking(False)
        try:
            other.connect(f"\0{name}")
        except ConnectionRefusedError:
            return False
        except BlockingIOError:  # So many have asked that its backlog is full.
            return True
        starter, user, _ = _PEER.unpack(other.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return user in (os.getuid(), 0) and (is_manual or name.endswith("manual") or session_of(starter) is None)
