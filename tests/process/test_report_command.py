"""`recrawl report` as text, as a page and as a notification, and the commands that look back with it."""

import pytest

from tests.conftest import every_database, first_install, only, program
from tests.support.browser import opened
from tests.support.play import pages
from tests.support.receivers import WebServer
from tests.support.servers import wait_for

MARKUP = "<img src=x onerror=alert(1)> </table> [bold]\x1b[2J"


def leave_some_outcomes(crawl):
    """Of 10 released URLs, 6 finish and 4 fail again."""
    crawl.create(pages("a.example", 10)).sql("ALTER TABLE urls ADD COLUMN error TEXT")
    crawl.settings |= {"retry_backoff": "1d", "urls_error_column": "error"}
    crawl.run()
    crawl.sql("UPDATE urls SET visited = CASE WHEN id <= 6 THEN 1 ELSE -1 END, error = :error", error=MARKUP)
    crawl.run()


@only("sqlite")
def test_a_report_and_a_hosts_story_as_json_and_as_text(crawl):
    leave_some_outcomes(crawl)
    report, story = crawl.report("report"), crawl.report("explain", "A.example")
    assert [report[name] for name in ("released", "finished", "failed_again", "advice")] == [10, 6, 4, []]
    assert len(report["days"]) == 7 and [(each["host"], each["skipped"]) for each in report["hosts"]] == [
        ("a.example", 4)
    ]
    assert (story["state"], story["finished"], story["held"]["backoff"]) == ("up", 6, 4)
    for command in (["report"], ["explain", "a.example"]):
        assert MARKUP.replace("\x1b", "\\x1b") in crawl.cli(*command).out
    assert "b.example has no skipped URL" in crawl.cli("explain", "b.example").out
    assert "3d" in crawl.cli("report", "--since", "lately", code=2).err
    assert "Give another path" in crawl.cli("report", "--html", "/", code=2).err
    assert [len(crawl.report("history", "--since", since)["runs"]) for since in ("1h", "2999-01-01")] == [2, 0]


@only("sqlite")
@first_install
def test_without_tracking_or_urls_it_shows_what_it_has(crawl):
    crawl.sql("CREATE TABLE urls (visited INT)", "INSERT INTO urls VALUES (-1), (-1), (1)")
    assert "nothing to report yet" in crawl.cli("report").out and crawl.tables() == ["urls"]
    crawl.run()
    text = crawl.cli("report").out
    assert "recrawl made 2 releases" in text and "RECRAWL_RETRY_TRACK=true" in text and "FINISHED" not in text


@every_database
def test_a_killed_run_is_counted_once_though_history_keeps_one_run(crawl):
    crawl.create([-1] * 300).settings.update(retry_track="true", history_limit=1)
    crawl.start_in_mid_run("run", "reset").kill()
    first = crawl.statuses().count(0)
    crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0", "UPDATE recrawl_leases SET expires_at = 0")
    crawl.run()
    crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0")
    crawl.run(retry_backoff="1d")
    report = crawl.report("report")
    assert 0 < first < 300 and [job["runs"] for job in report["jobs"]] == [3]
    assert [report[name] for name in ("released", "finished", "failed_again")] == [300, first, 300 - first]


@only("sqlite")
def test_one_of_two_daemons_sends_the_report(crawl):
    crawl.create([-1]).settings.update(report_schedule="0 8 29 2 *", reset_schedule="off")
    assert "RECRAWL_NOTIFY_URL" in crawl.cli("serve", code=2).err
    with WebServer() as web:
        daemons = [crawl.start("serve", notify_url=web.url) for _ in range(2)]
        wait_for(
            lambda: (
                "recrawl_job_states" in crawl.tables()
                and crawl.sql("SELECT 1 FROM recrawl_job_states WHERE job = 'recrawl-report' AND scheduled_since > 0")
            )
        )
        assert [daemon.stop() for daemon in daemons] == [0, 0]
        crawl.sql("UPDATE recrawl_job_states SET scheduled_since = 0")
        daemons = [crawl.start("serve", notify_url=web.url) for _ in range(2)]
        wait_for(lambda: web.messages)
        assert [daemon.stop() for daemon in daemons] == [0, 0]
    assert web.titles == ["recrawl (urls): report"] and "(UTC)" in web.messages[0]["message"]


@only("sqlite")
@pytest.mark.slow
def test_the_page_opens_offline_on_a_phone_with_its_charts_and_stored_text_stays_text(crawl, tmp_path):
    leave_some_outcomes(crawl)
    crawl.cli("report", "--html", tmp_path / "report.html")
    crawl.sql("CREATE TABLE fresh (id INTEGER PRIMARY KEY, url TEXT, visited INT, error TEXT)")
    crawl.cli("report", "--html", tmp_path / "empty.html", urls_table="fresh")
    with opened(program("chromium"), tmp_path / "report.html", width=360, scheme="dark") as (page, complaints):
        bars = [bar.bounding_box() for bar in page.locator("svg rect.rect").all()]
        assert page.locator("svg").count() == 3 and sum(bar["height"] > 20 for bar in bars) >= 3
        assert MARKUP.partition("\x1b")[0] in page.inner_text("body") and page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert complaints == []
    assert "nothing to report yet" in (tmp_path / "empty.html").read_text()
