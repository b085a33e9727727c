"""`recrawl_definitions`: what each job is, as far as other processes need to know to keep out of its way.

It spans the queues of a database. An SQL job that has the same name and text in several queues is one job.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from pydantic import TypeAdapter

from jobs.db.dialect import Condition
from jobs.db.footprint import Footprint
from jobs.state.tables import State, declare

DEFINITIONS = declare("definitions", job=sa.Text, fingerprint=sa.Text, definition=sa.Text)


@dataclass(frozen=True, kw_only=True)
class Definition:
    queue: str
    job: str
    lease: str
    schedule: str
    zone: str
    after: str | None = None  # the job that it follows
    rank: int  # its place in the list of jobs, which settles a tie
    fingerprint: str | None
    footprint: Footprint
    daemon: str | None  # the instance that runs it on schedule; None if it has only been run by hand


_JSON = TypeAdapter(Definition)


def read_definitions(state: State, conn: sa.Connection) -> list[Definition]:
    """Of every queue."""
    return list(map(_JSON.validate_json, conn.scalars(sa.select(state.table(DEFINITIONS).c.definition))))


def store_definition(state: State, conn: sa.Connection, definition: Definition) -> None:
    """The caller has locked the order of runs, so there is no race to insert it."""
    table = state.table(DEFINITIONS)
    values = {"fingerprint": definition.fingerprint, "definition": _JSON.dump_json(definition).decode()}
    if not conn.execute(table.update().where(state.ours(table, definition.job)).values(values)).rowcount:
        state.insert(conn, table, job=definition.job, **values)


def delete_definitions(state: State, conn: sa.Connection, jobs: Collection[str]) -> None:
    table = state.table(DEFINITIONS)
    conn.execute(table.delete().where(state.ours(table), table.c.job.in_(jobs)))


def shared_jobs(state: State, conn: sa.Connection) -> Mapping[str, list[str]]:
    """For each of our SQL jobs that other queues have too, those queues."""
    ours, theirs = (state.table(DEFINITIONS).alias(name) for name in ("ours", "theirs"))
    is_the_same = (theirs.c.job == ours.c.job) & (theirs.c.fingerprint == ours.c.fingerprint)
    query = sa.select(theirs.c.job, theirs.c.queue).join_from(ours, theirs, is_the_same)
    shared = defaultdict(list)
    for job, queue in conn.execute(query.where(ours.c.queue == state.queue, theirs.c.queue != state.queue)):
        shared[job].append(queue)
    return shared


def of_our_jobs(state: State, conn: sa.Connection, table: sa.Table, job: str | None = None) -> Condition:
    """The rows of `table` that belong to `job`, or to any of our jobs, under whichever queue they were stored."""
    shared = shared_jobs(state, conn)
    if job is not None:
        return table.c.queue.in_([state.queue, *shared.get(job, ())]) & (table.c.job == job)
    return sa.or_(
        state.ours(table), *(table.c.queue.in_(queues) & (table.c.job == name) for name, queues in shared.items())
    )
