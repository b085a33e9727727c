"""`recrawl_job_states`: each job's definition, pause, waiting run and totals. A snapshot is read from here.

An SQL job that several queues share has a row in each, and every write goes to all of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import sqlalchemy as sa
from pydantic import TypeAdapter

from config.times import to_ms
from jobs.db.dialect import Value
from jobs.result import ENDINGS, Run, TryResult
from jobs.state.daemons import DaemonRecord, live_daemons
from jobs.state.leases import Holder
from jobs.state.runs import read_runs, storable
from jobs.state.schema import JOB_STATES, LEASES
from jobs.state.snapshot import Definition, DueTimes, JobState, Snapshot
from jobs.state.tables import State
from jobs.state.transitions import Changes

UNTIL_RESUMED = datetime(9999, 1, 1, tzinfo=UTC)
_DEFINITION, _RUN = TypeAdapter(Definition), TypeAdapter(Run)
_KEPT_OF_A_FAILURE = {
    "job",
    "state",
    "scheduled_at",
    "started_at",
    "finished_at",
    "instance",
    "tries",
    "error",
    "last_try",
}


def read_snapshot(state: State, conn: sa.Connection, own_jobs: Sequence[JobState] = ()) -> Snapshot:
    """`own_jobs` are as this process's files define them, which counts for more than what another has stored."""
    jobs, leases = state.table(JOB_STATES), state.table(LEASES)
    lease_left = (leases.c.expires_at - state.database.clock).label("lease_left")
    query = sa.select(
        jobs, leases.c.holder, leases.c.job.label("held_for"), leases.c.token, leases.c.expires_at, lease_left
    )
    rows = conn.execute(query.outerjoin_from(jobs, leases, leases.c.queue == jobs.c.lease)).all()
    daemons = live_daemons(state, conn)
    run_ids = {run_id for row in rows for run_id in (row.scheduled_run_id, row.manual_run_id) if run_id}
    runs = {(run.job, run.id): run for run in read_runs(state, conn, run_ids)} if run_ids else {}

    own = {job.name: job for job in own_jobs}
    twins: defaultdict[tuple[str, str], list[JobState]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.queue != state.queue):
        job = _stored_job(row, runs, is_ours=row.queue == state.queue)
        mine = own.pop(job.name, None) if job.is_ours else None
        twins[job.name, row.fingerprint or row.queue].append(_with_own(job, mine) if mine else _attended(job, daemons))
    unstored = (replace(job, queues=(state.queue,)) for job in own.values())
    return Snapshot([*map(_merged, twins.values()), *unstored], [each for each in daemons if each.queue == state.queue])


def _stored_job(row: sa.Row[*tuple[Value, ...]], runs: Mapping[tuple[str, int], Run], *, is_ours: bool) -> JobState:
    # If somebody has emptied the history, another job's run may have one of these ids by now.
    scheduled_run, manual_run = (runs.get((row.job, each)) for each in (row.scheduled_run_id, row.manual_run_id))
    last_time = scheduled_run.scheduled_at if scheduled_run else None
    return JobState(
        name=row.job,
        queues=(row.queue,),
        definition=_DEFINITION.validate_json(row.definition or "{}"),
        fingerprint=row.fingerprint,
        is_ours=is_ours,
        schedule_identity=row.schedule_identity,
        scheduled_since=row.scheduled_since,
        paused_until=row.paused_until,
        last_success_at=row.last_success_at,
        succeeded_by_hand_at=row.succeeded_by_hand_at,
        last_trigger_at=row.last_trigger_at,
        first_trigger_at=row.first_trigger_at,
        served_until=row.served_until,
        waiting=DueTimes(row.waiting_first, row.waiting_last) if row.waiting_last else None,
        begun=DueTimes(row.begun_first, last_time) if row.begun_first and last_time else None,
        scheduled_run=scheduled_run,
        manual_run=manual_run,
        unbatched_since=row.unbatched_since,
        lease=row.lease,
        lease_token=row.token,
        holder=Holder(row.lease, row.holder, row.held_for, row.lease_left / 1000) if row.expires_at else None,
        failure=_RUN.validate_json(row.failure) if row.failure else None,
        stall=row.stall,
        tries=Counter({status: getattr(row, f"tries_{status}") for status in ENDINGS}),
        # An open run's rows are added to the column only when the job lets go of it, so no batch need write here.
        rows=row.rows_affected + sum(run.counts.rows_affected for run in (scheduled_run, manual_run) if run),
        last_rows=row.last_rows,
    )


def _with_own(stored: JobState, own: JobState) -> JobState:
    """Its tables stay as they are stored, because finding them takes a look at the database's catalogue."""
    definition = replace(own.definition, footprint=stored.definition.footprint)
    return replace(stored, definition=definition, fingerprint=own.fingerprint)


def _attended(job: JobState, daemons: Sequence[DaemonRecord]) -> JobState:
    """A job that its queue's daemons no longer have has no times. Another queue that is merely down keeps its own."""
    of_its_queue = [daemon for daemon in daemons if daemon.queue in job.queues]
    if any(job.name in daemon.jobs for daemon in of_its_queue):
        return job
    if of_its_queue or job.is_ours:
        job = replace(job, definition=replace(job.definition, when="off"))
    return replace(job, has_daemon=False)


