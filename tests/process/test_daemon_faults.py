"""The daemon with a stuck thread, few connections, and other daemons beside it."""

import os
import re
import socket
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from config.times import EPOCH
from jobs.state.daemons import live_daemons
from jobs.state.notices import Notice, store_notice
from tests.conftest import on_servers, only
from tests.support.clock import fake_clock
from tests.support.proxy import Proxy
from tests.support.receivers import WebServer
from tests.support.servers import wait_for


class Systemd:
    """The socket on which systemd would listen."""

    def __enter__(self):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind("")  # Linux chooses a free abstract name
        self.variables = {"NOTIFY_SOCKET": f"@{self._socket.getsockname()[1:].decode()}", "WATCHDOG_USEC": 9_000_000}
        return self

    def __exit__(self, *_):
        self._socket.close()

    def heard(self):
        """Since the last call."""
        messages = []
        with suppress(BlockingIOError):
            while True:
                messages.append(self._socket.recv(99).decode())
        return messages


def alive(queue):
    with queue.database.connect() as conn:
        return live_daemons(queue.state, conn)


def test_a_daemon_is_listed_until_it_stops_or_its_record_runs_out(crawl):
    with crawl.create([]).queue() as queue:
        killed = crawl.start("serve", retry_max_attempts=3, lease_duration="2s")
        [record] = wait_for(lambda: alive(queue))
        assert f":{killed.pid}:" in record.instance and record.settings["RECRAWL_RETRY_MAX_ATTEMPTS"] == "3"
        assert record.started_at <= record.seen_at <= datetime.now(UTC) and record.version[0].isdigit()
        wait_for(lambda: any(each.seen_at > record.seen_at for each in alive(queue)))
        killed.signal(9)
        wait_for(lambda: not alive(queue))
        stopped = crawl.start("serve")
        wait_for(lambda: alive(queue))
        assert stopped.stop() == 0 and crawl.value("SELECT COUNT(*) FROM recrawl_daemons") == 0


@only("sqlite")
def test_daemons_that_map_one_table_differently_both_say_so(crawl):
    first, replica = crawl.create([]).start("serve"), crawl.start("serve", log_level="debug", throttle_idle="5%")
    wait_for(lambda: "recrawl_daemons" in crawl.tables() and crawl.value("SELECT COUNT(*) FROM recrawl_daemons") == 2)
    other = crawl.start("serve", urls_status_skipped=-2)
    for daemon in (first, other):
        daemon.wait_log("error settings conflict .*RECRAWL_URLS_STATUS_SKIPPED is `-.*SQL job")
        wait_for(lambda: daemon.metric("recrawl_settings_conflict") == 1)  # noqa: B023
    assert other.stop() == 0
    wait_for(lambda: first.metric("recrawl_settings_conflict") == replica.metric("recrawl_settings_conflict") == 0)
    assert first.err.count("settings conflict") == 1


@only("postgres")
@pytest.mark.slow
def test_a_stuck_thread_fails_the_probe_and_the_watchdog_and_loses_its_lease(crawl, tmp_path):
    crawl.create([-1]).owe_one_run()
    (password := tmp_path / "password").write_text("unused")
    os.mkfifo(tmp_path / "fifo")
    settings = {"database_password_file": password, "database_timeout": "1s", "lease_duration": "2s"}
    with Proxy(crawl.server.port) as proxy, crawl.engine.begin() as crawler, Systemd() as systemd:
        crawler.exec_driver_sql("SELECT * FROM urls FOR UPDATE")  # the run keeps coming back to this row
        stuck = crawl.start("serve", database_url=proxy.route(crawl.url), **settings, **systemd.variables)
        wait_for(lambda: stuck.metric("recrawl_job_running", job_name="reset"))
        assert stuck.get("/healthz")[0] == 200 and wait_for(lambda: "WATCHDOG=1" in systemd.heard())
        (tmp_path / "fifo").replace(password)  # the next connection waits for ever to read it
        proxy.silence_open_connections()
        crawler.rollback()

        standby = crawl.start("serve")
        wait_for(lambda: standby.runs() and crawl.statuses() == [0])
        stuck.wait_log("error task stuck  task=reset")
        systemd.heard()
        assert stuck.get("/healthz")[0] == 503 and standby.get("/healthz")[0] == 200
        stuck.signal(15)
        assert stuck.wait().code == 0 and systemd.heard() == ["STOPPING=1"]


def limit_connections(crawl, count):
    """An account that the server itself holds to that many connections."""
    if crawl.kind == "postgres":
        url = crawl.account(
            "ALL ON SCHEMA public", *(f"ALL ON ALL {what} IN SCHEMA public" for what in ("TABLES", "SEQUENCES"))
        )
        crawl.sql(f"ALTER ROLE u{crawl.name} CONNECTION LIMIT {count}")
    else:
        url = crawl.account(f"ALL ON {crawl.name}.*")
        crawl.sql(f"ALTER USER u{crawl.name}@'127.0.0.1' WITH MAX_USER_CONNECTIONS {count}")
    return url


