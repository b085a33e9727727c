"""`recrawl_owed_runs`: the successes that a job with `@after` has yet to follow.

A row is added in the transaction that records the success, and deleted in the one that starts the run.
"""

from datetime import datetime, timedelta

import sqlalchemy as sa

from jobs.state.definitions import of_our_jobs, read_definitions, shared_jobs
from jobs.state.runs import RUNS
from jobs.state.tables import Instant, State, declare

OWED_RUNS = declare("owed_runs", job=sa.Text, due_at=Instant)
MOST_OWED = 100  # for one job. One that is paused, or slower than the job that it follows, would pile them up for ever.
_TICK = timedelta(milliseconds=1)


def owe_followers(state: State, conn: sa.Connection, job: str, succeeded_at: datetime) -> None:
    if not (followers := [each for each in read_definitions(state, conn) if each.after == job]):
        return
    queues, table = {state.queue, *shared_jobs(state, conn).get(job, ())}, state.table(OWED_RUNS)
    # An SQL job that several queues share is one job.
    distinct = {(each.job, each.fingerprint or each.queue): each for each in followers if each.queue in queues}
    for follower in distinct.values():
        theirs, runs = state.of_queue(follower.queue), state.table(RUNS)
        owed = conn.scalars(sa.select(table.c.due_at).where(of_our_jobs(theirs, conn, table, follower.job))).all()
        last_run = conn.scalar(sa.select(sa.func.max(runs.c.slot)).where(of_our_jobs(theirs, conn, runs, follower.job)))
        # The time names the run, so it must be later than any before it, whatever the replicas' clocks say.
        due_at = max([succeeded_at, *(time + _TICK for time in (*owed, last_run) if time)])
        if len(owed) < MOST_OWED:
            theirs.insert(conn, table, job=follower.job, due_at=due_at)


def oldest_owed(state: State, conn: sa.Connection) -> dict[str, datetime]:
    """By job."""
    table = state.table(OWED_RUNS)
    query = sa.select(table.c.job, sa.func.min(table.c.due_at).label("due_at")).where(of_our_jobs(state, conn, table))
    return {row.job: row.due_at for row in conn.execute(query.group_by(table.c.job))}


def settle(state: State, conn: sa.Connection, job: str, due_at: datetime) -> None:
    table = state.table(OWED_RUNS)
    conn.execute(table.delete().where(of_our_jobs(state, conn, table, job), table.c.due_at == due_at))


def drop_owed_runs(state: State, conn: sa.Connection, jobs: list[str]) -> None:
    table = state.table(OWED_RUNS)
    conn.execute(table.delete().where(state.ours(table), table.c.job.in_(jobs)))


def newest_owed(state: State, conn: sa.Connection, job: str) -> datetime | None:
    table = state.table(OWED_RUNS)
    newest: datetime | None = conn.scalar(
        sa.select(sa.func.max(table.c.due_at)).where(of_our_jobs(state, conn, table, job))
    )
    return newest
