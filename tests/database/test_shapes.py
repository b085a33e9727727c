"""Tables of other crawlers. Each is reset under concurrent writes, and compared with what the cron line would leave."""

import hashlib
import itertools
import random
import uuid
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pytest
import sqlalchemy as sa

from jobs.sweep import pace, pages
from tests.conftest import KINDS, every_database, first_install, on_servers, only, server_class
from tests.support.crawl import Crawl

pytestmark = every_database

MYSQL, SERVERS = ("mysql", "mariadb"), KINDS[:3]
ROWS = 500


def digest(n):
    return hashlib.md5(str(n).encode()).digest()


class Shape(NamedTuple):
    """Every table also gets a unique number `n`, by which the test finds a row, and a URL."""

    kinds: tuple
    columns: str
    key: Any = lambda n: {"id": n}
    status: str = "visited"
    labels: tuple = (-1, 0, 1)  # skipped, pending, visited
    table: str = "urls"
    before: tuple = ()
    suffix: str = ""
    after: tuple = ()
    batches: bool = True


TEXT = ("FETCH_ERROR", "DISCOVERED", "FETCHED")
SHAPES = {
    "feapder": Shape(MYSQL, "id INT UNSIGNED PRIMARY KEY, state INT", status="state"),
    "stormcrawler": Shape(
        KINDS,
        "link VARCHAR(255) PRIMARY KEY, status VARCHAR(16), host VARCHAR(128)",
        lambda n: {"link": f"http://{'aB_é'[n % 4]}.example/{n}?q=100%'\\"},
        "status",
        TEXT,
    ),
    "pyspider": Shape(
        KINDS,
        'taskid VARCHAR(64) PRIMARY KEY, status INT, "fetch" TEXT',
        lambda n: {"taskid": digest(n).hex()},
        "status",
        (3, 1, 2),
    ),
    "media cloud": Shape(
        ("postgres",),
        "id BIGINT, state download_state, PRIMARY KEY (id, state)",
        status="state",
        labels=("error", "pending", "success"),
        before=("CREATE TYPE download_state AS ENUM ('success', 'pending', 'error')",),
        suffix="PARTITION BY LIST (state)",
        after=tuple(
            f"CREATE TABLE p_{s} PARTITION OF urls FOR VALUES IN ('{s}')" for s in ("error", "pending", "success")
        ),
    ),
    "openwebspider": Shape(
        MYSQL, "page VARCHAR(200) PRIMARY KEY, visited INT", lambda n: {"page": f"/p{n}"}, suffix="ENGINE=MyISAM"
    ),
    "prisma": Shape(
        KINDS, '"jobId" BIGINT PRIMARY KEY, "crawlState" INT', lambda n: {"jobId": n}, "crawlState", table="Job"
    ),
    "reserved words": Shape(
        KINDS, '"key" INT PRIMARY KEY, "select" INT', lambda n: {"key": n}, status="select", table="order"
    ),
    "odd names": Shape(KINDS, '"a b" INT PRIMARY KEY, "c-d" INT', lambda n: {"a b": n}, "c-d", table="my urls"),
    "tinyint(1)": Shape(MYSQL, "id INT PRIMARY KEY, visited TINYINT(1)"),
    "enum of digits": Shape(MYSQL, "id INT PRIMARY KEY, visited ENUM('-1', '0', '1')", labels=("-1", "0", "1")),
    "text of digits": Shape(KINDS, "id INT PRIMARY KEY, visited VARCHAR(8)", labels=("-1", "0", "done")),
    "enum in the key": Shape(
        MYSQL,
        "kind ENUM('video', 'html', 'feed'), id INT, visited INT, PRIMARY KEY (kind, id)",
        lambda n: {"kind": ("video", "html", "feed")[n % 3], "id": n // 3},
    ),
    "postgres enum in the key": Shape(
        ("postgres",),
        "kind kinds, id INT, visited INT, PRIMARY KEY (kind, id)",
        lambda n: {"kind": ("video", "html", "feed")[n % 3], "id": n // 3},
        before=("CREATE TYPE kinds AS ENUM ('video', 'html', 'feed')",),
    ),
    "status first in the key": Shape(KINDS, "visited INT, id INT, PRIMARY KEY (visited, id)"),
    "composite": Shape(
        KINDS,
        "site VARCHAR(20), day DATE, id INT, visited INT, PRIMARY KEY (site, day, id)",
        lambda n: {"site": "aBc"[n % 3], "day": f"2027-01-0{n % 5 + 1}", "id": n // 15},
    ),
    "char(36)": Shape(KINDS, "id CHAR(36) PRIMARY KEY, visited INT", lambda n: {"id": str(uuid.UUID(bytes=digest(n)))}),
    "uuid": Shape(
        ("postgres", "mariadb"),
        "id UUID PRIMARY KEY, visited INT",
        lambda n: {"id": str(uuid.uuid5(uuid.NAMESPACE_URL, str(n)))},
    ),
    "binary": Shape((*MYSQL, "sqlite"), "id BINARY(16) PRIMARY KEY, visited INT", lambda n: {"id": digest(n)}),
    "bytea": Shape(("postgres",), "id BYTEA PRIMARY KEY, visited INT", lambda n: {"id": digest(n)}),
    "decimal": Shape(SERVERS, "id DECIMAL(30, 2) PRIMARY KEY, visited INT", lambda n: {"id": 10**25 + Decimal(n) / 4}),
    "timestamp": Shape(
        SERVERS,
        "id TIMESTAMP(6) PRIMARY KEY, visited INT",
        lambda n: {"id": datetime(2027, 1, 1) + timedelta(microseconds=250001 * n)},
    ),
    "sparse": Shape(KINDS, "id BIGINT PRIMARY KEY, visited INT", lambda n: {"id": (n - 300) * 2**53}),
    "unsigned bigint": Shape(MYSQL, "id BIGINT UNSIGNED PRIMARY KEY, visited INT", lambda n: {"id": 2**63 - 400 + n}),
    "only a unique key": Shape(KINDS, "link VARCHAR(200) UNIQUE, visited INT", lambda n: {"link": f"/p{n}"}),
    "not the row id": Shape(
        ("sqlite",), "id INT PRIMARY KEY, visited INT", lambda n: {"id": (n, n + 0.5, f"k{n}")[n % 3]}
    ),
    "status index": Shape(KINDS, "id INT PRIMARY KEY, visited INT", after=("CREATE INDEX s ON urls (visited)",)),
    "partitions": Shape(MYSQL, "id INT PRIMARY KEY, visited INT", suffix="PARTITION BY HASH (id) PARTITIONS 3"),
    "no key": Shape(KINDS, "id INT, visited INT", batches=False),
    "float key": Shape(KINDS, "id FLOAT PRIMARY KEY, visited INT", lambda n: {"id": n / 10}, batches=False),
    "unique key with nulls": Shape(
        KINDS, "id INT UNIQUE, visited INT", lambda n: {"id": (n % 9 and n) or None}, batches=False
    ),
    "prefix key": Shape(MYSQL, "link TEXT, visited INT, UNIQUE (link(50))", lambda n: {"link": f"/{n}"}, batches=False),
}


def build(crawl, shape):
    """Returns each row's status by `n`."""
    columns = shape.columns.replace('"', "`") if crawl.family == "mysql" else shape.columns
    table = crawl.quote(shape.table)
    crawl.sql(*shape.before, f"CREATE TABLE {table} (n INT, url VARCHAR(99), {columns}) {shape.suffix}", *shape.after)
    crawl.sql(f"CREATE INDEX by_n ON {table} (n)")
    statuses = dict(enumerate(random.Random(1).choices(shape.labels, [6, 1, 2], k=ROWS), 1))
    rows = [
        {"n": n, "url": f"http://h{n % 3}.example/{n}", shape.status: s} | shape.key(n) for n, s in statuses.items()
    ]
    crawl.insert(shape.table, list(rows[0]), [row.values() for row in rows])
    names = ("urls_status_skipped", "urls_status_pending", "urls_status_visited")
    crawl.settings |= {
        "urls_table": shape.table,
        "urls_status_column": shape.status,
        **dict(zip(names, shape.labels, strict=True)),
    }
    return statuses


def cases(wanted=lambda shape: True):
    params = [pytest.param(kind, s, id=f"{name}-{kind}") for name, s in SHAPES.items() if wanted(s) for kind in s.kinds]
    return pytest.mark.parametrize("crawl,shape", params, indirect=["crawl"])


@pytest.fixture(autouse=True)
def short_reads(monkeypatch):
    """So that small tables cross many batch, page and stride boundaries."""
    monkeypatch.setattr(pages, "PAGE_ROWS", 70)
    monkeypatch.setattr(pages, "STRIDE_ROWS", 200)
    monkeypatch.setattr(pace, "FIRST_BATCH", 50)


@cases()
def test_a_reset_under_concurrent_writes(crawl, shape):
    statuses = build(crawl, shape)
    skipped, pending, visited = shape.labels
    table, status, numbers = crawl.quote(shape.table), crawl.quote(shape.status), itertools.cycle(range(1, ROWS, 37))
    written = set()

    def write(conn):
        n = next(numbers)
        conn.execute(sa.text(f"UPDATE {table} SET {status} = :value WHERE n = :n"), {"value": visited, "n": n})
        written.add(n)

    # A status inside the key moves the row, and one UPDATE waits for locks: both fail the crawler under cron too.
    moves = f"{shape.status}, id)" in shape.columns or f"id, {shape.status})" in shape.columns
    with crawl.writing(write, through_faults=moves or not shape.batches):
        result = crawl.run()
    expected = {n: visited if n in written else pending if s == skipped else s for n, s in statuses.items()}
    assert dict(crawl.sql(f"SELECT n, {status} FROM {table}")) == expected
    was_skipped = {n for n, s in statuses.items() if s == skipped}
    assert result.status == "success" and len(was_skipped - written) <= result.counts.rows_affected <= len(was_skipped)
    key = next(finding for finding in crawl.report("check")["findings"] if finding["topic"] == "key")
    remedy = "Add a NOT NULL unique index" if "PRIMARY KEY" in shape.columns else "Add a primary key"
    assert (key["level"], remedy in key["message"]) == (("ok", False) if shape.batches else ("warning", True))


@cases(lambda shape: shape.batches)
@pytest.mark.slow
def test_attempts_follow_any_key(crawl, shape):
    count = list(build(crawl, shape).values()).count(shape.labels[0])
    table, status = crawl.quote(shape.table), crawl.quote(shape.status)
    update = f"UPDATE {table} SET {status} = :new WHERE {status} = :old"
    crawl.sql(update, new=shape.labels[2], old=shape.labels[1])
    assert crawl.run(retry_max_attempts=1).counts.rows_affected == count
    finished = crawl.sql(f"{update} AND n < 300", new=shape.labels[2], old=shape.labels[1])
    crawl.sql(update, new=shape.labels[0], old=shape.labels[1])
    result = crawl.run(retry_max_attempts=1)
    assert (result.error, result.counts.rows_affected, result.counts.held["parked"]) == (None, 0, count - finished)
    assert crawl.value("SELECT COUNT(*) FROM recrawl_failed_urls") == count - finished


@cases(lambda shape: shape in (SHAPES["composite"], SHAPES["unsigned bigint"]))
def test_a_second_attempt_is_counted_for_a_key_that_is_stored_as_a_digest(crawl, shape):
    count = list(build(crawl, shape).values()).count(shape.labels[0])
    crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0")
    for _ in range(3):
        assert crawl.run(retry_max_attempts=5).counts.rows_affected == count
        crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0")
    assert crawl.sql("SELECT attempts, COUNT(*) FROM recrawl_failed_urls GROUP BY attempts") == [(2, count)]


@cases(lambda shape: shape in (SHAPES["prisma"], SHAPES["char(36)"]))
def test_keys_are_read_whole_however_many_there_are(crawl, shape):
    count = list(build(crawl, shape).values()).count(shape.labels[0])
    for policy in ({}, {"retry_backoff": "1d"}):
        with crawl.queue(**policy) as queue:
            urls = queue.urls()
            keys = [key for page in urls.pages_of_every_row() for key in page.keys]
            assert (len(urls.read(keys).keys), len(urls.reread(keys).keys)) == (ROWS, count)


def test_policies_refuse_a_table_without_a_key(crawl):
    build(crawl, SHAPES["no key"])
    assert "Add a primary key" in crawl.cli("run", "reset", code=2, retry_backoff="1d").err
    assert "no usable key" in crawl.cli("run", "reset").err


@only(*MYSQL)
@pytest.mark.parametrize(
    ("column", "held", "given", "message"),
    [
        ("TINYINT UNSIGNED", 1, {}, "from 0 to 255"),
        ("TINYINT", 1, {"urls_status_skipped": 404}, "from -128 to 127"),
        (
            "ENUM('new', 'failed')",
            "failed",
            {"urls_status_skipped": "faild", "urls_status_pending": "new"},
            "Did you mean `failed`?",
        ),
        ("VARCHAR(9)", "done", {}, "no row has `-1`"),
        ("VARCHAR(3)", "new", {"urls_status_skipped": "failed"}, "at most 3"),
    ],
)
def test_a_status_that_cannot_match_is_refused(crawl, column, held, given, message):
    crawl.sql(
        f"CREATE TABLE urls (id INT PRIMARY KEY, visited {column})", "INSERT INTO urls VALUES (1, :held)", held=held
    )
    assert message in crawl.cli("run", "reset", code=2, **given).err


@only(*MYSQL)
def test_soft_deleted_rows_and_a_foreign_key_to_an_unreadable_table(crawl):
    crawl.sql(
        "CREATE TABLE sites (id INT PRIMARY KEY)",
        "CREATE TABLE urls (id INT PRIMARY KEY, visited ENUM('new', 'failed'), deleted_at DATETIME, site INT, "
        "FOREIGN KEY (site) REFERENCES sites (id))",
        "INSERT INTO urls VALUES (1, 'failed', NULL, NULL), (2, 'failed', NOW(), NULL)",
    )
    crawl.settings |= {
        "urls_status_skipped": "failed",
        "urls_status_pending": "new",
        "urls_where": "deleted_at IS NULL",
    }
    crawl.cli("run", "reset", database_url=crawl.account("SELECT, UPDATE ON urls"), state_enabled="false")
    assert crawl.statuses() == ["new", "failed"]


@on_servers
@first_install
def test_a_table_in_another_schema(crawl):
    other = f"{crawl.name}_other"
    crawl.sql(f"CREATE SCHEMA {other}", f"CREATE TABLE {other}.urls (id INT PRIMARY KEY, visited INT)")
    crawl.create([-1]).sql(f"INSERT INTO {other}.urls VALUES (1, -1), (2, -1)")
    assert crawl.report("run", "reset", urls_table=f"{other}.urls")["rows_affected"] == 2
    assert (crawl.statuses(), crawl.tables()) == ([-1], ["urls"])
    assert crawl.value(f"SELECT COUNT(*) FROM {other}.recrawl_runs") == 1


@pytest.mark.parametrize("kind", MYSQL)
@pytest.mark.slow
@first_install
def test_a_statement_binlog(kind, tmp_path):
    with server_class(kind)("--log-bin=bin", "--binlog-format=STATEMENT") as server, Crawl(server, tmp_path) as crawl:
        keys = itertools.cycle(range(2, 2000, 2))
        crawl.create([-1, 0] * 1000)
        with crawl.writing(lambda conn: conn.exec_driver_sql(f"UPDATE urls SET visited = 1 WHERE id = {next(keys)}")):
            assert crawl.report("run", "reset", retry_backoff="1d")["rows_affected"] == 1000
        assert -1 not in crawl.statuses()
        crawl.sql("UPDATE urls SET visited = -1 WHERE id % 2 = 1")
        assert crawl.run(retry_max_attempts=2).status == "success"
        assert crawl.sql("SELECT attempts, COUNT(*) FROM recrawl_failed_urls GROUP BY attempts") == [(1, 1000)]
