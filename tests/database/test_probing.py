"""Host probing and outcomes, with the real reset and a crawler that the test plays."""

import signal
from itertools import pairwise

import pytest

from benchmarks.simulation import BY_HAND
from jobs.admin import listing
from jobs.admin.single_urls import explain
from jobs.queue.tables.hosts import Host
from jobs.run.listener import Listener
from tests.conftest import only
from tests.support.crawl import NoRest
from tests.support.play import DAY, DOWN, UP, Play, at, pages, playing
from tests.support.processes import Process
from tests.support.servers import wait_for

PROBE = {"retry_probe": "1h,2h,4h,8h", "reset_schedule": "@hourly"}
ALL_FIVE = BY_HAND | {"reset_schedule": "@hourly"}


def test_a_host_that_is_down_gets_one_probe_at_a_time_and_all_its_urls_once_it_is_back(crawl):
    with playing(crawl, pages("a.example", 200), **PROBE) as play:
        assert play.hours([0, 1, 2, 3, 6, 7, 14, 15, 22, 23], DOWN) == dict.fromkeys([0, 1, 3, 7, 15, 23], 1)
        assert (play.result.counts.held["probing"], play.hosts_down) == (199, 1)
        assert crawl.sql("SELECT COUNT(*), MAX(attempts) FROM recrawl_url_states") == [(6, 1)]  # Probes rotate.
        assert list(play.hours(range(31, 37), UP).values()) == [1, 5, 25, 125, 44]
        assert (set(crawl.statuses()), play.hosts_down) == ({1}, 0)
        assert crawl.value("SELECT COUNT(*) FROM recrawl_url_states") == 0
        assert crawl.value("SELECT COUNT(*) FROM recrawl_open_releases") == 0


@only("sqlite")
def test_the_cap_bounds_the_growth_and_a_new_outage_starts_with_a_probe(crawl):
    with playing(crawl, pages("a.example", 50), **PROBE, retry_max_per_host=10) as play:
        assert list(play.hours(range(3), UP).values()) == [1, 5, 10]
        assert play.result.counts.held == {"host_limit": 34}
        assert list(play.hours(range(3, 8), UP).values()) == [10, 10, 10, 4]
        crawl.insert("urls", "url visited", pages("a.example/new", 30))
        assert play.hours([9], DOWN) == {9: 1}


@only("sqlite")
def test_a_live_host_whose_first_probes_are_dead_urls(crawl):
    with playing(crawl, pages("a.example", 60), **ALL_FIVE) as play:
        dead = []
        for hour in (0, 4, 12):  # Whichever URLs are tried first turn out to be dead.
            assert play.reset(hour) == 1
            dead.append(crawl.value("SELECT id FROM urls WHERE visited = 0"))
            play.fetch(DOWN)
        assert len(set(dead)) == 3 and play.hosts_down == 1
        play.hours(range(24, 30), f"id NOT IN {tuple(dead)}")
        assert crawl.sql("SELECT id FROM urls WHERE visited != 1 ORDER BY id") == [(key,) for key in sorted(dead)]


@only("sqlite")
def test_a_dead_section_at_the_start_of_a_host_does_not_take_all_the_probes(crawl):
    with playing(crawl, pages("a.example", 100), **PROBE) as play:
        play.hours(range(0, 2 * DAY, 4), "id > 50")
        assert crawl.value("SELECT COUNT(*) FROM urls WHERE visited = 1") > 0


@only("sqlite")
def test_a_row_that_the_server_refuses_does_not_block_its_host(crawl):
    with playing(crawl, pages("a.example", 3), **PROBE) as play:
        crawl.sql("UPDATE urls SET visited = 1 WHERE id = 3")
        play.hours([0, 1], DOWN)
        crawl.sql("UPDATE urls SET visited = -1")  # The third has never been released, so it is next.
        crawl.sql("CREATE TRIGGER refuse BEFORE UPDATE ON urls WHEN OLD.id = 3 BEGIN SELECT RAISE(ABORT, 'no'); END")
        assert crawl.run(at=at(3)).report.rows_failed == 1
        assert play.reset(4) == 1


