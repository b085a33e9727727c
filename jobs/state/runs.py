"""All that is stored of a run.

`recrawl_runs` has its cursor, its count of rows and how it ended. `recrawl_run_facts` has what only some runs have, as
JSON, so that a new fact needs no migration. `recrawl_locked_keys` has the keys that it must come back to.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import sqlalchemy as sa
from pydantic import TypeAdapter

from config.times import EPOCH
from jobs.db.dialect import Condition
from jobs.db.key import dump_keys, load_keys
from jobs.result import Counts, Cursor, Failure, Outcomes, Position, Run, StepResult, TryResult
from jobs.state.schema import JOB_STATES, POSTPONED_KEYS, RUN_FACTS, RUNS
from jobs.state.tables import State

_LONGEST_MESSAGE = 2000


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """A new field needs a default. A new meaning for an old field needs a new `version`, and a migration."""

    version: int = 1
    fingerprint: str | None = None  # of the job's definition when the run began
    counts: Counts = field(default_factory=Counts)  # but for `rows_affected`, which has a column
    outcomes: Outcomes = field(default_factory=Outcomes)
    rows_failed: int = 0
    steps: tuple[StepResult, ...] = ()
    output: tuple[str, ...] = ()  # its last lines


_JSON = TypeAdapter(RunFacts)


def read_runs(state: State, conn: sa.Connection, run_ids: Collection[int]) -> list[Run]:
    return _read(state, conn, state.table(RUNS).c.id.in_(run_ids), len(run_ids))


def newest_runs(
    state: State, conn: sa.Connection, *, job: str | None, limit: int | None, since: datetime = EPOCH
) -> list[Run]:
    runs = state.table(RUNS)
    wanted = find_our_jobs(state, conn, runs) & (runs.c.started_at >= since)
    return _read(state, conn, wanted if job is None else wanted & (runs.c.job == job), limit)


def find_our_jobs(state: State, conn: sa.Connection, table: sa.Table) -> Condition:
    """Look up which SQL jobs other queues share with ours. Returns a condition for all our jobs' rows in `table`."""
    ours, theirs = (state.table(JOB_STATES).alias(name) for name in ("ours", "theirs"))
    is_the_same = (theirs.c.job == ours.c.job) & (theirs.c.fingerprint == ours.c.fingerprint)
    query = sa.select(theirs.c.queue, theirs.c.job).join_from(ours, theirs, is_the_same)
    shared = defaultdict(list)
    for queue, job in conn.execute(query.where(ours.c.queue == state.queue, theirs.c.queue != state.queue)):
        shared[queue].append(job)
    return sa.or_(
        state.ours(table), *((table.c.queue == queue) & table.c.job.in_(jobs) for queue, jobs in shared.items())
    )


def last_complete_run(state: State, conn: sa.Connection, job: str) -> Run | None:
    """The last run that looked at every row."""
    runs = state.table(RUNS)
    complete = state.ours(runs, job) & runs.c.status.in_(("success", "partial")) & runs.c.only_host.is_(None)
    return next(iter(_read(state, conn, complete, 1)), None)


def has_had_a_run(state: State, conn: sa.Connection, job: str, time: datetime, *, even_if_early: bool) -> bool:
    """A run is early if it was made while the clock was ahead."""
    runs = state.table(RUNS)
    is_for_that_time = (runs.c.scheduled_at if even_if_early else runs.c.claimed_time) == time
    return conn.scalar(sa.select(runs.c.id).where(state.ours(runs, job), is_for_that_time).limit(1)) is not None


def instances_ahead(state: State, conn: sa.Connection, job: str, limit: datetime) -> set[str]:
    """The processes that have begun a run of the job after `limit`."""
    runs = state.table(RUNS)
    return set(conn.scalars(sa.select(runs.c.instance).where(state.ours(runs, job), runs.c.started_at > limit)))


