"""The queue of waiting runs, in our tables. It stores what `plan` decides, and claims the run whose turn it is.

Each change is made under one lock for the whole database, and is decided from a snapshot that is read under that lock.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TypeVar

import sqlalchemy as sa
import structlog

from config.settings import StateSettings
from jobs.db.footprint import Footprint
from jobs.errors import Contention
from jobs.result import Counts, Failure, Run, RunState
from jobs.run.health import is_trouble
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.run.plan import Decision, is_in_the_way, missed_because, plan
from jobs.run.registry import register_jobs
from jobs.state import transitions
from jobs.state.checkpoint import Checkpoint
from jobs.state.history import orphaned, prune, record_end
from jobs.state.job_states import read_snapshot, store_changes, store_definition
from jobs.state.leases import Lease, extend_once, instance_name, lock_order, revoke
from jobs.state.runs import (
    delete_lists_of,
    end_run,
    has_had_a_run,
    insert_run,
    instances_ahead,
    last_times,
    mark_early_runs,
    read_lists,
    resume_run,
)
from jobs.state.snapshot import GRACE, DueTimes, JobState, Snapshot
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.state.transitions import Changes

log = structlog.get_logger()
T = TypeVar("T")


class RunQueue:
    def __init__(
        self, store: StateStore, settings: StateSettings, listener: Listener, clock: Callable[[], datetime]
    ) -> None:
        self._store, self._settings, self._listener, self._clock = store, settings, listener, clock
        self._jobs: Sequence[Job] = ()
        self.own_jobs: Sequence[JobState] = ()
        self._unregistered_since: datetime | None = None
        self._claimed: set[str] = set()  # the jobs that this process is running

    def set_jobs(self, jobs: Sequence[Job]) -> None:
        """Say which jobs this process runs on schedule. Of two that are due at once, the first goes first."""
        self.own_jobs = [job.new_state(rank) for rank, job in enumerate(jobs)]
        self._jobs, self._unregistered_since = jobs, self._unregistered_since or self._clock()

    def register_jobs(self) -> None:
        """Store the jobs, unless that has been done since `set_jobs`. Their times count from that call."""
        jobs, since, now = self._jobs, self._unregistered_since, self._clock()
        if since:
            register_jobs(self._store.for_writing(), jobs, since=min(since, now), now=now)
            if jobs is self._jobs:
                self._unregistered_since = None

    def snapshot(self) -> Snapshot:
        """Read the state of every job, without any lock."""
        state = self._store.for_writing()
        with state.database.connect() as conn:
            return read_snapshot(state, conn, self.own_jobs)

    def is_up_to_date(self, snapshot: Snapshot, decisions: Mapping[str, Decision]) -> bool:
        """Whether `enqueue_due` would have nothing to store."""
        own, now = [snapshot.ours[job.name] for job in self.own_jobs if job.name in snapshot.ours], self._clock()
        if not all(job.is_registered for job in own):  # Our tables are new, or were emptied.
            self._unregistered_since = self._unregistered_since or now
        return not (
            self._unregistered_since
            or any(decisions[job.name].changes for job in own if job.name in decisions)
            or any(job.has_times_from_the_future(now) for job in own)
            or any(map(self._has_lost_its_process, snapshot.jobs))
        )

    def enqueue_due(self) -> None:
        """Give each job whose time has come a waiting run, and record the runs that are missed or left out."""
        self._advance(None)

    def claim(self, job: Job) -> Checkpoint | None:
        """Do what `enqueue_due` does, and claim the job's run if it is its turn.

        Returns the checkpoint of the new or resumed run, or None if nothing starts. `end_claim` must follow a claim.
        """
        return self._advance(job)

    def claim_by_hand(self, state: State, job: Job, *, only_host: str | None, resumed: int | None) -> Checkpoint:
        """Claim a run ahead of all that are waiting. Raises Busy rather than run beside a job on the same table.

        It goes on with a run that is half done, or with the one whose id is `resumed`. Otherwise it begins a new one.
        """
        footprint, own = job.known_footprint(), [job.new_state(0)]

        def require_free(snapshot: Snapshot) -> JobState:
            ours = _with_footprint(snapshot.ours[job.name], footprint)
            for other in snapshot.jobs:
                if other.holder and is_in_the_way(other, ours, self._clock()):
                    raise other.holder.refusal()
            return ours

        def take(conn: sa.Connection, snapshot: Snapshot) -> Checkpoint:
            ours = require_free(snapshot)
            run = ours.half_done_run or next((run for run in ours.open_runs if run.id == resumed), None)
            run = replace(run or self._new_run(ours, None), only_host=only_host)
            return self._start_try(state, conn, ours, run, Changes(), is_manual=True)

        # First without a lock: on SQLite, the other process may be inside one long statement.
        with state.database.connect() as conn:
            seen = read_snapshot(state, conn, own)
        require_free(
            Snapshot([replace(each, holder=None) if self._has_lost_its_process(each) else each for each in seen.jobs])
        )
        register_jobs(state, [job], since=None, now=self._clock())
        return self._locked(state, own, take, claimant=job)

    def end_claim(self, job: Job) -> None:
        self._claimed.discard(job.name)

    def _advance(self, claimant: Job | None) -> Checkpoint | None:
        self.register_jobs()
        state, ended = self._store.for_writing(), list[Run]()
        footprint = claimant.known_footprint() if claimant else None  # Its tables may have changed since its last run.

        def advance(conn: sa.Connection, snapshot: Snapshot) -> Checkpoint | None:
            ended.clear()  # The transaction may be tried again.
            if claimant and footprint:
                snapshot = _with_stored_footprint(state, conn, snapshot, claimant.name, footprint)
            decisions, checkpoint = plan(snapshot, self._clock()), None
            for decision in (decisions[own.name] for own in self.own_jobs if own.name in decisions):
                ended.extend(self._record_refusals(state, conn, decision))
                if claimant and decision.job.name == claimant.name and decision.action == "start":
                    checkpoint = self._start_waiting_run(state, conn, decision)
                else:
                    store_changes(state, conn, decision.job, decision.changes)
            return checkpoint

        checkpoint = self._locked(state, self.own_jobs, advance, claimant=claimant)
        for run in ended:
            self._listener.finished(run, Counts())
        return checkpoint

    def _locked(
        self,
        state: State,
        own: Sequence[JobState],
        change: Callable[[sa.Connection, Snapshot], T],
        *,
        claimant: Job | None,
    ) -> T:
        """Call `change` under the lock, with a snapshot that is rid of dead processes and of times from the future."""

        def write(conn: sa.Connection) -> T:
            if claimant:
                self.end_claim(claimant)  # An earlier try at this transaction has been rolled back.
            lock_order(state, conn)
            snapshot = read_snapshot(state, conn, own)
            if lost := list(filter(self._has_lost_its_process, snapshot.jobs)):
                _revoke_leases(state, conn, lost, self._settings.lease_duration)
                snapshot = read_snapshot(state, conn, own)
            if _forget_the_future(state, conn, snapshot, own, self._clock()):
                snapshot = read_snapshot(state, conn, own)
            return change(conn, snapshot)

        try:
            return state.database.write(write)
        except BaseException:
            if claimant:
                self.end_claim(claimant)
            raise

    def _has_lost_its_process(self, job: JobState) -> bool:
        holder = job.holder
        if holder is None:
            return False
        return holder.job not in self._claimed if holder.instance == instance_name() else holder.seconds_left <= 0

    def _record_refusals(self, state: State, conn: sa.Connection, decision: Decision) -> list[Run]:
        """Give history a run for what was missed or is left out, and return those runs."""
        job, now, ended = decision.job, self._clock(), []

        def record(times: DueTimes, ending: RunState, why: Failure) -> None:
            if new := self._first_run_for(state, conn, job, times):
                stored = insert_run(state, conn, new)
                run = replace(stored, state=ending, finished_at=now, duration_seconds=0, error=why)
                is_made_up = ending == "missed" and job.behind_since(now) is None  # by a run by hand
                has_trouble = is_trouble(run, job.schedule, now) and not is_made_up
                record_end(state, conn, job, run, transitions.on_trouble(run) if has_trouble else Changes())
                prune(state, conn, job, self._settings.history_limit)
                ended.append(run)

        stopped = job.scheduled_run
        if decision.refusal and job.waiting:
            record(job.waiting, "left_out", decision.refusal)
        elif decision.refusal and stopped and stopped.state == "interrupted":  # A failed one is trouble already.
            run = replace(stopped, state="cut_off", finished_at=stopped.finished_at or now, error=decision.refusal)
            end_run(state, conn, run, from_state=stopped.state)
            store_changes(state, conn, job, transitions.on_trouble(run))
            ended.append(run)
        if decision.missed:
            record(decision.missed, "missed", missed_because(job.name, decision.missed.last, now))
        return ended

    def _start_waiting_run(self, state: State, conn: sa.Connection, decision: Decision) -> Checkpoint | None:
        job = decision.job
        run = job.run_to_resume or self._first_run_for(state, conn, job, job.waiting)
        if run is None:
            store_changes(state, conn, job, decision.changes | transitions.on_already_run())
            return None
        return self._start_try(state, conn, job, run, decision.changes, is_manual=False)

    def _first_run_for(self, state: State, conn: sa.Connection, job: JobState, times: DueTimes | None) -> Run | None:
        """Make a new run for these times. None if they have had one, as when the clock has been put back."""
        assert times is not None
        # A run that looked early was not, if it is the clock that was behind. Then its time comes again, but late.
        even_if_early = self._clock() - times.last > GRACE and not job.is_the_reset
        if has_had_a_run(state, conn, job.name, times.last, even_if_early=even_if_early):
            return None
        return self._new_run(job, times.last)

    def _new_run(self, job: JobState, time: datetime | None) -> Run:
        return Run(
            job=job.name,
            state="running",
            fingerprint=job.fingerprint,
            scheduled_at=time,
            started_at=self._clock(),
            instance=instance_name(),
        )

    def _start_try(
        self, state: State, conn: sa.Connection, job: JobState, run: Run, changes: Changes, *, is_manual: bool
    ) -> Checkpoint:
        """Take the lease, and store the start of a try along with `changes`. `run` is new if it has no id."""
        if job.lease is None or job.lease_token is None:
            raise Contention("The job's lease is not stored yet.", "Try again.")
        lease = Lease(state, job.lease, job.lease_token + 1, self._settings.lease_duration)
        lease.take(conn, job.name)
        self._claimed.add(job.name)
        if run.id:
            run, postponed = resume_run(state, conn, run, instance_name()), read_lists(state, conn, run.id)
            store_changes(state, conn, job, changes | transitions.on_resumed())
            return Checkpoint(lease, job, run, postponed, is_manual=is_manual)

        run = insert_run(state, conn, run)
        changes = changes | transitions.on_new_run(job, run)
        started = replace(job, **changes)
        abandoned = [each for each in job.open_runs if each not in started.open_runs]
        if abandoned:
            delete_lists_of(state, conn, [each.id for each in abandoned])
        store_changes(state, conn, job, changes, closed_runs=abandoned)
        return Checkpoint(lease, started, run, {}, is_manual=is_manual)


def _revoke_leases(state: State, conn: sa.Connection, jobs: Sequence[JobState], grace: timedelta) -> None:
    """End the leases of these jobs' processes. Those may be only frozen, and must not wake up beside another run.

    A command cannot be resumed, so another process's lease for one first gets `grace`.
    """
    revoked = set()
    for job in jobs:
        assert job.holder
        may_be_alive = job.definition.is_command and job.holder.instance != instance_name()
        if may_be_alive and extend_once(state, conn, job.holder.lease, grace):
            continue
        if revoke(state, conn, job.holder.lease):
            revoked.add(job.holder.lease)
    for job in jobs:
        if job.holder and job.holder.lease in revoked:
            for run in job.open_runs:
                record_end(state, conn, job, orphaned(run), Changes())


def _forget_the_future(
    state: State, conn: sa.Connection, snapshot: Snapshot, own: Sequence[JobState], now: datetime
) -> bool:
    """Undo what was stored while a clock was ahead, and return whether there was any.

    Another daemon that is alive is left to undo its own. If its clock is still ahead, it would only run them again.
    """
    others, has_forgotten = {daemon.instance for daemon in snapshot.daemons} - {instance_name()}, False
    for job in (snapshot.ours[each.name] for each in own if each.name in snapshot.ours):
        if not job.has_times_from_the_future(now):
            continue
        if others.isdisjoint(instances_ahead(state, conn, job.name, now + GRACE)):
            log.warning("clock was ahead", job=job.name, action="forgetting the times that it stored")
            mark_early_runs(state, conn, job.name, now)
            served_until, succeeded_at = last_times(state, conn, job.name, now)
            changes = transitions.on_clock_put_right(job, now, served_until=served_until, last_success_at=succeeded_at)
            store_changes(state, conn, job, changes)
            has_forgotten = True
    return has_forgotten


def _with_footprint(job: JobState, footprint: Footprint) -> JobState:
    return replace(job, definition=replace(job.definition, footprint=footprint))


def _with_stored_footprint(
    state: State, conn: sa.Connection, snapshot: Snapshot, name: str, footprint: Footprint
) -> Snapshot:
    before = snapshot.ours.get(name)
    if before is None or before.definition.footprint == footprint:
        return snapshot
    job = _with_footprint(before, footprint)
    store_definition(state, conn, job)
    return replace(snapshot, jobs=[job if each is before else each for each in snapshot.jobs])
