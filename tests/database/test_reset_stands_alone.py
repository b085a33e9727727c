"""Nothing keeps the reset from its work: no other job, no column that it does not use, and no wrong clock."""

import signal
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from jobs.queue.ledger.hosts import pause_hosts
from jobs.queue.tables.hosts import Host
from jobs.run.registry import set_pause
from tests.conftest import every_database, on_servers, only, program
from tests.database.test_order import PURGE, Replica, at, schedule_jobs, story, with_the_reset
from tests.support.clock import fake_clock
from tests.support.crawl import OnBatch
from tests.support.play import playing
from tests.support.servers import wait_for

TOUCH = "UPDATE urls SET releases = releases + 1 WHERE visited = 1"


@contextmanager
def row_locked(crawl, key):
    with crawl.engine.connect() as conn:
        conn.execute(sa.text(f"SELECT 1 FROM urls WHERE id = {key} FOR UPDATE"))
        yield


@on_servers
@pytest.mark.parametrize("other", ["requeue", "frequent job", "long wait"])
def test_a_daemon_resets_while_another_job_keeps_meeting_a_locked_row(crawl, tmp_path, shorten, other):
    shorten(LOCK_PATIENCE=1)
    crawl.create([("https://a.example/1", -1 if other == "requeue" else 1), ("https://b.example/2", 1)])
    if other == "requeue":
        crawl.with_cooldowns([("a.example", -5)])
        crawl.settings |= {"cooldown_requeue": "true", "cooldown_schedule": "@every 1s"}
    else:
        options = "-- catch-up: on\n-- retries: 3\n-- retry-wait: 6h\n" if other == "long wait" else ""
        schedule_jobs(crawl, tmp_path, touch=("@every 1s", options + TOUCH))
    with row_locked(crawl, 1):
        daemon = crawl.start("serve", reset_schedule="@every 3s")
        daemon.wait_log(r"job=(cooldown|touch) status=partial")
        for _ in range(2):
            crawl.sql("UPDATE urls SET visited = -1 WHERE id = 2")
            wait_for(lambda: crawl.statuses()[1] == 0, what="the reset")


def test_the_reset_runs_beside_a_batched_job_that_began_over_five_minutes_ago(crawl, tmp_path):
    with_the_reset(crawl, [-1] + [1] * 100)
    schedule_jobs(crawl, tmp_path, touch=("58 4 * * *", TOUCH), second=("59 4 * * *", TOUCH + " AND id > 5"))
    seen = []
    with crawl.queue() as queue:

        def meanwhile():
            replica.runner.run_queue.enqueue_due()
            for minute in (2, 6):
                replica.now = at(5, minute)
                seen.append(replica.look("reset") is not None)

        replica = Replica(queue, at(), OnBatch(meanwhile))
        replica.now = at(4, 59)
        assert replica.look("touch").state == "success"
    assert (seen, crawl.statuses()[0]) == ([False, True], 0)


# A column that the reset does not use


def newest_types(crawl):
    version = crawl.engine.connect().dialect.server_version_info if crawl.server else ()
    if crawl.kind == "mysql":
        return ["VECTOR(384)", "JSON"] if version >= (9,) else ["GEOMETRY", "JSON"]
    if crawl.kind == "postgres":
        return ["int4multirange", "pg_snapshot", "xid8", "point", "jsonpath[]", "varbit(9)"]
    return ["INET6", "UUID", "POINT"] if crawl.server else ["F32_BLOB(384)", "VECTOR(3, 4)"]


@every_database
def test_a_daemon_works_beside_columns_of_the_newest_types(crawl):
    crawl.create([-1, ("https://hot.example/", -1)]).with_cooldowns([("hot.example", 3600), ("old.example", -5)])
    for number, kind in enumerate(newest_types(crawl)):
        crawl.sql(*(f"ALTER TABLE {table} ADD extra_{number} {kind}" for table in ("urls", "domain_cooldowns")))
    crawl.settings |= {"cooldown_expire": "delete", "retry_backoff": "1h"}
    for command in ("check", "status", "hosts", "urls", "report"):
        crawl.cli(command)
    crawl.start("serve", reset_schedule="@every 1s", cooldown_schedule="@every 1s")
    wait_for(lambda: crawl.statuses() == [0, -1] and crawl.value("SELECT COUNT(*) FROM domain_cooldowns") == 1)


@only("mysql", "mariadb")
def test_a_type_that_sqlalchemy_does_not_know_does_no_harm(crawl, monkeypatch):
    """Any type stands for next year's, once SQLAlchemy has been made to forget it."""
    monkeypatch.delitem(sa.dialects.mysql.base.ischema_names, "decimal")
    crawl.create([-1]).sql("ALTER TABLE urls ADD score DECIMAL(8, 2) UNSIGNED")
    assert crawl.run().counts.rows_affected == 1


@only("sqlite")
def test_a_bug_while_the_daemon_prepares_is_trouble(crawl, tmp_path):
    (tmp_path / "buggy.py").write_text(
        "from jobs.db.table import Table\nTable.find_key = None\nfrom scheduler.__main__ import main\nmain()"
    )
    daemon = crawl.create([-1]).start("serve", launcher=[sys.executable, tmp_path / "buggy.py"])
    daemon.wait_log(r"A bug in recrawl \(TypeError\).*Traceback")
    wait_for(lambda: daemon.metric("recrawl_job_failing", job_name="reset") == 1)
    assert daemon.get("/readyz")[0] == 503


# A clock that was ahead


