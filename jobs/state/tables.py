"""Our tables as they are after the newest migration. Times are milliseconds since the epoch."""

from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from config.times import EPOCH
from jobs.errors import DatabaseError
from jobs.result import Counts
from jobs.sql.database import Database
from jobs.sql.dialect import Condition

_MILLISECOND = timedelta(milliseconds=1)


def to_ms(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def from_ms(ms: int) -> datetime:
    return EPOCH + ms * _MILLISECOND


class _Instant(sa.TypeDecorator[datetime]):
    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_ms(value)

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else from_ms(value)


class State:
    """One queue's share of the tables."""

    def __init__(self, database: Database, schema: str | None, queue: str) -> None:
        self.database, self.schema, self.queue = database, schema, queue
        self.metadata = sa.MetaData(schema=schema)
        self.leases = self._table("leases", holder=sa.Text, job=sa.Text, token=sa.BigInteger, expires_at=sa.BigInteger)
        self.jobs = self._table(
            "jobs",
            job=sa.Text,
            schedule=sa.Text,
            scheduled_since=_Instant,
            paused_until=_Instant,
            last_success_at=_Instant,
        )
        self.runs = self._table(
            "runs",
            id=sa.Integer,
            job=sa.Text,
            slot=_Instant,  # the scheduled time, where it must be unique: commands run on every host
            scheduled_at=_Instant,
            started_at=_Instant,
            finished_at=_Instant,
            duration_seconds=sa.Double,
            status=sa.Text,
            instance=sa.Text,
            only_host=sa.Text,
            tries=sa.Integer,
            retry_at=sa.BigInteger,
            position=sa.Text,
            rows_locked=sa.BigInteger,
            error_code=sa.Text,
            error_message=sa.Text,
            **dict.fromkeys(vars(Counts()), sa.BigInteger),
        )
        self.locked_keys = self._table("locked_keys", id=sa.Integer, run_id=sa.BigInteger, key_list=sa.Text)
        self.host_releases = self._table("host_releases", id=sa.Integer, counts=sa.Text)
        self.attempts = self._table(
            "attempts",
            key_id=sa.BigInteger,
            key_text=sa.Text,
            url_crc=sa.BigInteger,
            attempts=sa.Integer,
            released_at=sa.BigInteger,
        )

    def ours(self, table: sa.Table, job: str | None = None) -> Condition:
        in_queue = table.c.queue == self.queue
        return in_queue if job is None else in_queue & (table.c.job == job)

    def insert(self, conn: sa.Connection, table: sa.Table, **values: Any) -> Any:
        """Returns the new row's id, if the table has one."""
        key = conn.execute(table.insert().values(queue=self.queue, **values)).inserted_primary_key
        return key[0] if key else None

    def ensure_row(self, table: sa.Table, job: str | None = None) -> None:
        """Replicas race to insert it, and any winner will do."""

        def exists() -> bool:
            with self.database.connect() as conn:
                return conn.scalar(sa.select(table.c.queue).where(self.ours(table, job))) is not None

        try:
            if not exists():
                self.database.write(lambda conn: self.insert(conn, table, **({"job": job} if job else {})))
        except DatabaseError:
            if not exists():
                raise

    def _table(self, name: str, **types: Any) -> sa.Table:
        columns = (sa.Column(column, kind, primary_key=column == "id") for column, kind in types.items())
        return sa.Table(f"recrawl_{name}", self.metadata, sa.Column("queue", sa.Text), *columns)
