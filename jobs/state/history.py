"""Recording how a try has ended, for every kind of job, and listing and pruning past runs."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from config.times import EPOCH
from jobs.errors import ORPHANED
from jobs.result import Failure, Run
from jobs.state.job_days import add_runs
from jobs.state.job_states import store_changes, trigger_followers
from jobs.state.leases import live_holders
from jobs.state.runs import delete_lists_of, delete_runs, end_run, newest_runs, read_runs
from jobs.state.schema import RUNS
from jobs.state.snapshot import JobState
from jobs.state.tables import State
from jobs.state.transitions import Changes

KEPT_OF_A_GONE_JOB = timedelta(days=90)
_PRUNED_AT_ONCE = 500
_ORPHANED = Failure(ORPHANED, "Its process died or stalled. A scheduled run is resumed where that is safe.")


def recent_runs(
    state: State, conn: sa.Connection, *, job: str | None, limit: int, since: datetime = EPOCH
) -> list[Run]:
    """Read runs, newest first. A run is only running while its process has a lease for it."""
    holders = live_holders(state, conn)
    runs = newest_runs(state, conn, job=job, limit=limit, since=since)
    holders += live_holders(state, conn)  # a run may have begun or ended between the reads

    def as_it_stands(run: Run) -> Run:
        if not any(holder.instance == run.instance and holder.job in (run.job, None) for holder in holders):
            return orphaned(run)
        steps = (replace(step, status="running") if step.status == "in_doubt" else step for step in run.steps)
        return replace(run, steps=tuple(steps))

    return [as_it_stands(run) if run.state == "running" else run for run in runs]


def orphaned(run: Run) -> Run:
    return replace(run, state="interrupted", error=_ORPHANED)


def record_end(state: State, conn: sa.Connection, job: JobState, run: Run, changes: Changes) -> None:
    """Store how a try has ended, in its run and in its job, and the `changes` that follow. It is safe to repeat."""
    if not end_run(state, conn, run):
        return
    store_changes(state, conn, job, changes, ended_try=run, closed_runs=[run] if run.state == "success" else [])
    if succeeded_at := changes.get("last_success_at"):
        trigger_followers(state, conn, job, succeeded_at)


def prune(state: State, conn: sa.Connection, job: JobState, limit: int) -> None:
    """Delete the runs beyond `limit`, but none that the job may go on with. They go a tenth of `limit` at a time."""
    runs = state.table(RUNS)
    newest_first = sa.select(runs.c.id).where(state.ours(runs, job.name)).order_by(runs.c.id.desc())
    old = set(conn.scalars(newest_first.offset(limit).limit(_PRUNED_AT_ONCE))) - {run.id for run in job.open_runs}
    if len(old) >= min(max(1, limit // 10), _PRUNED_AT_ONCE // 2):
        _delete(state, conn, old)


def prune_gone_jobs(state: State, conn: sa.Connection, names: Collection[str], now: datetime) -> None:
    """`names` are jobs that no daemon has. Nothing else would ever prune their runs."""
    runs = state.table(RUNS)
    old = sa.select(runs.c.id).where(
        state.ours(runs), runs.c.job.in_(names), runs.c.started_at < now - KEPT_OF_A_GONE_JOB
    )
    if run_ids := conn.scalars(old.limit(_PRUNED_AT_ONCE * 4)).all():
        _delete(state, conn, run_ids)


def _delete(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    add_runs(state, conn, read_runs(state, conn, run_ids))
    delete_runs(state, conn, run_ids)
    delete_lists_of(state, conn, run_ids)
