"""Whose turn it is. People order cron jobs by the clock: retry at 05:00, and delete what is left at 06:00.

So jobs that may use the same table run one at a time, in the order of their scheduled times. And a job that removes
rows is left out rather than run late, because it would take rows that have not had their turn with the other jobs.
"""

import threading
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from config.schedule import Schedule
from config.times import format_duration, parse_zone
from jobs.errors import PASSING, Busy, OutOfTurn, TooLate
from jobs.run.job import DatabaseJob
from jobs.run.owed import Work, owed_work
from jobs.state.daemons import live_instances
from jobs.state.definitions import Definition, delete_definitions, read_definitions, store_definition
from jobs.state.job_states import JobState, read_jobs
from jobs.state.leases import ORDER, ensure_lease, instance_name, last_holders, lock_order, own_lease_name, revoke
from jobs.state.owed_runs import drop_owed_runs
from jobs.state.runs import last_scheduled_run, mark_orphans
from jobs.state.tables import State

MOST_LATENESS = timedelta(minutes=5)
_PLACE_KEPT_FOR = timedelta(minutes=1)  # without a sign that the job is still waiting


class _Place(NamedTuple):
    """A waiting job keeps its place while further times of its schedule pass, so busy neighbours cannot starve it."""

    due_at: datetime
    seen_at: datetime


class Order:
    """What one process knows of its own jobs. It learns of other processes' jobs from their stored definitions."""

    def __init__(self) -> None:
        self._jobs: Sequence[DatabaseJob] = ()
        self._announced: Sequence[DatabaseJob] = self._jobs
        self._announcing = threading.Lock()
        self.definitions: dict[str, Definition] = {}
        self.places: dict[str, _Place] = {}

    def set_jobs(self, jobs: Sequence[DatabaseJob]) -> None:
        """The jobs that this process runs on schedule. Of two that are due at once, the first goes first."""
        self._jobs = jobs

    def announce(self, state: State) -> None:
        """Store the jobs' definitions, and delete those of jobs that have gone. It does so once for each list."""
        with self._announcing:
            if (jobs := self._jobs) is self._announced:
                return
            definitions = {job.name: self.define(state, job) for job in jobs}

            def write(conn: sa.Connection) -> None:
                lock_order(state, conn)
                others = live_instances(state, conn) - {instance_name()}
                stored = (each for each in read_definitions(state, conn) if each.queue == state.queue)
                gone = [each.job for each in stored if each.job not in definitions and each.daemon not in others]
                delete_definitions(state, conn, gone)
                drop_owed_runs(state, conn, gone + [job.name for job in jobs if not job.schedule.after])
                for definition in definitions.values():
                    store_definition(state, conn, definition)

            ensure_lease(state, ORDER)
            state.database.write(write)
            self.definitions, self._announced = definitions, jobs

    def define(self, state: State, job: DatabaseJob) -> Definition:
        """It asks the database which tables the job may use now."""
        names = [each.name for each in self._jobs]
        return Definition(
            queue=state.queue,
            job=job.name,
            lease=own_lease_name(state.queue, job.name) if job.has_own_lease else state.queue,
            schedule=job.schedule.text,
            zone=str(job.schedule.zone),
            after=job.schedule.after,
            rank=names.index(job.name) if job.name in names else len(names),
            fingerprint=job.fingerprint,
            footprint=job.footprint(),
            daemon=instance_name() if job.name in names else None,
        )

    def keep_place(self, job: str, due_at: datetime, now: datetime) -> None:
        self.places[job] = _Place(self.place_of(job, due_at, now), now)

    def place_of(self, job: str, due_at: datetime, now: datetime) -> datetime:
        place = self.places.get(job)
        return min(place.due_at, due_at) if place and abs(now - place.seen_at) < _PLACE_KEPT_FOR else due_at