@only("sqlite")
def test_a_crawler_that_has_stopped(crawl):
    with playing(crawl, pages("a.example", 100), **PROBE) as play:
        releases = [hour for hour in [*range(12), *range(12, 10 * DAY, 12)] if play.reset(hour)]
        gaps = [later - earlier for earlier, later in pairwise(releases)]
        assert len(releases) == crawl.statuses().count(0) == 4 and gaps == sorted(gaps) and gaps[0] == 8
        assert play.hosts_down == 0  # A pending probe is no verdict.
        play.fetch(UP)
        assert list(play.hours(range(10 * DAY, 10 * DAY + 3), UP).values()) == [20, 76]


@only("sqlite")
def test_a_probe_that_the_crawler_has_lost_is_not_waited_for_for_ever(crawl):
    with playing(crawl, pages("a.example", 7), **PROBE) as play:
        play.reset(0)
        lost = crawl.value("SELECT id FROM urls WHERE visited = 0")
        counts = {}
        for hour in (1, 7, 8, 9, 10):
            counts[hour] = play.reset(hour)
            crawl.sql(f"UPDATE urls SET visited = 1 WHERE visited = 0 AND id != {lost}")
        assert counts == {1: 0, 7: 0, 8: 1, 9: 4, 10: 1}  # While it is awaited, it takes one of the host's turns.
        play.reset(31 * DAY)
        assert crawl.value("SELECT COUNT(*) FROM recrawl_open_releases") == 0


@only("sqlite")
@pytest.mark.parametrize("settings", [ALL_FIVE, PROBE | {"retry_max_attempts": 2}], ids=["all five", "strict"])
@pytest.mark.slow
def test_a_two_day_outage_of_the_crawlers_own_network_parks_nothing_and_mends_itself(crawl, settings):
    rows = [row for host in range(20) for row in pages(f"h{host}.example", 1 + host % 4 * 10)]
    with playing(crawl, rows, **settings) as play:
        wasted = sum(play.hours(range(0, 2 * DAY, 2), DOWN).values())
        assert (play.result.counts.held["parked"], play.hosts_down) == (0, 20) and wasted <= 8 * 20  # 8 probes a host
        play.hours(range(2 * DAY, 3 * DAY, 1), UP)
        assert (set(crawl.statuses()), play.hosts_down) == ({1}, 0)


@only("sqlite")
def test_a_host_that_returns_after_60_days(crawl):
    with playing(crawl, pages("a.example", 3) + pages("b.example", 1), **PROBE, retry_max_attempts=3) as play:
        hours = range(0, 60 * DAY, 2 * DAY)
        assert play.hours(hours, DOWN) == dict.fromkeys(hours, 2) and play.result.counts.held["parked"] == 0
        play.hours(range(60 * DAY, 60 * DAY + 2), UP)
        assert set(crawl.statuses()) == {1}


@only("sqlite")
def test_a_url_that_fails_on_a_host_that_answers_is_still_parked(crawl):
    with playing(crawl, pages("a.example", 20), **PROBE, retry_max_attempts=1) as play:
        play.hours(range(5), "id % 10 != 3")
        assert play.result.counts.held["parked"] == crawl.statuses().count(-1) == 2


@only("sqlite")
def test_probes_skip_the_rest_of_their_backoff_once_the_host_is_back(crawl):
    with playing(crawl, pages("a.example", 3), **PROBE, retry_backoff="2d,8d") as play:
        assert play.hours([0, 1], DOWN) == {0: 1, 1: 1}
        assert play.hours([3, 4], UP) == {3: 1, 4: 2}


@only("sqlite")
def test_the_table_of_hosts_is_bounded(crawl):
    with playing(crawl, pages("a.example", 1) + pages("b.example", 1), **PROBE) as play:
        play.hours([0, 1, 29 * DAY, 29 * DAY + 1], "url LIKE '%a.example%'")
        assert crawl.value("SELECT COUNT(*) FROM recrawl_host_states") == 2
        play.reset(31 * DAY)
        assert crawl.sql("SELECT host FROM recrawl_host_states") == [("b.example",)]


