"""run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import click

from config.errors import SettingsError, UsageError
from config.times import utc_now
from config.wording import counted
from jobs.assembly import Assembly
from jobs.catalog import BUILT_IN_NAMES, find_job
from jobs.commands.job import CommandJob
from jobs.commands.recorder import LocalRecorder
from jobs.queue.cooldown_expiry import CooldownJob
from jobs.queue.reset import ResetJob
from jobs.queue.tables.hosts import Host
from jobs.result import Counts, Failure, Run
from jobs.run.database_health import DatabaseHealth
from jobs.run.job import Job
from jobs.run.listener import Listener, Listeners
from jobs.run.stop import Stop
from scheduler.cli.connecting import TO_JUDGE_URLS, TO_RELEASE_URLS, Connected, connect
from scheduler.cli.options import (
    examples,
    host_option,
    reporting,
    subcommand,
)
from scheduler.cli.runs import run_json, run_text
from scheduler.cli.session import Session
from scheduler.cli.watching import MOST_ROWS_UNASKED, Interruption, progress_bar
from scheduler.observe.logs import RunLog


@subcommand(
    epilog=examples(
        "recrawl run reset --dry-run",
        "recrawl run reset",
        "recrawl run reset --force --host example.com",
    )
)
@click.argument("name", metavar="JOB")
@click.option("--dry-run", is_flag=True, help="Count what would change, and write nothing.")
@host_option(help="Reset this host's URLs only. It may be repeated.")
@click.option("--force", is_flag=True, help="Reset URLs that wait for their backoff or their slot too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@reporting
def run(session: Session, name: str, dry_run: bool, hosts: Sequence[Host], force: bool, yes: bool) -> int:
    """Run one job now.

    JOB is reset, cooldown, or the name of an SQL job or a crontab job.
    """
    session.on_failure = lambda error: run_json(
        replace(Run.refused(name, Failure.of(error), utc_now()), dry_run=dry_run)
    )
    if force and name != ResetJob.name:
        raise UsageError("--force is only for the reset: `recrawl run reset --force`.")
    session.logs_info = session.logs_info or name not in BUILT_IN_NAMES  # What a command prints is logged.
    config = session.load(needs_database=name in BUILT_IN_NAMES, own_signals=True)
    is_command = any(command.name == name for command in config.crontab.commands)
    interruption = Interruption(config.settings.stop_timeout.total_seconds(), is_command=is_command)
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
    if force:
        job = ResetJob(connected.queue, is_forced=True)
    if hosts:
        job.preflight_for_host()
    # A person reads the summary, so a log line would say the result twice.
    is_watched = session.is_watched
    if job.is_local and isinstance(job, CommandJob):
        run = _run_command(assembly, job, interruption.stop, is_watched=is_watched)
    else:
        if session.can_ask and not yes and not dry_run:
            _ask_first(session, connected, job, interruption, hosts=hosts, is_forced=force)
        run = _run_in_database(assembly, job, interruption.stop, dry_run=dry_run, hosts=hosts, is_watched=is_watched)
    session.show(run_json(run), run_text(job, run))
    if run.error is None:
        return 0
    if is_watched:
        session.remark("error", run.error.message)
    return interruption.exit_status or run.error.exit_status


def _ask_first(
    session: Session,
    connected: Connected,
    job: Job,
    interruption: Interruption,
    *,
    hosts: Sequence[Host],
    is_forced: bool,
) -> None:
    not_run = f"{job.name} was not run."
    if connected.drift:
        interruption.confirm(session, f"Run {job.name} with this shell's settings?", otherwise=not_run)
    if is_forced:
        dry = _run_in_database(connected.assembly, job, interruption.stop, dry_run=True, hosts=hosts, is_watched=True)
        if (rows := dry.counts.rows_affected) > MOST_ROWS_UNASKED:
            interruption.confirm(session, f"Release {counted(rows, 'URL')} at once?", otherwise=not_run)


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
