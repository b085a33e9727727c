"""`serve`: its routes, its signals, and a database or a clock that misbehaves."""

import json
import re
import select
import shutil
import socket
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from scheduler.observe.logs import printable
from scheduler.observe.queue_counter import next_count_at
from tests.conftest import first_install, on_servers, only, program
from tests.support.clock import fake_clock
from tests.support.processes import Process
from tests.support.proxy import Proxy
from tests.support.servers import wait_for


@pytest.fixture
def systemd(tmp_path_factory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path_factory.mktemp("s") / "notify"))
        listener.settimeout(30)
        yield listener


def test_a_scheduled_reset_shows_on_metrics(crawl):
    daemon = crawl.create([-1, -1, 1, 0]).start("serve", reset_schedule="@every 2s", log_format="json")
    wait_for(daemon.runs)
    assert daemon.metric("recrawl_job_rows_affected_total", job_name="reset") == 2
    assert (daemon.runs("failure"), daemon.metric("recrawl_cooldowns_expired_total")) == (0, 0)
    wait_for(lambda: daemon.metric("recrawl_urls", state="pending") == 3)
    assert [daemon.get(path)[0] for path in ("/healthz", "/readyz", "/", "/metrics/x")] == [200, 200, 404, 404]
    assert daemon.stop() == 0 and crawl.statuses() == [0, 0, 1, 0]
    events = [json.loads(line) for line in daemon.err.splitlines()]
    assert (events[0]["event"], events[0]["timezone"], events[-1]["event"]) == ("started", "UTC", "stopped")
    assert next(event for event in events if event["event"] == "run finished")["rows_affected"] == 2


def test_one_slow_count_holds_up_no_other_but_counting_keeps_to_its_share():
    assert next_count_at(float("-inf"), started=0, took=2) <= 0
    allowed_at, now = float("-inf"), 0
    for _ in range(1000):
        started = max(now, allowed_at)
        allowed_at, now = next_count_at(allowed_at, started=started, took=2), started + 2
    assert 2000 / now == pytest.approx(0.01, rel=0.01)


@only("sqlite")
def test_promtool_accepts_the_metrics(crawl):
    daemon = crawl.create([-1]).with_cooldowns().start("serve", reset_schedule="@every 1s")
    wait_for(lambda: daemon.metric("recrawl_urls_held") is not None)
    check = [program("promtool", "prometheus"), "check", "metrics"]
    done = subprocess.run(check, input=daemon.get("/metrics")[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@on_servers
@first_install
def test_it_outlives_a_database_that_is_down_at_start_or_later(crawl):
    crawl.create([-1])
    with Proxy(crawl.server.port) as proxy:
        proxy.is_down = True
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url), reset_schedule="@every 1s")
        for _ in range(2):
            failures = daemon.runs("failure")
            wait_for(lambda: daemon.runs("failure") > failures and daemon.metric("recrawl_database_up") == 0)  # noqa: B023
            assert (daemon.get("/healthz")[0], daemon.get("/readyz")[0]) == (200, 503)
            crawl.sql("UPDATE urls SET visited = -1")
            proxy.is_down = False
            wait_for(lambda: crawl.statuses() == [0] and daemon.get("/readyz")[0] == 200)
            proxy.is_down = True
        assert daemon.stop() == 0
    assert "Check that the server is up" in daemon.err and "Traceback" not in daemon.err


@on_servers
def test_a_connection_gone_stale_costs_no_run(crawl, tmp_path):
    clock, step = fake_clock(tmp_path, timedelta())
    crawl.create([-1]).owe_one_run()
    daemon = crawl.start("serve", **clock)
    wait_for(lambda: daemon.runs() and daemon.metric("recrawl_urls_held") is not None)
    crawl.server.kill_connections(crawl.name)
    step(timedelta(days=10000))  # to the next time; a run that was under way would rightly have failed
    wait_for(lambda: daemon.runs() == 2)
    assert daemon.runs("failure") == 0


@only("mysql")
def test_a_scrape_never_queries_the_database(crawl):
    with Proxy(crawl.server.port) as proxy:
        daemon = crawl.create([-1]).start("serve", database_url=proxy.route(crawl.url), metrics_count_interval="off")
        wait_for(lambda: daemon.metric("recrawl_job_paused") == 0)
        assert daemon.metric("recrawl_urls") is daemon.metric("recrawl_job_last_success_timestamp_seconds") is None
        proxy.records = True
        assert all(daemon.get(path)[0] == 200 for path in ("/metrics", "/readyz") * 50)
        assert proxy.seen.count(b"SELECT") < 50  # its own polling goes on


