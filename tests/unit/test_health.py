"""The pure rules: when a job is in trouble, when that is told, and when two sets of settings differ."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from config.loading import load
from jobs.assembly import Assembly
from jobs.catalog import all_jobs
from jobs.result import Failure, RunResult
from jobs.run.health import find_problems
from jobs.run.overview import Overview
from jobs.run.settings_drift import conflicts, differences
from jobs.state.job_states import JobState
from jobs.state.leases import Holder
from jobs.state.notices import Notice
from scheduler.notify.rules import due, first_seen, grace_begins
from scheduler.notify.situation import DATABASE, AllClear, Trouble
from tests.support.processes import environment

FIVE = datetime(2027, 1, 5, 5, tzinfo=UTC)
YESTERDAY = JobState(scheduled_since=FIVE - timedelta(days=9), last_success_at=FIVE - timedelta(hours=23))


def at(**span):
    return FIVE + timedelta(**span)


def config(**variables):
    return load(environment({"database_url": "sqlite:///unused.db"} | variables))


@pytest.fixture
def kinds(tmp_path):
    (tmp_path / "crontab").write_text("# name: crawl\n0 5 * * * true\n")
    loaded = config(crontab=tmp_path / "crontab", cooldown_enabled="true")
    jobs = all_jobs(loaded, Assembly(loaded.settings))
    return lambda now, here=None, **overview: {
        problem.job: problem.kind for problem in find_problems(jobs, Overview(**overview), now, here)
    }


def failure(job):
    error = Failure("database", "It broke.")
    return RunResult(
        job=job, status="failure", scheduled_at=FIVE, started_at=FIVE, finished_at=at(seconds=9), error=error
    )


def test_a_job_is_overdue_after_a_minute_or_after_an_hour_of_work(kinds):
    jobs = {"reset": YESTERDAY, "crawl": YESTERDAY, "cooldown": JobState(last_success_at=at(seconds=-1))}
    both, running = {"reset": "overdue", "cooldown": "overdue"}, {"reset": Holder("a", "reset", 9)}
    assert kinds(at(seconds=59), jobs=jobs) == kinds(at(minutes=59), jobs=jobs, running=running) == {}
    assert kinds(at(seconds=61), jobs=jobs) == kinds(at(minutes=61), jobs=jobs, running=running) == both


def test_a_failure_stands_until_a_success_or_a_pause(kinds):
    verdicts, now = {"reset": failure("reset")}, at(seconds=30)
    assert kinds(now, jobs={"reset": YESTERDAY}, verdicts=verdicts) == kinds(now, verdicts) == {"reset": "failing"}
    assert kinds(now, jobs={"reset": replace(YESTERDAY, paused_until=at(hours=1))}, verdicts=verdicts) == {}
    # Another replica served that time before we had given up on it.
    assert kinds(now, verdicts, jobs={"reset": JobState(last_success_at=at(seconds=1))}) == {}


def test_a_commands_failure_is_cured_by_a_manual_run_but_not_by_another_host(kinds):
    here, success = {"crawl": failure("crawl")}, RunResult(job="crawl", status="success", started_at=at(minutes=1))
    assert kinds(at(minutes=2), here, verdicts={"crawl": success}) == {}
    assert kinds(at(minutes=2), here, verdicts={"crawl": replace(success, scheduled_at=FIVE)}) == {"crawl": "failing"}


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
        ({"retry_max_attempts": 3}, ["RETRY_MAX_ATTEMPTS"], []),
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
