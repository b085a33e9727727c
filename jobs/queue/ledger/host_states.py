"""`recrawl_host_states`: what became of each host's released URLs, and whether the host seems down."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.db.key import in_integers
from jobs.queue.ledger.bulk import digest, id_pages, quoter, upsert
from jobs.queue.policy.host_state import UNKNOWN_HOST, HostState, Round, Span, Stamp
from jobs.state.schema import HOSTS
from jobs.state.tables import State

_VERSION = 1  # of the JSON. A new meaning for an old field needs a new one, and a migration.
_ROWS_AT_ONCE = 5000


def count_down(state: State, conn: sa.Connection) -> int:
    """How many hosts seemed down at the last reset."""
    hosts = state.table(HOSTS)
    query = sa.select(sa.func.count()).where(state.ours(hosts), hosts.c.is_down == 1)
    return conn.execute(query).scalar_one()


class HostStates:
    def __init__(self, state: State, *, over: "HostStates | None" = None) -> None:
        """For a preview, `state` is in memory and lies `over` the stored hosts, which are then read but not written."""
        self._state, self._below = state, over
        self._table = state.table(HOSTS)

    def read(self, names: Collection[str]) -> dict[str, HostState]:
        """The state of each of `names`."""
        name_of = {digest(name): name for name in names}
        found = self._read(list(name_of))
        return {name: found.get(host_id, UNKNOWN_HOST) for host_id, name in name_of.items()}

    def each(self, names: Collection[str]) -> Iterator[tuple[str, HostState]]:
        """The same, with only some thousands in memory at a time."""
        listed = list(names)
        for start in range(0, len(listed), _ROWS_AT_ONCE):
            yield from self.read(listed[start : start + _ROWS_AT_ONCE]).items()

    def those_down(self, names: Collection[str]) -> dict[str, HostState]:
        return {name: host for name, host in self.each(names) if host.is_down}

    def write(self, conn: sa.Connection, hosts: Mapping[str, HostState]) -> None:
        quote, listed = quoter(conn), list(hosts.items())
        for start in range(0, len(listed), _ROWS_AT_ONCE):
            rows = (
                f"{digest(name):d},{quote(name)},{quote(dump_state(host))},{host.released_at:d},{host.is_down:d}"
                for name, host in listed[start : start + _ROWS_AT_ONCE]
            )
            upsert(self._state, conn, self._table, ("host_id", "host", "state", "released_at", "is_down"), rows)

    def names(self) -> Iterator[list[str]]:
        """Every host's name, in pages. A preview may give a name twice."""
        if self._below:
            yield from self._below.names()
        for ids in self._id_pages(sa.true()):
            with self._state.database.connect() as conn:
                names = list(conn.scalars(sa.select(self._table.c.host).where(self._among(ids))))
            yield names

    def idle_ids(self, since: int) -> Iterator[list[int]]:
        """The hosts that have had no release since that time, in pages."""
        return self._id_pages(self._table.c.released_at < since)

    def forget(self, conn: sa.Connection, ids: Sequence[int]) -> None:
        conn.execute(self._table.delete().where(self._among(ids)))

    def _read(self, ids: list[int]) -> dict[int, HostState]:
        found = self._below._read(ids) if self._below else {}
        c, database = self._table.c, self._state.database
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            query = sa.select(c.host_id, c.state).where(self._among(ids[start : start + _ROWS_AT_ONCE]))
            with database.connect() as conn:
                host_ids, states = database.dialect.columns(conn, query)
            found.update(zip(map(int, host_ids), map(load_state, states), strict=True))
        return found

    def _id_pages(self, wanted: Condition) -> Iterator[list[int]]:
        return id_pages(self._state, self._table.c.host_id, self._state.ours(self._table) & wanted, _ROWS_AT_ONCE)

    def _among(self, ids: Sequence[int]) -> Condition:
        return self._state.ours(self._table) & in_integers(self._table.c.host_id, ids)


def dump_state(host: HostState) -> str:
    fields = {name: value for name, value in host._asdict().items() if value != HostState._field_defaults[name]}
    return json.dumps({"version": _VERSION, **fields}, separators=(",", ":"))


def load_state(text: str) -> HostState:
    fields = json.loads(text)
    del fields["version"]
    host = HostState(**fields)
    if not fields.keys() & {"round", "excused", "not_excused"}:
        return host
    spans, stamps = tuple(map(Span._make, host.excused)), tuple(map(Stamp._make, host.not_excused))
    return host._replace(round=Round._make(host.round), excused=spans, not_excused=stamps)
