"""Our tables. A first install, a repair and a dry run's tables in memory are all made from this file.

The migrations in `versions/` lead to the same tables, and a test holds the two equal. So a column keeps the name that
it was released with. Where that name no longer fits, `key` gives the one that the code uses.

Each table has a column `queue`, with the name of the URL table. Times are milliseconds since the epoch.
"""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from config.times import from_ms, to_ms
from jobs.db.dialect import SERVER_CODEC, SqlType

TABLES = sa.MetaData()
VERSION_TABLE = "recrawl_schema_version"  # Alembic's, with one row: the last migration that the tables have had
# Releases up to 0.4.0 created these too. They are empty once their rows have been migrated.
UNUSED_TABLES = (
    "recrawl_attempts",
    "recrawl_definitions",
    "recrawl_host_states",
    "recrawl_hosts",
    "recrawl_jobs",
    "recrawl_open_releases",
    "recrawl_owed_runs",
    "recrawl_run_details",
    "recrawl_url_states",
)


class Instant(sa.TypeDecorator[datetime]):
    """A time that Python sees as a datetime."""

    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_ms(value)

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else from_ms(value)


class Text(sa.TypeDecorator[str]):
    """Text of up to 64 KB. A character that the database cannot hold is stored as `?`. PostgreSQL holds no NUL."""

    impl: type[SqlType] | SqlType = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        codec = getattr(dialect, SERVER_CODEC, "utf-8")
        return value and value.replace("\0", "?").encode(codec, errors="replace").decode(codec)


class ShortText(Text):
    impl = sa.String
    cache_ok = True


class LongText(Text):
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> SqlType:
        return mysql.LONGTEXT() if dialect.name == "mysql" else sa.Text()


def _table(name: str, *items: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(
        name,
        TABLES,
        sa.Column("queue", ShortText(191), nullable=False),
        *items,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    )


def _id() -> sa.Column[Any]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), sa.Identity(), primary_key=True)


def _number(name: str, *, key: str | None = None) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, key=key, nullable=False, server_default="0")


# Jobs and their runs

# One row for each job: its definition, its pause, its waiting run and its totals. `JobState` explains the columns.
JOB_STATES = _table(
    "recrawl_job_states",
    sa.Column("job", ShortText(64)),
    sa.Column("definition", LongText),
    sa.Column("fingerprint", ShortText(128)),
    sa.Column("lease", ShortText(191)),
    sa.Column("schedule", Text, key="schedule_identity"),
    sa.Column("stall", Text),
    sa.Column("failure", LongText),
    sa.Column("scheduled_since", Instant),
    sa.Column("paused_until", Instant),
    sa.Column("last_success_at", Instant),
    sa.Column("last_trigger_at", Instant),
    sa.Column("first_trigger_at", Instant),
    sa.Column("served_until", Instant),
    sa.Column("waiting_first", Instant),
    sa.Column("waiting_last", Instant),
    sa.Column("begun_first", Instant),
    sa.Column("scheduled_run_id", sa.BigInteger),
    sa.Column("manual_run_id", sa.BigInteger),
    sa.Column("whole_since", Instant, key="unbatched_since"),
    sa.Column("succeeded_by_hand_at", Instant),
    sa.Column("lease_extended_to", sa.BigInteger),
    sa.Column("last_rows", sa.BigInteger),
    _number("rows_affected"),
    _number("tries_success"),
    _number("tries_partial"),
    _number("tries_failure"),
    _number("tries_interrupted"),
    sa.PrimaryKeyConstraint("queue", "job"),
)

# Who may run a job now. Here `queue` holds the lease's name. `expires_at` is 0 once the lease has been given back.
LEASES = _table(
    "recrawl_leases",
    sa.Column("holder", ShortText(300)),
    sa.Column("job", ShortText(64)),
    _number("token"),
    _number("expires_at"),
    sa.PrimaryKeyConstraint("queue"),
)

# The history: one row for each run, with its checkpoint and how it ended.
RUNS = _table(
    "recrawl_runs",
    _id(),
    sa.Column("job", ShortText(64), nullable=False),
    sa.Column("status", ShortText(16), nullable=False),  # a `RunState`
    # The scheduled time, where that may have only one run. A local command runs on every host.
    sa.Column("slot", Instant, key="claimed_time"),
    sa.Column("scheduled_at", Instant),
    sa.Column("started_at", Instant),
    sa.Column("finished_at", Instant),
    sa.Column("duration_seconds", sa.Double),
    sa.Column("instance", ShortText(300)),
    sa.Column("only_host", ShortText(300)),
    sa.Column("position", LongText),
    _number("tries"),
    _number("retry_at"),  # on the database's clock
    _number("rows_affected"),
    _number("rows_locked"),
    # These six stay at 0, because `RUN_FACTS` has such counts. An account without ALTER could not drop them.
    *map(_number, ("urls_unparsed", "cooldowns_expired")),
    *map(_number, ("held_parked", "held_cooldown", "held_backoff", "held_host_limit")),
    sa.Column("error_code", ShortText(64)),
    sa.Column("error_message", Text),
    sa.UniqueConstraint("queue", "job", "claimed_time", name="recrawl_runs_slot"),
)

