"""The four rules on real databases: jobs on one table take turns, and lateness loses no row."""

import signal
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from config.times import from_ms
from jobs.report.making import days_of, make_report
from jobs.run.health import health_of_jobs
from jobs.run.listener import Listener
from jobs.run.registry import set_pause
from jobs.run.stop import Stop
from jobs.state.job_states import UNTIL_RESUMED
from tests.conftest import every_database, on_servers, only, own_server
from tests.support import timelines
from tests.support.clock import fake_clock
from tests.support.crawl import RARELY, OnBatch
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, execute, owe_one_run, slow_query, trigger, write_jobs

MIDNIGHT = datetime(2027, 1, 1, tzinfo=UTC)
RETRY = "UPDATE urls SET visited = 0 WHERE visited = -1"
PURGE = "DELETE FROM urls WHERE visited = -1"
ARCHIVE = "INSERT INTO archive SELECT id FROM urls WHERE visited = 1"


def at(hours=0, minutes=0):
    return MIDNIGHT + timedelta(hours=hours, minutes=minutes)


def schedule_jobs(crawl, folder, **jobs):
    """Each job is its schedule and its SQL."""
    path = folder / "jobs.sql"
    path.write_text("".join(f"-- name: {name}\n-- schedule: {when}\n{sql};\n" for name, (when, sql) in jobs.items()))
    crawl.settings = {"reset_schedule": "off"} | crawl.settings | {"sql_jobs": path}


class Replica:
    """A daemon that has just started, on a clock that the test sets."""

    def __init__(self, queue, now, listener=None):
        self.now, self.stop = now, Stop()
        self.jobs = {job.name: job for job in queue.jobs if not (job.is_local or job.schedule.is_off)}
        self.runner = queue.runner(listener or Listener(), self.stop, lambda: self.now)
        self.runner.run_queue.set_jobs(queue.jobs)
        self.runner.run_queue.register_jobs()

    def look(self, name):
        return self.runner.run_due(self.jobs[name])

    def settle(self, *times):
        """At each of the times, the job that is last in the file always looks first."""
        for time in times or [self.now]:
            self.now = time
            for _ in range(len(self.jobs) + 1):
                if not list(filter(None, map(self.look, reversed(self.jobs)))):
                    break
        return self

    @property
    def troubles(self):
        health = health_of_jobs(self.runner.run_queue.snapshot(), self.now)
        return {name: each.message for name, each in health.items() if each.trouble}


def story(crawl, **variables):
    """Each run, oldest first."""
    return [(run["job"], run["scheduled_at"][11:16], run["state"]) for run in reversed(crawl.history(**variables))]


def with_the_reset(crawl, rows, schedule="0 5 * * *"):
    crawl.create(rows).sql("CREATE TABLE archive (id BIGINT)")
    crawl.settings["reset_schedule"] = schedule


# Rule 1: on time, or not at all


def test_an_update_that_was_missed_is_not_made_up_and_that_is_trouble(crawl, tmp_path):
    with_the_reset(crawl, [])
    schedule_jobs(crawl, tmp_path, retire=("0 6 * * *", "UPDATE urls SET visited = 9 WHERE visited = -1"))
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(5))
        crawl.insert("urls", "visited", [(-1,)])
        replica = Replica(queue, at(12)).settle()
        assert "recrawl run retire" in replica.troubles["retire"]
        assert crawl.statuses() == [-1]
        assert replica.settle(at(29), at(30)).troubles == {}
        report = make_report(queue.with_rules, days_of(at(-24), at(30)), at(30))
    assert {job.job: job.missed for job in report.jobs} == {"reset": 0, "retire": 1}
    assert "late." not in crawl.cli("history", "--job", "retire").out.replace("too late.", "")


@only("sqlite")
def test_a_purge_is_not_made_up_after_a_crontab_line_that_was_missed_too(crawl, tmp_path):
    crawl.create([-1])
    (tmp_path / "crontab").write_text("# name: retry\n0 5 * * * true\n")
    crawl.settings["crontab"] = tmp_path / "crontab"
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE))
    with crawl.queue() as queue:
        Replica(queue, at())
        assert set(Replica(queue, at(7)).settle().troubles) == {"retry", "purge"}
    assert crawl.statuses() == [-1]


