"""The pure rules: when a job is in trouble, when that is told, and when two sets of settings differ."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from config.loading import load
from jobs.admin.status import Status
from jobs.assembly import Assembly
from jobs.catalog import all_jobs
from jobs.result import Failure, Run
from jobs.run.health import health_of_jobs
from jobs.run.settings_drift import conflicts, differences
from jobs.state.daemons import DaemonRecord
from jobs.state.leases import Holder
from jobs.state.notices import Notice
from jobs.state.snapshot import DueTimes, Snapshot
from scheduler.daemon import alerting
from scheduler.notify.rules import due, first_seen, grace_begins
from scheduler.notify.trouble import DATABASE, AllClear, Trouble, assess
from scheduler.observe import gauges
from scheduler.observe.view import DaemonView, DatabaseView
from tests.support.processes import environment

FIVE = datetime(2027, 1, 5, 5, tzinfo=UTC)


def at(**span):
    return FIVE + timedelta(**span)


def config(**variables):
    return load(environment({"database_url": "sqlite:///unused.db"} | variables))


def ended(state):
    error = Failure("database", "It broke.")
    return Run(job="", state=state, scheduled_at=FIVE, started_at=FIVE, finished_at=at(seconds=9), error=error)


def running(job):
    return {"served_until": FIVE, "begun": DueTimes(FIVE, FIVE), "holder": Holder("lease", "here", job, 9)}


WAITING = {"served_until": FIVE, "waiting": DueTimes(FIVE, FIVE)}
STATES = {
    "before its time": ("reset", {}, at(seconds=-1), None),
    "just due": ("reset", WAITING, at(seconds=59), None),
    "not started": ("reset", WAITING, at(seconds=61), "overdue"),
    "running": ("reset", running("reset"), at(minutes=59), None),
    "running for long": ("reset", running("reset"), at(minutes=61), "overdue"),
    "succeeded": ("reset", {"served_until": FIVE, "last_success_at": at(seconds=5)}, at(hours=9), None),
    "stalled": ("reset", {"served_until": FIVE, "last_success_at": FIVE, "stall": "Why."}, at(hours=9), "stalled"),
    "paused after a failure": ("reset", {"failure": ended("failure"), "paused_until": at(days=1)}, at(hours=9), None),
    "a command at work": ("backup", running("backup"), at(minutes=59), None),
    "a command that hangs": ("backup", running("backup"), at(minutes=61), "failing"),
    "a command missed in downtime": ("crawl", {}, at(hours=9), "overdue"),
    **{
        state: ("backup", {"served_until": FIVE, "failure": ended(state)}, at(seconds=30), "failing")
        for state in ("failure", "partial", "missed", "left_out", "cut_off")
    },
}


@pytest.mark.parametrize(("name", "stored", "now", "trouble"), STATES.values(), ids=STATES)
def test_status_the_gauges_the_messages_and_the_heartbeat_agree(tmp_path, monkeypatch, name, stored, now, trouble):
    (tmp_path / "crontab").write_text("# name: crawl\n0 5 * * * true\n# name: backup\n# replicas: one\n0 5 * * * true")
    loaded = config(crontab=tmp_path / "crontab")
    assembly = Assembly(loaded.settings)
    [job] = [job for job in all_jobs(loaded, assembly) if job.name == name]
    yesterday = {"scheduled_since": at(days=-9), "last_success_at": at(hours=-23), "served_until": at(days=-1)}
    started_at = now if name == "crawl" else at(days=-9)
    daemon = DaemonRecord(instance="here", version="1", started_at=started_at, seen_at=now, settings={})
    snapshot = Snapshot([replace(job.new_state(0), **yesterday | stored)], [daemon])
    view = DaemonView(instance="here", snapshot=snapshot, database=DatabaseView(is_shared=True, has_been_read=True))
    for module in (gauges, alerting):
        monkeypatch.setattr(module, "utc_now", lambda: now)

    status = Status(health=health_of_jobs(snapshot, now), daemons=[daemon])
    assert [problem.kind for problem in status.problems] == ([trouble] if trouble else [])
    assert status.is_healthy == (not trouble)

    collected = gauges.Gauges(lambda: replace(view, jobs=[job]), queue="").collect()
    shown = {each.name: each.samples[0].value for each in collected if each.samples}
    assert shown["recrawl_job_failing"] == (trouble == "failing")
    assert (shown["recrawl_job_overdue_seconds"] > 0) == (trouble in ("failing", "overdue"))
    assert shown["recrawl_crawler_stalled"] == (trouble == "stalled")

    assert getattr(assess(view, now)[name], "kind", None) == trouble
    heartbeat = alerting.Alerting(loaded.settings, assembly.store, None, lambda: view)
    assert heartbeat.is_all_well() == (not trouble)


FAILING = Trouble(kind="failing", message="It broke.", failed_at=FIVE)
RETRIED = replace(FAILING, is_being_retried=True)
TOLD = Notice(kind="began", since=FIVE, told_at=at(minutes=1))


@pytest.mark.parametrize(
    ("finding", "last", "now", "expected"),
    [
        (FAILING, None, at(seconds=64), None),
        (FAILING, None, at(seconds=65), "began"),
        (FAILING, replace(TOLD, kind="over"), at(seconds=65), "began"),
        (replace(FAILING, is_ours_to_tell=False), None, at(hours=9), None),
        (RETRIED, None, at(minutes=59), None),
        (RETRIED, None, at(minutes=60), "began"),
        (replace(RETRIED, failed_at=at(seconds=40)), None, at(seconds=65), "began"),
        (FAILING, TOLD, at(days=1), None),
        (FAILING, TOLD, at(days=1, minutes=1), "reminder"),
        (FAILING, replace(TOLD, sender="alive"), at(hours=1), None),
        (FAILING, replace(TOLD, sender="dead"), at(hours=1), "began"),
        (AllClear(worked_at=at(hours=1)), None, at(hours=1), None),
        (AllClear(worked_at=at(hours=-1)), TOLD, at(hours=1), None),
        (AllClear(worked_at=at(hours=1)), TOLD, at(hours=1), "over"),
        (AllClear(is_paused=True), TOLD, at(hours=1), "over"),
        (AllClear(worked_at=at(hours=1)), replace(TOLD, kind="over"), at(days=2), None),
        (AllClear(worked_at=at(hours=1)), replace(TOLD, kind="over", sender="dead"), at(days=2), "over"),
    ],
)
def test_which_message_is_due(finding, last, now, expected):
    assert due(finding, last, seen_since=FIVE, senders={"alive"}, now=now) == expected


def test_a_break_in_a_trouble_starts_its_time_anew_and_a_short_outage_does_not():
    before, down = {"reset": FIVE}, {DATABASE: Trouble(kind="down", message="It is down.")}
    assert first_seen(before, {"reset": FAILING}, at(hours=1)) == before
    assert first_seen(before, {"reset": FAILING}, at(hours=-1)) == {"reset": at(hours=-1)}
    assert first_seen(before, {"reset": AllClear()}, at(hours=1)) == {}
    during = first_seen(before, down, at(seconds=10))
    assert during["reset"] == FIVE and "reset" not in first_seen(during, down, at(minutes=5))


def test_troubles_that_begin_close_together_fall_due_together_and_a_later_one_delays_none():
    seen = {"first": FIVE, "second": at(seconds=5), "third": at(seconds=10), "later": at(seconds=40)}
    begins = [grace_begins(subject, seen, at(seconds=70)) for subject in seen]
    assert begins == [at(seconds=10)] * 3 + [at(seconds=40)]


@pytest.mark.parametrize(
    ("theirs", "different", "conflicting"),
    [
        ({"log_level": "debug", "database_timeout": "5s", "metrics_address": "off", "lease_duration": "9s"}, [], []),
        ({"reset_schedule": "00 05 * * *", "cooldown_subdomains": "true"}, [], []),
        ({"retry_max_attempts": 3}, ["RETRY_MAX_ATTEMPTS"], ["RETRY_MAX_ATTEMPTS"]),
        ({"throttle_idle": "5%"}, ["THROTTLE_IDLE"], []),
        ({"urls_status_skipped": -2}, ["URLS_STATUS_SKIPPED"], ["URLS_STATUS_SKIPPED"]),
        ({"urls_where": "id > 5"}, ["URLS_WHERE"], ["URLS_WHERE"]),
        ({"urls_status_skipped": -2, "reset_schedule": "off"}, ["URLS_STATUS_SKIPPED", "RESET_SCHEDULE"], []),
    ],
)
def test_which_settings_differ_and_which_conflict(theirs, different, conflicting):
    pair = config().public_settings(), config(**theirs).public_settings()
    found = [
        [each.variable.removeprefix("RECRAWL_") for each in compare(*pair)] for compare in (differences, conflicts)
    ]
    assert found == [different, conflicting]
