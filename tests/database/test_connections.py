"""The life of a connection: failovers, silence, locks, slow links, and what servers say when they refuse."""

import signal

import pymysql
import pytest

from jobs import errors
from jobs.db.mysql import MySQL
from tests.conftest import on_servers, only, own_server, server_class
from tests.support.crawl import Crawl
from tests.support.proxy import Proxy
from tests.support.servers import wait_for

MYSQL = ("mysql", "mariadb")


def writer_account(crawl):
    """Unlike the administrator's, it is stopped by read-only mode and by connection limits."""
    crawl.cli("migrate")
    tables = "ALL TABLES IN SCHEMA public" if crawl.kind == "postgres" else "*"
    return crawl.account(f"SELECT, INSERT, UPDATE, DELETE ON {tables}")


@on_servers
@own_server
@pytest.mark.slow
def test_after_a_failover_the_next_try_reaches_the_new_primary(crawl):
    with server_class(crawl.kind)() as other, Proxy(crawl.server.port) as proxy:
        other.create_database = lambda: other.sql(f"CREATE DATABASE {crawl.name}") or crawl.name
        with Crawl(other, None) as promoted:
            url, _ = (writer_account(each.create([-1])) for each in (crawl, promoted))
            daemon = crawl.start("serve", database_url=proxy.route(url), reset_schedule="@every 1s")
            wait_for(daemon.runs)
            proxy.switch_to(other.port)
            try:
                crawl.server.set_read_only(True)
                wait_for(lambda: promoted.statuses() == [0])
            finally:
                crawl.server.set_read_only(False)
            assert daemon.stop() == 0


@on_servers
def test_connections_that_go_silent_are_replaced_and_that_is_logged(crawl):
    crawl.create([("https://a.example/", -1)] * 2).with_cooldowns([("a.example", -9)])
    settings = {"cooldown_requeue": "true", "cooldown_schedule": "@every 1s", "database_timeout": "2s"}
    with Proxy(crawl.server.port) as proxy:
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url), lease_duration="2s", **settings)
        wait_for(lambda: crawl.statuses() == [0, 0] and daemon.metric("recrawl_urls") is not None)
        proxy.silence_open_connections()
        crawl.sql("UPDATE urls SET visited = -1")
        crawl.cool(("a.example", -9))
        wait_for(lambda: crawl.statuses() == [0, 0])
        daemon.wait_log("connection lost|database_unreachable")


@only("postgres")
def test_a_table_lock_is_named_and_leaves_no_backend_waiting(crawl):
    crawl.create([-1]).cli("migrate")
    daemon = crawl.start("serve", reset_schedule="@every 1s", database_timeout="1s", database_max_connections=3)
    wait_for(daemon.runs)
    ours = f"SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'recrawl' AND datname = '{crawl.name}'"
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("LOCK TABLE urls")
        holder = crawler.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        daemon.wait_log(f"database_locked.*AccessExclusiveLock on `urls` by session {holder}")
        assert crawl.value(ours) <= 3
        daemon.freeze()  # it is the server that ends the waits
        wait_for(lambda: crawl.value(f"{ours} AND wait_event_type = 'Lock'") == 0)
        daemon.signal(signal.SIGCONT)
    runs = daemon.runs()
    wait_for(lambda: daemon.runs() > runs)


@on_servers
@pytest.mark.slow
def test_on_a_slow_link_a_live_holder_keeps_a_short_lease(crawl):
    crawl.create([-1] * 600, audited=True).owe_one_run()
    with Proxy(crawl.server.port) as proxy:
        url = proxy.route(crawl.url)
        crawl.cli("pause", "reset")
        daemons = [crawl.start("serve", database_url=url, lease_duration="2s") for _ in range(3)]
        for daemon in daemons:
            daemon.wait_log("database ready")
        proxy.delay = 0.2
        crawl.cli("resume", "reset")
        wait_for(lambda: crawl.sql("SELECT status FROM recrawl_runs") == [("success",)], 120)
    assert crawl.sql("SELECT tries, rows_affected FROM recrawl_runs") == [(1, 600)]


@only(*MYSQL)
@own_server
def test_the_servers_guards_for_people_do_not_apply_to_us(crawl):
    crawl.create([-1] * 30)
    # The time limit does apply to a connection's first statement, so on a busy machine it cannot be much shorter.
    limit = "max_statement_time = 0.3" if crawl.kind == "mariadb" else "max_execution_time = 300"
    guards = ["sql_safe_updates = 1", "sql_select_limit = 5", "max_join_size = 10", limit]
    with crawl.server.engine("mysql").connect() as admin:
        try:
            admin.exec_driver_sql(f"SET GLOBAL {', GLOBAL '.join(guards)}")
            slow = {"urls_where": "id > 1 OR SLEEP(0.35) = 0", "retry_max_per_host": 99}
            assert [crawl.report("run", "reset", **slow)["rows_affected"] for _ in range(2)] == [30, 0]
            assert crawl.report("status", **slow)["urls"]["pending"] == 30
        finally:
            admin.exec_driver_sql("SET " + ", ".join(f"GLOBAL {guard.split()[0]} = DEFAULT" for guard in guards))


