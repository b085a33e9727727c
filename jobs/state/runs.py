"""`recrawl_runs`: one row for each run, with its cursor, its counts and how it ended."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import sqlalchemy as sa

from config.times import EPOCH
from jobs.db.dialect import Condition
from jobs.result import Counts, Failure, Report, RunResult, StepResult
from jobs.state.definitions import of_our_jobs
from jobs.state.leases import instance_name
from jobs.state.position import Position
from jobs.state.run_facts import RUN_FACTS, RunFacts, change_facts, delete_facts, load_facts
from jobs.state.tables import Instant, State, declare

RUNS = declare(
    "runs",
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
    rows_affected=sa.BigInteger,
)

ORPHANED = Failure("orphaned", "Its process died or stalled. A scheduled run is resumed where that is safe.")
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run as it is stored."""

    id: int
    result: RunResult
    only_host: str | None
    tries: int
    seconds_until_retry: float
    position: Position
    fingerprint: str | None  # of the job's definition when the run began
    is_final: bool  # it has failed, and gets no further try

    @property
    def has_a_step_in_doubt(self) -> bool:
        return any(step.status == "in_doubt" for step in self.result.steps)


def read_run(state: State, conn: sa.Connection, run_id: int) -> Run:
    runs = state.table(RUNS)
    [run] = _read(state, conn, runs.c.id == run_id, runs.c.id, 1)
    return run


def read_runs(state: State, conn: sa.Connection, run_ids: Collection[int]) -> list[Run]:
    runs = state.table(RUNS)
    return _read(state, conn, runs.c.id.in_(run_ids), runs.c.id, len(run_ids))


def newest_runs(
    state: State, conn: sa.Connection, *, job: str | None, limit: int | None, since: datetime = EPOCH
) -> list[Run]:
    runs = state.table(RUNS)
    return _read(state, conn, of_our_jobs(state, conn, runs, job) & (runs.c.started_at >= since), runs.c.id, limit)


def last_scheduled_run(state: State, conn: sa.Connection, job: str, *, until: datetime) -> Run | None:
    runs = state.table(RUNS)
    is_earlier = of_our_jobs(state, conn, runs, job) & (runs.c.slot <= until)
    return next(iter(_read(state, conn, is_earlier, runs.c.slot, 1)), None)


def last_begun_run(state: State, conn: sa.Connection, job: str) -> Run | None:
    """The last one that has stored any progress."""
    runs = state.table(RUNS)
    has_begun = of_our_jobs(state, conn, runs, job) & runs.c.position.is_not(None)
    return next(iter(_read(state, conn, has_begun, runs.c.id, 1)), None)


def is_overtaken(state: State, conn: sa.Connection, run: Run) -> bool:
    """Whether another scheduled run of the job has begun since this one."""
    runs = state.table(RUNS)
    of_the_job = of_our_jobs(state, conn, runs, run.result.job)
    later = sa.select(runs.c.id).where(of_the_job, runs.c.id > run.id, runs.c.slot.is_not(None))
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
        change_facts(state, conn, run_id, lambda facts: replace(facts, fingerprint=fingerprint))
    return run_id


def resume_run(state: State, conn: sa.Connection, run_id: int) -> None:
    fresh = dict.fromkeys(("finished_at", "error_code", "error_message"))
    tries = state.table(RUNS).c.tries + 1
    _update(state, conn, [run_id], tries=tries, status="running", instance=instance_name(), **fresh)


def mark_orphans(state: State, conn: sa.Connection, job: str) -> None:
    """For the new holder of the job's lease: whatever still looks as if it were running has lost its process."""
    runs = state.table(RUNS)
    running = sa.select(runs.c.id).where(of_our_jobs(state, conn, runs, job), runs.c.status == "running")
    if orphans := conn.scalars(running).all():
        _update(state, conn, orphans, status="interrupted", error_code=ORPHANED.code, error_message=ORPHANED.message)


def advance_run(
    state: State,
    conn: sa.Connection,
    run: Run,
    counts: Counts,
    position: Position | None,
    steps: Sequence[StepResult] | None,
) -> bool:
    """False, with nothing written, if this try of the run has ended or has been taken over."""
    runs = state.table(RUNS)
    values: dict[str, object] = {"rows_affected": runs.c.rows_affected + counts.rows_affected}
    if position:
        values["position"] = position.encode()
    is_this_try = (runs.c.id == run.id) & (runs.c.tries == run.tries) & (runs.c.status == "running")
    if not conn.execute(runs.update().where(is_this_try).values(values)).rowcount:
        return False
    others = replace(counts, rows_affected=0)

    def advanced(facts: RunFacts) -> RunFacts:
        return replace(facts, counts=facts.counts + others, steps=tuple(steps or facts.steps))

    if others != Counts() or steps:
        change_facts(state, conn, run.id, advanced)
    return True


