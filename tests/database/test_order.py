"""Jobs on one table take turns in the order of the clock, and lateness loses no row."""

import random
import signal
import threading
from datetime import UTC, datetime, timedelta

import pytest

from jobs.catalog import database_jobs
from jobs.run.listener import Listener
from jobs.state.job_states import register
from tests.conftest import every_database, on_servers, only
from tests.support.clock import fake_clock
from tests.support.crawl import RARELY, OnBatch
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, execute, owe_one_run, trigger, write_jobs

MIDNIGHT = datetime(2027, 1, 1, tzinfo=UTC)
RETRY = "UPDATE urls SET visited = 0 WHERE visited = -1"
CLEAN_UP = "DELETE FROM urls WHERE visited = -1"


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
        self.now, self.stop = now, threading.Event()
        self.jobs = {job.name: job for job in database_jobs(queue.jobs) if not job.schedule.is_off}
        self._since = {name: register(queue.state, name, job.schedule, now) for name, job in self.jobs.items()}
        self._runner = queue.runner(listener or Listener(), self.stop, lambda: self.now)
        self._runner.set_jobs(database_jobs(queue.jobs))

    def look(self, name):
        return self._runner.run_due(self.jobs[name], self._since[name])

    def settle(self, now=None):
        """The job that is last in the file always looks first."""
        self.now = now or self.now
        for _ in range(len(self.jobs) + 1):
            if [self.look(name) for name in reversed(self.jobs)].count(None) == len(self.jobs):
                break


def story(crawl, **variables):
    """Each run, oldest first."""
    runs = reversed(crawl.history(**variables))
    return [(run["job"], run["scheduled_at"][11:16], run["error"]["code"] if run["error"] else "ok") for run in runs]


@pytest.mark.parametrize("retry", ["statement", "reset"])
@every_database
@pytest.mark.slow
def test_downtime_at_any_hour_loses_no_row_that_cron_would_have_kept(crawl, tmp_path, retry):
    """Two replicas go down and come back at random, sometimes in mid-run. A released URL is fetched at once."""
    chance, days = random.Random(f"{crawl.kind} {retry} 1"), 7
    crawl.create([])
    if retry == "reset":
        crawl.settings["reset_schedule"] = "0 5 * * *"
        schedule_jobs(crawl, tmp_path, clean=("0 6 * * *", CLEAN_UP))
    else:
        schedule_jobs(crawl, tmp_path, clean=("0 6 * * *", CLEAN_UP), retry=("0 5 * * *", RETRY))
    # Most changes come near the two jobs' times, where they matter.
    minutes = [
        day * 1440 + chance.choice([chance.randrange(1440), chance.randint(295, 370), chance.randint(355, 370)])
        for day in range(days)
        for _ in range(3)
    ]
    changes = {at(minutes=minute) for minute in minutes}
    moments = sorted(changes | {at(24 * day + hour) for day in range(days + 1) for hour in (5, 6)})
    failures = sorted(at(minutes=chance.uniform(0, days * 1440)) for _ in range(1500))
    failed, replicas = 0, {}
    with crawl.queue() as queue:

        def start(number, now):
            stops_halfway = OnBatch(lambda: replicas[number].stop.set()) if chance.random() < 0.3 else None
            replicas[number] = Replica(queue, now, stops_halfway)

        start(0, at())
        for now in moments:
            due = sum(time <= now for time in failures)
            crawl.insert("urls", "id visited", [(key, -1) for key in range(failed + 1, due + 1)])
            failed = due
            if now in changes:
                was_up, replicas = bool(replicas), {}
                for number in range(2) if not was_up or chance.random() < 0.3 else ():
                    start(number, now)
            for _ in range(3):
                for number, replica in chance.sample(list(replicas.items()), len(replicas)):
                    replica.now = now
                    for name in chance.sample(list(replica.jobs), 2):
                        if not replica.stop.is_set():
                            replica.look(name)
                    if replica.stop.is_set():
                        del replicas[number]
            crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0")

    kept = {key for (key,) in crawl.sql("SELECT id FROM urls")}
    lost = [time for key, time in enumerate(failures, 1) if key not in kept]
    # Cron deletes what fails between 05:00 and 06:00, and a run may be five minutes late.
    assert lost and [time for time in lost if not 300 < time.hour * 60 + time.minute + 1 <= 365] == []
    assert {"ok", "too_late"} <= {code for job, _, code in story(crawl) if job == "clean"}


