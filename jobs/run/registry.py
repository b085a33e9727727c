"""Storing a process's jobs in our tables, and reading those tables as if that had been done."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from jobs.run.job import Job
from jobs.state.history import prune_gone_jobs
from jobs.state.job_states import (
    insert_jobs,
    join_twin,
    read_snapshot,
    store_changes,
    store_definition,
)
from jobs.state.leases import ORDER, ensure_lease, lock_order, own_lease_name
from jobs.state.snapshot import JobState, Snapshot
from jobs.state.tables import State
from jobs.state.transitions import Changes, on_registered


def register_jobs(state: State, jobs: Sequence[Job], *, since: datetime | None, now: datetime) -> None:
    """Store each job's definition and lease. A daemon's new schedules count from `since`.

    A run by hand gives None. It then only adds to the tables that a stored job uses, for others to keep away from.
    """
    own = [_described(state, job, rank) for rank, job in enumerate(jobs)]
    for lease in (ORDER, *{job.lease for job in own if job.lease}):
        ensure_lease(state, lease)

    def write(conn: sa.Connection) -> None:
        lock_order(state, conn)
        insert_jobs(state, conn, (job.name for job in own))
        stored = read_snapshot(state, conn).ours
        for job in own:
            known = stored[job.name]
            if since is None and known.lease:
                both = replace(known.definition, footprint=known.definition.footprint | job.definition.footprint)
                job = replace(known, definition=both) if known.has_daemon else job
            if job.fingerprint != known.fingerprint:
                join_twin(state, conn, job)
            if (job.definition, job.fingerprint, job.lease) != (known.definition, known.fingerprint, known.lease):
                store_definition(state, conn, job)
        if since:
            _store_schedules(state, conn, own, since, now)

    state.database.write(write)


def preview(state: State, jobs: Sequence[Job], now: datetime, *, with_tables: bool = False) -> Snapshot:
    """Read the snapshot that a daemon with these jobs would have. `with_tables` asks the database for their tables."""
    own = {
        job.name: _described(state, job, rank) if with_tables else job.new_state(rank) for rank, job in enumerate(jobs)
    }
    with state.database.connect() as conn:
        snapshot = read_snapshot(state, conn, list(own.values()))

    def as_registered(job: JobState) -> JobState:
        if not job.is_ours or job.name not in own:
            return job
        if with_tables:
            job = replace(job, definition=own[job.name].definition)
        return replace(job, **on_registered(job, now, now))

    return replace(snapshot, jobs=list(map(as_registered, snapshot.jobs)))


def set_pause(state: State, job: str, until: datetime | None) -> None:
    def write(conn: sa.Connection) -> None:
        lock_order(state, conn)
        insert_jobs(state, conn, [job])
        store_changes(state, conn, read_snapshot(state, conn).ours[job], Changes(paused_until=until))

    ensure_lease(state, ORDER)
    state.database.write(write)


def _described(state: State, job: Job, rank: int) -> JobState:
    new = job.new_state(rank)
    lease = own_lease_name(state.queue, job.name) if job.has_own_lease else state.queue
    definition = replace(new.definition, footprint=job.known_footprint())
    return replace(new, definition=definition, lease=None if job.is_local else lease)


def _store_schedules(
    state: State, conn: sa.Connection, own: Sequence[JobState], since: datetime, now: datetime
) -> None:
    stored = read_snapshot(state, conn, own).ours
    for job in (stored[each.name] for each in own):
        store_changes(state, conn, job, on_registered(job, since, now))
    if gone := [name for name, job in stored.items() if not job.has_daemon]:
        prune_gone_jobs(state, conn, gone, now)
