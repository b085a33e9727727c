"""Who runs what. A scheduled time becomes one row, and whoever holds the lease works on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.database import retry_on_lock
from jobs.errors import Contention
from jobs.run.owed import Work
from jobs.state.checkpoint import Checkpoint
from jobs.state.definitions import Definition, read_definitions, store_definition
from jobs.state.job_states import ensure_job
from jobs.state.leases import ORDER, Lease, ensure_lease, instance_name, last_holder, lock_order
from jobs.state.owed_runs import settle
from jobs.state.postponed_keys import delete_abandoned_lists
from jobs.state.runs import mark_orphans, resume_run, start_run
from jobs.state.tables import State

_LONGEST_EXTENSION = 60  # seconds

FindWork = Callable[[sa.Connection], Work | None]


class Claimed(NamedTuple):
    work: Work
    checkpoint: Checkpoint


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One job's bid for its lease."""

    state: State
    job: Definition
    lease_duration: timedelta
    clock: Callable[[], datetime]

    def take(self, find_work: FindWork) -> Claimed | None:
        """Take the lease for what `find_work` returns once we hold it. Raises Busy if another process has it."""
        for lease_name in (ORDER, self.job.lease):
            ensure_lease(self.state, lease_name)
        ensure_job(self.state, self.job.job)
        holder = None

        def attempt() -> Claimed | None:
            nonlocal holder
            with self.state.database.connect() as conn:  # without a lock, so that standbys never delay a batch
                holder = last_holder(self.state, conn, self.job.lease)
            if holder and holder.seconds_left > 0 and holder.instance != instance_name():
                raise holder.refusal()
            with self.state.database.transaction() as conn:
                return self._take(conn, find_work, holder.job if holder else self.job.job)

        try:
            return retry_on_lock(attempt)
        except Contention:
            if holder and holder.instance != instance_name():  # on SQLite, it is inside one long statement
                raise holder.refusal() from None
            raise

    def _take(self, conn: sa.Connection, find_work: FindWork, last_job: str) -> Claimed | None:
        state, name, began = self.state, self.job.job, time.monotonic()
        lock_order(state, conn)
        lease = Lease.take(state, conn, self.job.lease, name, self.lease_duration)
        self._store_definition(conn)
        if (work := find_work(conn)) is None:
            lease.give_back(conn)
            return None
        for job in {name, last_job}:
            mark_orphans(state, conn, job)
        if work.run:
            run_id = work.run.id
            resume_run(state, conn, run_id)
        else:
            if self.job.after and work.due_at:
                settle(state, conn, name, work.due_at)
            if not work.refusal:
                delete_abandoned_lists(state, conn, name, keep_scheduled=work.due_at is None)
            run_id = start_run(
                state,
                conn,
                name,
                now=self.clock(),
                slot=work.due_at,
                only_host=work.only_host,
                fingerprint=self.job.fingerprint,
            )
        # On a slow link a short lease would end before it could be renewed. These few statements measure the link.
        extension = timedelta(seconds=min(4 * (time.monotonic() - began), _LONGEST_EXTENSION))
        lease = replace(lease, duration=lease.duration + extension)
        lease.renew(conn)
        return Claimed(work, Checkpoint(conn, lease, run_id))

    def _store_definition(self, conn: sa.Connection) -> None:
        """A run by hand leaves the daemon's definition as it is, unless it is of other SQL."""
        job = self.job
        stored = {(each.queue, each.job): each for each in read_definitions(self.state, conn)}.get((job.queue, job.job))
        if stored != job and (job.daemon or stored is None or stored.fingerprint != job.fingerprint):
            store_definition(self.state, conn, job)
