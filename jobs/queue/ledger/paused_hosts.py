"""`recrawl_paused_hosts`: the hosts whose URLs `recrawl pause --host` is holding."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from jobs.queue.tables.hosts import Host, HostList, host_of_entry
from jobs.state.schema import PAUSED_HOSTS
from jobs.state.tables import State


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