def mark_early_runs(state: State, conn: sa.Connection, job: str, limit: datetime) -> None:
    """Let the times after `limit` have a run again. Their early runs stay in history."""
    runs = state.table(RUNS)
    conn.execute(runs.update().where(state.ours(runs, job), runs.c.claimed_time > limit).values(claimed_time=None))


def last_times(state: State, conn: sa.Connection, job: str, limit: datetime) -> tuple[datetime | None, datetime | None]:
    """The job's last scheduled time that has had a run, and its last success, up to `limit`."""
    runs = state.table(RUNS)
    ours, succeeded = state.ours(runs, job), (runs.c.status == "success") & runs.c.only_host.is_(None)
    return (
        conn.scalar(sa.select(sa.func.max(runs.c.claimed_time)).where(ours, runs.c.claimed_time <= limit)),
        conn.scalar(sa.select(sa.func.max(runs.c.finished_at)).where(ours, succeeded, runs.c.finished_at <= limit)),
    )


def insert_run(state: State, conn: sa.Connection, run: Run, *, is_local: bool = False) -> Run:
    """Store it as running, and return it with its id."""
    run_id = state.insert(
        conn,
        state.table(RUNS),
        job=run.job,
        claimed_time=None if is_local else run.scheduled_at,
        scheduled_at=run.scheduled_at,
        started_at=run.started_at,
        only_host=run.only_host and run.only_host[:300],
        instance=run.instance,
        tries=1,
        status="running",
    )
    # If somebody has emptied the table, the id may be that of an earlier run.
    delete_facts(state, conn, [run_id])
    delete_lists_of(state, conn, [run_id])
    if run.fingerprint:
        insert_facts(state, conn, run_id, RunFacts(fingerprint=run.fingerprint))
    return replace(run, id=run_id)


def resume_run(state: State, conn: sa.Connection, run: Run, instance: str) -> Run:
    """Store the start of its next try."""
    runs, fresh = state.table(RUNS), dict.fromkeys(("finished_at", "error_code", "error_message"))
    conn.execute(
        runs.update()
        .where(runs.c.id == run.id)
        .values(tries=run.tries + 1, status="running", instance=instance, **fresh)
    )
    return replace(run, tries=run.tries + 1, state="running", instance=instance, finished_at=None, error=None)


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
        values["position"] = _dump_position(position)
    is_this_try = (runs.c.id == run.id) & (runs.c.tries == run.tries) & (runs.c.status == "running")
    if not conn.execute(runs.update().where(is_this_try).values(values)).rowcount:
        return False
    others = replace(counts, rows_affected=0)

    def advanced(facts: RunFacts) -> RunFacts:
        return replace(facts, counts=facts.counts + others, steps=tuple(steps or facts.steps))

    if others != Counts() or steps:
        change_facts(state, conn, run.id, advanced)
    return True


def end_run(state: State, conn: sa.Connection, run: Run, *, from_state: str = "running") -> bool:
    """Store how its try has ended. False if that is stored already."""
    runs, result = state.table(RUNS), run.last_try
    values = {
        "status": run.state,
        "finished_at": run.finished_at,
        "duration_seconds": run.duration_seconds,
        "rows_locked": result.rows_locked,
        "retry_at": state.database.clock + round(run.seconds_until_retry * 1000),
        "error_code": run.error and run.error.code,
        "error_message": run.error and storable(run.error.message),
    }
    if not conn.execute(runs.update().where(runs.c.id == run.id, runs.c.status == from_state).values(values)).rowcount:
        return False

    def ended(facts: RunFacts) -> RunFacts:
        steps = (result.last_step,) if result.last_step else facts.steps
        return replace(facts, rows_failed=result.rows_failed, output=result.last_output, steps=steps)

    if result.last_step or result.last_output or result.rows_failed or run.tries > 1:
        change_facts(state, conn, run.id, ended)
    return True


