"""check, config and schedule: what the settings say, and whether they fit."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from config.errors import RecrawlError, SettingsError, UsageError
from config.in_force import Setting
from config.loading import Config
from config.settings import Settings
from config.times import parse_instant, utc_now
from config.wording import counted
from jobs.admin.check import report
from jobs.admin.check.catalogue import list_values
from jobs.admin.check.guess import Guess
from jobs.admin.moving.shell import program_of
from jobs.assembly import Assembly
from jobs.catalog import all_jobs
from jobs.commands.job import CommandJob
from jobs.result import Finding
from jobs.run.job import Job
from scheduler.cli.connecting import connect
from scheduler.cli.options import (
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.session import Session, error_json
from scheduler.cli.terminal import FAINT, LEVEL_STYLES, Block, Table, Verbatim, has_screen, joined, styled
from scheduler.cli.times import Times, relative
from scheduler.notify.receivers import read_receivers
from scheduler.observe import logs


@subcommand(epilog=examples("recrawl check", "recrawl check --env-file /etc/recrawl/recrawl.env"))
@reporting
def check(session: Session) -> int:
    """Check the settings against the database.

    It writes nothing. If the settings do not fit the tables, it suggests some that probably would.
    """
    session.on_failure = lambda error: {"ok": False, "findings": [], "error": error_json(error)}
    loaded, now = session.load(needs_database=None, warn=False), utc_now()
    loaded = _as_a_command_has_it(session, loaded)
    if loaded.settings.log_level != "debug":  # What a run would log as a warning is among the findings.
        logs.configure("error", loaded.settings.log_format, session.zone)
    assembly = session.open(loaded)
    jobs = all_jobs(loaded, assembly)
    found = report.check(loaded, assembly, jobs, now)
    findings = [
        *found.findings,
        *_notification_findings(loaded.settings),
        *(_schedule_finding(job, jobs, Times(session.zone, now)) for job in jobs),
    ]
    worst = max((each.error for each in findings if each.error), key=lambda error: error.exit_status, default=None)
    data = {
        "ok": worst is None,
        "findings": [{"level": each.level, "topic": each.topic, "message": each.message} for each in findings],
        "suggested_settings": found.guess.variables if found.guess else {},
        "error": worst and error_json(worst),
    }
    session.show(data, _check_text(findings, found.guess))
    return worst.exit_status if worst else 0


def _as_a_command_has_it(session: Session, loaded: Config) -> Config:
    """Add the live daemon's variables. These three commands also work without a database."""
    with suppress(RecrawlError):
        return connect(session, loaded, warn=False).config
    return loaded


def _notification_findings(settings: Settings) -> Iterator[Finding]:
    try:
        if names := ", ".join(receiver.name for receiver in read_receivers(settings)):
            yield Finding("ok", "notify", f"Messages go to {names}. `recrawl notify` sends a test.")
    except SettingsError as error:
        yield Finding("error", "notify", str(error), error)


def _schedule_finding(job: Job, jobs: Sequence[Job], times: Times) -> Finding:
    text = f"{job.name}: {job.schedule.text}"
    if moment := job.schedule.next_after(times.now):
        text += f" ({job.schedule.zone}), next {times.in_sentence(moment)}"
    return Finding("ok", "schedule", "; ".join([text, *_details(job, jobs)]))


def _details(job: Job, jobs: Sequence[Job]) -> Iterator[str]:
    if isinstance(job, CommandJob):
        yield f"line {job.command.line} runs {program_of(job.command.script)}"
    yield from (f"{name}: {value}" for name, value in job.options.as_written().items())
    if followers := [other.name for other in jobs if other.schedule.after == job.name]:
        yield f"followed by {', '.join(followers)}"


