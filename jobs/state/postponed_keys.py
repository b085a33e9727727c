"""`recrawl_locked_keys`: lists of keys that a run must come back to, because they were locked or refused."""

from collections.abc import Collection

import sqlalchemy as sa

from jobs.state.schema import POSTPONED_KEYS
from jobs.state.tables import State


def read_lists(state: State, conn: sa.Connection, run_id: int) -> dict[int, str]:
    c = state.table(POSTPONED_KEYS).c
    return {row.id: row.key_list for row in conn.execute(sa.select(c.id, c.key_list).where(c.run_id == run_id))}


def add_list(state: State, conn: sa.Connection, run_id: int, keys: str) -> int:
    return int(state.insert(conn, state.table(POSTPONED_KEYS), run_id=run_id, key_list=keys))


def delete_list(state: State, conn: sa.Connection, list_id: int) -> None:
    table = state.table(POSTPONED_KEYS)
    conn.execute(table.delete().where(table.c.id == list_id))


def delete_lists_of(state: State, conn: sa.Connection, run_ids: Collection[int]) -> None:
    """Delete these runs' lists by their own ids, so that the statement locks no list of another job's run."""
    table = state.table(POSTPONED_KEYS)
    for list_id in conn.scalars(sa.select(table.c.id).where(table.c.run_id.in_(run_ids))).all():
        delete_list(state, conn, list_id)
