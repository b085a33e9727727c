"""A run gets through a table whose rows are costly or whose keys are odd, and on a server that is set up oddly."""

import pytest

from jobs.db.mysql import MySQL
from jobs.errors import MappingError
from jobs.sweep.pace import Pace
from tests.conftest import every_database, only
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, execute, trigger, write_jobs

pytestmark = every_database


def batch_sizes(seconds_for, count=40):
    pace, sizes = Pace(5000), []
    for _ in range(count):
        sizes.append(pace.size)
        pace.observe(sizes[-1], work=seconds_for(sizes[-1]), overhead=0.002)
    return sizes


def test_batches_start_small_and_go_down_to_one_row():
    sizes = batch_sizes(lambda rows: 0.08 * rows)
    assert max(sizes) <= 8 and set(sizes[1:]) == {1, 2}
    assert set(batch_sizes(lambda rows: 5.0 * rows)[1:]) == {1}


def test_batches_grow_again_when_shrinking_saves_no_time():
    assert batch_sizes(lambda rows: 0.6 + 0.00001 * rows)[15:] == [5000] * 25
    assert max(batch_sizes(lambda rows: 0.002 + 0.0001 * rows)) < 700


@only("mariadb", "postgres")
@pytest.mark.parametrize("job", ["reset", "prune"])
def test_costly_rows_after_cheap_ones_shrink_the_batch_that_has_timed_out(crawl, tmp_path, job):
    crawl.create([-1] * 640)
    sleep = (
        "PERFORM pg_sleep(0.04)" if crawl.kind == "postgres" else "DO SLEEP(0.04); SET @n = (SELECT COUNT(*) FROM urls)"
    )
    when = "AFTER UPDATE ON urls" if job == "reset" else "AFTER DELETE ON urls"
    execute(crawl, *trigger(crawl, "costly", when, f"IF OLD.id > 600 THEN {sleep}; END IF"))
    write_jobs(crawl, tmp_path, prune="-- batches: on\nDELETE FROM urls WHERE visited = -1")
    result = crawl.run(job, database_timeout="1s")
    assert (result.error, result.counts.rows_affected) == (None, 640)


@only("postgres")
def test_a_condition_too_costly_for_one_read_is_read_in_shorter_strides(crawl, tmp_path):
    create_counters(crawl, 700)
    write_jobs(
        crawl, tmp_path, job="-- batches: on\nUPDATE t SET n = 1 WHERE pg_sleep(0.002 + 0 * id)::text || id = '700'"
    )
    assert crawl.run("job", database_timeout="1s").error is None and counters(crawl) == {0: 699, 1: 1}


@only("postgres")
def test_the_lists_of_refused_rows_go_when_the_run_cannot_be_resumed(crawl, tmp_path):
    crawl.sql(
        "CREATE TABLE t AS SELECT gen_random_uuid() AS id FROM generate_series(1, 2000)",
        "ALTER TABLE t ADD PRIMARY KEY (id)",
        "CREATE TABLE u (id UUID PRIMARY KEY REFERENCES t)",
        "INSERT INTO u SELECT id FROM t",
    )
    write_jobs(crawl, tmp_path, job="DELETE FROM t")
    assert crawl.run("job").last_try.gave_up and crawl.value("SELECT COUNT(*) FROM recrawl_locked_keys") == 0


ODD_KEYS = [
    ("postgres", "TIMESTAMP", ["'infinity'", "'-infinity'", "'2020-01-01'", "'12020-01-01'", "'0044-03-15 BC'"]),
    ("postgres", "DATE", ["'infinity'", "'-infinity'", "'2020-01-01'"]),
    ("postgres", "NUMERIC", ["'NaN'", "1.5", "'-Infinity'"]),
    *[
        (kind, "VARCHAR(9) CHARSET cp932 COLLATE cp932_bin", ["X'FA4A'", "X'8754'", "X'FA4B'", "'a'", "X'889F'"])
        for kind in ("mysql", "mariadb")
    ],
    ("sqlite", "TEXT", ["CAST(X'61FF' AS TEXT)", "CAST(X'FFFE' AS TEXT)", "'a'", "'é'"]),
]


