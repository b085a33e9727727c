"""The progress bar of `recrawl run`. Log lines are printed above it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jobs.result import Throttled
from jobs.run.listener import Listener
from scheduler import logs
from scheduler.cli.terminal import WARNING, console_for


@contextmanager
def progress_bar(job: str, total: int | None) -> Iterator[Listener]:
    """With no `total`, the bar only shows that the run is alive, beside the count."""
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
