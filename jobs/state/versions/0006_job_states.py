"""Keep all that is known of a job between its runs in one row, with its place in line and its totals.
Keep of URLs and hosts what the four retry rules need.

The account may lack ALTER and DROP, so the old tables stay, empty. Each statement is safe to repeat.
"""

import re
from collections.abc import Sequence

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0006"
down_revision = "0005"
LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
TIMES = ("scheduled_since", "paused_until", "last_success_at", "last_trigger_at", "first_trigger_at", "served_until")
LINE = ("waiting_first", "waiting_last", "begun_first", "scheduled_run_id", "manual_run_id", "whole_since")
STATUSES = ("success", "partial", "failure", "interrupted")


def upgrade() -> None:
    _create(
        "recrawl_job_states",
        sa.Column("job", sa.String(64), nullable=False),
        sa.Column("definition", LONG_TEXT),
        sa.Column("fingerprint", sa.String(128)),
        sa.Column("lease", sa.String(191)),
        *(sa.Column(name, sa.Text) for name in ("schedule", "stall")),
        sa.Column("failure", LONG_TEXT),
        *(sa.Column(name, sa.BigInteger) for name in (*TIMES, *LINE, "succeeded_by_hand_at")),
        *(sa.Column(name, sa.BigInteger) for name in ("lease_extended_to", "last_rows")),
        *_counters("rows_affected", *(f"tries_{status}" for status in STATUSES)),
        sa.PrimaryKeyConstraint("queue", "job"),
    )
    _create(
        "recrawl_failed_urls",
        sa.Column("key_id", sa.BigInteger, autoincrement=False),
        sa.Column("key_text", sa.Text),
        *_counters("url_crc", "failures", "attempts", "released_at", "first_released_at"),
        sa.PrimaryKeyConstraint("queue", "key_id"),
    )
    _create(
        "recrawl_releases",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), sa.Identity(), primary_key=True),
        *_counters("run_id", "released_at"),
        *(sa.Column(name, LONG_TEXT, nullable=False) for name in ("key_list", "host_list", "crc_list")),
    )
    _create(
        "recrawl_known_hosts",
        sa.Column("host_id", sa.BigInteger, autoincrement=False),
        sa.Column("host", sa.String(253), nullable=False),
        *_counters("finished", "failed_again", "released_at", "silent_since", "owed_since"),
        sa.PrimaryKeyConstraint("queue", "host_id"),
    )
    _create(
        "recrawl_paused_hosts",
        sa.Column("host", sa.String(300), nullable=False),
        *_counters("paused_until"),
        sa.PrimaryKeyConstraint("queue", "host"),
    )
    _add_steps_to_positions()
    _copy_jobs()
    _copy_retries()


def _copy_retries() -> None:
    def stored(field: str) -> str:
        on_postgres = op.get_context().dialect.name == "postgresql"
        value = f"CAST(state::json->>'{field}' AS BIGINT)" if on_postgres else f"JSON_EXTRACT(state, '$.{field}') + 0"
        return f"COALESCE({value}, 0)"

    def move(old: str, new: str, key: Sequence[str], **columns: str) -> None:
        values = {"queue": "queue"} | {name: name for name in key} | columns
        is_the_same = " AND ".join(f"n.{name} = o.{name}" for name in ("queue", *key))
        _execute(
            f"INSERT INTO {{{new}}} ({', '.join(values)}) SELECT {', '.join(values.values())} FROM {{{old}}} o "
            f"WHERE NOT EXISTS (SELECT 1 FROM {{{new}}} n WHERE {is_the_same})"
        )
        _execute(f"DELETE FROM {{{old}}}")

    kept = {name: name for name in ("key_text", "url_crc", "attempts", "released_at", "first_released_at")}
    move("url_states", "failed_urls", ["key_id"], failures="attempts", **kept)
    move("open_releases", "releases", ["run_id", "released_at", "key_list"], host_list="host_list", crc_list="'[]'")
    move(
        "host_states",
        "known_hosts",
        ["host_id", "host", "released_at"],
        finished=stored("finished"),
        failed_again=stored("failed_again"),
        silent_since=f"is_down * {stored('down_since')}",
    )


def _add_steps_to_positions() -> None:
    """A daemon of 0.2.0 that outlived the last migration has stored positions of its own kind."""
    _execute("UPDATE {runs} SET position = '[1]' WHERE position = 'done'")
    _execute("""UPDATE {runs} SET position = '[0]' WHERE position = '[[],null,"broke off"]'""")
    runs = sa.table("recrawl_runs", sa.column("position", sa.Text), schema=op.get_context().version_table_schema)
    with_step = sa.literal("[0,") + sa.func.substr(runs.c.position, 2, type_=sa.Text)
    op.execute(runs.update().where(sa.func.substr(runs.c.position, 1, 2) == "[[").values(position=with_step))


