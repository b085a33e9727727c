"""status."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import click
from rich.text import Text

from config.times import format_duration, utc_now
from config.wording import counted
from jobs.admin.status import Status, read_status
from jobs.queue.policy.rules import by_reason, held_text
from jobs.run.job import Job
from jobs.state.job_states import UNTIL_RESUMED
from jobs.state.snapshot import JobState
from scheduler.cli.connecting import Connected, connect
from scheduler.cli.options import (
    examples,
    reporting,
    subcommand,
)
from scheduler.cli.runs import outcomes_text, run_json, state_text
from scheduler.cli.session import Json, Session, error_json, stateful
from scheduler.cli.terminal import ERROR, FAINT, OK, WARNING, Block, Cell, Table, has_screen, joined, styled
from scheduler.cli.times import Times, relative


@subcommand(epilog=examples("recrawl status", "recrawl status --check > /dev/null || echo unwell"))
@click.option("--check", "judge", is_flag=True, help="Exit 1 if no daemon is alive, or a job is failing or overdue.")
@reporting
def status(session: Session, judge: bool) -> int:
    """Show the daemons, the queue and each job."""
    config = stateful(session.load()) if judge else session.load(needs_database=None)
    connected, now = connect(session, config), utc_now()
    jobs = connected.jobs
    found = read_status(connected.assembly, jobs, now)
    session.show(_json(found, jobs, now), _text(found, jobs, connected, Times(session.zone, now)))
    for error in found.errors:
        session.report(error)
    if judge and not found.is_healthy:
        return 1
    return max((error.exit_status for error in found.errors), default=0)


def _json(found: Status, jobs: Sequence[Job], now: datetime) -> Json:
    reset = found.reset_with_outcomes
    return {
        "healthy": found.is_healthy,
        "daemons": [
            {"instance": each.instance, "version": each.version, "started_at": each.started_at, "seen_at": each.seen_at}
            for each in found.daemons
        ],
        "problems": [problem._asdict() for problem in found.problems],
        "urls": found.urls and found.urls.by_state,
        "urls_filtered_out": found.urls and found.urls.filtered_out,
        "held": found.held and by_reason(found.held.held),
        "outcomes": reset and {**vars(reset.outcomes), "released_at": reset.started_at},
        "cooldowns_active": found.cooldowns_active,
        "hosts_down": found.hosts_down,
        "paused_hosts": [
            {"host": str(host), "paused_until": None if end == UNTIL_RESUMED else end}
            for host, end in found.paused_hosts.items()
        ],
        "jobs": {job.name: _job_json(job, found, now) for job in jobs},
        "error": error_json(found.errors[0]) if found.errors else None,
    }


def _job_json(job: Job, found: Status, now: datetime) -> Json:
    health, last_run = found.health[job.name], found.last_runs.get(job.name)
    return {
        "schedule": job.schedule.text,
        "next_run_at": job.schedule.next_after(now),
        "last_run": last_run and run_json(last_run),
        "last_success_at": health.job.last_success_at,
        "overdue_seconds": round(health.overdue.total_seconds()),
        "running_on": _running_on(job, found),
        "waiting_for": health.waiting_for,
        "paused": health.job.is_paused(now),
        "paused_until": _end_of_pause(health.job, now),
    }


def _running_on(job: Job, found: Status) -> str | None:
    """A local command has no lease of its own, so only its run says where it is running."""
    last_run = found.last_runs.get(job.name)
    return found.health[job.name].job.running_on or (
        last_run.instance if last_run and last_run.state == "running" else None
    )


def _end_of_pause(job: JobState, now: datetime) -> datetime | None:
    return job.paused_until if job.is_paused(now) and job.paused_until != UNTIL_RESUMED else None


def _text(found: Status, jobs: Sequence[Job], connected: Connected, times: Times) -> Iterator[Block]:
    yield Table(None, [(styled(label, "bold"), fact) for label, fact in _facts(found, connected, times)])
    yield ""
    rows = [_job_row(job, found, times) for job in jobs]
    if has_screen():
        yield Table(["JOB", "STATE", "LAST RUN", "RESULT", "NEXT RUN"], rows, wrapping=[0, 1])
    else:
        yield Table(["JOB", "SCHEDULE", "STATE", "LAST RUN", "RESULT", "ROWS", "NEXT RUN"], rows)
    yield from times.footnote()
    if remarks := list(_remarks(found, jobs, times)):
        yield ""
        yield from remarks


def _facts(found: Status, connected: Connected, times: Times) -> Iterator[tuple[str, Cell]]:
    for daemon in found.daemons:
        about = f"{daemon.instance}, version {daemon.version}, started {relative(daemon.started_at, times.now)}"
        yield "Daemon", joined(" ", styled("alive:", OK), about)
    if not found.daemons:
        yield "Daemon", _no_daemon(found, connected)
    if found.urls:
        yield "URLs", str(found.urls)
    if found.held and (held := held_text(found.held.held)):
        yield "Held", f"{held} (at the last reset)"
    if reset := found.reset_with_outcomes:
        released = relative(reset.started_at, times.now)
        yield "Outcomes", f"{outcomes_text(reset.outcomes)} (released {released}, as the last reset saw them)"
    hosts = {
        "cooling": found.cooldowns_active,
        "with no row finished since a failure (at the last reset)": found.hosts_down,
    }
    if known := [f"{count:,} {state}" for state, count in hosts.items() if count is not None]:
        yield "Hosts", ", ".join(known)
    for host, end in found.paused_hosts.items():
        yield (
            "Paused",
            styled(f"{host}, until {'resumed' if end == UNTIL_RESUMED else times.in_sentence(end)}", WARNING),
        )


def _no_daemon(found: Status, connected: Connected) -> Text:
    settings = connected.config.settings
    if found.knows_daemons:
        queue = f" for `{settings.urls_table}`" if settings.has_queue_jobs else ""
        advice = f"No job will run until `recrawl serve` is started{queue}."
        return joined(" ", styled("none is alive.", ERROR), advice)
    if not settings.has_database:
        why = "A daemon says that it is alive in the database, and none is set."
    else:
        why = "With RECRAWL_STATE_ENABLED=false, a daemon has nowhere to say that it is alive."
    return joined(" ", styled("unknown.", WARNING), why)


def _job_row(job: Job, found: Status, times: Times) -> Sequence[Cell]:
    run, state = found.last_runs.get(job.name), _state(job, found, times.now)
    last, following = times.cell(run.started_at if run else None), times.cell(_next_run(job, found, times.now))
    rows = run.counts.rows_affected if run and not job.is_command else None
    if not has_screen():
        return job.name, job.schedule.text, state, last, run.state if run else None, rows, following
    result = joined("\n", state_text(run.state), None if rows is None else counted(rows, "row")) if run else None
    return joined("\n", job.name, styled(job.schedule.text, FAINT)), state, last, result, following


def _next_run(job: Job, found: Status, now: datetime) -> datetime | None:
    """The next scheduled time, if it will get a run as far as we know."""
    time = job.schedule.next_after(now)
    has_no_daemon = found.knows_daemons and not found.daemons
    return None if time is None or has_no_daemon or found.health[job.name].job.is_paused(time) else time


def _state(job: Job, found: Status, now: datetime) -> Text:
    health = found.health[job.name]
    if _running_on(job, found):
        return styled("running", OK)
    if health.job.is_paused(now):
        return styled("paused", WARNING)
    if health.trouble in ("failing", "overdue"):
        overdue = f"overdue by {format_duration(health.overdue)}" if health.overdue.total_seconds() >= 1 else None
        return styled(", ".join(filter(None, ["failing" if health.trouble == "failing" else None, overdue])), ERROR)
    if health.waiting_for:
        return styled(f"waiting for {health.waiting_for}")
    if job.schedule.text == "off":
        return styled("off")
    return styled("no daemon", WARNING) if found.knows_daemons and not found.daemons else styled("idle")


def _remarks(found: Status, jobs: Sequence[Job], times: Times) -> Iterator[Text]:
    for job in jobs:
        health = found.health[job.name]
        if instance := _running_on(job, found):
            yield styled(f"{job.name} is running on {instance}.")
        if health.job.is_paused(times.now):
            until = _end_of_pause(health.job, times.now)
            end = times.in_sentence(until) if until else f"`recrawl resume {job.name}`"
            yield styled(f"{job.name} is paused until {end}.", WARNING)
        elif health.why_waiting:
            yield styled(f"{job.name} has a run that is waiting. {health.why_waiting}")
    for problem in found.problems:
        opening = "The daemons are in conflict." if problem.kind == "conflict" else f"{problem.job} is {problem.kind}."
        yield joined(" ", styled(opening, ERROR), problem.message)
