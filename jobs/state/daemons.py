"""`recrawl_daemons`: one row for each daemon that is alive. Its times are on the database's clock."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from jobs.state.leases import instance_name
from jobs.state.schema import DAEMONS
from jobs.state.tables import State

_JOBS, _GIVEN = "jobs", "given"  # the keys under which the stored settings list them


@dataclass(frozen=True, kw_only=True)
class DaemonRecord:
    queue: str = ""
    instance: str
    version: str
    started_at: datetime
    seen_at: datetime
    settings: Mapping[str, str]  # by variable, less the secrets
    given: Collection[str] = ()  # those variables that are not just a default, or implied by another
    jobs: Collection[str] = ()
    failing_commands: Collection[str] = ()  # the local commands whose last run on that daemon failed


def live_daemons(state: State, conn: sa.Connection) -> list[DaemonRecord]:
    """List the live daemons of every queue, the oldest first."""
    daemons = state.table(DAEMONS)
    alive = daemons.select().where(daemons.c.alive_until > state.database.clock)
    return list(map(_record, conn.execute(alive.order_by(daemons.c.started_at, daemons.c.instance)).mappings()))


def _record(row: sa.RowMapping) -> DaemonRecord:
    settings = json.loads(row["settings"])
    return DaemonRecord(
        queue=row["queue"],
        instance=row["instance"],
        version=row["version"],
        started_at=row["started_at"],
        seen_at=row["seen_at"],
        jobs=frozenset(settings.pop(_JOBS, "").split()),
        given=frozenset(settings.pop(_GIVEN, "").split()),
        settings=settings,
        failing_commands=json.loads(row["failing_commands"]),
    )


def record_alive(state: State, conn: sa.Connection, daemon: DaemonRecord, valid_for: float) -> None:
    """It counts as dead after `valid_for` seconds. One that is new here also deletes the rows of the dead."""
    daemons, clock = state.table(DAEMONS), state.database.clock
    news = {
        "seen_at": clock,
        "alive_until": clock + round(valid_for * 1000),
        "settings": json.dumps({**daemon.settings, _JOBS: " ".join(daemon.jobs), _GIVEN: " ".join(daemon.given)}),
        "failing_commands": json.dumps(sorted(daemon.failing_commands)),
    }
    if conn.execute(daemons.update().where(_is(state, [daemon.instance])).values(news)).rowcount:
        return
    dead = sa.select(daemons.c.instance).where(state.ours(daemons), daemons.c.alive_until <= clock)
    if instances := conn.scalars(dead).all():
        conn.execute(daemons.delete().where(_is(state, instances), daemons.c.alive_until <= clock))
    started_at = clock - round((daemon.seen_at - daemon.started_at).total_seconds() * 1000)
    state.insert(conn, daemons, instance=daemon.instance, version=daemon.version, started_at=started_at, **news)


def record_stopped(state: State, conn: sa.Connection) -> None:
    conn.execute(state.table(DAEMONS).delete().where(_is(state, [instance_name()])))


def _is(state: State, instances: Collection[str]) -> sa.ColumnElement[bool]:
    daemons = state.table(DAEMONS)
    return state.ours(daemons) & daemons.c.instance.in_(instances)
