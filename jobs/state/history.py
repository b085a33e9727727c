"""Listing and pruning past runs, and recording crontab commands.

A database job's row is inserted by claims.py and finished by checkpoint.py.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from config.times import EPOCH
from jobs.result import RunResult
from jobs.state.job_days import add_runs
from jobs.state.job_states import ensure_job, lock_job, note_success
from jobs.state.leases import live_holders
from jobs.state.owed_runs import owe_followers
from jobs.state.postponed_keys import delete_lists_of
from jobs.state.runs import ORPHANED, add_command_run, delete_runs, end_command_run, keep_alive, newest_runs, old_runs
from jobs.state.tables import State

RENEW_EVERY, _ALIVE_FOR = 5, 15  # seconds, for the row of a command that has no lease


def recent_runs(
    state: State, conn: sa.Connection, *, job: str | None, limit: int, since: datetime = EPOCH
) -> list[RunResult]:
    """Newest first. A run is only running while its lease lasts, or its row is renewed."""
    running = live_holders(state, conn)
    runs = newest_runs(state, conn, job=job, limit=limit, since=since)
    running |= live_holders(state, conn)  # a run may have begun or ended between the reads
    return [
        _as_it_stands(run.result, is_alive=run.result.job in running or run.seconds_until_retry > 0) for run in runs
    ]


def _as_it_stands(result: RunResult, *, is_alive: bool) -> RunResult:
    if result.status != "running":
        return result
    if not is_alive:
        return replace(result, status="interrupted", error=ORPHANED)
    steps = (replace(step, status="running") if step.status == "in_doubt" else step for step in result.steps)
    return replace(result, steps=tuple(steps))


def record_command_start(state: State, result: RunResult) -> int:
    """Returns the id of its row."""

    def write(conn: sa.Connection) -> int:
        run_id = add_command_run(state, conn, result)
        keep_alive(state, conn, [run_id], _ALIVE_FOR)
        return run_id

    return state.database.write(write)


def renew_commands(state: State, run_ids: Collection[int]) -> None:
    state.database.write(lambda conn: keep_alive(state, conn, run_ids, _ALIVE_FOR))


def record_command(state: State, run_id: int | None, result: RunResult, limit: int) -> None:
    """The end of a run, whose start may not have been recorded."""

    def write(conn: sa.Connection) -> None:
        lock_job(state, conn, result.job)  # so that replicas do this one at a time
        if result.status == "success" and result.finished_at:
            note_success(state, conn, result.job, result.finished_at)
            owe_followers(state, conn, result.job, result.finished_at)
        if run_id is None or not end_command_run(state, conn, run_id, result):
            end_command_run(state, conn, add_command_run(state, conn, result), result)
        prune(state, conn, result.job, limit)

    ensure_job(state, result.job)
    state.database.write(write)


def prune(state: State, conn: sa.Connection, job: str, limit: int) -> None:
    if old := old_runs(state, conn, job, limit):
        ids = [run.id for run in old]
        add_runs(state, conn, old)
        delete_runs(state, conn, ids)
        delete_lists_of(state, conn, ids)
