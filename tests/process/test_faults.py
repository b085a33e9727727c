"""After a fault in mid-run the work is finished with no operator, no URL is released twice, and history is exact."""

import signal
from contextlib import contextmanager

import pytest

from tests.conftest import every_database, on_servers, only, own_server
from tests.support.crawl import fail_again
from tests.support.proxy import Proxy
from tests.support.servers import wait_for

ROWS = 2000


@contextmanager
def one_exact_run(crawl, *, through_faults=False):
    crawl.create([-1] * ROWS, audited=True).owe_one_run()
    crawl.settings |= {"lease_duration": "3s", "database_timeout": "3s", "retry_max_attempts": 9}
    with crawl.writing(fail_again, pause=0.02, through_faults=through_faults):
        yield
        wait_for(lambda: crawl.sql("SELECT status FROM recrawl_runs") == [("success",)], 60)
    assert [run["rows_affected"] for run in crawl.history()] == [ROWS]
    assert crawl.sql("SELECT releases, COUNT(*) FROM urls GROUP BY releases") == [(1, ROWS)]
    noted = [key for (key,) in crawl.sql("SELECT attempts FROM recrawl_failed_urls")]  # by a try that resumed the run
    assert noted + [1] * len(crawl.open_releases()) == [1] * ROWS


@pytest.fixture
def proxy(crawl):
    with Proxy(crawl.server.port) as proxy:
        yield proxy


def serve_until(crawl, proxy, action, *, batch=3, url=None, **variables):
    """A daemon that meets `action` in that batch, while it holds the batch's rows."""
    daemons = []
    proxy.trap((lambda: action(daemons[0])) if callable(action) else action, skip=batch - 1)
    daemons.append(crawl.start("serve", database_url=proxy.route(url or crawl.url), **variables))
    assert proxy.sprung.wait(40), daemons[0].err
    return daemons[0]


@on_servers
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0)])
def test_the_process_is_ended(crawl, proxy, number, code):
    with one_exact_run(crawl):
        assert serve_until(crawl, proxy, lambda daemon: daemon.signal(number)).wait().code == code
        assert 0 < crawl.history()[0]["rows_affected"] == crawl.value("SELECT SUM(releases) FROM urls") < ROWS
        crawl.start("serve")


@only("sqlite")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_process_is_ended_on_sqlite(crawl, number):
    with one_exact_run(crawl):
        daemon = crawl.start_in_mid_run("serve")
        daemon.signal(number)
        daemon.wait()
        assert 0 < crawl.value("SELECT SUM(releases) FROM urls") < ROWS
        crawl.start("serve")


@on_servers
@every_database
def test_a_frozen_process_frees_its_rows_and_writes_nothing_when_it_thaws(crawl, proxy):
    with one_exact_run(crawl):
        frozen = serve_until(crawl, proxy, lambda daemon: daemon.signal(signal.SIGSTOP))
        crawl.sql(
            "UPDATE urls SET url = url WHERE releases = 0"
        )  # the crawler gets every row, with no successor's help
        successor = crawl.start("serve")
        wait_for(successor.runs)
        crawl.sql("UPDATE urls SET visited = -1")
        frozen.signal(signal.SIGCONT)
        frozen.wait_log("status=interrupted.*lease_lost")
        assert set(crawl.statuses()) == {-1}


def test_a_process_frozen_between_batches_is_fenced_off(crawl):
    with one_exact_run(crawl):
        frozen = crawl.start_in_mid_run("serve")
        crawl.freeze(frozen)
        frozen.let_go()
        assert 0 < crawl.value("SELECT SUM(releases) FROM urls") < ROWS
        wait_for(crawl.start("serve").runs)
        crawl.sql("UPDATE urls SET visited = -1")
        frozen.signal(signal.SIGCONT)
        frozen.wait_log("status=interrupted.*lease_lost")


@on_servers
@every_database
def test_a_killed_connection(crawl, proxy):
    with one_exact_run(crawl, through_faults=True):
        daemon = serve_until(crawl, proxy, lambda _: crawl.server.kill_connections(crawl.name))
        daemon.wait_log("status=failure.*database_unreachable")


@on_servers
@own_server
@pytest.mark.slow
def test_a_database_restart(crawl, proxy):
    with one_exact_run(crawl, through_faults=True):
        try:
            serve_until(crawl, proxy, lambda _: crawl.server.crash()).wait_log("status=failure")
        finally:
            crawl.server.crash()
            crawl.server.start()


@on_servers
@pytest.mark.parametrize("fault", ["lose commit reply", "go silent"])
@pytest.mark.slow
def test_a_connection_that_fails_quietly(crawl, proxy, fault):
    with one_exact_run(crawl):
        daemon = serve_until(crawl, proxy, fault)
        wait_for(daemon.runs)
        assert daemon.runs("failure") >= 1 and daemon.metric("recrawl_job_rows_affected_total") == ROWS


@on_servers
@own_server
def test_a_server_that_is_read_only_for_a_while(crawl, proxy):
    with one_exact_run(crawl, through_faults=True):
        writes = "SELECT, INSERT, UPDATE, DELETE ON " + (
            "ALL TABLES IN SCHEMA public" if crawl.kind == "postgres" else "*"
        )
        url = crawl.account(writes)
        try:
            daemon = serve_until(crawl, proxy, lambda _: crawl.server.set_read_only(True), batch=2, url=url)
            daemon.wait_log("status=failure.*database_read_only")
        finally:
            crawl.server.set_read_only(False)


@on_servers
def test_a_manual_run_outlasts_a_lost_commit_reply(crawl, proxy):
    crawl.create([-1] * ROWS)
    proxy.trap("lose commit reply", skip=1)
    assert crawl.report("run", "reset", database_url=proxy.route(crawl.url))["rows_affected"] == ROWS
    assert proxy.sprung.is_set() and [run["status"] for run in crawl.history()] == ["success"]


@only("mysql")
def test_sigterm_does_not_wait_for_a_silent_database(crawl, proxy):
    crawl.create([-1] * ROWS).owe_one_run()
    daemon = serve_until(crawl, proxy, "go silent", database_timeout="10m", lease_duration="1s")
    assert daemon.stop() == 0 and "did not answer in time" in daemon.err
    assert wait_for(lambda: crawl.history()[0]["error"])["code"] == "orphaned"
