"""`recrawl_daemons`: one row for each daemon that is alive. Its times are on the database's clock."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from jobs.state.leases import instance_name
from jobs.state.tables import Instant, State, declare

DAEMONS = declare(
    "daemons",
    instance=sa.Text,
    version=sa.Text,
    started_at=Instant,
    seen_at=Instant,
    alive_until=sa.BigInteger,
    settings=sa.Text,
    failing_commands=sa.Text,
)


@dataclass(frozen=True, kw_only=True)
class DaemonRecord:
    instance: str
    version: str
    started_at: datetime
    seen_at: datetime
    settings: Mapping[str, str]  # by variable, less the secrets
    failing_commands: Collection[str] = ()  # the crontab jobs whose last run on that daemon failed


@dataclass(frozen=True, kw_only=True)
class SignOfLife:
    version: str
    settings: Mapping[str, str]
    failing_commands: Collection[str]
    uptime: float  # seconds
    valid_for: float  # seconds after which the daemon counts as dead, unless it has given another


def live_daemons(state: State, conn: sa.Connection) -> list[DaemonRecord]:
    """The oldest comes first."""
    daemons = state.table(DAEMONS)
    alive = daemons.select().where(state.ours(daemons), daemons.c.alive_until > state.database.clock)
    return [
        DaemonRecord(
            instance=row.instance,
            version=row.version,
            started_at=row.started_at,
            seen_at=row.seen_at,
            settings=json.loads(row.settings),
            failing_commands=json.loads(row.failing_commands),
        )
        for row in conn.execute(alive.order_by(daemons.c.started_at, daemons.c.instance))
    ]


def live_instances(state: State, conn: sa.Connection) -> set[str]:
    """Of every queue."""
    c = state.table(DAEMONS).c
    return set(conn.scalars(sa.select(c.instance).where(c.alive_until > state.database.clock)))


def record_alive(state: State, conn: sa.Connection, sign: SignOfLife) -> None:
    """A daemon that is new here also deletes the rows of the dead, so restarts do not make the table grow."""
    daemons, clock = state.table(DAEMONS), state.database.clock
    news = {
        "seen_at": clock,
        "alive_until": clock + round(sign.valid_for * 1000),
        "settings": json.dumps(sign.settings),
        "failing_commands": json.dumps(sorted(sign.failing_commands)),
    }
    if conn.execute(daemons.update().where(_is(state, [instance_name()])).values(news)).rowcount:
        return
    dead = sa.select(daemons.c.instance).where(state.ours(daemons), daemons.c.alive_until <= clock)
    if instances := conn.scalars(dead).all():
        conn.execute(daemons.delete().where(_is(state, instances), daemons.c.alive_until <= clock))
    started_at = clock - round(sign.uptime * 1000)
    state.insert(conn, daemons, instance=instance_name(), version=sign.version, started_at=started_at, **news)


def record_stopped(state: State, conn: sa.Connection) -> None:
    conn.execute(state.table(DAEMONS).delete().where(_is(state, [instance_name()])))


def _is(state: State, instances: Collection[str]) -> sa.ColumnElement[bool]:
    daemons = state.table(DAEMONS)
    return state.ours(daemons) & daemons.c.instance.in_(instances)
