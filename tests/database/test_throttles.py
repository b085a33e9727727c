"""A throttled run waits, says why, and keeps its lease."""

import threading

import pytest

from jobs.sweep.pace import BATCH_SECONDS, Pace
from tests.conftest import only, own_server, server_class
from tests.support.crawl import Crawl
from tests.support.servers import binary, free_port, wait_for


def assert_waits(crawl, daemon, reason):
    wait_for(lambda: daemon.metric("recrawl_job_throttled", reason=reason) == 1)
    lease = "SELECT MAX(expires_at) FROM recrawl_leases"
    first = crawl.value(lease)
    wait_for(lambda: crawl.value(lease) > first + 3000)  # past the end of the first lease
    crawl.cli("run", "reset", code=75)
    assert crawl.statuses() == [-1] and f"run throttled  job=reset reason={reason}" in daemon.err


def test_batches_grow_slowly_shrink_at_once_and_allow_for_distance():
    pace = Pace(5000)
    pace.rows_in_time = 500
    pace.observe(500, work=BATCH_SECONDS / 100, overhead=0)
    assert pace.size == 1000
    pace.observe(1000, work=BATCH_SECONDS * 5, overhead=0)
    assert pace.size == 200
    distant = Pace(5000)
    for _ in range(12):
        distant.observe(distant.size, work=BATCH_SECONDS * 4, overhead=BATCH_SECONDS * 8)
    assert distant.size > 1000


@only("mysql", "postgres")
@own_server
@pytest.mark.slow
def test_it_waits_while_the_server_is_busy(crawl):
    crawl.create([-1]).owe_one_run()
    lock = "SELECT * FROM gate FOR UPDATE"
    crawl.sql("CREATE TABLE gate (id INT PRIMARY KEY)", "INSERT INTO gate VALUES (1)")
    with crawl.engine.begin() as holder:
        holder.exec_driver_sql(lock)
        waiters = [threading.Thread(target=crawl.sql, args=(lock,)) for _ in range(6)]
        for waiter in waiters:
            waiter.start()
        wait_for(lambda: "A run would wait" in crawl.cli("check", throttle_max_threads=5).out)
        daemon = crawl.start("serve", throttle_max_threads=4, lease_duration="3s")
        assert_waits(crawl, daemon, "busy")
    for waiter in waiters:
        waiter.join()
    wait_for(daemon.runs)
    assert (daemon.metric("recrawl_job_throttled", reason="busy"), daemon.runs("interrupted")) == (0, 0)


@only("mysql", "mariadb", "postgres")
def test_unknown_lag_counts_as_lagging(crawl):
    crawl.create([-1]).owe_one_run()
    assert "lag is unknown" in crawl.cli("check", throttle_replica_url=crawl.server.url("x", free_port())).out
    daemon = crawl.start("serve", throttle_replica_url=crawl.url, lease_duration="3s")
    assert_waits(crawl, daemon, "replica_lag")
    assert "is not replicating" in daemon.err and daemon.stop() == 0


def replica_of(primary):
    """A server that follows `primary`, and statements that hold it back and let it go."""
    replica = type(primary)()
    if primary.kind == "postgres":
        backup = binary("postgres").with_name("pg_basebackup")
        source = ["-h", "127.0.0.1", "-p", str(primary.port), "-U", "postgres"]
        replica.initialize = lambda: replica.call(backup, *source, "-D", replica.data, "-R", "-N", "-c", "fast")
        return replica, [], ["SELECT pg_wal_replay_pause()"], ["SELECT pg_wal_replay_resume()"]
    replica.options = ["--server-id=2"]
    change = "CHANGE REPLICATION SOURCE TO"
    follow = [f"{change} SOURCE_HOST='127.0.0.1', SOURCE_PORT={primary.port}, SOURCE_USER='root'", "START REPLICA"]
    return (
        replica,
        follow,
        *(["STOP REPLICA SQL_THREAD", f"{change} SOURCE_DELAY={delay}", "START REPLICA"] for delay in (600, 0)),
    )


@pytest.mark.parametrize("kind", ["mysql", "postgres"])
@pytest.mark.slow
def test_it_waits_while_a_real_replica_lags(kind, tmp_path):
    with server_class(kind)() as primary, Crawl(primary, tmp_path) as crawl:
        replica, follow, hold, release = replica_of(primary)
        with replica:
            replica.sql("SELECT 1", *follow)
            crawl.create([-1]).owe_one_run()
            crawl.settings |= {"throttle_replica_url": replica.url(replica.admin_database), "throttle_max_lag": "1s"}
            wait_for(lambda: "A run would wait" not in crawl.cli("check").out)
            replica.sql(*hold)
            crawl.sql("UPDATE urls SET url = 'changed'")
            wait_for(lambda: "s behind" in crawl.cli("check").out)
            daemon = crawl.start("serve", lease_duration="3s")
            assert_waits(crawl, daemon, "replica_lag")
            replica.sql(*release)
            wait_for(daemon.runs)