def test_a_daemon_resets_on_the_day_that_its_clock_once_jumped_to(crawl, tmp_path, shorten):
    shorten(POLL_SECONDS=0.5)
    now = datetime.now(UTC)
    clock, step = fake_clock(tmp_path, timedelta())
    daemon = crawl.create([-1]).start("serve", reset_schedule=f"0 {(now.hour + 12) % 24} * * *", **clock)
    daemon.wait_log("database ready")
    for _ in range(2):
        crawl.sql("UPDATE urls SET visited = -1")
        step(timedelta(days=2))
        wait_for(lambda: crawl.statuses() == [0], what="the reset")
        step(timedelta())
        wait_for(lambda: not crawl.value("SELECT COUNT(slot) FROM recrawl_runs"), what="the future to be forgotten")
    daemon.wait_log("clock was ahead")


def test_after_a_clock_was_ahead_a_missed_reset_is_made_up_and_the_early_time_runs_again(crawl, tmp_path):
    with_the_reset(crawl, [-1])
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE))
    with crawl.queue() as queue:
        replica = Replica(queue, at()).settle(at(5), at(6), at(56), at(8))
        assert replica.troubles == {}
        Replica(queue, at(33)).settle(at(33), at(53), at(54))
    resets = [run["scheduled_at"][8:13] for run in reversed(crawl.history()) if run["job"] == "reset"]
    assert resets == ["01T05", "03T05", "02T05", "03T05"]
    assert story(crawl)[-1] == ("purge", "06:00", "success")


def test_a_clock_that_was_behind_repeats_no_sql_job(crawl, tmp_path):
    crawl.create([1])
    schedule_jobs(crawl, tmp_path, touch=("0 5 * * *", f"-- catch-up: on\n{TOUCH}"))
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(5), at(29), at(53), at(10), at(58), at(-10_000), at(59))
    assert crawl.value("SELECT releases FROM urls") == 3


# Clean-ups


def test_a_purge_is_left_out_if_the_last_reset_held_urls_for_a_pause_that_has_ended(crawl, tmp_path):
    with_the_reset(crawl, [("https://a.example/", -1)])
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE))
    with crawl.queue() as queue:
        pause_hosts(queue.state, [Host("a.example")], at(5, 30))
        replica = Replica(queue, at()).settle(at(5), at(6))
        assert crawl.statuses() == [-1] and "deletes-held" in replica.troubles["purge"]
        assert replica.settle(at(29), at(30)).troubles == {}


@pytest.mark.parametrize("schedule", ["0 5 * * *", "@every 5h"])
def test_a_purge_is_left_out_if_the_reset_missed_a_time_and_its_schedule_was_edited(crawl, tmp_path, schedule):
    with_the_reset(crawl, [-1], schedule)
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE))
    with crawl.queue() as queue:
        set_pause(queue.state, "reset", at(5, 20))
        Replica(queue, at()).settle(at(5))
    with crawl.queue(reset_schedule="0 4 * * *") as queue:
        replica = Replica(queue, at(5, 30)).settle(at(6))
        assert crawl.statuses() == [-1] and list(replica.troubles) == ["purge"]
        assert replica.settle(at(28), at(30)).troubles == {}


# Our own tables, and other daemons


@only("sqlite")
def test_a_crontab_line_can_write_to_the_same_sqlite_file(crawl, tmp_path):
    crawl.create([1])
    line = f"{program('sqlite3')} {crawl.engine.url.database} '{TOUCH}'"
    (tmp_path / "crontab").write_text(f"# name: touch\n@every 1s {line}\n")
    daemon = crawl.start("serve", crontab=tmp_path / "crontab", metrics_count_interval="off")
    wait_for(lambda: (daemon.runs(job="touch") or 0) >= 8)
    daemon.signal(signal.SIGTERM)
    # The client has no busy timeout, so it can still meet the daemon's look at its tables every five seconds.
    assert daemon.wait().err.count("database is locked") <= 3


def test_jobs_go_on_after_the_history_was_emptied_and_its_ids_come_again(crawl, tmp_path):
    crawl.create([1] * 3)
    schedule_jobs(crawl, tmp_path, touch=("@daily", TOUCH))
    for _ in range(3):
        assert crawl.run("touch").counts.rows_affected == 3
        restart = {"mysql": "TRUNCATE recrawl_runs", "postgres": "TRUNCATE recrawl_runs RESTART IDENTITY"}
        crawl.sql(restart.get(crawl.family, "DELETE FROM recrawl_runs"))


@only("sqlite")
@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"timezone": "Asia/Tokyo"}, "TIMEZONE"),
        ({"cooldown_enabled": "false"}, "COOLDOWN"),
        ({"retry": "auto"}, "RETRY"),
    ],
)
def test_replicas_that_differ_in_what_a_reset_does_are_in_conflict(crawl, other, named):
    daemons = [crawl.create([]).with_cooldowns().start("serve"), crawl.start("serve", **other)]
    for daemon in daemons:
        daemon.wait_log(f"settings conflict.*RECRAWL_{named}")


def test_first_fetches_earn_turns_however_far_apart_the_ids_are(crawl):
    with playing(crawl, [], retry="auto") as play:
        rows = [(100 * n, f"https://a.example/{n}", -1 if n <= 2000 else 0) for n in range(1, 3001)]
        crawl.insert("urls", "id url visited", rows)
        assert play.reset(0) == 1
        crawl.sql("UPDATE urls SET visited = 1 WHERE id > 200000")
        assert play.reset(0) == 1000