@pytest.mark.parametrize(("back_at", "clean_up"), [(at(7), "too_late"), (at(6, 1), "ok")], ids=["07:00", "06:01"])
@pytest.mark.slow
def test_two_real_daemons_come_back_after_the_retry_and_the_clean_up(crawl, tmp_path, back_at, clean_up):
    crawl.create([-1] * 3000)
    schedule_jobs(crawl, tmp_path, clean=("0 6 * * *", CLEAN_UP), retry=("0 5 * * *", RETRY))
    with crawl.queue() as queue:
        Replica(queue, at(4))
    clock, _ = fake_clock(tmp_path, back_at - datetime.now(UTC))
    daemons = [crawl.start("serve", **clock) for _ in range(2)]
    wait_for(lambda: sum(daemon.err.count("run finished") for daemon in daemons) == 2, 60)
    assert crawl.statuses() == [0] * 3000
    assert sorted(story(crawl)) == [("clean", "06:00", clean_up), ("retry", "05:00", "ok")]
    assert ("waits for its next time" in daemons[0].err + daemons[1].err) == (clean_up == "too_late")
    assert crawl.report("status", **clock)["problems"] == []


@only("sqlite")
def test_missed_runs_follow_the_clock_and_then_the_reset_and_the_file(crawl, tmp_path):
    crawl.create([]).settings["reset_schedule"] = "0 5 * * *"
    touch = "UPDATE urls SET releases = 0"
    schedule_jobs(
        crawl,
        tmp_path,
        z=("0 5 * * *", touch),
        late=("0 6 * * *", touch),
        a=("0 5 * * *", touch),
        early=("0 4 * * *", touch),
    )
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(9))
    assert [job for job, *_ in story(crawl)] == ["early", "reset", "z", "a", "late"]


@only("sqlite")
@pytest.mark.parametrize(
    ("sql", "code"),
    [
        (CLEAN_UP, "too_late"),
        (f"-- catch-up: on\n{CLEAN_UP}", "ok"),
        ("DELETE FROM log", "ok"),
        ("DELETE FROM log WHERE id IN (SELECT id FROM urls)", "ok"),
        ("DELETE FROM sites", "too_late"),
        ("INSERT INTO requests VALUES (1)", "too_late"),
        ("-- catch-up: off\nUPDATE log SET id = 1", "too_late"),
    ],
)
def test_which_jobs_are_made_up(crawl, tmp_path, sql, code):
    execute(
        crawl,
        *(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY)" for name in ("log", "sites", "requests")),
        "CREATE TABLE urls (id INTEGER PRIMARY KEY, visited INT, site INT REFERENCES sites ON DELETE CASCADE)",
        *trigger(crawl, "tidy", "AFTER INSERT ON requests", CLEAN_UP),
    )
    schedule_jobs(crawl, tmp_path, retry=("0 5 * * *", RETRY), job=("0 6 * * *", sql))
    with crawl.queue() as queue:
        Replica(queue, at()).settle(at(6, 6))
    assert ("job", "06:00", code) in story(crawl)
    said = [each["message"] for each in crawl.report("check")["findings"] if each["topic"] == "order"]
    assert any("job " in line and "is left out" in line for line in said) == (code == "too_late")


@only("sqlite")
def test_a_job_that_is_left_out_twice_running_is_failing(crawl, tmp_path):
    crawl.create([])
    schedule_jobs(crawl, tmp_path, retry=("0 5 * * *", RETRY), clean=("0 6 * * *", CLEAN_UP))
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        for day in (0, 1):
            replica.settle(at(24 * day + 7))
    assert [run["status"] for run in crawl.history() if run["job"] == "clean"] == ["failure", "interrupted"]


