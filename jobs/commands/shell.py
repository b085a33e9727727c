"""One try at a crontab line: a shell in a session of its own, with its output sent to the log."""

import errno
import os
import pwd
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import active_count
from typing import NamedTuple

from config.envfile import PREFIX
from config.jobfiles.crontab import DEFAULT_PATH, Command
from config.secrets import masker
from config.settings import Settings
from config.times import format_duration
from jobs.commands.pipes import Pipes
from jobs.commands.processes import in_session
from jobs.result import Failure, Report

KILL_AFTER = 5.0  # seconds from SIGTERM to SIGKILL
_RAISE_LIMITS = "Raise the limits on open files and processes (`ulimit -n` and `-u`), or start fewer lines at once."
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Ending(NamedTuple):
    """Why a command must be ended, and how long it gets between SIGTERM and SIGKILL."""

    failure: Failure
    grace: float = KILL_AFTER


@dataclass(frozen=True)
class Shell:
    command: Command
    settings: Settings

    def run(self, must_end: Callable[[], Ending | None], *, lock: int | None) -> Report:
        """`must_end` is asked several times a second. The command inherits the descriptor `lock`."""
        env = environment(self.command, _our_environment())
        try:
            process = self._start(env, lock)
        except OSError as error:
            is_over_limit = error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
            remedy = _RAISE_LIMITS if is_over_limit else "Check SHELL and HOME in the crontab."
            return Report(failure=Failure("cannot_start", f"Line {self.command.line} did not start: {error}. {remedy}"))
        began, ending = time.monotonic(), None
        with process, selectors.PollSelector() as selector:  # unlike epoll, it needs no descriptor of its own
            pipes = Pipes(selector, process, self.command, masker(self.settings, env))
            # As with cron, the job lasts until its output is closed, also by whatever it left in the background.
            while (pipes.are_open or process.poll() is None) and not (ending := must_end() or self._time_out(began)):
                pipes.pump(_seconds_between_looks() if pipes.are_open else 0.02)
            if ending:
                _end_session(process, pipes, ending.grace)
        return Report(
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


def _end_session(process: subprocess.Popen[bytes], pipes: Pipes, grace: float) -> None:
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