@only("sqlite", "postgres")
def test_a_requeue_obeys_probing_and_the_operators_word_skips_it(crawl):
    crawl.create(pages("a.example", 30) + pages("b.example", 30)).with_cooldowns()
    crawl.settings.update(retry_probe="1d", retry_max_per_host=20, cooldown_requeue="true")
    for expected in (1, 0):
        crawl.cool(("a.example", -1))
        assert crawl.run("cooldown").counts.rows_affected == expected
        crawl.sql("UPDATE urls SET visited = -1")
    assert crawl.run().counts.rows_affected == 1  # the first probe of b.example
    for flags in (["--dry-run"], []):
        report = crawl.report("run", "reset", "--host", "a.example", *flags)
        assert (report["rows_affected"], report["held"]["host_limit"]) == (20, 10)
    assert crawl.value("SELECT SUM(is_down) FROM recrawl_host_states") == 0


def test_outcomes_are_credited_once_to_the_run_that_released_the_urls(crawl):
    with playing(crawl, [*pages("a.example", 6), ("not a url", -1)], retry_track="true") as play:
        assert play.reset(0) == 7 and vars(play.result.outcomes) == {"finished": 0, "failed_again": 0, "pending": 7}
        crawl.sql("UPDATE urls SET visited = 1 WHERE id IN (1, 7)", "DELETE FROM urls WHERE id = 2")
        crawl.sql("UPDATE urls SET visited = -1 WHERE id IN (3, 4)", "UPDATE urls SET visited = 2 WHERE id = 5")
        assert play.reset(1) == 2  # Tracking holds nothing.
        assert vars(play.result.report.outcomes_noted) == {"finished": 3, "failed_again": 2, "pending": 0}
        crawl.sql("UPDATE urls SET visited = 1 WHERE id IN (3, 5)")
        play.reset(2)
        play.reset(3)
        [row] = listing.hosts(play.forecast(at(3)))
    assert [list(run["outcomes"].values()) for run in crawl.history()] == [[0, 0, 0], [0, 0, 0], [1, 0, 1], [4, 2, 1]]
    assert (row.host, row.finished, row.failed_again, row.pending, row.state) == ("a.example", 4, 2, 2, "up")


@only("mysql", "postgres")
def test_probing_with_a_text_key_and_hosts_that_need_quoting(crawl):
    crawl.sql("CREATE TABLE urls (url VARCHAR(200) PRIMARY KEY, visited INT)")
    crawl.insert("urls", "url visited", pages("o'neil.example", 7) + [(f"x://a%41:1/{n}\\", -1) for n in range(7)])
    with crawl.queue(**PROBE) as queue:
        assert Play(crawl, queue).hours(range(4), UP) == {0: 2, 1: 10, 2: 2}
        hosts = [(row.host, row.finished) for row in listing.hosts(Play(crawl, queue).forecast(at(4)))]
    assert hosts == [("a%41", 7), ("o'neil.example", 7)]


@only("sqlite", "postgres")
def test_a_crash_in_mid_run_probes_no_host_twice_and_loses_no_outcome(crawl):
    hosts = 3000
    crawl.create([(f"https://h{n % hosts}.example/{n}", -1) for n in range(2 * hosts)], audited=True)
    crawl.settings.update(retry_probe="1h", lease_duration="2s")
    crawl.owe_one_run()
    daemon = crawl.start_in_mid_run("serve")
    daemon.signal(signal.SIGKILL)
    daemon.wait()
    assert crawl.value("SELECT SUM(releases) FROM urls") < hosts
    crawl.sql("UPDATE urls SET visited = -1")  # Those probes fail before the run is resumed.
    failed = crawl.value("SELECT SUM(releases) FROM urls")
    wait_for(crawl.start("serve").runs, 90)
    assert crawl.sql(f"SELECT DISTINCT SUM(releases) FROM urls GROUP BY id % {hosts}") == [(1,)]
    crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0")
    crawl.run()
    crashed = crawl.history()[-1]
    assert (crashed["rows_affected"], crashed["held"]["probing"]) == (hosts, hosts)
    assert crashed["outcomes"] == {"finished": hosts - failed, "failed_again": failed, "pending": 0}