@only("sqlite")
def test_downtime_is_no_trouble_for_an_hourly_job(crawl, tmp_path):
    crawl.create([])
    schedule_jobs(crawl, tmp_path, retry=("@hourly", RETRY))
    with crawl.queue() as queue:
        Replica(queue, at())
        assert Replica(queue, at(7, 30)).settle().troubles == {}
    assert story(crawl) == [("retry", "07:00", "missed")]


@only("sqlite")
def test_successes_during_a_pause_collapse_into_one_run(crawl, tmp_path):
    with_the_reset(crawl, [], "@hourly")
    create_counters(crawl, 1)
    schedule_jobs(crawl, tmp_path, bump=("@after reset", "UPDATE t SET n = n + 1"))
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        set_pause(queue.state, "bump", at(5, 30))
        replica.settle(*map(at, range(1, 6)), at(5, 30), at(5, 40))
    assert counters(crawl) == {1: 1}


@only("sqlite")
def test_check_says_what_a_start_will_make_up(crawl):
    crawl.create([-1]).owe_one_run()
    assert "makes it up as soon as it starts" in crawl.cli("check").out


@only("sqlite")
def test_an_emptied_history_repeats_no_time(crawl, tmp_path):
    create_counters(crawl, 1)
    schedule_jobs(crawl, tmp_path, bump=("0 5 * * *", "-- catch-up: on\nUPDATE t SET n = n + 1"))
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(5))
        crawl.sql("DELETE FROM recrawl_runs")
        Replica(queue, at(6)).settle()
    assert counters(crawl) == {1: 1}


@only("sqlite")
def test_a_zone_that_is_respelt_keeps_its_catch_up(crawl):
    crawl.create([-1])
    for zone, hour in (("UTC", 0), ("Etc/UTC", 9)):
        with crawl.queue(timezone=zone) as queue:
            Replica(queue, at(hour)).settle()
    assert crawl.statuses() == [0]


# Rule 2: in turn


@only("sqlite")
def test_late_runs_follow_the_clock_and_then_the_reset_and_the_file(crawl, tmp_path):
    with_the_reset(crawl, [])
    touch, hours = "-- catch-up: on\nUPDATE urls SET releases = 0", {"z": 5, "late": 6, "a": 5, "early": 4}
    schedule_jobs(crawl, tmp_path, **{name: (f"0 {hour} * * *", touch) for name, hour in hours.items()})
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(9))
    assert [job for job, *_ in story(crawl)] == ["early", "reset", "z", "a", "late"]


@only("sqlite")
def test_a_reset_keeps_the_place_of_the_first_time_that_it_missed(crawl, tmp_path):
    with_the_reset(crawl, [-1], "@hourly")
    schedule_jobs(crawl, tmp_path, purge=("59 23 * * *", PURGE))
    with crawl.queue() as queue:
        Replica(queue, at(18, 10))
        Replica(queue, at(24, 1)).settle()
    assert story(crawl) == [("reset", "00:00", "success"), ("purge", "23:59", "success")]
    assert crawl.statuses() == [0]


@only("sqlite")
def test_a_job_that_is_always_due_starves_no_other(crawl, tmp_path):
    create_counters(crawl, 1)
    schedule_jobs(crawl, tmp_path, **dict.fromkeys("abc", ("@every 1s", "UPDATE t SET n = n + 1")))
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        for _ in range(9):  # each run takes longer than the interval
            replica.now += timedelta(seconds=2)
            next(name for name in "cba" if replica.look(name))
    assert [job for job, *_ in story(crawl)] == list("abcabcabc")


def test_a_long_job_holds_up_its_own_table_only(crawl, tmp_path):
    create_counters(crawl, 400)
    create_counters(crawl, 1, "other")
    owe_one_run(crawl, tmp_path, long="UPDATE t SET n = n + 1", waiting="UPDATE t SET note = 'x' WHERE id = 1")
    long = crawl.start_in_mid_run("serve")
    assert "Job long is running" in crawl.cli("run", "waiting", code=75).err
    with crawl.settings["sql_jobs"].open("a") as file:
        file.write("-- name: free\n-- schedule: @every 1s\nUPDATE other SET n = n + 1")
    second = crawl.start("serve")
    wait_for(lambda: second.runs(job="free") >= 2)
    assert crawl.value("SELECT note FROM t WHERE id = 1") is None

    assert long.stop() == 0
    wait_for(lambda: second.runs(job="waiting"))
    assert counters(crawl) == {1: 400}


