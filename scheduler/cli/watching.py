"""A run that a person watches: the question before it, its progress bar, and Ctrl-C."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jobs.commands.shell import KILL_AFTER
from jobs.errors import Interrupted
from jobs.result import Throttled
from jobs.run.listener import Listener
from jobs.run.stop import Stop
from scheduler import signals
from scheduler.cli.session import Session
from scheduler.cli.terminal import WARNING, console_for
from scheduler.observe import logs

MOST_ROWS_UNASKED = 1000  # that a command changes outside the rules


@contextmanager
def progress_bar(job: str, total: int | None) -> Iterator[Listener]:
    """Show a bar. With no `total`, it only shows that the run is alive, beside the count."""
    console = console_for(sys.stderr)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[waiting]}", style=WARNING, markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar = _Bar(progress, job, total)
    with progress, logs.redirected(lambda line: console.out(line.rstrip("\n"))):
        console.show_cursor()  # A process that is killed cannot bring a hidden cursor back.
        yield bar


class _Bar(Listener):
    def __init__(self, progress: Progress, job: str, total: int | None) -> None:
        self._progress, self._task = progress, progress.add_task(job, total=total, waiting="")

    def advanced(self, job: str, rows: int) -> None:
        self._progress.advance(self._task, rows)

    def throttled(self, job: str, reason: Throttled | None) -> None:
        self._progress.update(self._task, waiting=f"throttled: {reason}" if reason else "")


class Interruption:
    """The first signal ends the run after its batch, or after RECRAWL_STOP_TIMEOUT.

    A second ends that wait, and then the process. The database rolls back what is unfinished.
    """

    def __init__(self, timeout: float, *, is_command: bool = False) -> None:
        self.stop = Stop(timeout)
        self.exit_status: int | None = None
        self._is_asking = False
        self._seconds_to_end = KILL_AFTER + 1 if is_command else 1
        signals.listen(self._receive)

    def confirm(self, session: Session, question: str, *, otherwise: str) -> None:
        """Ask as `Session.confirm` does. A signal meanwhile ends the process at once."""
        self._is_asking = True
        if self.stop.is_set():
            raise Interrupted(otherwise)
        session.confirm(question, otherwise=otherwise)
        self._is_asking = False

    def _receive(self, number: int) -> None:
        is_second, self.exit_status = self.exit_status is not None, 128 + number
        self.stop.set()
        if is_second or self._is_asking:
            time.sleep(0 if self._is_asking else self._seconds_to_end)
            logs.flush(within=1)
            os._exit(128 + number)
