"""`recrawl_crawlers`: what the next reset needs to know of the last one."""

from dataclasses import dataclass

import sqlalchemy as sa
from pydantic import TypeAdapter

from jobs.state.schema import CRAWLERS
from jobs.state.tables import State


@dataclass(frozen=True, kw_only=True)
class LastReset:
    """It is stored as JSON, so a new field needs only a default."""

    began_at: int = 0  # of the last one that saw every skipped URL
    touched_at: int = 0  # when a run last found that a released URL had ended
    newest_key: int | None = None
    finished_keys: str = "0"  # a hexadecimal number, whose bit n says that the row `newest_key - n` was finished


_JSON = TypeAdapter(LastReset)


def read_last_reset(state: State) -> LastReset:
    table = state.table(CRAWLERS)
    with state.database.connect() as conn:
        return _JSON.validate_json(conn.scalar(sa.select(table.c.pace).where(state.ours(table))) or "{}")


def write_last_reset(state: State, conn: sa.Connection, last: LastReset) -> None:
    """The queue's lease keeps other writers out."""
    table, text = state.table(CRAWLERS), _JSON.dump_json(last).decode()
    if not conn.execute(table.update().where(state.ours(table)).values(pace=text)).rowcount:
        state.insert(conn, table, pace=text)
