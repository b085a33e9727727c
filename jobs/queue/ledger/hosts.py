"""What we store of hosts.

`recrawl_known_hosts` has what became of each host's released URLs. `recrawl_host_releases` has how much of its cap each
has used: a batch appends its counts, which is cheaper than updating a row for each host. `recrawl_paused_hosts` has the
hosts that `recrawl pause --host` is holding.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.db.key import in_integers
from jobs.queue.ledger.bulk import ROWS_AT_ONCE, chunks, digest, id_pages, upsert
from jobs.queue.policy.records import UNKNOWN_HOST, HostState
from jobs.queue.tables.hosts import Host, HostList, host_of_entry
from jobs.state.schema import HOST_RELEASES, HOSTS, PAUSED_HOSTS
from jobs.state.tables import State

_ROWS_PER_READ = 20


def count_down(state: State, conn: sa.Connection) -> int:
    """How many hosts were silent at the last reset."""
    hosts = state.table(HOSTS)
    return conn.execute(sa.select(sa.func.count()).where(state.ours(hosts), hosts.c.silent_since > 0)).scalar_one()


class HostStates:
    def __init__(self, state: State, *, over: "HostStates | None" = None) -> None:
        """For a preview, `state` is in memory and lies `over` the stored hosts, which are then read but not written."""
        self._state, self._below, self._table = state, over, state.table(HOSTS)
        self._ours = state.ours(self._table)

    def read(self, names: Collection[str]) -> dict[str, HostState]:
        """The state of each of `names`."""
        found = self._below.read(names) if self._below else dict.fromkeys(names, UNKNOWN_HOST)
        for ids in chunks(list(map(digest, names))):
            found.update(self._read(in_integers(self._table.c.host_id, ids, self._state.database.dialect)))
        return found

    def all(self) -> Iterator[tuple[str, HostState]]:
        """Read every host, some thousands at a time. A preview may give a host twice, and then the later counts."""
        if self._below:
            yield from self._below.all()
        host_id = self._table.c.host_id
        for ids in id_pages(self._state, host_id, self._ours, ROWS_AT_ONCE):
            yield from self._read(host_id.between(ids[0], ids[-1]))

    def write(self, conn: sa.Connection, hosts: Mapping[str, HostState]) -> None:
        rows = sorted((digest(name), name, *host) for name, host in hosts.items())  # In order, the server is quicker.
        upsert(self._state, conn, self._table, ("host_id", "host", *HostState._fields), rows)

    def idle_ids(self, since: int) -> Iterator[list[int]]:
        """The hosts that have had no release since that time and are owed none, in pages."""
        c = self._table.c
        return id_pages(
            self._state, c.host_id, self._ours & (c.released_at < since) & (c.missed_slots_since == 0), ROWS_AT_ONCE
        )

    def forget(self, conn: sa.Connection, ids: Sequence[int]) -> None:
        conn.execute(
            self._table.delete().where(
                self._ours, in_integers(self._table.c.host_id, ids, self._state.database.dialect)
            )
        )

    def _read(self, wanted: Condition) -> Iterator[tuple[str, HostState]]:
        query = sa.select(*(self._table.c[name] for name in ("host", *HostState._fields))).where(self._ours, wanted)
        with self._state.database.connect() as conn:
            names, *fields = self._state.database.dialect.columns(conn, query)
        return zip(names, map(HostState, *(map(int, field) for field in fields)), strict=True)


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


def read_paused_hosts(state: State, now: datetime, *, subdomains: bool) -> HostList:
    table = state.table(PAUSED_HOSTS)
    query = sa.select(table.c.host, table.c.paused_until).where(state.ours(table), table.c.paused_until > now)
    with state.database.connect() as conn:
        return HostList(((host_of_entry(host), end) for host, end in conn.execute(query)), subdomains=subdomains)


def pause_hosts(state: State, hosts: Collection[Host], until: datetime | None) -> None:
    """Pause the hosts until that time. With None, their pauses end."""
    table, names = state.table(PAUSED_HOSTS), set(map(str, hosts))

    def write(conn: sa.Connection) -> None:
        conn.execute(table.delete().where(state.ours(table), table.c.host.in_(names)))
        for name in names if until else ():
            state.insert(conn, table, host=name, paused_until=until)

    state.database.write(write)
