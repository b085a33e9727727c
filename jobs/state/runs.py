"""`recrawl_runs`: one row for each run, with its cursor, its counts and how it ended."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.result import Counts, Failure, Outcomes, Report, RunResult
from jobs.state.leases import instance_name
from jobs.state.run_details import RUN_DETAILS, add_to_details, delete_details, set_details
from jobs.state.tables import Instant, State, declare

RUNS = declare(
    "runs",
    "0001",
    id=sa.Integer,
    job=sa.Text,
    slot=Instant,  # the scheduled time, where it must be unique; a crontab command runs on every host
    scheduled_at=Instant,
    started_at=Instant,
    finished_at=Instant,
    duration_seconds=sa.Double,
    status=sa.Text,
    instance=sa.Text,
    only_host=sa.Text,
    tries=sa.Integer,
    retry_at=sa.BigInteger,
    position=sa.Text,
    rows_locked=sa.BigInteger,
    error_code=sa.Text,
    error_message=sa.Text,
    **{name: sa.BigInteger for name in vars(Counts()) if name not in RUN_DETAILS.c},
)

ORPHANED = Failure("orphaned", "Its process died or stalled. A scheduled run is resumed; repeat a manual one.")
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run as it is stored."""

    id: int
    result: RunResult
    only_host: str | None
    tries: int
    seconds_until_retry: float
    position: str | None  # the sweep's cursor, encoded
    fingerprint: str | None  # of the job's definition when the run began


def read_run(state: State, conn: sa.Connection, run_id: int) -> Run:
    runs = state.table(RUNS)
    [run] = _read(state, conn, runs.c.id == run_id, runs.c.id, 1)
    return run


def newest_runs(state: State, conn: sa.Connection, *, job: str | None, limit: int) -> list[Run]:
    runs = state.table(RUNS)
    return _read(state, conn, state.ours(runs, job), runs.c.id, limit)


def last_scheduled_run(state: State, conn: sa.Connection, job: str, *, until: datetime) -> Run | None:
    runs = state.table(RUNS)
    return next(iter(_read(state, conn, state.ours(runs, job) & (runs.c.slot <= until), runs.c.slot, 1)), None)


def is_overtaken(state: State, conn: sa.Connection, run: Run) -> bool:
    """Whether another scheduled run of the job has begun since this one."""
    runs = state.table(RUNS)
    later = sa.select(runs.c.id).where(state.ours(runs, run.result.job), runs.c.id > run.id, runs.c.slot.is_not(None))
    return conn.execute(later.limit(1)).first() is not None


def last_complete_run(state: State, conn: sa.Connection, job: str) -> Run | None:
    """The last run that looked at every row."""
    runs = state.table(RUNS)
    complete = state.ours(runs, job) & runs.c.status.in_(("success", "partial")) & runs.c.only_host.is_(None)
    return next(iter(_read(state, conn, complete, runs.c.id, 1)), None)


def start_run(
    state: State,
    conn: sa.Connection,
    job: str,
    *,
    now: datetime,
    slot: datetime | None,
    only_host: str | None,
    fingerprint: str | None,
) -> int:
    start = {"slot": slot, "scheduled_at": slot, "started_at": now, "only_host": only_host}
    run_id = int(
        state.insert(conn, state.table(RUNS), job=job, tries=1, status="running", instance=instance_name(), **start)
    )
    if fingerprint:
        set_details(state, conn, run_id, fingerprint=fingerprint)
    return run_id


def resume_run(state: State, conn: sa.Connection, run_id: int) -> None:
    fresh = dict.fromkeys(("finished_at", "error_code", "error_message"))
    tries = state.table(RUNS).c.tries + 1
    _update(state, conn, [run_id], tries=tries, status="running", instance=instance_name(), **fresh)


def mark_orphans(state: State, conn: sa.Connection, jobs: Collection[str]) -> None:
    """For the new holder of the jobs' lease: whatever still looks as if it were running has lost its process."""
    runs = state.table(RUNS)
    running = sa.select(runs.c.id).where(state.ours(runs), runs.c.job.in_(jobs), runs.c.status == "running")
    if orphans := conn.scalars(running).all():
        _update(state, conn, orphans, status="interrupted", error_code=ORPHANED.code, error_message=ORPHANED.message)