@on_servers
def test_a_statement_that_hangs_holds_the_reset_for_five_minutes_and_a_pause_ends_it(crawl, tmp_path):
    crawl.create([-1])
    owe_one_run(crawl, tmp_path, hang=f"SELECT x FROM ({slow_query(crawl, 60)}) slow, urls")
    daemon = crawl.start("serve")
    wait_for(lambda: crawl.value("SELECT MAX(whole_since) FROM recrawl_job_states"))
    crawl.cli("run", "reset", code=75)

    crawl.sql("UPDATE recrawl_job_states SET whole_since = whole_since - 300000")
    assert crawl.report("run", "reset")["rows_affected"] == 1

    crawl.cli("pause", "hang")
    daemon.wait_log("run finished.*job=hang status=interrupted", 20)


@pytest.mark.parametrize(
    ("setup", "sql"),
    [
        ("ALTER TABLE urls ADD site INT REFERENCES sites ON UPDATE CASCADE", "UPDATE sites SET id = 2"),
        ("", "MERGE INTO sites USING (SELECT 1) s ON false WHEN NOT MATCHED THEN INSERT VALUES (1)"),
        ("CREATE SCHEMA old", "DROP SCHEMA old CASCADE"),
    ],
)
@only("postgres")
def test_a_job_takes_turns_with_one_on_a_table_that_it_reaches(crawl, tmp_path, setup, sql):
    crawl.create([]).sql("CREATE TABLE sites (id INT PRIMARY KEY)")
    execute(crawl, *([setup] if setup else trigger(crawl, "tidy", "AFTER INSERT ON sites", PURGE)))
    write_jobs(crawl, tmp_path, job=sql)
    with crawl.queue() as queue:
        assert queue.job("job").footprint().overlaps(queue.job("reset").footprint())


@only("mysql", "mariadb")
@own_server
def test_under_ansi_quotes_text_in_double_quotes_names_a_table(crawl, tmp_path):
    crawl.create([]).sql("ALTER TABLE urls ENGINE = MyISAM")
    write_jobs(crawl, tmp_path, job=f'DELETE FROM "{crawl.name}"."urls" WHERE "visited" = -1')
    crawl.server.sql("SET GLOBAL sql_mode = 'ANSI'")
    try:
        with crawl.queue() as queue:
            assert queue.job("job").footprint().overlaps(queue.job("reset").footprint())
        assert "no row locks or transactions" in crawl.cli("check").out
    finally:
        crawl.server.sql("SET GLOBAL sql_mode = DEFAULT")


@pytest.mark.parametrize("stopped_by", ["the schedule", "hand"])
@pytest.mark.parametrize("followed_by", ["the schedule", "hand"])
def test_a_stopped_run_is_finished_before_the_next_begins(crawl, tmp_path, stopped_by, followed_by):
    create_counters(crawl, 3000)
    schedule_jobs(crawl, tmp_path, bump=("@hourly", "UPDATE t SET n = n + 1"))
    with crawl.queue() as queue:
        first = Replica(queue, at(), OnBatch(lambda: first.stop.set()))
        if stopped_by == "hand":
            first.runner.run_now(first.jobs["bump"])
        else:
            first.now = at(1)
            first.look("bump")
        assert set(counters(crawl)) == {0, 1}
        if followed_by == "hand":
            assert crawl.run("bump").status == "success"
        else:
            Replica(queue, at(2, 3)).settle()
    assert counters(crawl) == {2: 3000}
    assert [(run["status"], run["rows_affected"]) for run in crawl.history()] == [("success", 3000)] * 2


@on_servers
def test_a_frozen_run_cannot_wake_up_beside_another_job_on_its_table(crawl, tmp_path):
    create_counters(crawl, 400)
    write_jobs(crawl, tmp_path, bump="UPDATE t SET n = n + 1", note="UPDATE t SET note = 'x' WHERE id = 1")
    frozen = crawl.start_in_mid_run("run", "bump", lease_duration="1s")
    crawl.freeze(frozen)
    frozen.let_go()
    wait_for(lambda: crawl.start("run", "note").wait().code == 0)
    before = counters(crawl)
    frozen.signal(signal.SIGCONT)
    assert frozen.wait().code == 1 and "lease_lost" in frozen.err and counters(crawl) == before


