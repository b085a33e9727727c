"""pause, resume and migrate."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from config.times import utc_now
from jobs.admin.setup import create_tables, setup_sql
from jobs.catalog import find_job
from jobs.errors import DatabaseError, LoginRefused, Unreachable
from jobs.run.announce import set_pause
from jobs.state.job_states import UNTIL_RESUMED
from jobs.state.migrate import REVISIONS
from scheduler.cli.connecting import Connected, connect_as_the_daemon, warn_of_drift
from scheduler.cli.session import Session, stateful
from scheduler.cli.terminal import Verbatim
from scheduler.cli.times import Times


def pause(session: Session, job: str, duration: timedelta | None) -> None:
    now = utc_now()
    until = now + duration if duration else None
    connected = _set_pause(session, job, until or UNTIL_RESUMED)
    end = Times(session.zone, now).in_sentence(until) if until else f"`recrawl resume {job}`"
    session.show(
        {"job": job, "paused": True, "paused_until": until},
        [f"{job} is paused until {end}.", *_consequences(connected, job)],
    )


def resume(session: Session, job: str) -> None:
    _set_pause(session, job, None)
    session.show({"job": job, "paused": False, "paused_until": None}, [f"{job} is not paused."])


def _set_pause(session: Session, job: str, until: datetime | None) -> Connected:
    connected = connect_as_the_daemon(session, stateful(session.load()))
    find_job(connected.jobs, job)
    set_pause(connected.assembly.store.for_writing(), job, until)
    return connected


def _consequences(connected: Connected, name: str) -> Iterator[str]:
    """What becomes of the other jobs on its tables while a job that changes rows is paused."""
    with suppress(DatabaseError):  # The pause is stored, whether or not this can be looked up.
        footprints = {
            job.name: job.footprint() for job in connected.jobs if job.name == name or not job.schedule.is_off
        }
        paused = footprints.pop(name)
        sharing = {other: each for other, each in footprints.items() if paused.changes_rows and each.overlaps(paused)}
        if held := [other for other, each in sharing.items() if each.is_cleanup]:
            yield f"Once it has missed a time, these clean-ups are left out until it succeeds: {', '.join(held)}."
        if going_on := [other for other, each in sharing.items() if each.changes_rows]:
            yield f"These jobs change the same table, and go on unless you pause them too: {', '.join(going_on)}."


def migrate(session: Session, *, print_sql: bool, is_schema_only: bool) -> None:
    config = session.load()
    assembly = session.open(config if config.settings.cooldown_enabled else stateful(config))
    try:
        warn_of_drift(session, config, assembly)
    except (Unreachable, LoginRefused):
        if not print_sql:  # the statements can be printed without a database
            raise
    if print_sql:
        script = setup_sql(assembly, is_schema_only=is_schema_only)
        session.show({"sql": script}, map(Verbatim, script.expandtabs(4).splitlines()))
    else:
        changed = create_tables(assembly)
        line = f"The tables are {'now' if changed else 'already'} at version {REVISIONS[-1]}."
        session.show({"version": REVISIONS[-1], "changed": changed}, [line])
