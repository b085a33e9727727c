"""`recrawl_leases`. A lease is the right to run a job for a while, on the database's clock.

Taking a lease raises its token. Every write of a run is conditional on that token, so a process that has lost its
lease cannot commit, however long it was frozen.
"""

import os
import secrets
import socket
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from jobs.errors import Busy, LeaseLost
from jobs.state.definitions import shared_jobs
from jobs.state.tables import State, declare

# The `queue` column holds the lease's name. `expires_at` is 0 once the lease has been given back.
LEASES = declare("leases", holder=sa.Text, job=sa.Text, token=sa.BigInteger, expires_at=sa.BigInteger)

ORDER = "/order"  # a row that nobody holds: claims lock it, and so go one at a time


@cache
def instance_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"  # containers share both name and pid


def own_lease_name(queue: str, job: str) -> str:
    """For a job that does not share the queue's lease, which has the queue's name."""
    return f"{queue[:120]}/{job}"  # the column holds 191 characters


def ensure_lease(state: State, name: str) -> None:
    state.ensure_row(state.table(LEASES), {"queue": name})


def lock_order(state: State, conn: sa.Connection) -> None:
    """Until this transaction ends, no other can claim a run. It writes the row, so that it holds on Galera too."""
    leases = state.table(LEASES)
    conn.execute(leases.update().where(leases.c.queue == ORDER).values(token=leases.c.token + 1))


def revoke(state: State, conn: sa.Connection, name: str) -> bool:
    """End a lease that has run out, so that a process which was only frozen cannot go on. False if it was renewed."""
    leases = state.table(LEASES)
    has_run_out = (leases.c.queue == name) & (leases.c.expires_at <= state.database.clock)
    return bool(
        conn.execute(leases.update().where(has_run_out).values(expires_at=0, token=leases.c.token + 1)).rowcount
    )


class Holder(NamedTuple):
    instance: str
    job: str
    seconds_left: float

    def refusal(self) -> Busy:
        return Busy(
            f"Job {self.job} is running on {self.instance}. Try again when it has finished; "
            f"if that process is dead, its lease ends in {max(self.seconds_left, 0):.0f} s.",
            self.job,
        )


def last_holder(state: State, conn: sa.Connection, name: str) -> Holder | None:
    """Whoever took the lease and has not given it back, even if it has run out."""
    return last_holders(state, conn).get(name)


def live_holders(state: State, conn: sa.Connection) -> dict[str, Holder]:
    """This queue's jobs that are running, on any replica."""
    shared = shared_jobs(state, conn)

    def is_ours(name: str, job: str) -> bool:
        return name == state.queue or any(
            name == own_lease_name(queue, job) for queue in (state.queue, *shared.get(job, ()))
        )

    holders = last_holders(state, conn).items()
    return {holder.job: holder for name, holder in holders if holder.seconds_left > 0 and is_ours(name, holder.job)}


def last_holders(state: State, conn: sa.Connection) -> dict[str, Holder]:
    """By the lease's name, for every queue."""
    c = state.table(LEASES).c
    query = sa.select(c.queue, c.holder, c.job, c.expires_at - state.database.clock).where(c.expires_at > 0)
    return {name: Holder(holder, job, left / 1000) for name, holder, job, left in conn.execute(query)}


@dataclass(frozen=True)
class Lease:
    state: State
    name: str
    token: int
    duration: timedelta

    @classmethod
    def take(cls, state: State, conn: sa.Connection, name: str, job: str, duration: timedelta) -> "Lease":
        """It is ours only once the transaction commits: on Galera, two nodes can both get this far."""
        leases, instance = state.table(LEASES), instance_name()
        this = leases.c.queue == name
        # We may hold it already without knowing, if a reply was lost.
        free = (leases.c.expires_at <= state.database.clock) | (leases.c.holder == instance)
        values = {"holder": instance, "job": job, "token": leases.c.token + 1, "expires_at": _end(state, duration)}
        if not conn.execute(leases.update().where(this, free).values(values)).rowcount:
            holder = last_holder(state, conn, name)
            raise holder.refusal() if holder else Busy("Another run has just taken the lease. Try again.")
        return cls(state, name, conn.execute(sa.select(leases.c.token).where(this)).scalar_one(), duration)

    def renew(self, conn: sa.Connection) -> None:
        """Raises if the lease is lost. It locks the lease's row, so no one can take over before this commits."""
        self._set_end(conn, _end(self.state, self.duration), self.state.table(LEASES).c.expires_at > 0)

    def give_back(self, conn: sa.Connection) -> None:
        self._set_end(conn, 0, sa.true())

    def _set_end(self, conn: sa.Connection, end: sa.ColumnElement[int] | int, only_if: sa.ColumnElement[bool]) -> None:
        leases = self.state.table(LEASES)
        update = leases.update().where(leases.c.queue == self.name, leases.c.token == self.token, only_if)
        if not conn.execute(update.values(expires_at=end)).rowcount:
            raise LeaseLost


def _end(state: State, duration: timedelta) -> sa.ColumnElement[int]:
    return state.database.clock + round(duration.total_seconds() * 1000)
