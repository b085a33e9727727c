"""Add definitions, owed runs, daily totals and first releases. Keep counts and hosts as JSON, and give cursors a step.

The account may lack ALTER and DROP, so the old columns and tables stay. Each statement is safe to repeat.
"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0005"
down_revision = "0004"

LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
HELD = ("held_parked", "held_cooldown", "held_backoff", "held_host_limit")
COUNTS = ("urls_unparsed", "cooldowns_expired")
HOST_FIELDS = (
    "finished",
    "failed_again",
    "released_at",
    "answered_at",
    "earned",
    "failed_rounds",
    "pending_rounds",
    "down_since",
    "back_at",
)
URL_FIELDS = ("url_crc", "attempts", "released_at")
OUTCOMES = ("finished", "failed_again", "pending")
BROKE_OFF = '[[],null,"broke off"]'  # the position of a statement that failed halfway, and must not be repeated

Expression = sa.ColumnElement[str]


def upgrade() -> None:
    _create(
        "recrawl_definitions",
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("fingerprint", sa.String(128)),
        sa.Column("definition", LONG_TEXT, nullable=False),
        sa.PrimaryKeyConstraint("queue", "job"),
    )
    _create(
        "recrawl_run_facts",
        sa.Column("run_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("facts", LONG_TEXT, nullable=False),
    )
    _create(
        "recrawl_host_states",
        sa.Column("host_id", sa.BigInteger, autoincrement=False),
        sa.Column("host", sa.String(253), nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("released_at", sa.BigInteger, nullable=False),
        sa.Column("is_down", sa.SmallInteger, nullable=False),
        sa.PrimaryKeyConstraint("queue", "host_id"),
    )
    _create("recrawl_crawlers", sa.Column("pace", sa.Text, nullable=False), sa.PrimaryKeyConstraint("queue"))
    _create(
        "recrawl_owed_runs",
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("due_at", sa.BigInteger, autoincrement=False),
        sa.PrimaryKeyConstraint("queue", "job", "due_at"),
    )
    _create(
        "recrawl_url_states",
        sa.Column("key_id", sa.BigInteger, autoincrement=False),
        sa.Column("key_text", sa.Text),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in (*URL_FIELDS, "first_released_at")),
        sa.PrimaryKeyConstraint("queue", "key_id"),
    )
    _create(
        "recrawl_days",
        sa.Column("day", sa.Integer, autoincrement=False),
        sa.Column("totals", LONG_TEXT, nullable=False),
        sa.PrimaryKeyConstraint("queue", "day"),
    )
    _create(
        "recrawl_job_days",
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("day", sa.Integer, autoincrement=False),
        sa.Column("totals", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("queue", "job", "day"),
    )
    _copy_facts()
    _copy_hosts()
    _copy_attempts()
    _add_steps_to_positions()


def _copy_facts() -> None:
    runs = _table("recrawl_runs", "queue", "id", "position", *HELD, *COUNTS)
    details = _table("recrawl_run_details", "run_id", "fingerprint", "rows_failed", "held_probing", *OUTCOMES)
    facts = _table("recrawl_run_facts", "queue", "run_id", "facts")
    held = {name.removeprefix("held_"): _number(runs.c[name]) for name in HELD}
    json = _object(
        version=sa.literal("1"),
        fingerprint=sa.func.coalesce(sa.literal('"') + details.c.fingerprint + '"', "null", type_=sa.Text),
        counts=_object(
            held=_object(probing=_number(details.c.held_probing), **held),
            **{name: _number(runs.c[name]) for name in COUNTS},
        ),
        outcomes=_object(**{name: _number(details.c[name]) for name in OUTCOMES}),
        rows_failed=_number(details.c.rows_failed),
        is_final=sa.case((runs.c.position == BROKE_OFF, "true"), else_="false"),
    )
    rows = sa.select(runs.c.queue, runs.c.id, json).outerjoin_from(runs, details, details.c.run_id == runs.c.id)
    copied = facts.alias("copied")
    is_new = ~sa.exists().where(copied.c.run_id == runs.c.id)
    op.execute(facts.insert().from_select(["queue", "run_id", "facts"], rows.where(is_new)))
    op.execute(details.delete())


def _copy_hosts() -> None:
    old = _table("recrawl_hosts", "queue", "host_id", "host", *HOST_FIELDS)
    new = _table("recrawl_host_states", "queue", "host_id", "host", "state", "released_at", "is_down")
    json = _object(version=sa.literal("1"), **{name: _number(old.c[name]) for name in HOST_FIELDS})
    zero, one = sa.literal_column("0", sa.Integer), sa.literal_column("1", sa.Integer)
    is_down = sa.case((old.c.failed_rounds > zero, one), else_=zero)
    rows = sa.select(old.c.queue, old.c.host_id, old.c.host, json, old.c.released_at, is_down)
    copied = new.alias("copied")
    is_new = ~sa.exists().where(copied.c.queue == old.c.queue, copied.c.host_id == old.c.host_id)
    op.execute(new.insert().from_select(list(new.c.keys()), rows.where(is_new)))
    op.execute(old.delete())


def _copy_attempts() -> None:
    """The last release is the earliest that is known."""
    old = _table("recrawl_attempts", "queue", "key_id", "key_text", *URL_FIELDS)
    new = _table("recrawl_url_states", *old.c.keys(), "first_released_at")
    rows = sa.select(old, old.c.released_at.label("first_released_at"))
    copied = new.alias("copied")
    is_new = ~sa.exists().where(copied.c.queue == old.c.queue, copied.c.key_id == old.c.key_id)
    op.execute(new.insert().from_select(list(new.c.keys()), rows.where(is_new)))
    op.execute(old.delete())


def _add_steps_to_positions() -> None:
    runs = _table("recrawl_runs", "position")
    position = runs.c.position
    op.execute(runs.update().where(position == "done").values(position="[1]"))
    op.execute(runs.update().where(position == BROKE_OFF).values(position="[0]"))
    with_step = sa.literal("[0,") + sa.func.substr(position, 2, type_=sa.Text)
    op.execute(runs.update().where(sa.func.substr(position, 1, 2) == "[[").values(position=with_step))


def _object(**members: Expression) -> Expression:
    """SQL that writes a JSON object. Each member is SQL that writes JSON."""
    text: Expression = sa.literal("{")
    for place, (name, value) in enumerate(members.items()):
        text = text + f'{"," if place else ""}"{name}":' + value
    return text + "}"


def _number(column: Expression) -> Expression:
    return sa.cast(sa.func.coalesce(column, sa.literal_column("0")), sa.String)


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *(sa.column(each, sa.Text) for each in columns), schema=op.get_context().version_table_schema)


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
