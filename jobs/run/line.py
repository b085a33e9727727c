"""The line of waiting runs, in our tables. It stores what `plan` decides, and claims the run whose turn it is.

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
from jobs.run.announce import announce
from jobs.run.health import is_trouble
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.run.plan import Decision, is_in_the_way, missed_because, plan
from jobs.state.checkpoint import Checkpoint
from jobs.state.history import as_stored, orphaned, prune, record_end
from jobs.state.job_states import dump_failure, place_in_line, read_snapshot, store_definition, store_times, update_job
from jobs.state.leases import Lease, extend_once, instance_name, lock_order, revoke
from jobs.state.postponed_keys import delete_lists_of, read_lists
from jobs.state.runs import end_run, has_had_a_run, insert_run, instances_ahead, last_times, mark_early_runs, resume_run
from jobs.state.schema import JOB_STATES
from jobs.state.snapshot import GRACE, DueTimes, JobState, Snapshot
from jobs.state.store import StateStore
from jobs.state.tables import State

log = structlog.get_logger()
T = TypeVar("T")


class Line:
    def __init__(
        self, store: StateStore, settings: StateSettings, listener: Listener, clock: Callable[[], datetime]
    ) -> None:
        self._store, self._settings, self._listener, self._clock = store, settings, listener, clock
        self._jobs: Sequence[Job] = ()
        self.own_jobs: Sequence[JobState] = ()
        self._unannounced_since: datetime | None = None
        self._claimed: set[str] = set()  # the jobs that this process is running

    def set_jobs(self, jobs: Sequence[Job]) -> None:
        """The jobs that this process runs on schedule. Of two that are due at once, the first goes first."""
        self.own_jobs = [job.new_state(rank) for rank, job in enumerate(jobs)]
        self._jobs, self._unannounced_since = jobs, self._unannounced_since or self._clock()

    def announce(self) -> None:
        """Store the jobs, unless that has been done since `set_jobs`. Their times count from that call."""
        jobs, since, now = self._jobs, self._unannounced_since, self._clock()
        if since:
            announce(self._store.for_writing(), jobs, since=min(since, now), now=now)
            if jobs is self._jobs:
                self._unannounced_since = None

    def look(self) -> Snapshot:
        """Read a snapshot without any lock."""
        state = self._store.for_writing()
        with state.database.connect() as conn:
            return read_snapshot(state, conn, self.own_jobs)

    def is_settled(self, snapshot: Snapshot, decisions: Mapping[str, Decision]) -> bool:
        """Whether all that the plan says is stored already, but for the runs that it would start."""
        own = [snapshot.ours[job.name] for job in self.own_jobs if job.name in snapshot.ours]
        if any(
            job.scheduled_since is None or not (job.definition.is_local or job.lease_token is not None) for job in own
        ):
            self._unannounced_since = self._unannounced_since or self._clock()  # Our tables are new, or were emptied.
        has_news = any(_has_news(job, decisions[job.name]) for job in own if job.name in decisions)
        has_news |= any(job.has_times_from_the_future(self._clock()) for job in own)
        return not (has_news or self._unannounced_since or any(map(self._has_lost_its_process, snapshot.jobs)))

    def settle(self) -> None:
        """Store which times have joined the line, and record the runs that are missed or left out."""
        self._advance(None)

    def claim(self, job: Job) -> Checkpoint | None:
        """Settle the line, and claim the job's waiting run if it is its turn. `release` must follow a claim."""
        return self._advance(job)

    def claim_by_hand(self, state: State, job: Job, *, only_host: str | None, resumed: int | None) -> Checkpoint:
        """It jumps the line, but raises Busy rather than run beside a job on the same table.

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
            return self._start(state, conn, ours, run, is_manual=True)

        # First without a lock: on SQLite, the other process may be inside one long statement.
        with state.database.connect() as conn:
            seen = read_snapshot(state, conn, own)
        require_free(
            Snapshot([replace(each, holder=None) if self._has_lost_its_process(each) else each for each in seen.jobs])
        )
        announce(state, [job], since=None, now=self._clock())
        return self._locked(state, own, take, claimant=job)

    def release(self, job: Job) -> None:
        self._claimed.discard(job.name)

    def _advance(self, claimant: Job | None) -> Checkpoint | None:
        self.announce()
        state, ended = self._store.for_writing(), list[Run]()
        footprint = claimant.known_footprint() if claimant else None  # Its tables may have changed since its last run.

        def advance(conn: sa.Connection, snapshot: Snapshot) -> Checkpoint | None:
            ended.clear()
            if claimant and footprint:
                snapshot = _with_stored_footprint(state, conn, snapshot, claimant.name, footprint)
            decisions, checkpoint = plan(snapshot, self._clock()), None
            for decision in (decisions[own.name] for own in self.own_jobs if own.name in decisions):
                job = decision.job
                is_starting = claimant is not None and job.name == claimant.name and decision.action == "start"
                if decision.missed or decision.refusal:
                    job = self._record_refusals(state, conn, decision, ended)
                if is_starting and (run := job.run_to_resume or self._first_run_for(state, conn, job, job.waiting)):
                    checkpoint = self._start(state, conn, job, run, is_manual=False)
                elif is_starting:
                    update_job(state, conn, job, **place_in_line(replace(job, waiting=None)))
                elif _has_news(snapshot.ours[job.name], decision):
                    update_job(state, conn, job, **_only_changes(snapshot.ours[job.name], job))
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
        def write(conn: sa.Connection) -> T:
            if claimant:
                self.release(claimant)  # An earlier try at this transaction has been rolled back.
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
                self.release(claimant)
            raise

    def _has_lost_its_process(self, job: JobState) -> bool:
        if not (holder := job.holder):
            return False
        return holder.job not in self._claimed if holder.instance == instance_name() else holder.seconds_left <= 0

    def _record_refusals(self, state: State, conn: sa.Connection, decision: Decision, ended: list[Run]) -> JobState:
        """Give history a run for what was missed or is left out. Returns the job without those runs."""
        job, now = decision.job, self._clock()

        def record(times: DueTimes, ending: RunState, why: Failure) -> None:
            if new := self._first_run_for(state, conn, job, times):
                run = replace(
                    insert_run(state, conn, new), state=ending, finished_at=now, duration_seconds=0, error=why
                )
                is_made_up = ending == "missed" and job.behind_since(now) is None  # by a run by hand
                record_end(state, conn, job, run, is_trouble=is_trouble(run, job.schedule, now) and not is_made_up)
                prune(state, conn, job, self._settings.history_limit)
                ended.append(run)

        if decision.refusal:
            if job.waiting:
                record(job.waiting, "left_out", decision.refusal)
            elif (stopped := job.scheduled_run) and stopped.state == "interrupted":  # A failed one is trouble already.
                run = replace(stopped, state="cut_off", finished_at=stopped.finished_at or now, error=decision.refusal)
                end_run(state, conn, run, from_state=stopped.state)
                update_job(state, conn, job, failure=dump_failure(as_stored(run)))
                ended.append(run)
        if decision.missed:
            record(decision.missed, "missed", missed_because(job.name, decision.missed.last, now))
        return replace(job, waiting=None, begun=job.begun if job.running_on else None) if decision.refusal else job

    def _first_run_for(self, state: State, conn: sa.Connection, job: JobState, times: DueTimes | None) -> Run | None:
        """None if that time has had a run, as when the clock has been put back."""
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

    def _start(self, state: State, conn: sa.Connection, job: JobState, run: Run, *, is_manual: bool) -> Checkpoint:
        """Take the lease, and store the start of a try. `run` is new if it has no id."""
        if job.lease is None or job.lease_token is None:
            raise Contention("The job's lease is not stored yet.", "Try again.")
        lease = Lease(state, job.lease, job.lease_token + 1, self._settings.lease_duration)
        lease.take(conn, job.name)
        self._claimed.add(job.name)
        if run.id:
            run, postponed = resume_run(state, conn, run, instance_name()), read_lists(state, conn, run.id)
            update_job(state, conn, job, unbatched_since=None, **place_in_line(job))
            return Checkpoint(lease, job, run, postponed, is_manual=is_manual)

        run, before = insert_run(state, conn, run), job
        if is_manual:
            job = replace(job, manual_run=run)
        else:
            job = replace(job, scheduled_run=run, manual_run=None, begun=job.in_line, waiting=None)
        if abandoned := [each for each in before.open_runs if each not in job.open_runs]:
            delete_lists_of(state, conn, [each.id for each in abandoned])
        update_job(
            state,
            conn,
            job,
            scheduled_run_id=job.scheduled_run and job.scheduled_run.id,
            manual_run_id=job.manual_run and job.manual_run.id,
            rows_affected=state.table(JOB_STATES).c.rows_affected
            + sum(each.counts.rows_affected for each in abandoned),
            unbatched_since=None,
            **place_in_line(job),
        )
        return Checkpoint(lease, job, run, {}, is_manual=is_manual)


def _has_news(stored: JobState, decision: Decision) -> bool:
    return decision.action == "leave out" or decision.job.served_until != stored.served_until


def _only_changes(stored: JobState, job: JobState) -> dict[str, datetime | None]:
    """A run of the job may be ending at this moment, and what that writes must stand."""
    before = place_in_line(stored)
    return {column: value for column, value in place_in_line(job).items() if value != before[column]}


def _revoke_leases(state: State, conn: sa.Connection, jobs: Sequence[JobState], grace: timedelta) -> None:
    """Their processes may be only frozen, and must not wake up beside another run.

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
                record_end(state, conn, job, orphaned(run))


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
            store_times(
                state, conn, job.without_the_future(now, served_until=served_until, last_success_at=succeeded_at)
            )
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
    store_definition(state, conn, job := _with_footprint(before, footprint))
    return replace(snapshot, jobs=[job if each is before else each for each in snapshot.jobs])
