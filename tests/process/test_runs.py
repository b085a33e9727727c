"""A scheduled time gets one run: replicas, catching up, pausing and history."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from config.times import retry_delay
from jobs.run.listener import Listener
from jobs.run.stop import Stop
from tests.conftest import every_database, first_install, only
from tests.support.crawl import RARELY, fail_again
from tests.support.servers import wait_for

DAY_ONE = datetime(2027, 1, 1, 12, tzinfo=UTC)


def daemon_at(crawl, now, **variables):
    """What a daemon does when it starts at `now`. Returns the scheduled times of all runs so far."""
    with crawl.queue(**variables) as queue:
        queue.run_due("reset", now)
    return [run["scheduled_at"] for run in crawl.history()]


@every_database
@first_install
def test_three_replicas_started_at_once_give_one_run_per_time(crawl):
    crawl.create([-1] * 500, audited=True)
    with crawl.writing(fail_again, pause=0.02):
        daemons = [crawl.start("serve", reset_schedule="@every 2s") for _ in range(3)]
        wait_for(lambda: sum(daemon.runs() for daemon in daemons) >= 4)
        # Without the pause, a run that is cut short as one daemon stops could be resumed by another, and logged twice.
        crawl.cli("pause", "reset")
        assert [daemon.stop() for daemon in daemons] == [0, 0, 0]
    runs = crawl.history()
    times = [datetime.fromisoformat(run["scheduled_at"]) for run in runs]
    assert all(later > earlier and later.second % 2 == 0 for later, earlier in pairwise(times))
    assert sum(daemon.err.count("run finished") for daemon in daemons) == len(runs)
    assert sum(run["rows_affected"] for run in runs) == crawl.value("SELECT SUM(releases) FROM urls") > 500
    assert not any(" error " in daemon.err for daemon in daemons), [daemon.err for daemon in daemons]


@first_install
def test_downtime_gives_one_run_but_a_first_install_and_a_new_schedule_none(crawl):
    crawl.create([-1])
    assert daemon_at(crawl, DAY_ONE) == []
    caught_up = ["2027-01-05T05:00:00+00:00"]
    assert daemon_at(crawl, DAY_ONE + timedelta(days=4)) == caught_up
    assert daemon_at(crawl, DAY_ONE + timedelta(days=4, hours=1)) == caught_up
    assert daemon_at(crawl, DAY_ONE + timedelta(days=8), reset_schedule="0 6 * * *") == caught_up
    assert daemon_at(crawl, DAY_ONE + timedelta(days=9), reset_schedule="0 6 * * *", timezone="Asia/Tokyo") == caught_up


def test_a_manual_run_uses_up_no_scheduled_time(crawl):
    crawl.create([-1]).owe_one_run()
    crawl.cli("run", "reset")
    wait_for(crawl.start("serve").runs)
    assert [run["scheduled_at"] is None for run in crawl.history()] == [False, True]


def test_a_manual_run_that_meets_a_running_one_exits_75(crawl):
    crawl.create([-1] * 20000).owe_one_run()
    daemon = crawl.start("serve", throttle_idle="99%")
    wait_for(lambda: daemon.metric("recrawl_job_throttled", reason="idle"))
    error = crawl.report("run", "reset", code=75)["error"]
    assert error["code"] == "running_elsewhere" and f":{daemon.pid}:" in error["message"]
    assert f":{daemon.pid}:" in crawl.report("status")["jobs"]["reset"]["running_on"]
    standby = crawl.start("serve")
    wait_for(lambda: standby.metric("recrawl_job_running", job_name="reset") == 1)

    crawl.cli("pause", "reset")
    wait_for(lambda: daemon.runs("interrupted"))
    wait_for(lambda: standby.metric("recrawl_job_paused") == 1)
    assert -1 in crawl.statuses() and standby.metric("recrawl_job_overdue_seconds") == 0 and daemon.stop() == 0
    crawl.cli("resume", "reset")
    wait_for(standby.runs)
    assert [(run["status"], run["rows_affected"]) for run in crawl.history()] == [("success", 20000)]


@only("mysql")
def test_a_pause_ends_by_itself_and_the_missed_time_is_run(crawl):
    crawl.create([-1])
    now = datetime.now(UTC)
    hourly = {"reset_schedule": "@every 1h"}
    daemon_at(crawl, now, **hourly)
    assert crawl.report("pause", "reset", "--for", "2h")["paused"] and "paused until" in crawl.cli("status").out
    assert daemon_at(crawl, now + timedelta(minutes=90), **hourly) == []
    assert len(daemon_at(crawl, now + timedelta(minutes=125), **hourly)) == 1


def test_a_restarted_daemon_knows_the_last_success(crawl):
    finished = crawl.create([-1]).report("run", "reset")["finished_at"]
    daemon = crawl.start("serve", reset_schedule=RARELY)
    last = wait_for(lambda: daemon.metric("recrawl_job_last_success_timestamp_seconds"))
    assert int(last) == datetime.fromisoformat(finished).timestamp()
    assert (daemon.metric("recrawl_job_overdue_seconds"), daemon.runs()) == (0, 0)


@only("mysql")
def test_a_failing_run_is_overdue_and_is_retried_until_it_works(crawl):
    crawl.create([-1]).owe_one_run()
    crawl.sql("ALTER TABLE urls ADD CONSTRAINT refuse CHECK (visited <> 0)")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs("failure") >= 2 and daemon.metric("recrawl_job_overdue_seconds"))
    assert "refuse" in daemon.err and "overdue by" in crawl.cli("status").out
    crawl.sql("ALTER TABLE urls DROP CONSTRAINT refuse")
    wait_for(lambda: daemon.metric("recrawl_job_overdue_seconds") == 0)
    assert [run["status"] for run in crawl.history()] == ["success"]


def test_pauses_between_tries_grow_to_a_limit():
    assert [retry_delay(tries) for tries in (1, 2, 3, 9, 10, 10**6)] == [1, 2, 4, 256, 300, 300]


def test_history_is_bounded_and_a_time_that_it_has_dropped_is_not_repeated(crawl):
    crawl.create([-1])
    daemon_at(crawl, DAY_ONE)
    later = DAY_ONE + timedelta(days=1)
    daemon_at(crawl, later)
    for _ in range(4):
        crawl.run(history_limit=2)
    assert daemon_at(crawl, later) == [None, None]


@only("sqlite")
def test_a_replica_whose_clock_is_behind_finds_its_time_served_in_the_shortest_history(crawl):
    crawl.create([-1]).settings.update(reset_schedule="@hourly", history_limit=1)
    for hours in (0, 1, 2):
        served = daemon_at(crawl, DAY_ONE + timedelta(hours=hours))
    assert daemon_at(crawl, DAY_ONE + timedelta(hours=2, seconds=-15)) == served and len(served) == 1
    assert crawl.value("SELECT MAX(id) FROM recrawl_runs") == 2


def test_a_replica_whose_clock_is_behind_does_not_resume_a_run_that_was_overtaken(crawl):
    crawl.create([-1]).settings.update(reset_schedule="@hourly")
    for hours in (0, 1, 2):
        daemon_at(crawl, DAY_ONE + timedelta(hours=hours))
    crawl.sql("UPDATE recrawl_runs SET status = 'interrupted' WHERE id = 1")
    daemon_at(crawl, DAY_ONE + timedelta(hours=2, seconds=-15))
    assert crawl.sql("SELECT status, tries FROM recrawl_runs ORDER BY id") == [("interrupted", 1), ("success", 1)]


def test_a_replica_that_stalls_before_it_has_the_lease_does_not_run_a_time_that_has_collapsed(crawl):
    crawl.create([-1]).settings.update(reset_schedule="@hourly")
    daemon_at(crawl, DAY_ONE)
    before_the_stall, after_it = DAY_ONE + timedelta(hours=1), DAY_ONE + timedelta(hours=2)
    served = daemon_at(crawl, after_it)
    readings = iter([before_the_stall])
    with crawl.queue() as queue:
        runner = queue.runner(Listener(), Stop(), lambda: next(readings, after_it))
        runner.run_queue.set_jobs(queue.jobs)
        runner.run_due(queue.job("reset"))
    assert [run["scheduled_at"] for run in crawl.history()] == served == ["2027-01-01T14:00:00+00:00"]


def test_two_queues_in_one_database(crawl):
    crawl.create([-1] * 20000).create([-1, -1], table="pages").owe_one_run()
    daemon = crawl.start("serve", throttle_idle="99%", retry_max_attempts=1)
    wait_for(lambda: daemon.metric("recrawl_job_throttled", reason="idle"))
    assert crawl.report("run", "reset", urls_table="pages", retry_max_attempts=1)["rows_affected"] == 2
    crawl.cli("pause", "reset", urls_table="pages")
    assert not crawl.report("status")["jobs"]["reset"]["paused"] and daemon.metric("recrawl_job_running") == 1
    assert [[run["status"] for run in crawl.history(urls_table=name)] for name in ("urls", "pages")] == [
        ["running"],
        ["success"],
    ]


@pytest.mark.parametrize("command", [["history"], ["pause", "reset"], ["migrate"], ["revive", "--all"]])
@only("sqlite")
def test_commands_that_need_state_say_so(crawl, command):
    assert "RECRAWL_STATE_ENABLED" in crawl.create([]).cli(*command, code=2, state_enabled="false").err