@only("sqlite")
def test_the_clean_up_waits_if_the_job_before_it_was_left_out(crawl, tmp_path):
    crawl.create([-1])
    tidy_and_retry = f"DELETE FROM urls WHERE url IS NULL; {RETRY}"
    schedule_jobs(crawl, tmp_path, retry=("0 5 * * *", tidy_and_retry), clean=("0 6 * * *", CLEAN_UP))
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        for hour in (5.5, 6, 29, 30):
            replica.settle(at(hour))
    assert [code for *_, code in story(crawl)] == ["too_late", "out_of_turn", "ok", "ok"] and crawl.statuses() == [0]


@only("sqlite")
@pytest.mark.parametrize("trouble", ["failed", "paused", "locked"])
def test_a_run_that_has_failed_or_is_paused_gives_way_unless_it_only_met_a_lock(crawl, tmp_path, trouble):
    crawl.create([-1]).sql("CREATE TRIGGER no BEFORE UPDATE ON urls BEGIN SELECT RAISE(ABORT, 'no'); END")
    crawl.settings["reset_schedule"] = "0 5 * * *"
    schedule_jobs(crawl, tmp_path, clean=("0 6 * * *", CLEAN_UP))
    if trouble == "paused":
        crawl.cli("pause", "reset")
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        replica.settle(at(5))
        if trouble == "locked":
            crawl.sql("UPDATE recrawl_runs SET error_code = 'database_locked'")
        replica.now = at(6)
        replica.look("clean")
    assert crawl.statuses() == ([-1] if trouble == "locked" else [])


@only("sqlite")
def test_a_job_that_is_always_due_starves_no_other(crawl, tmp_path):
    create_counters(crawl, 1)
    schedule_jobs(crawl, tmp_path, **dict.fromkeys("abc", ("@every 1s", "UPDATE t SET n = n + 1")))
    with crawl.queue() as queue:
        replica = Replica(queue, at())
        for _ in range(9):  # each run takes longer than the interval
            replica.now += timedelta(seconds=2)
            next(name for name in "cba" if replica.look(name) == 0)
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


@pytest.mark.parametrize("stopped_by", ["the schedule", "hand"])
@pytest.mark.parametrize("followed_by", ["the schedule", "hand"])
def test_a_stopped_run_is_finished_before_the_next_begins(crawl, tmp_path, stopped_by, followed_by):
    create_counters(crawl, 3000)
    schedule_jobs(crawl, tmp_path, bump=("@hourly", "UPDATE t SET n = n + 1"))
    with crawl.queue() as queue:
        first = Replica(queue, at(), OnBatch(lambda: first.stop.set()))
        if stopped_by == "hand":
            first._runner.run_now(first.jobs["bump"])
        else:
            first.now = at(1)
            first.look("bump")
        assert set(counters(crawl)) == {0, 1}
        if followed_by == "hand":
            assert crawl.run("bump").status == "success"
        else:
            Replica(queue, at(2, 30)).settle()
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
    assert story(crawl) == story(crawl, urls_table="pages") == [("bump", "01:00", "ok"), ("bump", "02:00", "ok")]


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
def test_a_zone_that_is_respelt_keeps_its_catch_up(crawl):
    crawl.create([-1])
    for zone, hour in (("UTC", 0), ("Etc/UTC", 9)):
        with crawl.queue(timezone=zone) as queue:
            Replica(queue, at(hour)).settle()
    assert crawl.statuses() == [0]


@only("sqlite")
def test_a_job_that_waits_its_turn_is_not_at_fault(crawl, tmp_path):
    create_counters(crawl, 400)
    ago = datetime.now(UTC) - timedelta(minutes=10)
    when = f"{ago.minute} {ago.hour} * * *"
    schedule_jobs(crawl, tmp_path, long=(when, "UPDATE t SET n = n + 1"), next=(when, "UPDATE t SET note = 'x'"))
    with crawl.queue() as queue:
        Replica(queue, ago - timedelta(hours=1))
    daemon = crawl.start_in_mid_run("serve")
    wait_for(lambda: crawl.report("status")["daemons"])
    assert crawl.report("status", "--check")["jobs"]["next"]["waiting_for"] == "long"
    wait_for(lambda: daemon.metric("recrawl_job_overdue_seconds", job_name="next") == 0)
