"""`recrawl_jobs`: what is known of each job between runs. That is its schedule, its pause and its last success."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from config.schedule import Schedule
from jobs.state.definitions import of_our_jobs
from jobs.state.tables import Instant, State, declare

JOBS = declare(
    "jobs",
    job=sa.Text,
    schedule=sa.Text,
    scheduled_since=Instant,
    paused_until=Instant,
    last_success_at=Instant,
)

UNTIL_RESUMED = datetime(9999, 1, 1, tzinfo=UTC)
# A stored time further ahead than this came from a clock that was wrong, and must not hold up the runs until then.
CLOCK_SKEW = timedelta(hours=3)


@dataclass(frozen=True)
class JobState:
    schedule: str | None = None
    scheduled_since: datetime | None = None
    paused_until: datetime | None = None
    last_success_at: datetime | None = None
    owed_since: datetime | None = None  # the oldest success that it has yet to follow; only an overview has it

    def is_paused(self, now: datetime) -> bool:
        return self.paused_until is not None and self.paused_until > now

    def overdue(self, schedule: Schedule, now: datetime) -> timedelta:
        """How long ago the first scheduled time passed that no success has followed."""
        known = [time for time in (self.scheduled_since, self.last_success_at) if time and time < now + CLOCK_SKEW]
        due = self.owed_since if schedule.after else schedule.next_after(max(known)) if known else None
        return now - due if due and due < now and not self.is_paused(now) else timedelta()


def tolerated_skew(schedule: Schedule, now: datetime) -> timedelta:
    """How far ahead of `now` a time that has had its run can be, and still stand for the times before it.

    As in cron, a frequent job follows a clock that is put back, and the others are not repeated after a small step.
    """
    is_frequent = any(gap <= timedelta(hours=1) for gap in schedule.gaps(now, 1))
    return timedelta() if is_frequent else CLOCK_SKEW


def read_jobs(state: State, conn: sa.Connection) -> dict[str, JobState]:
    """An SQL job that several queues share has one pause, and one last success."""
    jobs = state.table(JOBS)
    query = sa.select(jobs.c.queue, jobs.c.job, *(jobs.c[name] for name in vars(JobState()) if name in jobs.c))
    rows = conn.execute(query.where(of_our_jobs(state, conn, jobs))).all()
    found = {job: JobState(*values) for queue, job, *values in rows if queue == state.queue}
    for row in rows:
        known = found.get(row.job, JobState())
        found[row.job] = replace(
            known,
            paused_until=max(filter(None, (known.paused_until, row.paused_until)), default=None),
            last_success_at=max(filter(None, (known.last_success_at, row.last_success_at)), default=None),
        )
    return found


def ensure_job(state: State, job: str) -> None:
    state.ensure_row(state.table(JOBS), {"job": job})


def lock_job(state: State, conn: sa.Connection, job: str) -> None:
    jobs = state.table(JOBS)
    conn.execute(sa.select(jobs.c.job).where(state.ours(jobs, job)).with_for_update())


def register(state: State, job: str, schedule: Schedule, now: datetime) -> datetime:
    """The time after which scheduled times are owed a run. A new or changed schedule is owed none from the past."""
    with state.database.connect() as conn:
        known = read_jobs(state, conn).get(job, JobState())
    since = known.scheduled_since
    if not (
        since
        and since <= now + tolerated_skew(schedule, now)
        and schedule.is_respelling_of(known.schedule or "off", since=since, now=now)
    ):
        since = now
    if (known.schedule, known.scheduled_since) != (schedule.identity, since):
        ensure_job(state, job)
        state.database.write(lambda conn: _update(state, conn, job, schedule=schedule.identity, scheduled_since=since))
    return since


def set_pause(state: State, job: str, until: datetime | None) -> None:
    jobs = state.table(JOBS)
    ensure_job(state, job)
    state.database.write(
        lambda conn: conn.execute(jobs.update().where(of_our_jobs(state, conn, jobs, job)).values(paused_until=until))
    )


def excuse(state: State, conn: sa.Connection, job: str, time: datetime) -> None:
    """The job is not overdue for this scheduled time, or for any before it."""
    jobs = state.table(JOBS)
    is_earlier = of_our_jobs(state, conn, jobs, job) & (jobs.c.scheduled_since < time)
    conn.execute(jobs.update().where(is_earlier).values(scheduled_since=time))


def note_success(state: State, conn: sa.Connection, job: str, at: datetime) -> None:
    _update(state, conn, job, last_success_at=at)


def _update(state: State, conn: sa.Connection, job: str, **values: datetime | str | None) -> None:
    jobs = state.table(JOBS)
    conn.execute(jobs.update().where(state.ours(jobs, job)).values(values))
