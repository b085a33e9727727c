"""Convert what is left of older formats, so that no other code knows them. It changes rows only, and no table.

It reads what it converts, so it cannot be printed for a DBA. The daemon's own account may run it. It is safe to repeat.
"""

import base64
import hashlib
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

NEWEST_ROWS = 5000
KEYS_AT_ONCE = 1000
# Each table that has a queue's rows, with the columns that are unique within a queue. None means an id of its own.
UNIQUE_IN_A_QUEUE = {
    "job_states": ("job",),
    "job_days": ("job", "day"),
    "daemons": ("instance",),
    "notices": ("subject",),
    "failed_urls": ("key_id",),
    "known_hosts": ("host_id",),
    "paused_hosts": ("host",),
    "crawlers": (),
    "days": ("day",),
    "runs": None,
    "run_facts": None,
    "locked_keys": None,
    "releases": None,
    "host_releases": None,
}


def upgrade() -> None:
    conn = op.get_bind()
    _uncount_open_releases(conn)
    _list_unfinished_keys(conn)
    if conn.dialect.name == "postgresql":
        _rename_queues(conn)


def _uncount_open_releases(conn: sa.Connection) -> None:
    """Up to 0.3.0, a release counted as a failure beforehand, and its URL's checksum was kept only with that count."""
    releases = _table("releases", "id", "key_list", "crc_list")
    urls = _table("failed_urls", "key_id", "url_crc", "failures", "attempts")
    one_less = {name: sa.case((urls.c[name] > 0, urls.c[name] - 1), else_=0) for name in ("failures", "attempts")}
    # Such a release has no checksums. When 0.4.0 shortened one, it wrote a zero for each URL.
    is_old = releases.c.crc_list.in_(["[]", "[0]"]) | releases.c.crc_list.like("[0,0%")
    for release_id in conn.scalars(sa.select(releases.c.id).where(is_old)).all():
        is_the_release = releases.c.id == release_id
        queue, key_list = conn.execute(sa.select(releases.c.queue, releases.c.key_list).where(is_the_release)).one()
        ids, crcs = list(map(_id_of, json.loads(key_list))), dict[int, int]()
        with _atomically(conn):
            for start in range(0, len(ids), KEYS_AT_ONCE):
                among = (urls.c.queue == queue) & urls.c.key_id.in_(ids[start : start + KEYS_AT_ONCE])
                crcs.update(conn.execute(sa.select(urls.c.key_id, urls.c.url_crc).where(among)).all())
                conn.execute(urls.update().where(among).values(one_less))
            # No URL has the checksum -1, which stands for one that is not known.
            crc_list = json.dumps([crcs.get(each) or -1 for each in ids])
            conn.execute(releases.update().where(is_the_release).values(crc_list=crc_list))


def _id_of(key: object) -> int:
    if isinstance(key, int) and key < 2**63:
        return key
    text = json.dumps([key], separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _list_unfinished_keys(conn: sa.Connection) -> None:
    """0.4.0 kept a hexadecimal number, whose bit n said that the row `newest_key - n` was finished."""
    table = _table("crawlers", "pace")
    for queue, text in conn.execute(table.select()).all():
        facts = json.loads(text)
        if "finished_keys" not in facts:
            continue
        bits, newest = int(facts.pop("finished_keys"), 16), facts.get("newest_key") or 0
        keys = sorted(newest - n for n in range(min(NEWEST_ROWS, newest)) if not bits >> n & 1)
        facts["unfinished_keys"] = base64.b64encode(struct.pack(f"<{len(keys)}Q", *keys)).decode()
        conn.execute(table.update().where(table.c.queue == queue).values(pace=json.dumps(facts)))


def _rename_queues(conn: sa.Connection) -> None:
    """Up to 0.3.0, a queue's name had the first schema on the search path, even if its table was in a later one."""
    ours = op.get_context().version_table_schema or _schema_on_the_path(conn, "recrawl_job_states")
    for former in conn.scalars(sa.select(_table("job_states").c.queue).distinct()).all():
        schema, _, table = former.rpartition(".")
        if sa.inspect(conn).has_table(table, schema or ours):
            continue
        if (actual := _schema_on_the_path(conn, table)) and schema in ("", conn.dialect.default_schema_name):
            _move(conn, former, table if actual == ours else f"{actual}.{table}")


def _schema_on_the_path(conn: sa.Connection, table: str) -> str | None:
    query = """
        SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.oid = to_regclass(quote_ident(:table))"""
    schema: str | None = conn.scalar(sa.text(query), {"table": table})
    return schema


def _move(conn: sa.Connection, former: str, name: str) -> None:
    """Move a queue's rows to another name. Where both names have a row, the former's is the later."""
    runs = _table("runs", "slot")
    conn.execute(runs.update().where(runs.c.queue == former).values(slot=None))
    for table_name, unique in UNIQUE_IN_A_QUEUE.items():
        table = _table(table_name, *unique or ())
        if unique is not None:
            other = table.alias()
            has_a_twin = sa.exists().where(
                other.c.queue == former, *(other.c[each] == table.c[each] for each in unique)
            )
            conn.execute(table.delete().where(table.c.queue == name, has_a_twin))
        conn.execute(table.update().where(table.c.queue == former).values(queue=name))


@contextmanager
def _atomically(conn: sa.Connection) -> Iterator[None]:
    """On the other databases, the whole migration is one transaction."""
    if conn.dialect.name == "mysql":
        conn.exec_driver_sql("BEGIN")
    yield
    if conn.dialect.name == "mysql":
        conn.exec_driver_sql("COMMIT")


def _table(name: str, *columns: str) -> sa.TableClause:
    schema = op.get_context().version_table_schema
    return sa.table(f"recrawl_{name}", *map(sa.column, ("queue", *columns)), schema=schema)
