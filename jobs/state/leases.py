"""`recrawl_leases`. A lease is the right to run a job for a while, on the database's clock.

Taking a lease raises its token. Every write of a run is conditional on that token, so a process that has lost its
lease cannot commit, however long it was frozen.
"""

import os
import secrets
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from jobs.errors import Busy, LeaseLost
from jobs.state.schema import JOB_STATES, LEASES
from jobs.state.tables import State

ORDER = "/order"  # a row that nobody holds: claims lock it, and so go one at a time
_OF_A_PROCESS = "/process/"
_ROUND_TRIPS_IN_A_LEASE, _LONGEST_ON_A_SLOW_LINK = 50, timedelta(minutes=1)


@cache
def instance_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"  # containers share both name and pid


def own_lease_name(queue: str, job: str) -> str:
    """The name of the lease of a job that does not share the queue's."""
    return f"{queue[:120]}/{job}"  # the column holds 191 characters


def ensure_lease(state: State, name: str) -> None:
    state.ensure_row(state.table(LEASES), {"queue": name})


def lock_order(state: State, conn: sa.Connection) -> None:
    """Until this transaction ends, no other can claim a run. It writes the row, so that it holds on Galera too."""
    leases = state.table(LEASES)
    if not conn.execute(leases.update().where(leases.c.queue == ORDER).values(token=leases.c.token + 1)).rowcount:
        state.insert(conn, leases, queue=ORDER)  # Somebody has emptied the table.


class Holder(NamedTuple):
    """Whoever has taken a lease and has not given it back, even if it has run out."""

    lease: str
    instance: str
    job: str | None  # None for the lease under which a process runs its local commands
    seconds_left: float

    def refusal(self) -> Busy:
        return Busy(
            f"Job {self.job} is running on {self.instance}. Try again when it has finished; "
            f"if that process is dead, its lease ends in {max(self.seconds_left, 0):.0f} s.",
            self.job,
        )


def live_holders(state: State, conn: sa.Connection) -> list[Holder]:
    """List the leases that are in force, in every queue."""
    c, clock = state.table(LEASES).c, state.database.clock
    rows = conn.execute(sa.select(c.queue, c.holder, c.job, c.expires_at - clock).where(c.expires_at > clock))
    return [Holder(name, instance, job, left / 1000) for name, instance, job, left in rows]


def revoke(state: State, conn: sa.Connection, name: str) -> bool:
    """End a lease that has run out, so that a process which was only frozen cannot go on. False if it was renewed.

    A lease of this process's own is ended even if it has not run out: a lost reply has left it behind.
    """
    leases = state.table(LEASES)
    is_over = (leases.c.expires_at <= state.database.clock) | (leases.c.holder == instance_name())
    update = leases.update().where(leases.c.queue == name, leases.c.expires_at > 0, is_over)
    return bool(conn.execute(update.values(expires_at=0, token=leases.c.token + 1)).rowcount)


def extend_once(state: State, conn: sa.Connection, name: str, duration: timedelta) -> bool:
    """Give a lease that has run out more time, unless it has not been renewed since it last got that.

    A lock on our tables, as during a dump, keeps a live holder from renewing. This gives it the chance afterwards.
    """
    leases, jobs = state.table(LEASES), state.table(JOB_STATES)
    expires_at = sa.select(leases.c.expires_at).where(leases.c.queue == name)
    had_its_chance = sa.select(jobs.c.job).where(jobs.c.lease == name, jobs.c.lease_extended_to.in_(expires_at))
    if conn.scalar(had_its_chance.limit(1)):
        return False
    has_run_out = (leases.c.queue == name) & leases.c.expires_at.between(1, state.database.clock)
    if conn.execute(leases.update().where(has_run_out).values(expires_at=_end(state, duration))).rowcount:
        conn.execute(jobs.update().where(jobs.c.lease == name).values(lease_extended_to=conn.scalar(expires_at)))
    return True


def renew_process_lease(state: State, conn: sa.Connection, duration: timedelta) -> None:
    """Say that this process's local commands are still running. It keeps nobody out, so it needs no token."""
    leases, name = state.table(LEASES), _OF_A_PROCESS + instance_name()
    if not conn.execute(
        leases.update().where(leases.c.queue == name).values(expires_at=_end(state, duration))
    ).rowcount:
        left_behind = leases.c.queue.startswith(_OF_A_PROCESS) & (leases.c.expires_at <= state.database.clock)
        if names := conn.scalars(sa.select(leases.c.queue).where(left_behind)).all():
            conn.execute(leases.delete().where(leases.c.queue.in_(names), left_behind))
        state.insert(conn, leases, queue=name, holder=instance_name(), expires_at=_end(state, duration))


@dataclass
class Lease:
    state: State
    name: str
    token: int
    duration: timedelta

    def take(self, conn: sa.Connection, job: str) -> None:
        """It is ours only once the transaction commits: on Galera, two nodes can both get this far."""
        leases = self.state.table(LEASES)
        is_free = (leases.c.queue == self.name) & (leases.c.token == self.token - 1) & (leases.c.expires_at == 0)
        values = {
            "holder": instance_name(),
            "job": job,
            "token": self.token,
            "expires_at": _end(self.state, self.duration),
        }
        began = time.monotonic()
        if not conn.execute(leases.update().where(is_free).values(values)).rowcount:
            raise Busy("Another run has just taken the lease. Try again.")
        self._lengthen_if_slow(conn, time.monotonic() - began)

    def renew(self, conn: sa.Connection) -> None:
        """Raises if the lease is lost. It locks the lease's row, so no one can take over before this commits."""
        began = time.monotonic()
        self._set_end(conn, _end(self.state, self.duration), self.state.table(LEASES).c.expires_at > 0)
        self._lengthen_if_slow(conn, time.monotonic() - began)

    def give_back(self, conn: sa.Connection) -> None:
        self._set_end(conn, 0, sa.true())

    def _lengthen_if_slow(self, conn: sa.Connection, round_trip: float) -> None:
        """On a slow link a short lease would run out before it could be renewed."""
        needed = min(timedelta(seconds=_ROUND_TRIPS_IN_A_LEASE * round_trip), _LONGEST_ON_A_SLOW_LINK)
        if needed > 1.5 * self.duration:
            self.duration = needed
            self._set_end(conn, _end(self.state, needed), sa.true())

    def _set_end(self, conn: sa.Connection, end: sa.ColumnElement[int] | int, only_if: sa.ColumnElement[bool]) -> None:
        leases = self.state.table(LEASES)
        update = leases.update().where(leases.c.queue == self.name, leases.c.token == self.token, only_if)
        if self.state.is_outdated or not conn.execute(update.values(expires_at=end)).rowcount:
            raise LeaseLost


def _end(state: State, duration: timedelta) -> sa.ColumnElement[int]:
    return state.database.clock + round(duration.total_seconds() * 1000)