def delete_runs(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    runs = state.table(RUNS)
    conn.execute(runs.delete().where(runs.c.id.in_(run_ids)))
    delete_facts(state, conn, run_ids)


def storable(message: str) -> str:
    """A message may quote the crawler's data, in any length and with bytes that are not text."""
    return message[:_LONGEST_MESSAGE].encode(errors="replace").decode()


def _read(state: State, conn: sa.Connection, where: Condition, limit: int | None) -> list[Run]:
    """Read the runs, newest first."""
    runs, facts = state.table(RUNS), state.table(RUN_FACTS)
    query = sa.select(runs, (runs.c.retry_at - state.database.clock).label("retry_in_ms"), facts.c.facts)
    query = query.outerjoin_from(runs, facts, facts.c.run_id == runs.c.id)
    return list(map(_run_of, conn.execute(query.where(where).order_by(runs.c.id.desc()).limit(limit)).mappings()))


def _run_of(row: sa.RowMapping) -> Run:
    facts = load_facts(row["facts"])
    return Run(
        id=row["id"],
        job=row["job"],
        state=row["status"],
        only_host=row["only_host"],
        fingerprint=facts.fingerprint,
        scheduled_at=row["scheduled_at"],
        started_at=row["started_at"],
        finished_at=row["finished_at"],
        duration_seconds=row["duration_seconds"],
        instance=row["instance"],
        tries=row["tries"],
        seconds_until_retry=max(row["retry_in_ms"] / 1000, 0),
        position=_load_position(row["position"]),
        counts=replace(facts.counts, rows_affected=row["rows_affected"]),
        outcomes=facts.outcomes,
        steps=facts.steps,
        last_try=TryResult(rows_locked=row["rows_locked"], rows_failed=facts.rows_failed, last_output=facts.output),
        error=Failure(row["error_code"], row["error_message"]) if row["error_code"] else None,
    )


def _dump_position(position: Position) -> str:
    cursor = position.cursor
    return dump_keys([position.step, cursor.key_names, cursor.after, cursor.upto] if cursor else [position.step])


def _load_position(text: str | None) -> Position:
    step, *cursor = load_keys(text or "[0]")
    return Position(step, Cursor(*cursor) if cursor else None)


def load_facts(text: str | None) -> RunFacts:
    return _JSON.validate_json(text) if text else RunFacts()


def insert_facts(state: State, conn: sa.Connection, run_id: int, facts: RunFacts) -> None:
    state.insert(conn, state.table(RUN_FACTS), run_id=run_id, facts=_JSON.dump_json(facts).decode())


def change_facts(state: State, conn: sa.Connection, run_id: int, change: Callable[[RunFacts], RunFacts]) -> None:
    """Change a run's facts. Only the holder of its lease does, so there is no race to insert the row."""
    table = state.table(RUN_FACTS)
    stored = conn.scalar(sa.select(table.c.facts).where(table.c.run_id == run_id).with_for_update())
    if (facts := change(before := load_facts(stored))) == before:
        return
    if stored:
        conn.execute(table.update().where(table.c.run_id == run_id).values(facts=_JSON.dump_json(facts).decode()))
    else:
        insert_facts(state, conn, run_id, facts)


def delete_facts(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    table = state.table(RUN_FACTS)
    conn.execute(table.delete().where(table.c.run_id.in_(run_ids)))


def read_lists(state: State, conn: sa.Connection, run_id: int) -> dict[int, str]:
    c = state.table(POSTPONED_KEYS).c
    return {row.id: row.key_list for row in conn.execute(sa.select(c.id, c.key_list).where(c.run_id == run_id))}


def add_list(state: State, conn: sa.Connection, run_id: int, keys: str) -> int:
    return int(state.insert(conn, state.table(POSTPONED_KEYS), run_id=run_id, key_list=keys))


def delete_list(state: State, conn: sa.Connection, list_id: int) -> None:
    table = state.table(POSTPONED_KEYS)
    conn.execute(table.delete().where(table.c.id == list_id))


def delete_lists_of(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    """Delete these runs' lists by their own ids, so that the statement locks no list of another job's run."""
    table = state.table(POSTPONED_KEYS)
    for list_id in conn.scalars(sa.select(table.c.id).where(table.c.run_id.in_(run_ids))).all():
        delete_list(state, conn, list_id)