@only("sqlite", "mysql")
def test_explain_the_listings_and_the_dry_run_see_what_the_next_reset_would(crawl):
    rows = pages("down.example", 4) + pages("up.example", 9) + [("not a url", -1)]
    with playing(crawl, rows, **PROBE) as play:
        play.hours([0], "url LIKE '%up.example%'")
        stored = [
            crawl.sql(f"SELECT * FROM recrawl_{table}") for table in ("host_states", "open_releases", "url_states")
        ]
        now = at(0.5)
        up, down = listing.hosts(play.forecast(now))
        assert list(vars(up).values()) == ["up.example", 8, 3, 1, 0, 0, "up", None, None, "-1", ()]
        assert list(vars(down).values()) == ["down.example", 4, 4, 0, 1, 0, "down", at(1), None, "-1", ()]
        assert list(listing.hosts(play.forecast(now), limit=1)) == [up]

        held = list(listing.skipped_urls(play.forecast(now), reason="probing", host=Host("down.example")))
        assert [(row.url, row.next_release_at) for row in held] == [(url, at(1)) for url, _ in rows[:4]]
        assert sorted(row.attempts for row in held) == [0, 0, 0, 0]  # The probe's failure is the host's.
        listed = list(listing.skipped_urls(play.forecast(now)))
        assert [row.reason for row in listed].count(None) == 6 and listed[-1].host is None
        for row in listed[3:6]:
            [explained] = explain(play.forecast(now), row.url)
            assert (explained.reason, explained.next_release_at) == (row.reason, row.next_release_at)
        assert explain(play.forecast(now), rows[0][0])[0].until == at(0.9)

        dry = play.queue.runner(Listener(), NoRest(), lambda: now).dry_run(play.queue.job("reset"))
        assert dry.report.held_by_host == {"down.example": 4, "up.example": 3}
        assert stored == [
            crawl.sql(f"SELECT * FROM recrawl_{table}") for table in ("host_states", "open_releases", "url_states")
        ]
        play.reset(0.5)
        assert play.result.counts == dry.counts
        still_skipped = [url for (url,) in crawl.sql("SELECT url FROM urls WHERE visited = -1 ORDER BY id")]
        assert still_skipped == [row.url for row in listed if row.reason]


@only("sqlite")
def test_while_a_probe_is_pending_no_wait_for_the_next_one_is_foretold(crawl):
    rows = pages("a.example", 9)
    with playing(crawl, rows, **PROBE) as play:
        play.reset(0)
        held = list(listing.skipped_urls(play.forecast(at(0.5))))
        assert [(row.reason, row.next_release_at) for row in held] == [("probing", None)] * 8
        [explained] = explain(play.forecast(at(0.5)), held[0].url)
        assert (explained.until, explained.host_state, explained.host_awaits_crawler) == (None, "unknown", True)
        play.fetch(UP)
        assert play.reset(1) == 5


@only("sqlite")
def test_check_lists_the_policies_and_warns_of_a_slow_schedule(crawl):
    def findings(**variables):
        return [(row["level"], row["message"]) for row in crawl.report("check", **variables)["findings"]]

    crawl.create([-1])
    by_hand = findings(**ALL_FIVE)
    assert ("ok", "A host gets at most 100 URLs from one reset to the next.") in by_hand
    assert not [message for _, message in by_hand if "RECRAWL_RETRY_PROBE" in message]
    assert [level for level, message in findings(retry_probe="1h") if "runs every 1d" in message] == ["warning"]


@pytest.mark.slow
def test_the_demo_shows_a_host_go_down_and_come_back():
    demo = Process("demo")
    try:
        demo.wait_log(r"(?s)hosts seem down[^\n]*shop.*held_probing=19.*hosts are back[^\n]*shop", timeout=90)
    finally:
        demo.close()