@only("sqlite")
def test_a_clock_step_loses_no_run_and_repeats_none(crawl, tmp_path, systemd):
    def step_and_be_seen(offset):
        """The daemon pings the watchdog after each look at the clock."""
        step(offset)
        while select.select([systemd], [], [], 0)[0]:
            systemd.recv(99)
        assert [systemd.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3

    now = datetime.now(UTC)
    to_four = now.replace(hour=4, minute=0, second=0) + timedelta(days=1) - now
    clock, step = fake_clock(tmp_path, to_four)
    (tmp_path / "crontab").write_text("# name: early\n30 4 * * * true\n")
    watched = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": 300_000}
    daemon = crawl.create([-1]).start("serve", crontab=tmp_path / "crontab", **clock, **watched)
    assert systemd.recv(99) == b"READY=1"
    daemon.wait_log("database ready")
    step_and_be_seen(to_four + timedelta(hours=2))
    wait_for(lambda: daemon.runs() and daemon.runs("interrupted", "early"))
    step_and_be_seen(to_four)
    step_and_be_seen(to_four + timedelta(hours=2))  # past both times once more
    step_and_be_seen(to_four + timedelta(days=3, hours=2))
    wait_for(lambda: daemon.runs() >= 2 and daemon.runs("interrupted", "early") >= 2)
    assert daemon.stop() == 0 and len(crawl.history()) == 4
    times = [datetime.fromisoformat(run["scheduled_at"]) for run in crawl.history() if run["job"] == "reset"]
    assert [time.hour for time in times] == [5, 5] and times[0] - times[1] == timedelta(days=3)


@only("sqlite")
def test_a_clock_that_was_a_year_ahead_blocks_nothing(crawl, tmp_path):
    clock, step = fake_clock(tmp_path, timedelta(days=365))
    daemon = crawl.create([-1]).start("serve", reset_schedule="@every 2s", **clock)
    wait_for(daemon.runs)
    step(timedelta())
    wait_for(lambda: crawl.history()[0]["scheduled_at"] < (datetime.now(UTC) + timedelta(days=1)).isoformat())


@on_servers
@pytest.mark.slow
def test_replicas_whose_clocks_differ_by_minutes_give_one_run(crawl, tmp_path):
    crawl.create([-1], audited=True)
    daemons, steps = [], []
    start = datetime.now(UTC)
    base = start.replace(hour=4, minute=50, second=0) + timedelta(days=1) - start
    for minutes in (4, 0, -4):
        (folder := tmp_path / str(minutes)).mkdir()
        clock, step = fake_clock(folder, base + timedelta(minutes=minutes))
        daemons.append(crawl.start("serve", **clock))
        steps.append((step, base + timedelta(minutes=minutes)))
    for daemon in daemons:
        daemon.wait_log("database ready")
    for passed, daemon in zip((7, 11, 15), daemons, strict=True):  # each reaches 05:00 in turn
        for step, offset in steps:
            step(offset + timedelta(minutes=passed))
        wait_for(lambda: daemon.metric("recrawl_job_last_success_timestamp_seconds"))  # noqa: B023
        crawl.sql("UPDATE urls SET visited = -1")
    for daemon in daemons:  # a start-up looks at once for what is owed
        assert daemon.stop() == 0
    late = crawl.start("serve", **clock)
    wait_for(lambda: late.metric("recrawl_job_overdue_seconds") == 0)
    assert late.stop() == 0 and len(crawl.history()) == crawl.value("SELECT releases FROM urls") == 1


@only("sqlite")
def test_systemd_hears_ready_watchdog_and_stopping(crawl, systemd):
    daemon = crawl.create([]).start("serve", NOTIFY_SOCKET=systemd.getsockname(), WATCHDOG_USEC=600_000)
    assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    daemon.signal(15)
    wait_for(lambda: systemd.recv(99) == b"STOPPING=1")
    assert daemon.wait().code == 0


@only("sqlite")
def test_a_taken_port_is_a_wrong_setting(crawl):
    first = crawl.create([]).start("serve")
    assert "RECRAWL_METRICS_ADDRESS" in crawl.cli("serve", code=2, metrics_address=first.address).err


def test_the_demo_holds_a_host_and_then_releases_it():
    demo = Process("demo", database_url="mysql://not-used/x")
    try:
        demo.wait_log("job=reset status=success rows_affected=60 .*held_cooldown=20")
        demo.wait_log("job=cooldown status=success .*cooldowns_expired=1")
        assert demo.metric("recrawl_job_rows_affected_total", job_name="reset") > 60
        assert demo.stop() == 0
        page = Path(re.search(r"report written +file=(\S+)", demo.err)[1])
        assert "whose outcome it saw" in page.read_text()
        shutil.rmtree(page.parent)
    finally:
        demo.close()


@pytest.mark.parametrize(("text", "shown"), [("a\x1b[2Jb\nc", r"a\x1b[2Jb\nc"), ("faß\u202e", r"faß\u202e")])
def test_stored_text_cannot_drive_a_terminal(text, shown):
    assert printable(text) == shown
