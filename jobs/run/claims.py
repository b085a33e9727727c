"""Who runs what. A scheduled time becomes one row, and whoever holds the lease works on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from config.schedule import Schedule
from jobs.db.database import retry_on_lock
from jobs.errors import Contention
from jobs.state.checkpoint import Checkpoint
from jobs.state.job_states import JobState, read_jobs, tolerated_skew
from jobs.state.leases import Lease, instance_name, last_holder
from jobs.state.runs import Run, is_overtaken, last_scheduled_run, mark_orphans, resume_run, start_run
from jobs.state.tables import State

_LONGEST_EXTENSION = 60  # seconds


@dataclass(frozen=True)
class NewRun:
    slot: datetime | None = None  # the scheduled time; None for a manual run
    only_host: str | None = None


Work = NewRun | Run  # a run to start, or one to resume


def owed_work(
    state: State, conn: sa.Connection, job: str, schedule: Schedule, *, since: datetime, now: datetime
) -> Work | None:
    """The latest scheduled time if it has no run yet, else its run if that is unfinished."""
    last = last_scheduled_run(state, conn, job, until=now + tolerated_skew(schedule, now))
    last_slot = (last and last.result.scheduled_at) or since
    work: Work
    if due := schedule.latest(after=max(since, last_slot), until=now):
        work = NewRun(slot=due)
    elif last and last.result.status != "success" and (schedule.next_after(last_slot) or now) > now:
        if is_overtaken(state, conn, last):  # by a replica whose clock is ahead of ours
            return None
        work = last
    else:
        return None
    return None if read_jobs(state, conn).get(job, JobState()).is_paused(now) else work


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One job's bid for its lease."""

    state: State
    job: str
    fingerprint: str | None
    lease_name: str
    lease_duration: timedelta
    clock: Callable[[], datetime]

    def take(self, find_work: Callable[[sa.Connection], Work | None]) -> Checkpoint | None:
        """Take the lease for what `find_work` returns once we hold it. Raises Busy if another process has it."""
        holder = None

        def attempt() -> Checkpoint | None:
            nonlocal holder
            with self.state.database.connect() as conn:  # without a lock, so that standbys never delay a batch
                holder = last_holder(self.state, conn, self.lease_name)
            if holder and holder.seconds_left > 0 and holder.instance != instance_name():
                raise holder.refusal()
            with self.state.database.transaction() as conn:
                return self._take(conn, find_work, holder.job if holder else self.job)

        try:
            return retry_on_lock(attempt)
        except Contention:
            if holder and holder.instance != instance_name():  # on SQLite, it is inside one long statement
                raise holder.refusal() from None
            raise

    def _take(
        self, conn: sa.Connection, find_work: Callable[[sa.Connection], Work | None], last_job: str
    ) -> Checkpoint | None:
        state, began = self.state, time.monotonic()
        lease = Lease.take(state, conn, self.lease_name, self.job, self.lease_duration)
        mark_orphans(state, conn, {self.job, last_job})
        if (work := find_work(conn)) is None:
            lease.give_back(conn)
            return None
        if isinstance(work, Run):
            run_id = work.id
            resume_run(state, conn, run_id)
        else:
            run_id = start_run(
                state,
                conn,
                self.job,
                now=self.clock(),
                slot=work.slot,
                only_host=work.only_host,
                fingerprint=self.fingerprint,
            )
        # On a slow link a short lease would end before it could be renewed. These few statements measure the link.
        extension = timedelta(seconds=min(4 * (time.monotonic() - began), _LONGEST_EXTENSION))
        lease = replace(lease, duration=lease.duration + extension)
        lease.renew(conn)
        return Checkpoint(conn, lease, run_id)
