"""RECRAWL_RETRY=auto, and what the retry rules make of crawlers that do not simply set two flags."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.simulation import AUTO
from jobs.queue.crawl_queue import HostHolds
from tests.conftest import every_database, only
from tests.support.crawl import RARELY
from tests.support.play import DAY, DOWN, UP, at, pages, playing
from tests.support.servers import wait_for


@only("sqlite")
def test_auto_sets_what_is_not_set_and_a_shell_borrows_the_daemons_exceptions(crawl):
    def shown(**variables):
        return {each["variable"][8:]: each for each in crawl.report("config", **variables)["settings"]}

    auto = shown(retry="Auto", retry_backoff="off")
    assert [
        auto[name]["value"] for name in ("RESET_SCHEDULE", "RETRY_PROBE", "RETRY_BACKOFF", "RETRY_MAX_ATTEMPTS")
    ] == [
        shown(reset_schedule="@hourly")["RESET_SCHEDULE"]["value"],
        "auto",
        "off",
        "off",
    ]
    assert auto["RETRY_STALLED_AFTER"]["source"] == "RECRAWL_RETRY=auto"
    assert "'auto' or 'off'" in crawl.cli("config", retry="true", code=2).err
    crawl.create(pages("a.example", 5)).start("serve", retry="auto", retry_probe="off", reset_schedule=RARELY)
    wait_for(lambda: crawl.report("status")["daemons"])
    assert crawl.report("run", "reset")["rows_affected"] == 5


@only("sqlite")
def test_a_url_that_is_long_in_progress_and_then_fails_keeps_its_attempts(crawl):
    with playing(crawl, pages("a.example", 1), retry_backoff="2d") as play:
        play.reset(0)
        crawl.sql("UPDATE urls SET visited = 2")
        play.reset(3)
        crawl.sql("UPDATE urls SET visited = -1")
        assert play.reset(4) == 0


def test_the_finished_status_may_be_a_list(crawl):
    with playing(crawl, pages("a.example", 6), **AUTO, urls_status_visited="3, 2") as play:
        play.reset(0)
        crawl.sql("UPDATE urls SET visited = 2 WHERE visited = 0")
        play.reset(1)
        assert play.result.last_try.outcomes_noted.finished == 1
    crawl.sql("UPDATE urls SET visited = 2")
    crawl.cli("mark", "visited", 1)
    assert crawl.statuses() == [3, 2, 2, 2, 2, 2] and crawl.report("status")["urls"]["visited"] == 6


def test_a_url_that_comes_back_under_a_new_key_has_failed(crawl):
    fetches = 0
    with playing(crawl, pages("a.example", 200), **AUTO) as play:
        for hour in range(0, 2 * DAY, 2):
            fetches += play.reset(hour)
            crawl.sql("INSERT INTO urls (url, visited) SELECT url, -1 FROM urls WHERE visited = 0")
            crawl.sql("DELETE FROM urls WHERE visited = 0")
        assert 50 < fetches < 200
        assert play.hosts_down == 1


@only("sqlite")
def test_attempts_follow_a_url_to_its_new_key(crawl):
    with playing(crawl, pages("a.example", 2), retry_max_attempts=2) as play:
        for hour, expected in enumerate((2, 2, 0)):
            assert play.reset(hour) == expected
            crawl.sql("UPDATE urls SET id = id + 10, visited = -1 WHERE visited = 0")
    assert crawl.sql("SELECT key_id, attempts FROM recrawl_failed_urls ORDER BY 1") == [(21, 2), (22, 2)]


@only("sqlite")
def test_a_probe_that_fails_while_the_clock_is_a_year_ahead_blocks_nothing(crawl):
    with playing(crawl, pages("a.example", 1) + pages("b.example", 6), **AUTO) as play:
        play.hours([365 * DAY, 365 * DAY + 1], DOWN)
        play.hours(range(25), UP)
    assert set(crawl.statuses()) == {1}


@only("sqlite")
def test_a_run_that_is_made_up_counts_waits_from_the_release(crawl):
    crawl.create([-1]).settings["retry_backoff"] = "12h"
    crawl.owe_one_run()
    daemon = crawl.start("serve")
    wait_for(daemon.runs)
    crawl.sql("UPDATE urls SET visited = -1")
    assert crawl.report("run", "reset")["held"]["backoff"] == 1


@only("sqlite")
def test_rows_that_the_server_refuses_do_not_use_up_a_cap_for_ever(crawl):
    crawl.create(pages("a.example", 6)).settings["retry_max_per_host"] = 2
    crawl.sql("CREATE TRIGGER refuse BEFORE UPDATE ON urls WHEN OLD.id <= 2 BEGIN SELECT RAISE(ABORT, 'no'); END")
    assert [crawl.run(at=at(hour)).counts.rows_affected for hour in range(3)] == [0, 2, 2]


@only("sqlite")
def test_a_url_that_is_queued_afresh_starts_afresh(crawl):
    with playing(crawl, pages("a.example", 2), retry_max_attempts=1) as play:
        assert play.hours([0, 1], DOWN) == {0: 2}
        crawl.sql("UPDATE urls SET visited = 0 WHERE id = 1")
        play.reset(2)
        play.fetch(DOWN)
        assert play.reset(3) == 1 and crawl.statuses() == [0, -1]
    assert "filled anew" in crawl.cli("explain", "https://a.example/1").out


@only("sqlite")
@pytest.mark.slow
def test_each_host_is_written_once_however_many_batches_its_urls_were_in(crawl):
    hosts = 16_000
    with playing(
        crawl, [(f"https://h{n % hosts}.example/{n}", -1) for n in range(2 * hosts)], retry_track="on"
    ) as play:
        play.reset(0)
        crawl.sql("CREATE TABLE rewrites (n INT)", "UPDATE urls SET visited = 1")
        crawl.sql("CREATE TRIGGER note AFTER UPDATE ON recrawl_known_hosts BEGIN INSERT INTO rewrites VALUES (1); END")
        play.reset(1)
    assert crawl.sql("SELECT COUNT(*) FROM recrawl_known_hosts UNION ALL SELECT COUNT(*) FROM rewrites") == [
        (hosts,),
        (0,),
    ]


@only("sqlite")
def test_a_crawler_that_touches_no_released_url_is_trouble(crawl):
    crawl.create(pages("a.example", 3)).settings.update(AUTO, reset_schedule=RARELY)
    now = datetime.now(UTC)
    for days_ago, problems in ((4, []), (2, []), (0, ["stalled"])):
        crawl.run(at=now - timedelta(days=days_ago))
        assert [problem["kind"] for problem in crawl.report("status")["problems"]] == problems
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.metric("recrawl_crawler_stalled") == 1)
    assert "touched no released URL for 4d" in crawl.cli("status", "--check", code=1).out
    crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0")
    crawl.run()
    crawl.cli("status", "--check")


JSON_URL = {"mysql": "JSON_UNQUOTE(JSON_EXTRACT(data, '$.url'))", "postgres": "data::jsonb ->> 'url'"}


@every_database
def test_the_url_may_be_inside_json_or_in_another_table(crawl):
    crawl.sql("CREATE TABLE urls (id INT PRIMARY KEY, data TEXT, visited INT)", "CREATE TABLE links (n INT, link TEXT)")
    urls = [f"https://a.example/{key}%20{'x' * 600 * key}" for key in range(1, 4)]
    crawl.insert("urls", "id data visited", [(key, f'{{"url": "{url}"}}', -1) for key, url in enumerate(urls)])
    crawl.insert("links", "n link", enumerate(urls))
    crawl.settings |= AUTO | {"urls_url_sql": JSON_URL.get(crawl.family, "json_extract(data, '$.url')")}
    assert crawl.run().counts.held == {"probing": 2}
    for variables in ({}, {"urls_url_sql": "SELECT link FROM links WHERE n = urls.id AND link LIKE 'h%' -- a comment"}):
        listed = {row["url"] for row in crawl.report("urls", **variables)["urls"]}
        assert len(listed) == 2 and listed < set(urls)
        assert crawl.report("explain", urls[2], **variables)["rows"][0]["host"] == "a.example"
    assert "RECRAWL_URLS_URL_SQL: the server refuses" in crawl.cli("run", "reset", urls_url_sql="nothing", code=2).err


def test_a_costly_cooldown_table_is_not_read_for_every_batch():
    reads = []
    holds = HostHolds(lambda: reads.append(time.sleep(0.3)), lambda: None)
    for _ in range(20):
        holds.refresh()
    assert len(reads) < 5
