"""Dropping our tables: all of them for `recrawl uninstall`, and the unused ones for `recrawl migrate`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.errors import Busy, DatabaseError, Denied, StateError
from jobs.queue.ledger.hosts import read_paused_hosts
from jobs.queue.reset import ResetJob
from jobs.state.migrate import REVISIONS, changing_tables, live_processes, stored_revision, use_schema
from jobs.state.runs import last_complete_run
from jobs.state.schema import TABLES, UNUSED_TABLES, VERSION_TABLE
from jobs.state.tables import State


@dataclass(frozen=True, kw_only=True)
class QueueLoss:
    """What is lost of one queue. Tables that are due for a migration show only its name."""

    queue: str
    paused_hosts: list[str] = field(default_factory=list)
    parked: int = 0  # URLs, at the last reset


def our_tables(database: Database, schema: str | None) -> list[str]:
    """List those that exist. The one with the version is last, so that `migrate` can repair what a failure leaves."""
    with database.connect() as conn:
        inspector = sa.inspect(conn)
        present = inspector.get_table_names(schema) if not schema or inspector.has_schema(schema) else []
    return [name for name in (*UNUSED_TABLES, *sorted(TABLES.tables), VERSION_TABLE) if name in present]


def losses(database: Database, schema: str | None, now: datetime) -> list[QueueLoss]:
    """List each queue that has rows in our tables."""
    queues: set[str] = set()
    with database.connect() as conn:
        for name in set(our_tables(database, schema)) & {"recrawl_runs", "recrawl_job_states", "recrawl_paused_hosts"}:
            queues.update(conn.scalars(sa.select(*sa.table(name, sa.column("queue"), schema=schema).c).distinct()))
    is_readable = stored_revision(database, schema) == REVISIONS[-1]
    return [
        _loss(State(database, schema, name), now) if is_readable else QueueLoss(queue=name) for name in sorted(queues)
    ]


def _loss(state: State, now: datetime) -> QueueLoss:
    with state.database.connect() as conn:
        reset = last_complete_run(state, conn, ResetJob.name)
    paused = sorted(name for name, _ in read_paused_hosts(state, now, subdomains=False).ends)
    return QueueLoss(queue=state.queue, paused_hosts=paused, parked=reset.counts.held["parked"] if reset else 0)


def refuse_if_in_use(database: Database, schema: str | None) -> None:
    if alive := live_processes(State(database, schema, "")):
        raise Busy(f"{alive[0]} is using the recrawl_* tables. Stop it. If it was killed, wait for 30 s.")


def drop_statements(database: Database, schema: str | None, names: Collection[str]) -> list[str]:
    quote = database.engine.dialect.identifier_preparer.format_table
    drops = [f"DROP TABLE IF EXISTS {quote(sa.table(name, schema=schema))}" for name in names]
    return [*use_schema(database, schema), *drops] if drops else []


def drop_tables(database: Database, schema: str | None, names: Collection[str]) -> None:
    try:
        with changing_tables(database, schema) as conn:
            for statement in drop_statements(database, schema, names):
                conn.exec_driver_sql(statement)
    except Denied as error:
        remedy = "Have a DBA apply the output of `recrawl uninstall --sql`."
        raise StateError(f"This account may not drop the recrawl_* tables. {error.cause} {remedy}") from None


def unused_tables(database: Database, schema: str | None) -> list[str]:
    return [name for name in our_tables(database, schema) if name in UNUSED_TABLES]


def drop_unused_tables(database: Database, schema: str | None) -> Sequence[str]:
    """Drop those that are empty, if the account may. Call it only after the migration. Returns those dropped."""
    with suppress(DatabaseError, StateError):
        names = unused_tables(database, schema)
        with database.connect() as conn:
            empty = [
                name
                for name in names
                if not conn.scalar(sa.select(1).select_from(sa.table(name, schema=schema)).limit(1))
            ]
        if empty:
            drop_tables(database, schema, empty)
        return empty
    return []