@on_servers
@pytest.mark.slow
def test_every_feature_works_with_two_connections(crawl, tmp_path):
    crawl.create([("https://hot.example/", -1), ("https://cold.example/", -1)]).with_cooldowns([("hot.example", 3600)])
    crawl.sql(f"CREATE TABLE fetch_log (id {crawl.auto_key}, n INT)", "INSERT INTO fetch_log (n) VALUES (1)")
    (tmp_path / "jobs.sql").write_text(
        "-- name: prune\n-- schedule: @every 3s\nDELETE FROM fetch_log WHERE n = 2;\n"
        "-- name: copy\n-- schedule: @every 3s\nINSERT INTO fetch_log (n) SELECT 2 FROM urls;\n"
    )
    lines = 30  # they all end together
    (tmp_path / "crontab").write_text("@reboot sleep 1\n" * lines + "# name: bad\n@reboot false\n")
    with crawl.queue() as queue:  # a reminder is due at once
        store_notice(queue.state, "bad", Notice(kind="began", since=EPOCH, told_at=EPOCH, serial=1))
    crawl.settings |= {"retry_backoff": "1s", "retry_max_per_host": 5, "retry_probe": "1s", "cooldown_requeue": "true"}
    crawl.settings |= {"reset_schedule": "@every 3s", "cooldown_schedule": "@every 3s"}
    crawl.settings |= {
        "sql_jobs": tmp_path / "jobs.sql",
        "crontab": tmp_path / "crontab",
        "database_max_connections": 2,
    }
    with Proxy(crawl.server.port) as proxy, WebServer() as web:
        url = proxy.route(limit_connections(crawl, 2))
        daemon = crawl.start("serve", database_url=url, notify_url=web.url)
        wait_for(lambda: crawl.statuses() == [-1, 0] and daemon.runs(job="prune") and daemon.runs(job="copy"), 90)
        wait_for(lambda: crawl.value("SELECT COUNT(*) FROM recrawl_runs WHERE scheduled_at IS NULL") == lines + 1, 90)
        crawl.sql("UPDATE domain_cooldowns SET cooldown_until = cooldown_until - 7200")
        wait_for(lambda: crawl.statuses() == [0, 0] and daemon.metric("recrawl_cooldowns_expired_total"), 90)
        wait_for(lambda: web.titles == ["recrawl (urls): job bad is still failing"])
        assert daemon.metric("recrawl_urls") is not None and daemon.metric("recrawl_hosts_down") == 0
        assert daemon.stop() == 0 and proxy.peak_connections == 2
    assert not re.findall(r"(?m)^\S+ error (?!run finished  job=bad).*|.*not recorded.*", daemon.err)


@only("sqlite")
def test_frequent_jobs_follow_a_clock_that_was_two_hours_ahead(crawl, tmp_path):
    (tmp_path / "crontab").write_text("# name: tick\n@every 2s true\n")
    clock, step = fake_clock(tmp_path, timedelta(hours=2))
    daemon = crawl.create([-1]).start("serve", reset_schedule="@every 2s", crontab=tmp_path / "crontab", **clock)
    wait_for(lambda: daemon.runs() and daemon.runs(job="tick"))
    step(timedelta())
    soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    wait_for(lambda: {run["job"] for run in crawl.history() if run["scheduled_at"] < soon} == {"reset", "tick"})
    # History lists a run from its start, and the metric follows once it has ended.
    limit = datetime.fromisoformat(soon).timestamp()
    wait_for(lambda: daemon.metric("recrawl_job_last_success_timestamp_seconds") < limit)


@only("sqlite")
@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/sh"])
def test_a_scheduled_command_starts_with_no_signal_blocked(crawl, tmp_path, shell):
    (tmp_path / "crontab").write_text(f"SHELL={shell}\n@every 1s exec grep SigBlk /proc/self/status\n")
    daemon = crawl.create([]).start("serve", crontab=tmp_path / "crontab")
    assert daemon.wait_log(r"SigBlk:\\t(\w+)")[1] == "0" * 16


def test_a_daemon_goes_on_when_a_later_release_migrates(crawl):
    daemon = crawl.create([-1]).start("serve", reset_schedule="@every 1s", retry_max_attempts=9)
    wait_for(lambda: crawl.statuses() == [0])
    crawl.sql("CREATE TABLE recrawl_later (queue TEXT)", "UPDATE recrawl_schema_version SET version_num = '9999'")
    for _ in range(2):
        crawl.sql("UPDATE urls SET visited = -1")
        wait_for(lambda: crawl.statuses() == [0])
    assert daemon.runs("failure") == 0 and daemon.stop() == 0 and " error " not in daemon.err
