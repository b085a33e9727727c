"""`recrawl_host_releases`: how many URLs each host has had since the last reset began.

Each batch appends its counts, which is cheaper than updating a row for each host.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import sqlalchemy as sa

from jobs.queue.ledger.bulk import id_pages
from jobs.state.schema import HOST_RELEASES
from jobs.state.tables import State

_ROWS_PER_READ = 20


def cap_group(host: str, cap_rule: int) -> str:
    """The name under which a URL is counted. The URLs of a rule for some error have a cap of their own."""
    return f"{host} {cap_rule}" if cap_rule else host


def read_host_releases(state: State, wanted: Callable[[Iterable[str]], set[str]] = set) -> Counter[str]:
    """`wanted` picks from some hosts' names those that the caller has a use for."""
    table, total = state.table(HOST_RELEASES), Counter[str]()
    for ids in id_pages(state, table.c.id, state.ours(table), _ROWS_PER_READ):
        with state.database.connect() as conn:
            for counts in map(json.loads, conn.scalars(sa.select(table.c.counts).where(table.c.id.in_(ids)))):
                hosts = wanted(group.partition(" ")[0] for group in counts)
                total.update({group: count for group, count in counts.items() if group.partition(" ")[0] in hosts})
    return total


def add_host_releases(state: State, conn: sa.Connection, counts: Mapping[str, int]) -> None:
    if counts:
        state.insert(conn, state.table(HOST_RELEASES), counts=json.dumps(counts))


def clear_host_releases(state: State, conn: sa.Connection) -> None:
    table = state.table(HOST_RELEASES)
    conn.execute(table.delete().where(state.ours(table)))