def _merged(twins: Sequence[JobState]) -> JobState:
    first = max(twins, key=lambda job: job.has_daemon)
    return replace(
        first,
        queues=tuple(sorted(queue for job in twins for queue in job.queues)),
        is_ours=twins[0].is_ours,
        holder=next((job.holder for job in twins if job.holder), None),
    )


def read_pause(state: State, conn: sa.Connection, job: str) -> datetime | None:
    jobs = state.table(JOB_STATES)
    paused_until: datetime | None = conn.scalar(sa.select(jobs.c.paused_until).where(state.ours(jobs, job)))
    return paused_until


def insert_jobs(state: State, conn: sa.Connection, names: Iterable[str]) -> None:
    """Insert the rows that are missing. The caller has locked the order of runs, so there is no race."""
    jobs = state.table(JOB_STATES)
    if missing := set(names).difference(conn.scalars(sa.select(jobs.c.job).where(state.ours(jobs)))):
        conn.execute(jobs.insert(), [{"queue": state.queue, "job": name} for name in sorted(missing)])


def store_definition(state: State, conn: sa.Connection, job: JobState) -> None:
    """Unlike the rest of a job's row, this is one queue's own."""
    jobs, definition = state.table(JOB_STATES), _DEFINITION.dump_json(job.definition).decode()
    values = {"definition": definition, "fingerprint": job.fingerprint, "lease": job.lease}
    conn.execute(jobs.update().where(state.ours(jobs, job.name)).values(values))


def join_twin(state: State, conn: sa.Connection, job: JobState) -> None:
    """If another queue has had this very job, and ours has not, take over what is known of it."""
    jobs = state.table(JOB_STATES)
    rows = conn.execute(jobs.select().where(jobs.c.job == job.name, jobs.c.fingerprint == job.fingerprint)).all()
    if job.fingerprint and rows and all(row.queue != state.queue for row in rows):
        values = {column.key: value for column, value in zip(jobs.c, rows[0], strict=True) if column.key != "queue"}
        conn.execute(jobs.update().where(state.ours(jobs, job.name)).values(values))


def store_changes(
    state: State,
    conn: sa.Connection,
    job: JobState,
    changes: Changes,
    *,
    ended_try: Run | None = None,
    closed_runs: Sequence[Run] = (),
) -> None:
    """Store a transition. The job's totals get `ended_try`, and the rows of the runs that it lets go of."""
    jobs = state.table(JOB_STATES)
    values: dict[str, object] = {name: value for name, value in changes.items() if name in jobs.c}
    if "waiting" in changes:
        values["waiting_first"], values["waiting_last"] = changes["waiting"] or (None, None)
    if "begun" in changes:
        values["begun_first"] = changes["begun"] and changes["begun"].first
    if "scheduled_run" in changes:
        values["scheduled_run_id"] = changes["scheduled_run"] and changes["scheduled_run"].id
    if "manual_run" in changes:
        values["manual_run_id"] = changes["manual_run"] and changes["manual_run"].id
    if "failure" in changes:
        values["failure"] = dump_failure(changes["failure"])
    if ended_try:
        tries = jobs.c[f"tries_{ended_try.status}"]
        values |= {tries.name: tries + 1, "last_rows": ended_try.counts.rows_affected}
    if closed_runs:
        values["rows_affected"] = jobs.c.rows_affected + sum(run.counts.rows_affected for run in closed_runs)
    if values:
        conn.execute(jobs.update().where(jobs.c.queue.in_(job.queues), jobs.c.job == job.name).values(values))


def lock_job(state: State, conn: sa.Connection, name: str) -> None:
    """Lock the job's row until this transaction ends."""
    jobs = state.table(JOB_STATES)
    conn.execute(jobs.update().where(state.ours(jobs, name)).values(job=name))


def dump_failure(run: Run | None) -> str | None:
    if run is None:
        return None
    error = run.error and run.error._replace(message=storable(run.error.message))
    brief = replace(run, error=error, last_try=TryResult(last_output=run.last_try.last_output))
    return _RUN.dump_json(brief, include=_KEPT_OF_A_FAILURE, exclude_defaults=True).decode()


def trigger_followers(state: State, conn: sa.Connection, job: JobState, succeeded_at: datetime) -> None:
    """Give a new time to each job that runs `@after` this one."""
    jobs = state.table(JOB_STATES)
    # The time names the run, so it must be later than any before it, whatever the replicas' clocks say.
    last, at = sa.type_coerce(jobs.c.last_trigger_at, sa.BigInteger), to_ms(succeeded_at)
    time = sa.case((last >= at, last + 1), else_=at)
    followers = jobs.update().where(jobs.c.queue.in_(job.queues), jobs.c.schedule_identity == f"@after {job.name}")
    conn.execute(followers.values(last_trigger_at=time, first_trigger_at=sa.func.coalesce(jobs.c.first_trigger_at, at)))