class Neighbours:
    """One job among those that may use its tables, at one moment."""

    def __init__(self, order: Order, state: State, conn: sa.Connection, job: Definition, now: datetime) -> None:
        self._order, self._state, self._conn, self._job, self._now = order, state, conn, job, now
        known = {(each.queue, each.job): each for each in (*read_definitions(state, conn), *order.definitions.values())}
        known.pop((job.queue, job.job), None)
        self._twins = [each for each in known.values() if _is_the_same_job(each, job)]
        self._others = [
            each for each in known.values() if each not in self._twins and each.footprint.overlaps(job.footprint)
        ]

    def require_none_running(self, *, only_twins: bool = False) -> None:
        """Raises Busy. A twin is this very job in another queue."""
        holders = last_holders(self._state, self._conn)
        for each in self._twins if only_twins else (*self._twins, *self._others):
            holder = holders.get(each.lease)
            if holder and holder.job == each.job and holder.seconds_left > 0 and each.lease != self._job.lease:
                raise holder.refusal()

    def shut_out_frozen(self) -> None:
        """A process whose lease has run out may be only frozen, and must not wake up beside this job."""
        holders = last_holders(self._state, self._conn)
        for each in (*self._twins, *self._others):
            if (holder := holders.get(each.lease)) and holder.job == each.job and each.lease != self._job.lease:
                if not revoke(self._state, self._conn, each.lease):
                    raise holder.refusal()
                mark_orphans(self._state.of_queue(each.queue), self._conn, each.job)

    def require_turn(self, due_at: datetime, catch_up: bool | None) -> None:
        """Raises Busy if another job is owed a run that comes first."""
        for other, work in self._owed():
            if work.due_at is None or self._rank(other, work.due_at) > self._rank(self._job, due_at):
                continue
            failure = work.run.result.error if work.run and work.run.result.status in ("failure", "partial") else None
            # Under cron a job that met a lock would have waited, and would still have come before the clean-up.
            if failure is None or (failure.code in (*PASSING, "rows_locked") and self._may_harm(other, catch_up)):
                raise Busy(f"Job {other.job} goes first.", other.job)

    def refusal(self, work: Work, catch_up: bool | None) -> TooLate | None:
        """Why the work must be left for the job's next time, if it must."""
        if work.due_at is None or (work.run and work.run.has_a_step_in_doubt):  # that run only reports its doubt
            return None
        harmed = [other for other in self._others if self._may_harm(other, catch_up)]
        if (lateness := self._now - work.due_at) > MOST_LATENESS:
            missed = f"Its time was {format_duration(lateness)} ago, so it waits for its next time, as under cron."
            if harmed:
                why = f"Run late, it could remove rows that job {harmed[0].job} has not had its turn with."
                return TooLate(f"{missed} {why} If that does no harm, give it `-- catch-up: on`.")
            if catch_up is False and not (work.run and work.run.result.scheduled_at == work.due_at):
                return TooLate(f"{missed} To have missed times made up, give it `catch-up: on`.")
        for other in harmed:
            if self._was_left_out_just_before(other, work.due_at):
                return OutOfTurn(
                    f"Job {other.job} comes before it, and was too late to be run. So this job waits for its next "
                    "time too, because it could remove rows that the other has not had its turn with."
                )
        return None

    def _may_harm(self, other: Definition, catch_up: bool | None) -> bool:
        return (
            catch_up is not True and other.schedule != "off" and self._job.footprint.may_remove_rows_of(other.footprint)
        )

    def _was_left_out_just_before(self, other: Definition, due_at: datetime) -> bool:
        """Two daily jobs each come before the other. The one at 06:00 follows the one at 05:00, as that is nearer."""
        run = last_scheduled_run(self._state.of_queue(other.queue), self._conn, other.job, until=due_at)
        if not (run and run.result.scheduled_at and run.result.error and run.result.error.code == TooLate.code):
            return False
        following = _schedule(other).next_after(run.result.scheduled_at)
        return following is not None and due_at - run.result.scheduled_at < following - due_at

    def _owed(self) -> Iterator[tuple[Definition, Work]]:
        """Only a job that a live daemon has can keep another waiting."""
        alive = live_instances(self._state, self._conn) if self._others else set()
        for other in sorted(self._others, key=lambda each: each.rank):
            if other.schedule == "off" or not (self._is_ours(other) or other.daemon in alive - {instance_name()}):
                continue
            state = self._state.of_queue(other.queue)
            since = read_jobs(state, self._conn).get(other.job, JobState()).scheduled_since
            if since and (work := owed_work(state, self._conn, other, _schedule(other), since=since, now=self._now)):
                yield other, work

    def _rank(self, job: Definition, due_at: datetime) -> tuple[datetime, int, str, str]:
        place = self._order.place_of(job.job, due_at, self._now) if self._is_ours(job) else due_at
        return place, job.rank, job.queue, job.job

    def _is_ours(self, job: Definition) -> bool:
        return job.queue == self._state.queue and job.job in self._order.definitions


def _is_the_same_job(one: Definition, other: Definition) -> bool:
    return one.fingerprint is not None and (one.job, one.fingerprint) == (other.job, other.fingerprint)


def _schedule(job: Definition) -> Schedule:
    return Schedule.parse(job.schedule, parse_zone(job.zone))
