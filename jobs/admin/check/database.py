"""The connection, our own tables, the throttles, and whether the daemons agree with each other and with us."""

from collections.abc import Iterator

from config.loading import Config
from jobs.admin.drift import REMEDY, find_drift, read_daemons
from jobs.assembly import Assembly
from jobs.errors import MappingError, ReadOnly, StateError
from jobs.result import Finding
from jobs.run.settings_drift import CONFLICT_REMEDY, conflicts, find_conflict
from jobs.state.migrate import (
    REMEDIES,
    REVISIONS,
    lacks_tables,
    refuse_row_security,
    refuse_to_stop_subscribers,
    stored_revision,
    verify_grants,
)
from jobs.state.schema import JOB_STATES
from jobs.state.tables import State


def connection_findings(assembly: Assembly) -> Iterator[Finding]:
    with assembly.database.connect() as conn:
        version = ".".join(map(str, conn.dialect.server_version_info or ()))
        yield Finding("ok", "connection", f"{assembly.database.url} answers (version {version}).")
        if assembly.database.dialect.is_read_only(conn):
            yield Finding("warning", "connection", f"The database is read-only. {ReadOnly.remedy}")


def state_findings(assembly: Assembly) -> Iterator[Finding]:
    if not assembly.settings.state_enabled:
        yield Finding("ok", "state", "Off: run one replica only. There is no history or catch-up.")
        return
    with assembly.database.connect() as conn:
        strangers = assembly.database.dialect.strangers(conn, JOB_STATES.name, assembly.store.schema)
    if strangers:
        advice = "Set RECRAWL_STATE_SCHEMA to a schema that they may not use, or revoke their grants."
        yield Finding("warning", "state", f"{', '.join(strangers)} may write to the recrawl_* tables. {advice}")
    if (revision := stored_revision(assembly.database, assembly.store.schema)) == REVISIONS[-1]:
        verify_grants(assembly.readable_state())
        yield Finding("ok", "state", f"The recrawl_* tables are at version {REVISIONS[-1]}.")
    else:
        refuse_row_security(State(assembly.database, assembly.store.schema, ""))
        if lacks_tables(revision):
            refuse_to_stop_subscribers(assembly.database, assembly.store.schema)
            with assembly.database.connect() as conn:
                if not assembly.database.dialect.can_create_tables(conn, assembly.store.schema):
                    raise StateError(f"This account may not create or use the recrawl_* tables. {REMEDIES}")
        if revision:
            due = f"The recrawl_* tables are at version {revision}, so a migration to {REVISIONS[-1]} is due."
            yield Finding(
                "warning", "state", f"{due} Stop older daemons. The next `serve`, `run` or `migrate` does it."
            )
        else:
            yield Finding("ok", "state", "The first `serve` or `run` will create the recrawl_* tables.")


def throttle_findings(assembly: Assembly) -> Iterator[Finding]:
    if obstacle := assembly.throttles.obstacle():
        yield Finding("warning", "throttle", f"A run would wait now: {obstacle.detail}")


def daemon_findings(config: Config, assembly: Assembly) -> Iterator[Finding]:
    if not (daemons := read_daemons(assembly)):
        return
    yield Finding("ok", "daemons", f"Alive: {', '.join(daemon.instance for daemon in daemons)}.")
    for drift in find_drift(config, daemons):
        advice = REMEDY
        if conflicts(config.public_settings(), drift.daemon.settings):
            advice += f" Do not start a second daemon with these. {CONFLICT_REMEDY}"
        yield Finding("warning", "daemons", f"{drift} {advice}")
    if conflict := find_conflict(daemons):
        yield Finding("error", "daemons", conflict, MappingError(conflict))
