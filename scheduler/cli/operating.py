"""pause, resume and migrate."""

from datetime import datetime, timedelta

from config.times import utc_now
from jobs.admin.setup import create_tables, setup_sql
from jobs.catalog import find_job
from jobs.errors import LoginRefused, Unreachable
from jobs.state.job_states import UNTIL_RESUMED, set_pause
from jobs.state.migrate import REVISIONS
from scheduler.cli.connecting import connect_as_the_daemon, warn_of_drift
from scheduler.cli.session import Session, stateful
from scheduler.cli.terminal import Verbatim
from scheduler.cli.times import Times


def pause(session: Session, job: str, duration: timedelta | None) -> None:
    now = utc_now()
    until = now + duration if duration else None
    _set_pause(session, job, until or UNTIL_RESUMED)
    end = Times(session.zone, now).in_sentence(until) if until else f"`recrawl resume {job}`"
    session.show({"job": job, "paused": True, "paused_until": until}, [f"{job} is paused until {end}."])


def resume(session: Session, job: str) -> None:
    _set_pause(session, job, None)
    session.show({"job": job, "paused": False, "paused_until": None}, [f"{job} is not paused."])


def _set_pause(session: Session, job: str, until: datetime | None) -> None:
    connected = connect_as_the_daemon(session, stateful(session.load()))
    find_job(connected.jobs, job)
    set_pause(connected.assembly.store.for_writing(), job, until)


def migrate(session: Session, *, print_sql: bool) -> None:
    config = session.load()
    assembly = session.open(config if config.settings.cooldown_enabled else stateful(config))
    try:
        warn_of_drift(session, config, assembly)
    except (Unreachable, LoginRefused):
        if not print_sql:  # the statements can be printed without a database
            raise
    if print_sql:
        script = setup_sql(assembly)
        session.show({"sql": script}, map(Verbatim, script.expandtabs(4).splitlines()))
    else:
        changed = create_tables(assembly)
        line = f"The tables are {'now' if changed else 'already'} at version {REVISIONS[-1]}."
        session.show({"version": REVISIONS[-1], "changed": changed}, [line])