def _copy_jobs() -> None:
    def of_the_job(table: str, value: str, condition: str = "1 = 1") -> str:
        """A subquery over the job's rows in `table`, also under the other queues that share the job."""
        twins = "SELECT twin.queue FROM {definitions} twin WHERE twin.job = j.job AND twin.fingerprint = d.fingerprint"
        return (
            f"(SELECT {value} FROM {{{table}}} t "
            f"WHERE t.job = j.job AND (t.queue = j.queue OR t.queue IN ({twins})) AND {condition})"
        )

    columns = {
        "schedule": "j.schedule",
        "fingerprint": "d.fingerprint",
        "scheduled_since": "j.scheduled_since",
        "paused_until": of_the_job("jobs", "MAX(t.paused_until)"),
        "last_success_at": of_the_job("jobs", "MAX(t.last_success_at)"),
        "first_trigger_at": of_the_job("owed_runs", "MIN(t.due_at)"),
        "last_trigger_at": of_the_job("owed_runs", "MAX(t.due_at)"),
        "served_until": of_the_job("runs", "MAX(t.slot)"),
        # A run that was left out may stand after one that is half done.
        "scheduled_run_id": of_the_job(
            "runs",
            "MAX(t.id)",
            "t.slot IS NOT NULL AND (t.position IS NOT NULL OR t.status <> 'interrupted' OR "
            "t.error_code NOT IN ('too_late', 'out_of_turn'))",
        ),
        "manual_run_id": of_the_job("runs", "MAX(t.id)", "t.position IS NOT NULL"),
        "rows_affected": of_the_job("runs", "COALESCE(SUM(t.rows_affected), 0)"),
        **{f"tries_{each}": of_the_job("runs", "COUNT(*)", f"t.status = '{each}'") for each in STATUSES},
    }
    _execute(
        f"INSERT INTO {{job_states}} (queue, job, {', '.join(columns)}) "
        f"SELECT j.queue, j.job, {', '.join(columns.values())} "
        "FROM {jobs} j LEFT JOIN {definitions} d ON d.queue = j.queue AND d.job = j.job "
        "WHERE NOT EXISTS (SELECT 1 FROM {job_states} s WHERE s.queue = j.queue AND s.job = j.job)"
    )
    _keep_only_open_runs()
    for old in ("jobs", "definitions", "owed_runs"):
        _execute(f"DELETE FROM {{{old}}}")


def _keep_only_open_runs() -> None:
    """A job points to its last run only if that has not succeeded. It goes on with it unless its failure was final."""
    unfinished = "SELECT id FROM {runs} WHERE status <> 'success'"
    _execute(f"UPDATE {{job_states}} SET scheduled_run_id = NULL WHERE scheduled_run_id NOT IN ({unfinished})")
    _execute(
        f"UPDATE {{job_states}} SET manual_run_id = NULL WHERE manual_run_id NOT IN ({unfinished} AND slot IS NULL)"
    )
    _execute(
        "UPDATE {job_states} SET begun_first = served_until WHERE scheduled_run_id IN ("
        "SELECT r.id FROM {runs} r LEFT JOIN {run_facts} f ON f.run_id = r.id WHERE r.slot = served_until "
        """AND COALESCE(f.facts, '') = REPLACE(COALESCE(f.facts, ''), '"is_final"\\:true', ''))"""
    )
    # The total leaves out the rows of open runs. `last_rows` shows that they have been taken off.
    open_rows = "SELECT COALESCE(SUM(r.rows_affected), 0) FROM {runs} r WHERE r.id IN (scheduled_run_id, manual_run_id)"
    _execute(
        f"UPDATE {{job_states}} SET rows_affected = rows_affected - ({open_rows}), last_rows = ({open_rows}) "
        "WHERE last_rows IS NULL AND COALESCE(scheduled_run_id, manual_run_id) IS NOT NULL"
    )


def _execute(sql: str) -> None:
    """`{runs}` stands for the table `recrawl_runs`, in the schema that our tables are in."""
    context = op.get_context()
    quoted = context.dialect.identifier_preparer.format_table
    schema = context.version_table_schema
    op.execute(re.sub(r"{(\w+)}", lambda name: quoted(sa.table(f"recrawl_{name[1]}", schema=schema)), sql))


def _counters(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, nullable=False, server_default="0") for name in names]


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