@only("postgres")
def test_the_servers_statement_timeout_does_not_cut_a_whole_table_statement_short(crawl):
    crawl.create([-1]).sql(f"ALTER DATABASE {crawl.name} SET statement_timeout = '1s'")
    slow = {"urls_where": "pg_sleep(1.5) IS NOT NULL", "database_timeout": "1s"}
    assert crawl.report("status", **slow)["urls"]["skipped"] == 1


@on_servers
def test_a_statement_that_takes_too_long_is_ended_by_the_server(crawl):
    slow = "pg_sleep(2) IS NOT NULL" if crawl.kind == "postgres" else "SLEEP(2) + id > 0"
    report = crawl.create([-1] * 2).report("run", "reset", code=1, urls_where=slow, database_timeout="1s")
    assert report["error"]["code"] == "database_timeout" and "RECRAWL_DATABASE_TIMEOUT" in report["error"]["message"]


@on_servers
def test_a_connection_limit_is_named(crawl):
    url, user = writer_account(crawl.create([-1])), f"u{crawl.name}"
    postgres = crawl.kind == "postgres"
    crawl.sql(
        f"ALTER USER {user}" + (" CONNECTION LIMIT 1" if postgres else "@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1")
    )
    with crawl.queue(database_url=url) as queue, queue.database.connect():
        error = crawl.report("run", "reset", code=1, database_url=url)["error"]
    assert error["code"] == "database_unreachable" and "RECRAWL_DATABASE_MAX_CONNECTIONS" in error["message"]


@only("mysql")
@own_server
def test_offline_mode_is_an_outage(crawl):
    url = writer_account(crawl.create([-1]))
    try:
        crawl.sql("SET GLOBAL offline_mode = ON")
        error = crawl.report("run", "reset", code=1, database_url=url)["error"]
    finally:
        crawl.sql("SET GLOBAL offline_mode = OFF")
    assert error["code"] == "database_unreachable" and "offline mode" in error["message"]


@pytest.mark.parametrize("kind", MYSQL)
@pytest.mark.slow
def test_a_read_only_storage_engine_is_read_only(kind):
    with server_class(kind)() as server, Crawl(server, None) as crawl:
        crawl.create([-1]).cli("migrate")
        server.process.terminate()  # InnoDB opens read-only only after a clean stop
        server.process.wait(60)
        server.options = ["--innodb-read-only"]
        server.start()
        assert "read-only" in crawl.start("check").wait().out
        assert crawl.report("run", "reset", code=1)["error"]["code"] == "database_read_only"


@only("postgres")
def test_a_missing_connect_privilege_asks_for_a_grant(crawl):
    url = crawl.create([-1]).account()
    crawl.sql(f"REVOKE CONNECT ON DATABASE {crawl.name} FROM PUBLIC")
    error = crawl.report("run", "reset", code=2, database_url=url)["error"]
    assert error["code"] == "database_denied" and "Grant it" in error["message"]


def test_a_conflict_in_group_replication_is_contention():
    assert MySQL().classify(pymysql.err.OperationalError(3101, "Plugin instructed a rollback")) is errors.Contention


@pytest.mark.parametrize(
    ("version", "refusal"), [("8.0.11-TiDB-v8.5.1", "TiDB"), ("8.0.18", "8.0.19"), ("10.5.27-MariaDB", "10.6")]
)
def test_a_server_that_cannot_keep_our_promises_is_refused(version, refusal):
    with pytest.raises(errors.MappingError, match=refusal):
        MySQL().adapt_to(version)


@only("mariadb")
@own_server
def test_check_warns_of_snapshot_isolation(crawl):
    def warns():
        return any("1020" in finding["message"] for finding in crawl.report("check")["findings"])

    before = crawl.create([-1]).value("SELECT @@GLOBAL.innodb_snapshot_isolation")
    try:
        for is_on in (0, 1):
            crawl.sql(f"SET GLOBAL innodb_snapshot_isolation = {is_on}")
            assert warns() is bool(is_on)
    finally:
        crawl.sql(f"SET GLOBAL innodb_snapshot_isolation = {before}")
