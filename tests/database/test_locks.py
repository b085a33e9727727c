"""The crawler comes first."""

import re

import pytest

from tests.conftest import every_database, on_servers, only
from tests.support.crawl import DescendingWriter
from tests.support.proxy import Proxy
from tests.support.servers import wait_for

pytestmark = every_database

# With these, a write that would wait at all (on MySQL: for a second) fails instead.
IMPATIENT = {
    "mysql": "SET innodb_lock_wait_timeout = 1",
    "mariadb": "SET innodb_lock_wait_timeout = 0",
    "postgres": "SET lock_timeout = '1ms'",
}


@on_servers
@pytest.mark.parametrize(("committed", "final", "count"), [(1, 1, 2999), (-1, 0, 3000)])
def test_a_held_row_stops_no_other_and_the_crawlers_value_stands(crawl, committed, final, count):
    crawl.create([-1] * 3000)
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql(f"UPDATE urls SET visited = {committed}, url = 'mine' WHERE id = 1500")
        run = crawl.start("run", "reset", "--json")
        wait_for(lambda: crawl.statuses().count(0) == 2999)
        for key in (1, 1499, 1501, 3000):  # they fail again while we come back for the held row
            crawl.sql(IMPATIENT[crawl.kind], f"UPDATE urls SET visited = -1 WHERE id = {key}")
    assert (run.wait().code, run.json["rows_affected"], run.json["rows_locked"]) == (0, count, 0)
    assert crawl.statuses()[1498:1501] == [-1, final, -1]


@only("mariadb", "postgres")
def test_dense_rows_are_written_by_range_and_a_held_row_among_them_stops_no_other(crawl):
    crawl.create([-1, -1, 1] * 10_000, audited=True)
    with Proxy(crawl.server.port) as proxy, crawl.engine.begin() as crawler:
        proxy.records = True
        crawler.exec_driver_sql("UPDATE urls SET visited = 1 WHERE id = 20000")
        run = crawl.start("run", "reset", "--json", database_url=proxy.route(crawl.url))
        wait_for(lambda: crawl.value("SELECT COUNT(*) FROM urls WHERE visited = 0") == 19_999)
        crawl.sql(IMPATIENT[crawl.kind], "UPDATE urls SET visited = -1 WHERE id IN (19999, 20002)")
        crawler.commit()
        assert (run.wait().code, run.json["rows_affected"]) == (0, 19_999)
    assert re.search(rb"UPDATE .urls.[^;]{0,100}id. > [^;]{0,50}id. < ", proxy.seen)
    assert crawl.sql("SELECT id FROM urls WHERE visited = -1 ORDER BY id") == [(19999,), (20002,)]
    assert crawl.sql("SELECT MAX(releases), SUM(releases) FROM urls") == [(1, 19_999)]


@on_servers
def test_rows_that_stay_locked_make_the_run_partial_until_it_is_resumed(crawl, shorten):
    shorten(LOCK_PATIENCE=1)
    crawl.create([-1] * 100, audited=True).owe_one_run()
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM urls WHERE id = 7 FOR UPDATE")
        daemon = crawl.start("serve")
        daemon.wait_log("status=partial rows_affected=99 .* rows_locked=1")
        crawl.sql("UPDATE urls SET visited = -1 WHERE id = 8")
    wait_for(daemon.runs)
    [run] = crawl.history()
    assert (run["status"], run["rows_affected"], run["rows_locked"]) == ("success", 100, 0)
    assert crawl.statuses()[6:8] == [0, -1] and crawl.value("SELECT MAX(releases) FROM urls") == 1


@only("mysql")
def test_a_partial_manual_run_exits_1(crawl, shorten):
    shorten(LOCK_PATIENCE=1)
    with crawl.create([-1, -1]).engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM urls WHERE id = 1 FOR UPDATE")
        report = crawl.report("run", "reset", code=1)
    assert (report["status"], report["rows_affected"], report["rows_locked"]) == ("partial", 1, 1)


def test_two_row_transactions_in_descending_order_at_the_sweeps_position(crawl):
    crawl.create([-1] * 9000)
    crawler = DescendingWriter("UPDATE urls SET visited = 1", 9000)
    with crawl.writing(crawler.write, pause=0):
        result = crawl.run(listener=crawler)
    assert result.status == "success" and len(crawler.written) > 4
    assert crawl.statuses() == [1 if key in crawler.written else 0 for key in range(1, 9001)]


@only("mariadb", "postgres")
def test_a_row_whose_write_meets_a_lock_is_narrowed_down(crawl):
    crawl.create([-1] * 64).sql("CREATE TABLE totals (id INT PRIMARY KEY, n INT)", "INSERT INTO totals VALUES (9, 0)")
    count = "UPDATE totals SET n = n + 1 WHERE id = NEW.id"
    if crawl.kind == "postgres":
        crawl.sql(f"CREATE FUNCTION f() RETURNS trigger AS $$ BEGIN {count}; RETURN NEW; END $$ LANGUAGE plpgsql")
        count = "EXECUTE FUNCTION f()"
    crawl.sql(f"CREATE TRIGGER t AFTER UPDATE ON urls FOR EACH ROW {count}")
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("UPDATE totals SET n = 5 WHERE id = 9")
        run = crawl.start("run", "reset", "--json")
        wait_for(lambda: crawl.statuses().count(0) == 63)
    assert (run.wait().json["rows_affected"], crawl.value("SELECT n FROM totals")) == (64, 6)


@only("mysql")
def test_a_locked_table_fails_the_run_rather_than_hanging_it(crawl, shorten):
    shorten(LOCK_PATIENCE=1)
    with crawl.create([-1] * 10).engine.connect() as crawler:
        crawl.cli("migrate")
        crawler.exec_driver_sql("LOCK TABLES urls WRITE")
        assert crawl.report("run", "reset", code=1)["error"]["code"] == "database_locked"


@only("sqlite")
def test_a_sqlite_writer_is_waited_for(crawl):
    crawl.create([-1, -1])
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("UPDATE urls SET visited = 1 WHERE id = 1")
        daemon = crawl.start("serve", reset_schedule="@every 1s")
        daemon.wait_log("job scheduled")
    wait_for(daemon.runs)
    assert crawl.statuses() == [1, 0]


def test_check_warns_of_the_hazards_that_it_can_see(crawl):
    crawl.create([-1]).sql("CREATE INDEX by_status ON urls (visited)")
    hazards = " ".join(f["message"] for f in crawl.report("check")["findings"] if f["topic"] == "hazard")
    assert ("gap locks" in hazards, "busy timeout" in hazards) == (crawl.family == "mysql", crawl.kind == "sqlite")
