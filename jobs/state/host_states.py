"""`recrawl_hosts`: what became of each host's released URLs, and whether the host seems down."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Condition
from jobs.db.integers import in_integers
from jobs.state.bulk import digest, id_pages, quoter, upsert
from jobs.state.tables import State, declare

UpOrDown = Literal["up", "down", "unknown"]


class HostState(NamedTuple):
    """What we know of a host. Times are milliseconds since the epoch."""

    finished: int = 0  # released URLs that the crawler finished, in all
    failed_again: int = 0  # released URLs that it skipped again, in all
    released_at: int = 0  # the latest release that a reset has looked at
    answered_at: int = 0  # when a reset last found one of the host's URLs finished
    earned: int = 0  # how many URLs that answer allows the host
    failed_rounds: int = 0  # releases in a row of which every URL failed
    pending_rounds: int = 0  # releases in a row that have no verdict yet
    down_since: int = 0  # the first failed release of the latest outage
    back_at: int = 0  # when a reset last found an outage to be over

    @property
    def is_down(self) -> bool:
        return self.failed_rounds > 0

    @property
    def up_or_down(self) -> UpOrDown:
        return "down" if self.is_down else "up" if self.answered_at else "unknown"

    @property
    def past_outage(self) -> range:
        """The release times at which the host was down. It is empty until the host is back."""
        return range(self.down_since, self.back_at)


HOSTS = declare("hosts", host_id=sa.BigInteger, host=sa.Text, **dict.fromkeys(HostState._fields, sa.BigInteger))
UNKNOWN_HOST = HostState()
_ROWS_AT_ONCE = 5000


def count_down(state: State, conn: sa.Connection) -> int:
    """How many hosts seemed down at the last reset."""
    hosts = state.table(HOSTS)
    query = sa.select(sa.func.count()).where(state.ours(hosts), hosts.c.failed_rounds > 0)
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

    def write(self, conn: sa.Connection, hosts: Mapping[str, HostState]) -> None:
        quote = quoter(conn)
        rows = [f"{digest(name):d},{quote(name)},{','.join(map(int.__repr__, host))}" for name, host in hosts.items()]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            columns = ("host_id", "host", *HostState._fields)
            upsert(self._state, conn, self._table, columns, rows[start : start + _ROWS_AT_ONCE])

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
        columns = [self._table.c[name] for name in ("host_id", *HostState._fields)]
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            query = sa.select(*columns).where(self._among(ids[start : start + _ROWS_AT_ONCE]))
            with self._state.database.connect() as conn:
                flat = self._state.database.dialect.integers(conn, query)
            for place in range(0, len(flat), len(columns)):
                found[flat[place]] = HostState._make(flat[place + 1 : place + len(columns)])
        return found

    def _id_pages(self, wanted: Condition) -> Iterator[list[int]]:
        return id_pages(self._state, self._table.c.host_id, self._state.ours(self._table) & wanted, _ROWS_AT_ONCE)

    def _among(self, ids: Sequence[int]) -> Condition:
        return self._state.ours(self._table) & in_integers(self._table.c.host_id, ids)
