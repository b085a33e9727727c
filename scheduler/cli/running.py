"""run."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from config.errors import SettingsError, UsageError
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.catalog import BUILT_IN_NAMES, find_job
from jobs.commands.job import CommandJob
from jobs.commands.recorder import LocalRecorder
from jobs.commands.shell import KILL_AFTER
from jobs.errors import Interrupted
from jobs.queue.cooldown_expiry import CooldownJob
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.result import Counts, Failure, Run, Throttled
from jobs.run.database_health import DatabaseHealth
from jobs.run.job import Job
from jobs.run.listener import Listener, Listeners
from jobs.run.stop import Stop
from scheduler import signals
from scheduler.cli.connecting import TO_JUDGE_URLS, TO_RELEASE_URLS, Connected, connect
from scheduler.cli.options import (
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.runs import run_json, run_text
from scheduler.cli.session import Session
from scheduler.cli.stdout import is_terminal
from scheduler.cli.terminal import WARNING, console_for
from scheduler.observe import logs
from scheduler.observe.logs import RunLog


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


class _Interruption:
    """The first signal ends the run after its batch, or after RECRAWL_STOP_TIMEOUT.

    A second ends that wait, and then the process. The database rolls back what is unfinished.
    """

    def __init__(self, timeout: float, *, is_command: bool) -> None:
        self.stop = Stop(timeout)
        self.exit_status: int | None = None
        self.is_asking = False
        self._seconds_to_end = KILL_AFTER + 1 if is_command else 1
        signals.listen(self._receive)

    def _receive(self, number: int) -> None:
        is_second, self.exit_status = self.exit_status is not None, 128 + number
        self.stop.set()
        if is_second or self.is_asking:
            time.sleep(0 if self.is_asking else self._seconds_to_end)
            logs.flush(within=1)
            os._exit(128 + number)


@subcommand(epilog=examples("recrawl run reset --dry-run", "recrawl run reset", "recrawl run reset --host example.com"))
@click.argument("name", metavar="JOB")
@click.option("--dry-run", is_flag=True, help="Count what would change, and write nothing.")
@host_option(help="Reset this host's URLs only. It may be repeated.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even if a daemon has other settings.")
@reporting
def run(session: Session, name: str, dry_run: bool, hosts: Sequence[Host], yes: bool) -> int:
    """Run one job now.

    JOB is reset, cooldown, or the name of an SQL job or a crontab job.
    """
    session.on_failure = lambda error: run_json(
        replace(Run.refused(name, Failure.of(error), utc_now()), dry_run=dry_run)
    )
    config = session.load(needs_database=name in BUILT_IN_NAMES, own_signals=True)
    is_command = any(command.name == name for command in config.crontab.commands)
    interruption = _Interruption(config.settings.stop_timeout.total_seconds(), is_command=is_command)
    if is_command and dry_run:
        raise UsageError(f"A command has no dry run. `recrawl schedule` shows when {name} runs.")
    if is_command or not config.settings.has_database:
        connected = Connected(config, session.open(config), drift=[])
    else:
        needs = TO_RELEASE_URLS if name in (ResetJob.name, CooldownJob.name) else TO_JUDGE_URLS
        connected = connect(session, config, writes=not dry_run, needs=needs)
    assembly, job = connected.assembly, find_job(connected.jobs, name)
    if job.is_command and not is_command:
        raise SettingsError(
            f"RECRAWL_CRONTAB: only the daemon has it, and recrawl's tables may not choose which command is started. "
            f"To run {name}, set it here too, for example with --env-file."
        )
    if hosts:
        job.preflight_for_host()
    # A person reads the summary, so a log line would say the result twice.
    is_watched = is_terminal(sys.stderr) and not session.logs_json
    if job.is_local and isinstance(job, CommandJob):
        run = _run_command(assembly, job, interruption.stop, is_watched=is_watched)
    else:
        if connected.drift and not yes and not dry_run and session.can_ask:
            _ask_first(job, interruption)
        run = _run_in_database(assembly, job, interruption.stop, dry_run=dry_run, hosts=hosts, is_watched=is_watched)
    session.show(run_json(run), run_text(job, run))
    if run.error is None:
        return 0
    if is_watched:
        session.remark("error", run.error.message)
    return interruption.exit_status or run.error.exit_status


def _ask_first(job: Job, interruption: _Interruption) -> None:
    logs.flush()
    interruption.is_asking = True
    if interruption.stop.is_set() or not click.confirm(f"Run {job.name} with this shell's settings?", err=True):
        raise Interrupted(f"{job.name} was not run.")
    interruption.is_asking = False


def _run_in_database(
    assembly: Assembly, job: Job, stop: Stop, *, dry_run: bool, hosts: Sequence[Host], is_watched: bool
) -> Run:
    job.preflight()
    if not dry_run:
        job.verify_grants()
        assembly.store.for_writing()
    with ExitStack() as stack:
        listener: Listener = RunLog()
        if is_watched and job.is_command:
            listener = Listener()
        elif is_watched:
            listener = stack.enter_context(progress_bar(job.name, None if hosts else job.rows_to_do()))
        runner = assembly.runner(Listeners(listener), stop)
        return (runner.dry_run if dry_run else runner.run_now)(job, only_host=" ".join(map(str, hosts)) or None)


def _run_command(assembly: Assembly, job: CommandJob, stop: Stop, *, is_watched: bool) -> Run:
    health = DatabaseHealth()
    if assembly.settings.has_database:
        health.is_prepared.set()
    recorder = LocalRecorder(assembly.store, assembly.settings.history_limit, health, lambda: None)
    recorder.start()
    try:
        run = job.run_locally(stop, recorder.add_start, is_manual=True)
        recorder.add(run, is_trouble=run.state == "failure")
    finally:
        recorder.close()
    if not is_watched:
        RunLog().finished(run, Counts())
    return run