def _check_text(findings: Sequence[Finding], guess: Guess | None) -> Iterator[Block]:
    yield Table(None, [(styled(each.level, LEVEL_STYLES[each.level]), each.topic, each.message) for each in findings])
    yield ""
    levels = [finding.level for finding in findings]
    trouble = [
        styled(counted(levels.count(level), level), LEVEL_STYLES[level])
        for level in ("error", "warning")
        if level in levels
    ]
    yield joined("", "Found ", joined(" and ", *trouble), ".") if trouble else "Found nothing wrong."
    if guess:
        yield from _guess_text(guess)


def _guess_text(guess: Guess) -> Iterator[Block]:
    holds = f"holds {list_values(guess.counts)}" if guess.counts else "is empty"
    yield ""
    yield f"`{guess.table}` looks like the URL table. Its column `{guess.status_column}` {holds}."
    yield "These settings would probably be right. Compare them with the crawler's code."
    yield ""
    yield from (Verbatim(f"{name}={shlex.quote(value)}") for name, value in guess.variables.items())
    yield from (Verbatim(f"# Set {name} too: no value suggests itself.") for name in guess.unknown)
    if guess.unplaced:
        yield ""
        yield (
            f"These statuses are not placed: {', '.join(f'`{label}`' for label in guess.unplaced)}. recrawl would "
            "leave them alone. Add each that is a passing failure to RECRAWL_URLS_STATUS_SKIPPED."
        )


@subcommand(epilog=examples("recrawl config", "recrawl config --env-file /etc/recrawl/recrawl.env --json"))
@reporting
def config(session: Session) -> None:
    """List each setting and where it came from.

    It includes what is taken from a live daemon. Secrets are masked, and it also works without a database.
    """
    settings = _as_a_command_has_it(session, session.load(needs_database=False)).in_force
    data = {"settings": [{"variable": each.variable, "value": each.text, "source": each.source} for each in settings]}
    session.show(data, _config_text(settings))


def _config_text(settings: Sequence[Setting]) -> Iterator[Block]:
    if not has_screen():
        yield Table(["VARIABLE", "VALUE", "SOURCE"], [(each.variable, each.text, each.source) for each in settings])
        return
    # Three columns would not fit, so the source goes under the value.
    if given := [each for each in settings if each.source != "default"]:
        rows = [
            (each.variable, joined("\n", styled(each.text), styled(f"from {each.source}", FAINT))) for each in given
        ]
        yield from (Table(["SET", "VALUE"], rows), "")
    yield Table(["DEFAULT", "VALUE"], [(each.variable, each.text) for each in settings if each.source == "default"])


@subcommand(epilog=examples("recrawl schedule", "recrawl schedule --from 2027-03-27 --count 3"))
@click.option("--from", "start", metavar="ISO", help="List the times after this one.  [default: now]")
@click.option("--count", type=click.IntRange(1, 10000), default=5, show_default=True, help="Times for each job.")
@reporting
def schedule(session: Session, start: str | None, count: int) -> None:
    """List the coming run times. It needs no database."""
    loaded, now = _as_a_command_has_it(session, session.load(needs_database=False)), utc_now()
    try:
        moment = parse_instant(start, session.zone) if start else now
    except ValueError as error:
        raise UsageError(f"--from: {error}") from None
    jobs = all_jobs(loaded, Assembly(loaded.settings))
    coming = {job.name: job.schedule.upcoming(moment, count) for job in jobs}

    def text() -> Iterator[Block]:
        for job in jobs:
            zone = "" if job.schedule.after else f" ({job.schedule.zone})"
            yield "; ".join([f"{job.name}: {job.schedule.text}{zone}", *_details(job, jobs)])
            for time in coming[job.name]:
                exact = f"  {time.astimezone(session.zone):%a} {session.time(time)}"
                yield joined("  ", exact, styled(relative(time, now), FAINT) if has_screen() else None)

    options = {job.name: job.options.as_written() for job in jobs}
    after = {job.name: job.schedule.after for job in jobs if job.schedule.after}
    session.show({"jobs": coming, "options": options, "after": after}, text())
