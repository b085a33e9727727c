"""Create the tables. MySQL commits each DDL statement, so every step must be safe to repeat."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")


def upgrade() -> None:
    _create(
        "recrawl_leases",
        sa.Column("holder", sa.String(300)),
        sa.Column("job", sa.String(64)),
        *_counters("token", "expires_at"),
        sa.PrimaryKeyConstraint("queue"),
    )
    _create(
        "recrawl_jobs",
        sa.Column("job", sa.String(64)),
        sa.Column("schedule", sa.Text),
        *_times("scheduled_since", "paused_until", "last_success_at"),
        sa.PrimaryKeyConstraint("queue", "job"),
    )
    _create(
        "recrawl_runs",
        _id(),
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        *_times("slot", "scheduled_at", "started_at", "finished_at"),
        sa.Column("duration_seconds", sa.Double),
        sa.Column("instance", sa.String(300)),
        sa.Column("only_host", sa.String(300)),
        sa.Column("position", LONG_TEXT),
        *_counters("tries", "retry_at", "rows_affected", "rows_locked", "urls_unparsed", "cooldowns_expired"),
        *_counters("held_parked", "held_cooldown", "held_backoff", "held_host_limit"),
        sa.Column("error_code", sa.String(64)),
        sa.Column("error_message", sa.Text),
        sa.UniqueConstraint("queue", "job", "slot", name="recrawl_runs_slot"),
    )
    _create(
        "recrawl_locked_keys",
        _id(),
        sa.Column("run_id", sa.BigInteger, nullable=False),
        sa.Column("key_list", LONG_TEXT, nullable=False),
    )
    _create("recrawl_host_releases", _id(), sa.Column("counts", LONG_TEXT, nullable=False))
    _create(
        "recrawl_attempts",
        sa.Column("key_id", sa.BigInteger, autoincrement=False),
        sa.Column("key_text", sa.Text),
        *_counters("url_crc", "attempts", "released_at"),
        sa.PrimaryKeyConstraint("queue", "key_id"),
    )


def _create(name: str, *items: sa.schema.SchemaItem) -> None:
    op.create_table(
        name,
        sa.Column("queue", sa.String(191), nullable=False),
        *items,
        schema=op.get_context().version_table_schema,
        if_not_exists=True,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    )


def _id() -> sa.Column[Any]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), sa.Identity(), primary_key=True)


def _counters(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.BigInteger, nullable=False, server_default="0") for name in names]


def _times(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.BigInteger) for name in names]