# What only some runs have, such as held URLs, steps and output, as the JSON of `RunFacts`.
RUN_FACTS = _table(
    "recrawl_run_facts",
    sa.Column("run_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("facts", LongText, nullable=False),
)

# Lists of keys that a run must come back to, because their rows were locked or refused.
POSTPONED_KEYS = _table(
    "recrawl_locked_keys",
    _id(),
    sa.Column("run_id", sa.BigInteger, nullable=False),
    sa.Column("key_list", LongText, nullable=False),
)

# Each job's daily totals of the runs that have been pruned from the history, as the JSON of `JobDay`.
JOB_DAYS = _table(
    "recrawl_job_days",
    sa.Column("job", ShortText(64)),
    sa.Column("day", sa.Integer, autoincrement=False),
    sa.Column("totals", Text, nullable=False),
    sa.PrimaryKeyConstraint("queue", "job", "day"),
)

# Daemons

# One row for each daemon that is alive, with its settings. Its times are on the database's clock.
DAEMONS = _table(
    "recrawl_daemons",
    sa.Column("instance", ShortText(300)),
    sa.Column("version", ShortText(64)),
    sa.Column("started_at", Instant),
    sa.Column("seen_at", Instant),
    sa.Column("alive_until", sa.BigInteger),
    sa.Column("settings", LongText),
    sa.Column("failing_commands", LongText),
    sa.PrimaryKeyConstraint("queue", "instance"),
)

# The last notification about each subject, so that replicas do not repeat each other.
NOTICES = _table(
    "recrawl_notices",
    sa.Column("subject", ShortText(191)),
    sa.Column("kind", ShortText(16)),
    sa.Column("since", Instant),
    sa.Column("told_at", Instant),
    sa.Column("sender", ShortText(300)),
    _number("serial"),
    sa.PrimaryKeyConstraint("queue", "subject"),
)

# Released URLs and their hosts

# The failed retries of each URL, until that URL is finished.
FAILED_URLS = _table(
    "recrawl_failed_urls",
    sa.Column("key_id", sa.BigInteger, autoincrement=False),  # the URL's key if that is an integer, or else a digest
    sa.Column("key_text", Text),  # the key, if it is no integer
    _number("url_crc"),  # so that the failures do not pass to another URL that reuses the key
    _number("failures"),
    _number("attempts"),
    _number("released_at"),
    _number("first_released_at"),
    sa.PrimaryKeyConstraint("queue", "key_id"),
)

# Released URLs whose outcome is not known yet, in one row for each batch.
OPEN_RELEASES = _table(
    "recrawl_releases",
    _id(),
    _number("run_id"),
    _number("released_at"),
    sa.Column("key_list", LongText, nullable=False),
    sa.Column("host_list", LongText, nullable=False),
    sa.Column("crc_list", LongText, nullable=False),
)

# How much of its cap each host has used since the last reset began, in one row for each batch.
HOST_RELEASES = _table("recrawl_host_releases", _id(), sa.Column("counts", LongText, nullable=False))

# What became of each host's releases, and since when it has been silent. `HostState` explains the columns.
HOSTS = _table(
    "recrawl_known_hosts",
    sa.Column("host_id", sa.BigInteger, autoincrement=False),  # a digest of the name
    sa.Column("host", ShortText(253), nullable=False),
    _number("finished"),
    _number("failed_again"),
    _number("released_at"),
    _number("silent_since"),
    _number("owed_since", key="missed_slots_since"),
    sa.PrimaryKeyConstraint("queue", "host_id"),
)

# The hosts that `recrawl pause --host` is holding.
PAUSED_HOSTS = _table(
    "recrawl_paused_hosts",
    sa.Column("host", ShortText(300)),
    sa.Column("paused_until", Instant, nullable=False, server_default="0"),
    sa.PrimaryKeyConstraint("queue", "host"),
)

# What the next reset needs to know of the last one, as the JSON of `LastReset`.
LAST_RESET = _table(
    "recrawl_crawlers", sa.Column("pace", Text, key="facts", nullable=False), sa.PrimaryKeyConstraint("queue")
)

# What became of the released URLs on each day, for the report, as the JSON of `Day`.
DAYS = _table(
    "recrawl_days",
    sa.Column("day", sa.Integer, autoincrement=False),
    sa.Column("totals", LongText, nullable=False),
    sa.PrimaryKeyConstraint("queue", "day"),
)