def test_daemons_with_different_url_tables_share_an_sql_job(crawl, tmp_path):
    crawl.create([]).create([], table="pages")
    create_counters(crawl, 3)
    schedule_jobs(crawl, tmp_path, bump=("@hourly", "UPDATE t SET n = n + 1"))
    with crawl.queue() as urls, crawl.queue(urls_table="pages") as pages:
        replicas = [Replica(urls, at()), Replica(pages, at())]
        for hour in (1, 2, 3):
            if hour == 3:
                crawl.cli("pause", "bump")
            replicas.reverse()
            for replica in replicas:
                replica.settle(at(hour))
    assert counters(crawl) == {2: 3}
    assert (
        story(crawl) == story(crawl, urls_table="pages") == [("bump", "01:00", "success"), ("bump", "02:00", "success")]
    )


@only("sqlite")
def test_one_name_for_two_statements_is_a_conflict_only_within_a_queue(crawl, tmp_path):
    create_counters(crawl, 1)
    daemons = []
    for amount, table in ((1, "urls"), (2, "pages"), (3, "urls")):
        (tmp_path / str(amount)).mkdir()
        write_jobs(crawl, tmp_path / str(amount), RARELY, bump=f"UPDATE t SET n = n + {amount}")
        daemons.append(crawl.start("serve", urls_table=table))
        daemons[-1].wait_log("database ready")
    daemons[2].wait_log("settings conflict.*SQL job bump")
    assert "conflict" not in daemons[1].err and "SQL job bump" in crawl.cli("check", code=2).out


@only("sqlite")
def test_status_and_history_say_what_a_run_waits_for(crawl, tmp_path):
    create_counters(crawl, 400)
    owe_one_run(crawl, tmp_path, long="UPDATE t SET n = n + 1", next="UPDATE t SET note = 'x'")
    crawl.start_in_mid_run("serve")
    assert crawl.report("status")["jobs"]["next"]["waiting_for"] == "long"
    for command in ("status", "history"):
        assert "It waits for job long" in crawl.cli(command).out


# Rules 3 and 4: an hour at most, and a clean-up needs the others to have succeeded


@only("sqlite")
def test_an_archive_that_had_to_wait_still_runs_before_the_purge(crawl, tmp_path):
    with_the_reset(crawl, [1], "off")
    schedule_jobs(
        crawl, tmp_path, archive=("1 5 * * *", ARCHIVE), purge=("0 23 * * *", "DELETE FROM urls WHERE visited = 1")
    )
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        replica.now = at(5, 1)
        replica.runner.run_queue.enqueue_due()  # It joins the line, and something else keeps it from starting.
        replica.settle(at(5, 11), at(23))
    assert crawl.sql("SELECT id FROM archive") == [(1,)]
    assert crawl.statuses() == []


@only("sqlite")
def test_a_run_that_has_waited_for_an_hour_is_left_out_and_so_is_the_purge_after_it(crawl, tmp_path):
    with_the_reset(crawl, [1], "off")
    schedule_jobs(
        crawl, tmp_path, archive=("0 5 * * *", ARCHIVE), purge=("0 23 * * *", "DELETE FROM urls WHERE visited = 1")
    )
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        replica.now = at(5)
        replica.runner.run_queue.enqueue_due()
        replica.settle(at(6, 1), at(23))
        assert "`recrawl run archive && recrawl run purge`" in replica.troubles["purge"]
    assert story(crawl) == [("archive", "05:00", "left_out"), ("purge", "23:00", "left_out")]
    assert crawl.statuses() == [1]


