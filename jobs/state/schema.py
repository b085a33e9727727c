"""Our tables, as queries see them. Each has a column `queue`, and times are milliseconds since the epoch.

The migrations in `versions/` create them. Those also leave tables that only earlier releases used.
"""

from datetime import datetime

import sqlalchemy as sa

from config.times import from_ms, to_ms
from jobs.db.dialect import SERVER_CODEC, SqlType

TABLES = sa.MetaData()


class Instant(sa.TypeDecorator[datetime]):
    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_ms(value)

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else from_ms(value)


class Text(sa.TypeDecorator[str]):
    """A character that the database cannot hold is stored as `?`. PostgreSQL holds no NUL."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        codec = getattr(dialect, SERVER_CODEC, "utf-8")
        return value and value.replace("\0", "?").encode(codec, errors="replace").decode(codec)


def _table(name: str, /, **types: type[SqlType]) -> sa.Table:
    columns = (sa.Column(column, kind, primary_key=column == "id") for column, kind in types.items())
    return sa.Table(f"recrawl_{name}", TABLES, sa.Column("queue", Text), *columns)


# Jobs and their runs

JOB_STATES = _table(  # `JobState` says what the columns mean.
    "job_states",
    job=Text,
    definition=Text,
    fingerprint=Text,
    lease=Text,
    schedule=Text,
    scheduled_since=Instant,
    paused_until=Instant,
    last_success_at=Instant,
    succeeded_by_hand_at=Instant,
    last_trigger_at=Instant,
    first_trigger_at=Instant,
    served_until=Instant,
    waiting_first=Instant,
    waiting_last=Instant,
    begun_first=Instant,
    scheduled_run_id=sa.BigInteger,
    manual_run_id=sa.BigInteger,
    whole_since=Instant,
    lease_extended_to=sa.BigInteger,
    failure=Text,
    stall=Text,
    tries_success=sa.BigInteger,
    tries_partial=sa.BigInteger,
    tries_failure=sa.BigInteger,
    tries_interrupted=sa.BigInteger,
    rows_affected=sa.BigInteger,
    last_rows=sa.BigInteger,
)
# Here `queue` holds the lease's name. `expires_at` is 0 once the lease has been given back.
LEASES = _table("leases", holder=Text, job=Text, token=sa.BigInteger, expires_at=sa.BigInteger)
RUNS = _table(
    "runs",
    id=sa.Integer,
    job=Text,
    slot=Instant,  # the scheduled time, where it must be unique; a local command runs on every host
    scheduled_at=Instant,
    started_at=Instant,
    finished_at=Instant,
    duration_seconds=sa.Double,
    status=Text,  # a `RunState`
    instance=Text,
    only_host=Text,
    tries=sa.Integer,
    retry_at=sa.BigInteger,  # on the database's clock
    position=Text,
    rows_locked=sa.BigInteger,
    error_code=Text,
    error_message=Text,
    rows_affected=sa.BigInteger,
)
RUN_FACTS = _table("run_facts", run_id=sa.BigInteger, facts=Text)
POSTPONED_KEYS = _table("locked_keys", id=sa.Integer, run_id=sa.BigInteger, key_list=Text)
JOB_DAYS = _table("job_days", job=Text, day=sa.Integer, totals=Text)

# Daemons

DAEMONS = _table(
    "daemons",
    instance=Text,
    version=Text,
    started_at=Instant,
    seen_at=Instant,
    alive_until=sa.BigInteger,
    settings=Text,
    failing_commands=Text,
)
NOTICES = _table("notices", subject=Text, kind=Text, since=Instant, told_at=Instant, sender=Text, serial=sa.BigInteger)

# Released URLs and their hosts

FAILED_URLS = _table(
    "failed_urls",
    key_id=sa.BigInteger,
    key_text=Text,
    url_crc=sa.BigInteger,  # so that the failures do not pass to another URL that reuses the key
    failures=sa.BigInteger,
    attempts=sa.BigInteger,
    released_at=sa.BigInteger,
    first_released_at=sa.BigInteger,
)
OPEN_RELEASES = _table(
    "releases",
    id=sa.BigInteger,
    run_id=sa.BigInteger,
    released_at=sa.BigInteger,
    key_list=Text,
    host_list=Text,
    crc_list=Text,
)
HOST_RELEASES = _table("host_releases", id=sa.BigInteger, counts=Text)
HOSTS = _table(  # `HostState` says what the columns mean.
    "known_hosts",
    host_id=sa.BigInteger,
    host=Text,
    finished=sa.BigInteger,
    failed_again=sa.BigInteger,
    released_at=sa.BigInteger,
    silent_since=sa.BigInteger,
    owed_since=sa.BigInteger,
)
PAUSED_HOSTS = _table("paused_hosts", host=Text, paused_until=Instant)
CRAWLERS = _table("crawlers", pace=Text)
DAYS = _table("days", day=sa.Integer, totals=Text)
