"""An SQL job changes each row once through faults, gives way to the crawler, and delays no other job."""

import signal
from collections import Counter

import pytest

from tests.conftest import every_database, on_servers, only
from tests.database.test_locks import IMPATIENT
from tests.support.crawl import DescendingWriter
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, owe_one_run, write_jobs

ROWS = 3000
BUMP = "UPDATE t SET n = n + 1"
WRITE = rb"(?<!EXPLAIN )UPDATE [`\"]?t\b[^;]* IN "
CHANGES = {"update": "UPDATE t SET n = n + 1 WHERE note IS NULL", "delete": "DELETE FROM t WHERE note IS NULL"}


def assert_one_exact_run(crawl, rows=ROWS):
    wait_for(lambda: crawl.sql("SELECT status FROM recrawl_runs") == [("success",)], 60)
    assert counters(crawl) == {1: rows} and [run["rows_affected"] for run in crawl.history()] == [rows]


@only("sqlite")
@every_database
def test_n_plus_1_through_kill_9_and_three_replicas_on_sqlite(crawl, tmp_path):
    create_counters(crawl, ROWS)
    owe_one_run(crawl, tmp_path, job=BUMP)
    crawl.settings |= {"lease_duration": "2s"}
    daemon = crawl.start_in_mid_run("serve")
    daemon.signal(signal.SIGKILL)
    daemon.wait()
    assert set(counters(crawl)) == {0, 1}
    for _ in range(3):
        crawl.start("serve")
    assert_one_exact_run(crawl)


@on_servers
@pytest.mark.parametrize("fault", ["kill -9", "lose commit reply"])
@pytest.mark.parametrize("way", ["batched", "whole"])
@every_database
def test_n_plus_1_through_a_fault_in_the_middle_of_a_write(crawl, tmp_path, fault, way):
    """After the kill in a batched run, three replicas compete for the rest."""
    create_counters(crawl, ROWS)
    owe_one_run(
        crawl, tmp_path, job=BUMP if way == "batched" else f"{BUMP} WHERE 0 IN (SELECT 0 FROM (SELECT 0 LIMIT 1) x)"
    )
    crawl.settings |= {"lease_duration": "2s"}
    with Proxy(crawl.server.port) as proxy:
        action = (lambda: daemon.signal(signal.SIGKILL)) if fault == "kill -9" else fault
        proxy.trap(action, at=WRITE, skip=1 if way == "batched" else 0)
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url))
        assert proxy.sprung.wait(40), daemon.err
        if fault == "kill -9":
            for _ in range(3 if way == "batched" else 1):
                crawl.start("serve")
        assert_one_exact_run(crawl)


@on_servers
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("note", "count"), [("'mine'", 2999), ("NULL", 3000)])
def test_a_held_row_stops_no_other_and_the_crawlers_value_stands(crawl, tmp_path, change, note, count):
    create_counters(crawl, 3000)
    write_jobs(crawl, tmp_path, job=CHANGES[change])
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql(f"UPDATE t SET note = {note} WHERE id = 1500")
        run = crawl.start("run", "job", "--json")
        wait_for(lambda: counters(crawl)[0] == 1)
        for key in (1, 1499, 1501, 3000):  # for a list, the server may scan the table and meet the held row
            crawl.sql(IMPATIENT[crawl.kind], f"UPDATE t SET note = NULL WHERE id = {key}")
    assert (run.wait().code, run.json["rows_affected"], run.json["rows_locked"]) == (0, count, 0)
    assert Counter(counters(crawl)) == Counter({0: 3000 - count, 1: count if change == "update" else 0})


@pytest.mark.parametrize("change", CHANGES)
def test_two_row_transactions_in_descending_order_at_the_cursor(crawl, tmp_path, change):
    create_counters(crawl, 9000)
    write_jobs(crawl, tmp_path, job=CHANGES[change])
    crawler = DescendingWriter("UPDATE t SET note = 'mine', n = 5", 9000)
    with crawl.writing(crawler.write, pause=0):
        result = crawl.run("job", listener=crawler)
    assert result.status == "success" and len(crawler.written) > 4
    others = {} if change == "delete" else dict.fromkeys(range(1, 9001), 1)
    assert dict(crawl.sql("SELECT id, n FROM t")) == others | dict.fromkeys(crawler.written, 5)


@only("mariadb", "postgres")
@pytest.mark.parametrize("connections", [None, 2])
def test_a_long_job_delays_no_other(crawl, tmp_path, connections):
    """The long job is a whole statement that waits for a row, for longer than its lease."""
    crawl.create([-1])
    create_counters(crawl, 3)
    crawl.sql("CREATE TABLE slow (n INT)", "INSERT INTO slow VALUES (0)")
    owe_one_run(crawl, tmp_path, long="UPDATE slow SET n = n + 1")
    with crawl.settings["sql_jobs"].open("a") as file:
        file.write(f"-- name: quick\n-- schedule: @every 1s\n{BUMP}")
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("UPDATE slow SET n = 10")
        settings = {"reset_schedule": "@every 1s", "lease_duration": "2s", "database_max_connections": connections}
        daemon = crawl.start("serve", **settings)
        wait_for(lambda: crawl.sql("SELECT status FROM recrawl_runs WHERE job = 'long'") == [("running",)])
        before = {job: daemon.runs(job=job) for job in ("quick", "reset")}
        wait_for(lambda: all(daemon.runs(job=job) >= count + 3 for job, count in before.items()))
        assert daemon.runs(job="long") == 0 and daemon.get("/healthz")[0] == 200
    wait_for(lambda: daemon.runs(job="long"))
    assert daemon.runs("failure", "long") == 0 and counters(crawl, "slow") == {11: 1}
