"""Finding a few hosts' rows through an index on the host column.

One host may be stored in many ways: `Hot.Example`, `hot.example.`, `https://hot.example:443`. So we hop through the
index from each distinct value to the next, read each value as a host, and then ask for the values that fit.
"""

from collections.abc import Iterator
from contextlib import suppress

import ada_url
import sqlalchemy as sa

from jobs.db.dialect import Column, Condition, Query, Value
from jobs.db.table import Table, as_text
from jobs.queue.tables.hosts import HostList, host_of_entry

_VALUES_PER_READ = 5000
_MOST_SPELLINGS = 5000  # Past this, a server would go through the table anyway.


class HostIndex:
    def __init__(self, table: Table, column: Column, name: str) -> None:
        self._table, self._column, self.name = table, column, name

    @classmethod
    def find(cls, table: Table, column: Column) -> "HostIndex | None":
        """An index that starts with the column, and keeps it in the order in which the server compares it."""
        kind = table.type_of(column)
        name = next((index.name for index in table.indexes if index.columns[0] == column.name), None)
        if name is None or not isinstance(kind, sa.String) or isinstance(kind, sa.Enum):
            return None
        with table.database.connect() as conn:
            return cls(table, column, name) if _can_hop(table, conn, column) else None

    def rows_of(self, hosts: HostList) -> Condition | None:
        """It holds for every row of these hosts, and perhaps for others. None if the index is of no help."""
        # A collation may take `exämple.com` for `example.com` and show us only one, so we ask for the plain names too.
        spellings: set[Value] = set(hosts.names)
        for name in hosts.names:
            with suppress(ValueError):
                spellings.add(ada_url.idna_to_unicode(name))
        for values in self._distinct_values():
            parsed = zip(values, map(host_of_entry, map(as_text, values)), strict=True)
            spellings.update(value for value, host in parsed if host and host in hosts)
            if len(spellings) > _MOST_SPELLINGS:
                return None
        return self._column.in_(spellings)

    def _distinct_values(self) -> Iterator[list[Value]]:
        after: Value = ""
        while True:
            with self._table.database.connect() as conn:
                query = self._grouped(after) if conn.dialect.name == "mysql" else self._hops(after)
                values = [value for value in conn.scalars(query) if value is not None]
            yield values
            if len(values) < _VALUES_PER_READ:
                return
            after = values[-1]

    def _grouped(self, after: Value) -> Query:
        """MySQL and MariaDB hop through an index by themselves."""
        column = self._column
        query = self._table.select(self.name, column).where(column > after)
        return query.group_by(column).order_by(column).limit(_VALUES_PER_READ)

    def _hops(self, after: Value) -> Query:
        first = sa.select(
            _next(self._column, after).scalar_subquery().label("host"), sa.literal_column("1", sa.Integer).label("hop")
        )
        hops = first.cte("recrawl_hops", recursive=True)
        following = sa.select(_next(self._column, hops.c.host).correlate(hops).scalar_subquery(), hops.c.hop + 1)
        hops = hops.union_all(following.where(hops.c.host.is_not(None), hops.c.hop < _VALUES_PER_READ))
        return sa.select(hops.c.host).order_by(hops.c.hop)


def _next(column: Column, after: Value) -> Query:
    return sa.select(column).where(column > after).order_by(column).limit(1)


def _can_hop(table: Table, conn: sa.Connection, column: Column) -> bool:
    """Whether the index can go from one host to the next. A hash index cannot, nor one in another collation."""
    return conn.dialect.name == "mysql" or not table.dialect.scans_a_table(conn, _next(column, ""))