@pytest.mark.parametrize(("crawl", "kind", "keys"), ODD_KEYS, indirect=["crawl"])
@pytest.mark.parametrize("rules", [{}, {"retry_max_attempts": 1}], ids=["plain", "rules"])
def test_a_key_that_python_cannot_hold_is_found_again(crawl, kind, keys, rules):
    rows = ", ".join(f"({key}, 'https://a.example/', -1)" for key in keys)
    execute(
        crawl, f"CREATE TABLE urls (id {kind} PRIMARY KEY, url TEXT, visited INT)", f"INSERT INTO urls VALUES {rows}"
    )
    assert crawl.run(**rules).counts.rows_affected == len(keys) and set(crawl.statuses()) == {0}
    crawl.sql("UPDATE urls SET visited = -1")
    assert crawl.run(**rules).counts.rows_affected == (0 if rules else len(keys))


@only("sqlite")
def test_a_label_that_has_run_out_is_not_taken_for_a_slip(crawl):
    crawl.sql(
        "CREATE TABLE urls (id INTEGER PRIMARY KEY, visited TEXT)",
        "INSERT INTO urls (visited) VALUES ('locked'), ('blocked')",
    )
    crawl.settings |= {"urls_status_skipped": "timeout,blocked", "urls_status_pending": "new"}
    crawl.cli("run", "reset")
    assert "Did you mean `locked`?" in crawl.cli("run", "reset").err and crawl.statuses() == ["locked", "new"]


@only("postgres")
def test_a_date_style_that_is_not_iso(crawl, tmp_path):
    crawl.create([("https://a.example/", -1), ("https://b.example/", -1)])
    crawl.sql(
        f"ALTER DATABASE {crawl.name} SET datestyle = 'SQL, DMY'",
        "CREATE TABLE domain_cooldowns (domain TEXT PRIMARY KEY, cooldown_until TIMESTAMPTZ)",
        "INSERT INTO domain_cooldowns VALUES ('a.example', now() + interval '1 hour')",
    )
    assert crawl.run(cooldown_enabled="true").error is None and crawl.statuses() == [-1, 0]
    write_jobs(crawl, tmp_path, job="UPDATE urls SET url = DATE '02/03/2027'")
    assert crawl.run("job").error is None and crawl.value("SELECT url FROM urls") == "02/03/2027"


@only("postgres")
def test_the_servers_transaction_timeout_is_named(crawl, tmp_path):
    """PostgreSQL 17 ends the session with this code."""
    failure = "RAISE 'terminating connection due to transaction timeout' USING ERRCODE = '25P04'"
    write_jobs(crawl, tmp_path, job=f"DO $$ BEGIN {failure}; END $$")
    error = crawl.run("job").error
    assert error.code == "database_timeout" and "transaction timeout. That limit is the server's" in error.message


@only("mariadb")
def test_a_locked_account_is_a_refused_login(crawl):
    url = crawl.create([]).account("SELECT ON urls")
    crawl.sql(f"ALTER USER u{crawl.name}@'127.0.0.1' ACCOUNT LOCK")
    error = crawl.report("run", "reset", code=2, database_url=url)["error"]
    assert error["code"] == "database_login" and "account is locked" in error["message"]


@only("postgres")
def test_cockroachdb_is_refused_by_name(crawl):
    banner = "CockroachDB CCL v24.1.0 (x86_64-pc-linux-gnu)"
    crawl.create([]).sql(
        f"CREATE OR REPLACE FUNCTION pg_catalog.version() RETURNS text AS $$ SELECT '{banner}' $$ LANGUAGE sql"
    )
    assert "The server is CockroachDB CCL v24.1.0," in crawl.cli("run", "reset", code=2).err


def test_vitess_is_refused_and_proxysql_gets_no_set_statement():
    with pytest.raises(MappingError, match="is Vitess"):
        MySQL().adapt_to("8.0.30-Vitess")
    dialect = MySQL()
    dialect.adapt_to("10.11.6-MariaDB", is_behind_proxysql=True)
    assert dialect.mariadb and not dialect.can_refuse_to_wait


@only("postgres")
def test_with_metrics_off_the_table_is_not_counted(crawl):
    with Proxy(crawl.create([-1]).server.port) as proxy:
        proxy.records = True
        daemon = crawl.start(
            "serve", database_url=proxy.route(crawl.url), metrics_address="off", reset_schedule="@every 1s"
        )
        wait_for(lambda: daemon.err.count("run finished") >= 2)
    assert b'UPDATE "urls"' in proxy.seen and b"count(CASE" not in proxy.seen
