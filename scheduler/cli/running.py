"""run."""

import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import click

from config.errors import UsageError
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.catalog import BUILT_IN_NAMES, find_job
from jobs.command import CommandJob
from jobs.crawl.hosts import Host
from jobs.errors import Interrupted
from jobs.result import RunResult
from jobs.run.job import DatabaseJob
from jobs.run.listener import Listener, Listeners
from scheduler import logs, signals
from scheduler.cli.connecting import Connected, connect
from scheduler.cli.progress import progress_bar
from scheduler.cli.runs import run_json, run_text
from scheduler.cli.session import Session
from scheduler.cli.stdout import is_terminal
from scheduler.command_history import CommandHistory
from scheduler.logs import RunLog


class _Interruption:
    """The first signal ends the run after its batch. A second ends the process, and the database rolls back."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self.exit_status: int | None = None
        self.is_asking = False
        signals.listen(self._receive)

    def _receive(self, number: int) -> None:
        if self.exit_status or self.is_asking:
            logs.flush(within=1)
            os._exit(128 + number)
        self.exit_status = 128 + number
        self.stop.set()


def run(session: Session, name: str, *, dry_run: bool, host: Host | None, may_ask: bool) -> int:
    session.on_failure = lambda error: run_json(replace(RunResult.refused(name, error, utc_now()), dry_run=dry_run))
    config = session.load(needs_database=name in BUILT_IN_NAMES, own_signals=True)
    interruption = _Interruption()
    is_command = any(command.name == name for command in config.crontab.commands)
    if is_command or not config.settings.has_database:
        connected = Connected(config, session.open(config), drift=[])
    else:
        connected = connect(session, config, writes=not dry_run)
    parts, job = connected.parts, find_job(connected.jobs, name)
    if host:
        job.preflight_for_host()
    # A person reads the summary, so a log line would say the result twice.
    is_watched = is_terminal(sys.stderr) and not session.logs_json
    if isinstance(job, CommandJob):
        result = _run_command(parts, job, interruption.stop, dry_run=dry_run, is_watched=is_watched)
    else:
        assert isinstance(job, DatabaseJob)
        if connected.drift and may_ask and not dry_run and _can_ask(session):
            _ask_first(job, interruption)
        result = _run_in_database(parts, job, interruption.stop, dry_run=dry_run, host=host, is_watched=is_watched)
    session.show(run_json(result), run_text(job, result))
    if result.error is None:
        return 0
    if is_watched:
        session.remark("error", result.error.message)
    return interruption.exit_status or result.error.exit_status


def _can_ask(session: Session) -> bool:
    """A script that reads our output is never asked, even if it was started from a terminal."""
    return not session.as_json and all(map(is_terminal, (sys.stdin, sys.stdout, sys.stderr)))


def _ask_first(job: DatabaseJob, interruption: _Interruption) -> None:
    logs.flush()
    interruption.is_asking = True
    if interruption.stop.is_set() or not click.confirm(f"Run {job.name} with this shell's settings?", err=True):
        raise Interrupted(f"{job.name} was not run.")
    interruption.is_asking = False


def _run_in_database(
    parts: Assembly, job: DatabaseJob, stop: threading.Event, *, dry_run: bool, host: Host | None, is_watched: bool
) -> RunResult:
    job.preflight()
    if not dry_run:
        job.verify_grants()
        parts.store.for_writing()
    with ExitStack() as stack:
        listener: Listener = RunLog()
        if is_watched:
            listener = stack.enter_context(progress_bar(job.name, None if host else job.rows_to_do()))
        runner = parts.runner(Listeners(listener), stop)
        return (runner.dry_run if dry_run else runner.run_now)(job, only_host=host and str(host))


def _run_command(
    parts: Assembly, job: CommandJob, stop: threading.Event, *, dry_run: bool, is_watched: bool
) -> RunResult:
    if dry_run:
        raise UsageError(f"A command has no dry run. `recrawl schedule` shows when {job.name} runs.")
    result = job.run(stop=stop, listener=Listener() if is_watched else RunLog(), is_manual=True)
    if parts.settings.has_database:
        CommandHistory(parts.store, parts.settings.history_limit).record(result)
    return result
