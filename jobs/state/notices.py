"""`recrawl_notices`: the last notification about each subject, so that replicas do not repeat each other."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from jobs.state.schema import NOTICES
from jobs.state.tables import State

Kind = Literal["began", "reminder", "over"]


@dataclass(frozen=True, kw_only=True)
class Notice:
    kind: Kind
    since: datetime  # when the trouble was first seen
    told_at: datetime
    sender: str | None = None  # the daemon that is sending it; None once a receiver has taken it
    serial: int = 0  # one more than that of the notice which it replaced


def read_notices(state: State, conn: sa.Connection) -> dict[str, Notice]:
    notices = state.table(NOTICES)
    return {
        row.subject: Notice(kind=row.kind, since=row.since, told_at=row.told_at, sender=row.sender, serial=row.serial)
        for row in conn.execute(notices.select().where(state.ours(notices), notices.c.serial > 0))
    }


def store_notice(state: State, subject: str, notice: Notice) -> bool:
    """False if another replica was first to replace the notice before this one."""
    notices = state.table(NOTICES)
    update = notices.update().where(_is(state, subject, notice.serial - 1)).values(vars(notice))
    state.ensure_row(notices, {"subject": subject})
    return state.database.write(lambda conn: bool(conn.execute(update).rowcount))


def mark_delivered(state: State, subject: str, serial: int) -> None:
    update = state.table(NOTICES).update().where(_is(state, subject, serial)).values(sender=None)
    state.database.write(lambda conn: conn.execute(update))


def _is(state: State, subject: str, serial: int) -> sa.ColumnElement[bool]:
    notices = state.table(NOTICES)
    return state.ours(notices) & (notices.c.subject == subject) & (notices.c.serial == serial)
