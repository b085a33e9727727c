"""status."""

from collections.abc import Iterator

from rich.text import Text

from config.times import format_duration, utc_now
from config.wording import counted
from jobs.admin.status import JobStatus, Status, read_status
from jobs.queue.policy.decision import by_reason, held_text
from scheduler.cli.connecting import Connected, connect_as_the_daemon
from scheduler.cli.runs import outcomes_text, run_json, status_text
from scheduler.cli.session import Json, Session, error_json, stateful
from scheduler.cli.terminal import ERROR, FAINT, OK, WARNING, Block, Cell, Table, has_screen, joined, styled
from scheduler.cli.times import Times, relative


def status(session: Session, *, judge: bool) -> int:
    config = stateful(session.load()) if judge else session.load(needs_database=None)
    connected, now = connect_as_the_daemon(session, config), utc_now()
    found = read_status(connected.assembly, connected.jobs, now)
    session.show(_json(found), _text(found, connected, Times(session.zone, now)))
    for error in found.errors:
        session.report(error)
    if judge and not found.is_healthy:
        return 1
    return max((error.exit_status for error in found.errors), default=0)


def _json(found: Status) -> Json:
    reset = found.reset_with_outcomes
    return {
        "healthy": found.is_healthy,
        "daemons": [
            {"instance": each.instance, "version": each.version, "started_at": each.started_at, "seen_at": each.seen_at}
            for each in found.daemons
        ],
        "problems": [{"job": each.job, "kind": each.kind, "message": each.message} for each in found.problems],
        "urls": found.urls and found.urls.by_state,
        "urls_filtered_out": found.urls and found.urls.filtered_out,
        "held": found.held and by_reason(found.held.held),
        "outcomes": reset and {**vars(reset.outcomes), "released_at": reset.started_at},
        "cooldowns_active": found.cooldowns_active,
        "hosts_down": found.hosts_down,
        "jobs": {job.name: _job_json(job) for job in found.jobs},
        "error": error_json(found.errors[0]) if found.errors else None,
    }


def _job_json(job: JobStatus) -> Json:
    return {
        "schedule": job.schedule,
        "next_run_at": job.next_run_at,
        "last_run": job.last_run and run_json(job.last_run),
        "last_success_at": job.last_success_at,
        "overdue_seconds": round(job.overdue.total_seconds()),
        "running_on": job.running_on,
        "waiting_for": job.waiting_for,
        "paused": job.is_paused,
        "paused_until": job.paused_until,
    }


def _text(found: Status, connected: Connected, times: Times) -> Iterator[Block]:
    yield Table(None, [(styled(label, "bold"), fact) for label, fact in _facts(found, connected, times)])
    yield ""
    yield _jobs_on_a_screen(found, times) if has_screen() else _jobs_in_a_pipe(found, times)
    yield from times.footnote()
    if remarks := list(_remarks(found, times)):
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
        yield "Outcomes", f"{outcomes_text(reset.outcomes)} (released {relative(reset.started_at, times.now)})"
    hosts = {"cooling": found.cooldowns_active, "down": found.hosts_down}
    if known := [f"{count} {state}" for state, count in hosts.items() if count is not None]:
        yield "Hosts", ", ".join(known)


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


def _jobs_on_a_screen(found: Status, times: Times) -> Table:
    rows = [
        (
            joined("\n", job.name, styled(job.schedule, FAINT)),
            _state(job, found),
            times.cell(job.last_run.started_at if job.last_run else None),
            joined("\n", status_text(job.last_run.status), _rows(job)) if job.last_run else None,
            times.cell(job.next_run_at if _will_run(job, found) else None),
        )
        for job in found.jobs
    ]
    return Table(["JOB", "STATE", "LAST RUN", "RESULT", "NEXT RUN"], rows, wrapping=[0, 1])


def _jobs_in_a_pipe(found: Status, times: Times) -> Table:
    rows = [
        (
            job.name,
            job.schedule,
            _state(job, found),
            times.cell(job.last_run.started_at if job.last_run else None),
            job.last_run.status if job.last_run else None,
            job.last_run.counts.rows_affected if job.last_run and job.changes_rows else None,
            times.cell(job.next_run_at if _will_run(job, found) else None),
        )
        for job in found.jobs
    ]
    return Table(["JOB", "SCHEDULE", "STATE", "LAST RUN", "RESULT", "ROWS", "NEXT RUN"], rows)


def _rows(job: JobStatus) -> str | None:
    return counted(job.last_run.counts.rows_affected, "row") if job.last_run and job.changes_rows else None


def _will_run(job: JobStatus, found: Status) -> bool:
    """Whether the next scheduled time will get a run, as far as we know."""
    if job.is_paused and not (job.paused_until and job.next_run_at and job.paused_until <= job.next_run_at):
        return False
    return bool(found.daemons) or not found.knows_daemons


def _state(job: JobStatus, found: Status) -> Text:
    kinds = {problem.kind for problem in found.problems if problem.job == job.name}
    if job.running_on:
        return styled("running", OK)
    if job.is_paused:
        return styled("paused", WARNING)
    if job.waiting_for and not kinds:
        return styled(f"waiting for {job.waiting_for}")
    words = ["failing"] if "failing" in kinds else []
    if job.overdue.total_seconds() >= 1 and job.changes_rows:
        words.append(f"overdue by {format_duration(job.overdue)}")
    if words:
        return styled(", ".join(words), ERROR if kinds else WARNING)
    if job.schedule == "off":
        return styled("off")
    return styled("no daemon", WARNING) if found.knows_daemons and not found.daemons else styled("idle")


def _remarks(found: Status, times: Times) -> Iterator[Text]:
    for job in found.jobs:
        if job.running_on:
            yield styled(f"{job.name} is running on {job.running_on}.")
        if job.is_paused:
            end = times.in_sentence(job.paused_until) if job.paused_until else f"`recrawl resume {job.name}`"
            yield styled(f"{job.name} is paused until {end}.", WARNING)
    for problem in found.problems:
        opening = "The daemons are in conflict." if problem.kind == "conflict" else f"{problem.job} is {problem.kind}."
        yield joined(" ", styled(opening, ERROR), problem.message)