def end_run(state: State, conn: sa.Connection, run: Run, result: RunResult, *, retry_after: float) -> None:
    retry_at = state.database.clock + round(retry_after * 1000)
    _update(state, conn, [run.id], retry_at=retry_at, **_ending(result))
    report, is_final = result.report, result.error is not None and result.error.is_final

    def ended(facts: RunFacts) -> RunFacts:
        steps = (report.last_step,) if report.last_step else facts.steps
        return replace(facts, rows_failed=report.rows_failed, is_final=is_final, output=report.last_output, steps=steps)

    before = run.result.report
    if report.last_step or (report.rows_failed, is_final) != (before.rows_failed, run.is_final):
        change_facts(state, conn, run.id, ended)


def add_command_run(state: State, conn: sa.Connection, result: RunResult) -> int:
    """For a command that has no lease. While it runs, `retry_at` holds the time until which it counts as alive."""
    start = {"scheduled_at": result.scheduled_at, "started_at": result.started_at, "instance": result.instance}
    return int(state.insert(conn, state.table(RUNS), job=result.job, tries=1, status="running", **start))


def keep_alive(state: State, conn: sa.Connection, run_ids: Collection[int], seconds: int) -> None:
    _update(state, conn, run_ids, retry_at=state.database.clock + seconds * 1000)


def end_command_run(state: State, conn: sa.Connection, run_id: int, result: RunResult) -> bool:
    """False if the row has been pruned meanwhile."""
    runs = state.table(RUNS)
    is_there = bool(conn.execute(runs.update().where(runs.c.id == run_id).values(_ending(result))).rowcount)
    if is_there and result.report.last_output:
        change_facts(state, conn, run_id, lambda facts: replace(facts, output=result.report.last_output))
    return is_there


def old_runs(state: State, conn: sa.Connection, job: str, limit: int) -> list[Run]:
    """Those beyond `limit`, but never the last two scheduled ones.

    They are the proof that their times have been served, also to a replica whose clock has not reached the last.
    """
    runs = state.table(RUNS)
    newest_first = sa.select(runs.c.id).where(state.ours(runs, job)).order_by(runs.c.id.desc())
    if old := set(conn.scalars(newest_first.offset(limit).limit(500))):
        old.difference_update(conn.scalars(newest_first.where(runs.c.slot.is_not(None)).limit(2)))
    return read_runs(state, conn, old) if old else []


def delete_runs(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    runs = state.table(RUNS)
    conn.execute(runs.delete().where(runs.c.id.in_(run_ids)))
    delete_facts(state, conn, run_ids)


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


def _read(state: State, conn: sa.Connection, where: Condition, newest: sa.Column[int], limit: int | None) -> list[Run]:
    runs, facts = state.table(RUNS), state.table(RUN_FACTS)
    query = sa.select(runs, (runs.c.retry_at - state.database.clock).label("retry_in_ms"), facts.c.facts)
    query = query.outerjoin_from(runs, facts, facts.c.run_id == runs.c.id)
    return list(map(_run_of, conn.execute(query.where(where).order_by(newest.desc()).limit(limit)).mappings()))


def _run_of(row: sa.RowMapping) -> Run:
    facts = load_facts(row["facts"])
    result = RunResult(
        job=row["job"],
        status=row["status"],
        scheduled_at=row["scheduled_at"],
        started_at=row["started_at"],
        finished_at=row["finished_at"],
        duration_seconds=row["duration_seconds"],
        instance=row["instance"],
        counts=replace(facts.counts, rows_affected=row["rows_affected"]),
        outcomes=facts.outcomes,
        steps=facts.steps,
        report=Report(rows_locked=row["rows_locked"], rows_failed=facts.rows_failed, last_output=facts.output),
        error=Failure(row["error_code"], row["error_message"], is_final=facts.is_final) if row["error_code"] else None,
    )
    return Run(
        id=row["id"],
        result=result,
        only_host=row["only_host"],
        tries=row["tries"],
        seconds_until_retry=max(row["retry_in_ms"] / 1000, 0),
        position=Position.decode(row["position"]),
        fingerprint=facts.fingerprint,
        is_final=facts.is_final,
    )
