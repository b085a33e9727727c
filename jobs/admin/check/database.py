"""The connection, our own tables and the throttles."""

from collections.abc import Iterator

from jobs.admin.queue_state import readable_state
from jobs.assembly import Assembly
from jobs.errors import ReadOnly, StateError
from jobs.result import Finding
from jobs.state.migrate import REMEDIES, REVISIONS, stored_revision, verify_grants


def connection_findings(parts: Assembly) -> Iterator[Finding]:
    with parts.database.connect() as conn:
        version = ".".join(map(str, conn.dialect.server_version_info or ()))
        yield Finding("ok", "connection", f"{parts.database.url} answers (version {version}).")
        if parts.database.dialect.is_read_only(conn):
            yield Finding("warning", "connection", f"The database is read-only. {ReadOnly.remedy}")


def state_findings(parts: Assembly) -> Iterator[Finding]:
    if not parts.settings.state_enabled:
        yield Finding("ok", "state", "Off: run one replica only. There is no history or catch-up.")
    elif (revision := stored_revision(parts.database, parts.store.schema)) == REVISIONS[-1]:
        verify_grants(readable_state(parts))
        yield Finding("ok", "state", f"The recrawl_* tables are at version {REVISIONS[-1]}.")
    else:
        with parts.database.connect() as conn:
            if not parts.database.dialect.can_create_tables(conn, parts.store.schema):
                raise StateError(f"This account may not create or use the recrawl_* tables. {REMEDIES}")
        if revision:
            due = f"The recrawl_* tables are at version {revision}, so a migration to {REVISIONS[-1]} is due."
            yield Finding(
                "warning", "state", f"{due} Stop older daemons. The next `serve`, `run` or `migrate` does it."
            )
        else:
            yield Finding("ok", "state", "The first `serve` or `run` will create the recrawl_* tables.")


def throttle_findings(parts: Assembly) -> Iterator[Finding]:
    if obstacle := parts.throttles.obstacle():
        yield Finding("warning", "throttle", f"A run would wait now: {obstacle.detail}")