@only("sqlite")
@pytest.mark.parametrize("trouble", ["failed", "paused", "stopped"])
def test_a_purge_is_left_out_until_the_reset_has_succeeded(crawl, tmp_path, trouble):
    with_the_reset(crawl, [-1] * 400)
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE))
    with crawl.queue() as queue:
        first = Replica(queue, at(), OnBatch(lambda: trouble == "stopped" and first.stop.set()))
        if trouble == "failed":
            crawl.sql("CREATE TRIGGER no BEFORE UPDATE ON urls BEGIN SELECT RAISE(ABORT, 'no'); END")
        if trouble == "paused":
            set_pause(queue.state, "reset", UNTIL_RESUMED)
        first.now = at(5)
        first.look("reset")
        Replica(queue, at(6)).look("purge")
        assert len(crawl.statuses()) == 400

        crawl.sql("DROP TRIGGER IF EXISTS no")
        crawl.run(at=at(20))
        Replica(queue, at(30)).settle()
    assert story_of_the_purge(crawl)[-1] == ("left_out" if trouble == "paused" else "success")


def story_of_the_purge(crawl):
    return [run["state"] for run in reversed(crawl.history()) if run["job"] == "purge"]


@only("sqlite")
def test_pause_names_the_clean_ups_that_it_holds_and_the_jobs_that_go_on(crawl, tmp_path):
    with_the_reset(crawl, [])
    schedule_jobs(crawl, tmp_path, purge=("0 6 * * *", PURGE), retire=("0 7 * * *", "UPDATE urls SET visited = 9"))
    said = crawl.cli("pause", "reset").out
    assert "left out until it succeeds: purge." in said
    assert "unless you pause them too: retire." in said


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        (PURGE, "left_out"),
        ("DELETE FROM urls", "left_out"),
        ("DELETE FROM urls WHERE visited = 1", "success"),
        (f"-- deletes-held: on\n{PURGE}", "success"),
    ],
)
def test_a_clean_up_spares_the_urls_that_a_rule_may_hold(crawl, tmp_path, sql, state):
    crawl.create([-1, 1]).settings["retry_backoff"] = "1d"
    write_jobs(crawl, tmp_path, purge=sql)
    assert ("would be left out" in crawl.cli("check").out) == (state == "left_out")
    assert crawl.run("purge").state == state
    assert len(crawl.statuses()) == (2 if state == "left_out" else 1)


# Stops


@on_servers
def test_a_stop_lets_a_script_finish_and_a_second_signal_cuts_it_off(crawl, tmp_path):
    create_counters(crawl, 1)
    for seconds, signals, state in ((2, 1, "success"), (60, 2, "cut_off")):
        name = f"script{signals}"
        steps = f"UPDATE t SET note = '{name}'; {slow_query(crawl, seconds)}; UPDATE t SET n = n + 1"
        owe_one_run(crawl, tmp_path, **{name: f"-- transaction: off\n{steps}"})
        daemon = crawl.start("serve", stop_timeout="50s")
        wait_for(lambda name=name: crawl.value("SELECT note FROM t") == name)
        for _ in range(signals):
            daemon.signal(signal.SIGTERM)
            daemon.wait_log("stopping")
        assert daemon.wait(20).code == 0
        assert crawl.history()[0]["state"] == state
    assert counters(crawl) == {1: 1}
    assert "recrawl run script2" in crawl.report("status")["problems"][0]["message"]


@only("sqlite")
@pytest.mark.parametrize("options", ["", "# replicas: one\n"], ids=["local", "leased"])
def test_a_command_that_a_stop_cut_off_gets_its_retries_after_the_restart(crawl, tmp_path, options):
    began, soon = tmp_path / "began", datetime.now(UTC) + timedelta(seconds=8)
    when = f"@every {round(soon.timestamp())}s"  # Its one time is soon.
    line = f"{when} test -e {began} || {{ touch {began}; sleep 60; }}"
    (tmp_path / "crontab").write_text(f"# name: backup\n# retries: 3\n{options}{line}\n")
    crawl.create([]).settings |= {"crontab": tmp_path / "crontab", "stop_timeout": "1s"}
    first = crawl.start("serve")
    wait_for(began.exists)
    assert first.stop() == 0

    second = crawl.start("serve")
    wait_for(lambda: second.runs(job="backup"))
    wait_for(lambda: crawl.report("status")["healthy"])


# What a run costs, and what is kept of it


@only("postgres")
def test_an_empty_sql_job_sends_at_most_25_statements_to_our_tables(crawl, tmp_path):
    create_counters(crawl, 0)
    schedule_jobs(crawl, tmp_path, job=("@hourly", "UPDATE t SET n = n + 1"))
    with crawl.queue() as queue:
        replica, sent = Replica(queue, at()).settle(at(1)), []
        sa.event.listen(queue.database.engine, "before_cursor_execute", lambda _, __, sql, *___: sent.append(sql))
        replica.now = at(2)
        assert replica.look("job").state == "success"
    assert 0 < sum("recrawl_" in sql for sql in sent) <= 25


