"""`status` and `history` tell the truth, and so does a shell that lacks the daemon's settings."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.conftest import first_install, only
from tests.support.crawl import RARELY, run_on
from tests.support.servers import wait_for

URL = "https://h1.example/1"
REFUSE_ROW_1 = "CREATE TRIGGER no BEFORE UPDATE ON urls WHEN OLD.id = 1 BEGIN SELECT RAISE(ABORT, 'not today'); END"


def serve(crawl, **variables):
    daemon = crawl.start("serve", **variables)
    wait_for(lambda: any(f":{daemon.pid}:" in each["instance"] for each in daemons(crawl, **variables)))
    return daemon


def daemons(crawl, **variables):
    return crawl.report("status", **variables)["daemons"]


@first_install
def test_status_says_whether_a_daemon_is_alive(crawl):
    crawl.create([-1]).settings["reset_schedule"] = RARELY
    text = crawl.cli("status").out
    assert "none is alive" in text and "idle" not in text and "2052" not in text
    assert crawl.report("status", "--check", code=1)["daemons"] == []
    daemon = serve(crawl)
    text = crawl.cli("status", "--check").out
    assert "alive:" in text and "idle" in text and "2052" in text
    daemon.stop()
    crawl.cli("status", "--check", code=1)
    assert "No daemon is alive" in crawl.cli("explain", URL).out


@only("sqlite")
def test_a_failing_job_fails_only_the_check(crawl):
    crawl.create([-1]).sql(REFUSE_ROW_1)
    crawl.owe_one_run()
    serve(crawl).wait_log("status=failure")
    crawl.hold_back_the_next_try()
    assert re.search("reset is failing.*not today", crawl.cli("status").out)
    assert [each["kind"] for each in crawl.report("status", "--check", code=1)["problems"]] == ["failing"]
    crawl.cli("pause", "reset")
    crawl.cli("status", "--check")


@only("sqlite")
def test_an_overdue_job_is_named(crawl):
    crawl.create([-1]).owe_one_run()
    assert "reset is overdue" in crawl.cli("status", "--check", code=1).out


@only("postgres", "sqlite")
@pytest.mark.parametrize("change", ["RENAME COLUMN visited TO seen", "RENAME TO pages"])
@first_install
def test_a_broken_mapping_hides_no_job(crawl, change):
    crawl.create([-1]).run()
    crawl.sql(f"ALTER TABLE urls {change}")
    done = crawl.cli("status", code=2)
    assert re.search("reset .* success", done.out) and "error: RECRAWL_URLS_" in done.err
    report = crawl.report("status", code=2)
    assert (report["error"]["code"], report["jobs"]["reset"]["last_run"]["rows_affected"]) == ("mapping", 1)


@only("sqlite")
@first_install
def test_crontab_jobs_alone_have_a_status(crawl, tmp_path):
    (tmp_path / "crontab").write_text("# name: backup\n@every 1s exit 1\n")
    alone = {"crontab": tmp_path / "crontab", "reset_schedule": "off"}
    text = crawl.cli("status", database_url=None, **alone).out
    assert "backup" in text and "unknown" in text
    crawl.sql("CREATE TABLE other (id INT)")
    serve(crawl, **alone)
    assert "backup" in crawl.cli("status").out  # This shell has only the database's URL.
    wait_for(lambda: crawl.report("status")["problems"])
    (tmp_path / "crontab").unlink()  # as on another host
    done = crawl.cli("status", "--check", code=1)
    assert "backup is failing" in done.out and "RECRAWL_CRONTAB is unset here" in done.err


@first_install
def test_rows_outside_the_filter_are_shown(crawl):
    crawl.create([-1, -1, -1, 1, 0]).sql(
        "UPDATE urls SET releases = CASE id WHEN 2 THEN 9 WHEN 5 THEN 0 END WHERE id > 1"
    )
    crawl.settings["urls_where"] = "releases < 5"
    report = crawl.report("status")
    assert (report["urls"], report["urls_filtered_out"]) == ({"pending": 1, "skipped": 1, "visited": 0, "other": 0}, 3)
    for command in ("status", "check"):
        assert "3 filtered out by RECRAWL_URLS_WHERE (2 skipped)" in crawl.cli(command).out


@only("sqlite")
def test_a_shell_takes_the_daemons_settings_and_is_warned_where_its_own_differ(crawl):
    policy = {"retry_max_attempts": 1, "reset_schedule": RARELY}
    crawl.create([-1]).with_cooldowns().run(**policy)
    crawl.sql("UPDATE urls SET visited = -1")
    serve(crawl, **policy)
    assert crawl.cli("status", **policy).err == ""

    assert crawl.report("status")["jobs"]["reset"]["schedule"] == RARELY
    assert (
        crawl.report("explain", URL, cooldown_enabled=None, cooldown_time_format=None)["rows"][0]["reason"] == "parked"
    )
    assert crawl.report("urls")["urls"][0]["reason"] == "parked"
    commands = f"status,history,hosts,urls,explain {URL},pause reset,resume reset,migrate,migrate --sql,mark skipped 1"
    commands += ",cooldown list,cooldown add a.example --for 1h,cooldown remove a.example,revive --all --dry-run"
    for command in (*commands.split(","), "run reset --dry-run"):
        warning = crawl.cli(*command.split(), retry_max_attempts=7).err
        assert "RECRAWL_RETRY_MAX_ATTEMPTS is `7` here and `1` there" in warning, command
        assert "RECRAWL_RESET_SCHEDULE" not in warning
    assert "RECRAWL_RETRY_MAX_ATTEMPTS is `7` here" in crawl.cli("check", retry_max_attempts=7).out
    [event] = map(json.loads, crawl.cli("history", log_format="json", retry_max_attempts=7).err.splitlines())
    assert event["variables"] == ["RECRAWL_RETRY_MAX_ATTEMPTS"]
    run = crawl.report("run", "reset")
    assert (run["rows_affected"], run["held"]["parked"]) == (0, 1)
    # What the shell sets stands, and a script is not stopped by a question.
    assert crawl.report("run", "reset", retry_max_attempts="off")["rows_affected"] == 1


@only("sqlite")
def test_check_shows_two_daemons_that_map_one_table_differently(crawl):
    serve(crawl.create([-1]))
    assert crawl.report("check")["ok"]
    serve(crawl, urls_status_skipped=-2)
    message = crawl.report("check", code=2)["error"]["message"]
    assert "RECRAWL_URLS_STATUS_SKIPPED is `-1` on" in message and "SQL job" in message


@only("sqlite")
def test_history_folds_runs_that_did_nothing(crawl):
    with crawl.create([-1]).with_cooldowns().queue() as queue:
        for job in ("cooldown", "reset", "reset", *["cooldown"] * 25):
            run_on(queue, job)
    _, idle, idle_reset, reset, first = crawl.cli("history").out.splitlines()
    assert "cooldown" in idle and "And 24 runs like it" in idle
    assert [line.split()[1:4] for line in (idle_reset, reset)] == [["reset", "success", "0"], ["reset", "success", "1"]]
    assert "cooldown" in first and "like it" not in first
    assert len(crawl.cli("history", "--limit", 2).out.splitlines()) == 3
    assert [run["job"] for run in crawl.report("history")["runs"]] == ["cooldown"] * 20


@only("sqlite")
def test_history_folds_resets_that_only_held_urls(crawl):
    crawl.create([-1]).settings["retry_max_attempts"] = 1
    for _ in range(4):
        crawl.run()
        crawl.sql("UPDATE urls SET visited = -1")
    assert "And 2 runs like it" in crawl.cli("history").out


@only("sqlite")
def test_history_shows_refused_rows(crawl):
    crawl.create([-1] * 5).sql(REFUSE_ROW_1)
    crawl.run()
    assert re.search("partial +4 .*refused 1 of the rows.*not today", crawl.cli("history").out)


@only("sqlite")
def test_outcomes_and_a_host_that_is_down_are_shown(crawl):
    crawl.create([(f"https://down.example/{n}", -1) for n in range(20)] + [("https://up.example/", -1)])
    crawl.settings |= {"retry_probe": "4h", "reset_schedule": "@hourly"}
    released = crawl.run(at=datetime.now(UTC) - timedelta(hours=1)).counts.rows_affected
    crawl.sql("UPDATE urls SET visited = CASE WHEN url LIKE '%down%' THEN -1 ELSE 1 END")
    crawl.run()
    outcomes = f"1 finished, {released - 1} failed again, 0 pending"
    status = crawl.cli("status").out
    assert outcomes in status and "1 with no row finished" in status and outcomes in crawl.cli("history").out
    assert crawl.report("status")["hosts_down"] == 1 and crawl.report("hosts")["hosts"][0]["state"] == "down"
    held = crawl.report("urls", "--held", "probing")["urls"]
    text = crawl.cli("explain", held[0]["url"]).out
    assert "waits for its slot" in text and "run reset --force --host down.example" in text
    assert "No row of down.example has finished since" in text


@only("sqlite")
def test_explain_gives_the_next_slot_and_what_was_seen_of_the_host(crawl):
    crawl.create([(f"https://a.example/{n}", -1) for n in range(3)])
    crawl.settings |= {"retry": "auto"}
    crawl.run()
    [(probe,)] = crawl.sql("SELECT url FROM urls WHERE visited = 0")
    [waiting] = crawl.report("explain", crawl.report("urls")["urls"][0]["url"])["rows"]
    assert timedelta(0) < datetime.fromisoformat(waiting["next_slot_at"]) - datetime.now(UTC) <= timedelta(days=1)
    assert "Each reset updates these" in crawl.cli("history").out

    crawl.sql("UPDATE urls SET visited = -1")
    text = crawl.cli("explain", probe).out
    assert "held by backoff" in text
    assert "No row of a.example has finished since" in text
