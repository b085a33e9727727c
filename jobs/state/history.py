"""Listing and pruning past runs, and recording crontab commands.

A database job's row is inserted by claims.py and finished by checkpoint.py.
"""

from dataclasses import replace

import sqlalchemy as sa

from jobs.result import RunResult
from jobs.state.job_states import ensure_job, note_success
from jobs.state.leases import live_holders
from jobs.state.postponed_keys import delete_lists_of
from jobs.state.runs import ORPHANED, add_ended_run, delete_old_runs, newest_runs
from jobs.state.tables import State


def recent_runs(state: State, conn: sa.Connection, *, job: str | None, limit: int) -> list[RunResult]:
    """Newest first. A run is only running while its lease is."""
    running = live_holders(state, conn)
    results = [run.result for run in newest_runs(state, conn, job=job, limit=limit)]
    running |= live_holders(state, conn)  # a run may have begun or ended between the reads
    return [_as_it_stands(result, is_alive=result.job in running) for result in results]


def _as_it_stands(result: RunResult, *, is_alive: bool) -> RunResult:
    if result.status != "running":
        return result
    if not is_alive:
        return replace(result, status="interrupted", error=ORPHANED)
    steps = (replace(step, status="running") if step.status == "in_doubt" else step for step in result.steps)
    return replace(result, steps=tuple(steps))


def record_command(state: State, result: RunResult, limit: int) -> None:
    """A crontab command needs no lease, so its run is written once, when it has ended."""

    def write(conn: sa.Connection) -> None:
        add_ended_run(state, conn, result)
        prune(state, conn, result.job, limit)
        if result.status == "success" and result.finished_at:
            note_success(state, conn, result.job, result.finished_at)

    ensure_job(state, result.job)
    state.database.write(write)


def prune(state: State, conn: sa.Connection, job: str, limit: int) -> None:
    if deleted := delete_old_runs(state, conn, job, limit):
        delete_lists_of(state, conn, deleted)