@only("sqlite")
def test_the_runs_of_a_job_that_has_gone_are_pruned_after_90_days(crawl, tmp_path):
    create_counters(crawl, 1)
    for name, day, expected in (("old", 0, ["old"]), ("new", 89, ["old", "new"]), ("new", 91, ["new", "new"])):
        schedule_jobs(crawl, tmp_path, **{name: ("0 5 * * *", "UPDATE t SET n = n + 1")})
        with crawl.queue() as queue:
            Replica(queue, at(24 * day + 4)).settle(at(24 * day + 5))
        assert [job for job, *_ in story(crawl)] == expected


# Drawn timelines on real daemons

STATEMENTS = {
    "retry": "UPDATE {0} SET visited = 0 WHERE visited = -1",
    "purge": "DELETE FROM {0} WHERE visited = -1",
    "retire": "UPDATE {0} SET visited = 9 WHERE visited = -1",
    "archive": "INSERT INTO archive SELECT id FROM {0} WHERE visited = 1",
    "prune": "DELETE FROM {0} WHERE visited = 1",
    "select": "SELECT (SELECT COUNT(*) FROM {0}) + (SELECT COUNT(*) FROM {1})",
}


def eventful_timeline(first_seed):
    """Daily jobs that take no time, of which one is missed and one is left out. With what the plan makes of them."""
    for seed in range(first_seed, first_seed + 1000):
        timeline = timelines.draw(seed, faults=("down", "pause"), days=2)
        timeline.lines = [replace(line, takes=0) for line in timeline.lines]
        if len(timeline.lines) <= 6 and all(line.every == timelines.DAY for line in timeline.lines):
            runs = timelines.Daemons(timeline).play()
            if {"success", "missed", "left_out"} <= {run.state for run in runs}:
                return timeline, runs
    raise AssertionError("no such timeline")


@only("mysql", "postgres")
@every_database
@pytest.mark.parametrize("first_seed", [0, 1000])
@pytest.mark.slow
def test_real_daemons_do_what_the_plan_does_on_a_drawn_timeline(crawl, tmp_path, first_seed):
    timeline, planned = eventful_timeline(first_seed)
    reset, *lines = timeline.lines
    with_the_reset(crawl, [], reset.when)
    crawl.create([], table="pages")
    options = {True: "-- catch-up: on\n", None: ""}
    jobs = {
        line.name: (line.when, options[line.catch_up] + STATEMENTS[line.role].format(*line.tables * 2))
        for line in lines
    }
    schedule_jobs(crawl, tmp_path, **jobs)
    clock, step = fake_clock(tmp_path, timedelta())
    spans = [*timeline.down[0], *timeline.down[1], *timeline.paused.values()]
    minutes = {time for line in timeline.lines for time in line.times(timeline.end)}
    minutes |= {edge for span in spans for edge in span if edge < timeline.end}

    def stored():
        runs = crawl.sql("SELECT job, scheduled_at, status FROM recrawl_runs")
        return {(job, (from_ms(time) - timelines.START) // timedelta(minutes=1), state) for job, time, state in runs}

    daemons = {}
    with crawl.queue() as queue:
        Replica(queue, timelines.START)
        for minute in sorted(minutes):
            up = [number for number, spans in enumerate(timeline.down) if not timelines.within(spans, minute)]
            for number in set(daemons).difference(up):
                assert daemons.pop(number).stop() == 0
            for name, (start, end) in timeline.paused.items():
                if start == minute < end:
                    set_pause(queue.state, name, timelines.at(end))
            step(timelines.at(minute) - datetime.now(UTC) + timedelta(seconds=1))
            for number in set(up).difference(daemons):
                daemons[number] = crawl.start("serve", **clock)
                daemons[number].wait_log("database ready")

            expected = {(run.line.name, run.time, run.state) for run in planned if run.ended <= minute}
            wait_for(lambda: len(stored() & expected) == len(expected), what=f"minute {minute}")  # noqa: B023
            assert stored() == expected