def advance_run(state: State, conn: sa.Connection, run_id: int, counts: Counts, position: str | None) -> None:
    c, amounts = state.table(RUNS).c, {name: count for name, count in vars(counts).items() if count}
    changes: dict[str, object] = {name: c[name] + count for name, count in amounts.items() if name in c}
    if position:
        changes["position"] = position
    if changes:
        _update(state, conn, [run_id], **changes)
    if details := {name: count for name, count in amounts.items() if name not in c}:
        add_to_details(state, conn, run_id, details)


def end_run(state: State, conn: sa.Connection, run: Run, result: RunResult, *, retry_after: float) -> None:
    retry_at = state.database.clock + round(retry_after * 1000)
    _update(state, conn, [run.id], retry_at=retry_at, **_ending(result))
    if result.report.rows_failed != run.result.report.rows_failed:
        set_details(state, conn, run.id, rows_failed=result.report.rows_failed)


def add_ended_run(state: State, conn: sa.Connection, result: RunResult) -> None:
    start = {"scheduled_at": result.scheduled_at, "started_at": result.started_at, "instance": result.instance}
    state.insert(conn, state.table(RUNS), job=result.job, tries=1, **start, **_ending(result))


def delete_old_runs(state: State, conn: sa.Connection, job: str, limit: int) -> set[int]:
    """Keep `limit` runs, and always the last two scheduled ones.

    They are the proof that their times have been served, also to a replica whose clock has not reached the last.
    """
    runs = state.table(RUNS)
    newest_first = sa.select(runs.c.id).where(state.ours(runs, job)).order_by(runs.c.id.desc())
    old = set(conn.scalars(newest_first.offset(limit).limit(500)))
    if old:
        old.difference_update(conn.scalars(newest_first.where(runs.c.slot.is_not(None)).limit(2)))
        conn.execute(runs.delete().where(runs.c.id.in_(old)))
        delete_details(state, conn, old)
    return old


def _update(state: State, conn: sa.Connection, run_ids: Collection[int], **values: object) -> None:
    runs = state.table(RUNS)
    conn.execute(runs.update().where(runs.c.id.in_(run_ids)).values(values))


def _ending(result: RunResult) -> dict[str, object]:
    return {
        "status": result.status,
        "finished_at": result.finished_at,
        "duration_seconds": result.duration_seconds,
        "rows_locked": result.report.rows_locked,
        "error_code": result.error and result.error.code,
        "error_message": result.error and _storable(result.error.message),
    }


def _storable(message: str) -> str:
    """A message may quote the crawler's data, and PostgreSQL stores no NUL."""
    return message[:_LONGEST_MESSAGE].replace("\0", "").encode(errors="replace").decode()


def _read(state: State, conn: sa.Connection, where: Condition, newest: sa.Column[int], limit: int) -> list[Run]:
    runs, details = state.table(RUNS), state.table(RUN_DETAILS)
    query = sa.select(runs, (runs.c.retry_at - state.database.clock).label("retry_in_ms"))
    if state.has(RUN_DETAILS):
        columns = (column for column in details.c if column.name != "queue")
        query = query.add_columns(*columns).outerjoin_from(runs, details, details.c.run_id == runs.c.id)
    return list(map(_run_of, conn.execute(query.where(where).order_by(newest.desc()).limit(limit)).mappings()))


def _run_of(row: sa.RowMapping) -> Run:
    result = RunResult(
        job=row["job"],
        status=row["status"],
        scheduled_at=row["scheduled_at"],
        started_at=row["started_at"],
        finished_at=row["finished_at"],
        duration_seconds=row["duration_seconds"],
        instance=row["instance"],
        counts=Counts(*(row.get(name) or 0 for name in vars(Counts()))),
        outcomes=Outcomes(*(row.get(name) or 0 for name in vars(Outcomes()))),
        report=Report(rows_locked=row["rows_locked"], rows_failed=row.get("rows_failed") or 0),
        error=Failure(row["error_code"], row["error_message"]) if row["error_code"] else None,
    )
    return Run(
        id=row["id"],
        result=result,
        only_host=row["only_host"],
        tries=row["tries"],
        seconds_until_retry=max(row["retry_in_ms"] / 1000, 0),
        position=row["position"],
        fingerprint=row.get("fingerprint"),
    )
