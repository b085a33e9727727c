"""The plain reset does what the cron line does."""

import random
import signal

import pytest

from jobs.sweep.pages import PAGE_ROWS
from tests.conftest import every_database, first_install, on_servers, only
from tests.support.crawl import OnBatch


@every_database
@first_install
def test_the_table_ends_as_after_the_cron_line(crawl):
    rows = random.Random(1).choices([-1, 0, 1, 2, None], [6, 1, 2, 1, 1], k=12000)
    crawl.create(rows).create(rows, table="twin")
    expected = crawl.sql("UPDATE twin SET visited = 0 WHERE visited = -1")
    report = crawl.report("run", "reset")
    assert (report["status"], report["rows_affected"], report["error"]) == ("success", expected, None)
    assert crawl.sql("SELECT * FROM urls ORDER BY id") == crawl.sql("SELECT * FROM twin ORDER BY id")
    assert crawl.history() == [report]


@pytest.mark.parametrize("count", [0, 1, 500, 501, PAGE_ROWS, PAGE_ROWS + 1])
def test_counts_at_the_edges_of_batches_and_pages(crawl, count):
    assert crawl.create([-1] * count).run().counts.rows_affected == count
    assert crawl.statuses() == [0] * count


@first_install
def test_a_dry_run_writes_nothing(crawl):
    report = crawl.create([-1, 1, -1]).report("run", "reset", "--dry-run")
    assert (report["dry_run"], report["rows_affected"]) == (True, 2)
    assert report["top_hosts"] == {"released": {"h1.example": 1, "h3.example": 1}, "held": {}}
    for command in ("check", "status", "history"):
        crawl.cli(command)
    assert (crawl.statuses(), crawl.tables()) == ([-1, 1, -1], ["urls"])


def test_an_extra_condition_and_several_skipped_values(crawl):
    crawl.create([("http://a/50%:x", -1), ("http://b/", -1), ("http://a/50%:x", -2), ("http://a/50%:x", 1)])
    where = "url LIKE '%a/50%:x' OR id = 4 -- a note"
    assert crawl.report("run", "reset", urls_where=where, urls_status_skipped="-1,-2")["rows_affected"] == 2
    assert crawl.statuses() == [0, -1, 0, 1]


def test_check_warns_of_a_condition_that_matches_nothing(crawl):
    assert "RECRAWL_URLS_WHERE matches no row" in crawl.create([-1]).cli("check", urls_where="'deleted' IS NULL").out


def test_rows_added_in_mid_run_wait_for_the_next(crawl):
    add = OnBatch(lambda: crawl.insert("urls", "url visited", [("http://late/", -1)]))
    assert crawl.create([-1] * 6000).run(listener=add).counts.rows_affected == 6000
    assert crawl.statuses()[-2:] == [0, -1]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"urls_table": "url"}, "RECRAWL_URLS_TABLE: this account sees no table `url`. Did you mean `urls`?"),
        ({"urls_status_column": "visted"}, "table `urls` has no column `visted`. Did you mean `visited`?"),
        ({"urls_url_column": "uri"}, "RECRAWL_URLS_URL_COLUMN"),
        ({"urls_status_skipped": "failed"}, "RECRAWL_URLS_STATUS_SKIPPED: column `visited`"),
        ({"urls_status_skipped": "00"}, "includes the pending value"),
        ({"urls_where": "deleted IS NULL"}, "RECRAWL_URLS_WHERE"),
        ({"urls_table": "urls; DROP TABLE urls"}, "RECRAWL_URLS_TABLE"),
        ({"timezone": "Mars/Base"}, "RECRAWL_TIMEZONE"),
        ({"reset_schedule": "0 5 30 2 *"}, "RECRAWL_RESET_SCHEDULE"),
    ],
)
@first_install
def test_wrong_settings_exit_2_and_change_nothing(crawl, wrong, message):
    crawl.create([-1])
    assert message in crawl.report("run", "reset", code=2, **wrong)["error"]["message"]
    assert message in crawl.report("check", code=2, **wrong)["error"]["message"]
    assert message in crawl.cli("serve", code=2, **wrong).err
    assert (crawl.statuses(), crawl.tables()) == ([-1], ["urls"])


@on_servers
@first_install
def test_a_missing_grant_is_found_before_the_night(crawl):
    url = crawl.create([-1]).account("SELECT ON urls")
    for command in (["check"], ["serve"], ["run", "reset"]):
        done = crawl.cli(*command, code=2, database_url=url, state_enabled="false")
        assert "Grant it" in done.out + done.err
    assert crawl.report("run", "reset", "--dry-run", database_url=url)["rows_affected"] == 1


@only("sqlite")
@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "rest"],
        ["run"],
        ["history", "--limit", "x"],
        ["nonsense"],
        ["explain", "\udcff"],
        ["mark", "visited", "9" * 20],
    ],
)
def test_wrong_usage_is_one_json_object_too(crawl, arguments):
    assert crawl.create([]).report(*arguments, code=2)["error"]["code"] == "usage"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_manual_run_after_a_whole_batch(crawl, number):
    run = crawl.create([-1] * 5000).start_in_mid_run("run", "reset", "--json")
    run.signal(number)
    assert run.wait().code == 128 + number
    assert run.json["status"] == "interrupted" and 0 < run.json["rows_affected"] == crawl.statuses().count(0) < 5000
