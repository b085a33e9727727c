"""The name under which our tables know a queue: that of the URL table, with its schema unless that is ours too."""

from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.dialect import Dialect
from jobs.state.migrate import VERSION_TABLE
from jobs.state.schema import JOB_STATES, RUNS
from jobs.state.tables import State

_UNIQUE_IN_A_QUEUE = ("job", "day", "key_id", "host", "subject", "instance")


class QueueName(NamedTuple):
    name: str
    formers: tuple[str, ...] = ()  # Up to 0.3.0 the name went by PostgreSQL's search path, which can change.


def name_queue(conn: sa.Connection, dialect: Dialect, schema: str | None, table: str, ours: str | None) -> QueueName:
    """A schema that is None is looked up on the search path."""
    default = conn.dialect.default_schema_name
    schema = schema or dialect.schema_of(conn, table) or default
    ours = ours or dialect.schema_of(conn, VERSION_TABLE) or default
    name = table if schema == ours else f"{schema}.{table}"
    if conn.dialect.name != "postgresql":
        return QueueName(name)
    places = ((table, ours), (f"{default}.{table}", default))
    inspector = sa.inspect(conn)
    return QueueName(name, tuple(each for each, at in places if each != name and not inspector.has_table(table, at)))


def adopt(state: State, former: str) -> None:
    """Move what is stored under a former name to the present one. Where both have a row, the former's is the later."""
    jobs, runs = state.table(JOB_STATES), state.table(RUNS)

    def write(conn: sa.Connection) -> None:
        if not conn.scalar(sa.select(jobs.c.job).where(jobs.c.queue == former).limit(1)):
            return
        conn.execute(runs.update().where(runs.c.queue == former).values(slot=None))
        for table in state.metadata.tables.values():
            if table.name == "recrawl_leases":
                continue
            if "id" not in table.c and "run_id" not in table.c:
                other = table.alias()
                is_the_same = (other.c[name] == table.c[name] for name in _UNIQUE_IN_A_QUEUE if name in table.c)
                has_a_twin = sa.exists().where(other.c.queue == former, *is_the_same)
                conn.execute(table.delete().where(state.ours(table), has_a_twin))
            conn.execute(table.update().where(table.c.queue == former).values(queue=state.queue))

    state.database.write(write)
