"""Probing, outcomes and paused hosts, with the real reset and a crawler that the test plays."""

import signal

import pytest

from benchmarks import simulation, worlds
from benchmarks.memory_queue import MemoryQueue
from benchmarks.simulation import AUTO
from jobs.admin import listing
from jobs.queue.tables.hosts import Host
from jobs.run.listener import Listener
from tests.conftest import every_database, only
from tests.support.crawl import NoRest
from tests.support.play import DAY, DOWN, UP, Play, at, pages, playing
from tests.support.processes import Process
from tests.support.real_queue import RealQueue
from tests.support.servers import wait_for
from tests.support.sql_jobs import write_jobs

SECOND = 1 / 3600  # Between resets that are this close, no URL's slot comes.


@only("sqlite")
@pytest.mark.slow
def test_a_drawn_world_gives_the_same_result_on_a_real_database_as_in_memory(crawl):
    world = worlds.draw(1003, days=4, size=1200)
    with crawl.create([]).queue(**AUTO) as assembly:
        on_sqlite = simulation.simulate(world, real := RealQueue(crawl, assembly))
    assert on_sqlite == simulation.simulate(world, in_memory := MemoryQueue(**AUTO))
    assert real.status == in_memory.status
    assert on_sqlite.failed_retries > 100


def test_a_silent_host_gets_few_urls_and_all_of_them_once_it_is_back(crawl):
    with playing(crawl, pages("a.example", 200), **AUTO) as play:
        assert sum(play.hours(range(0, 2 * DAY, 3), DOWN).values()) < 200
        assert play.hosts_down == 1

        play.hours(range(2 * DAY, 5 * DAY, 4), UP)
        assert (set(crawl.statuses()), play.hosts_down) == ({1}, 0)
        for table in ("failed_urls", "releases"):
            assert crawl.value(f"SELECT COUNT(*) FROM recrawl_{table}") == 0


@only("sqlite")
def test_a_url_that_finishes_at_its_first_retry_never_has_a_row(crawl):
    with playing(crawl, pages("a.example", 9), retry_backoff="1d") as play:
        for works in (UP, UP):
            assert crawl.value("SELECT COUNT(*) FROM recrawl_failed_urls") == 0
            play.hours([0], works)


@only("sqlite")
def test_a_list_of_waits_spaces_the_probes(crawl):
    with playing(crawl, pages("a.example", 1), retry_probe="10s,20s,40s") as play:
        seconds = [round(hour / SECOND) for hour in play.hours([n * SECOND for n in range(0, 120, 10)], DOWN)]
    assert seconds == [0, 10, 30, 70, 110]


@every_database
def test_a_first_time_fetch_shows_that_a_host_is_back_and_counts_once(crawl):
    with playing(crawl, [("https://a.example/old", 1), *pages("a.example", 9)], **AUTO) as play:
        assert play.hours([0, SECOND], DOWN) == {0: 1}
        crawl.insert("urls", "url visited", [("https://b.example/", 1), ("https://a.example/new", 0)])
        assert play.reset(2 * SECOND) == 0

        play.fetch(UP)
        crawl.insert("urls", "url visited", [("https://a.example/newer", 1)])
        assert [play.reset(3 * SECOND), play.reset(4 * SECOND), play.hosts_down] == [2, 0, 0]


@only("sqlite")
def test_a_row_that_the_server_refuses_does_not_block_its_host(crawl):
    crawl.create(pages("a.example", 2)).settings.update(AUTO)
    [probe] = [row["key"] for row in crawl.report("urls")["urls"] if not row["reason"]]
    crawl.sql(f"CREATE TRIGGER no BEFORE UPDATE ON urls WHEN OLD.id = {probe} BEGIN SELECT RAISE(ABORT, 'no'); END")
    assert crawl.run(at=at(0)).last_try.rows_failed == 1
    assert crawl.run(at=at(SECOND)).counts.rows_affected == 1


@only("sqlite")
def test_a_status_that_the_settings_do_not_name_is_no_evidence(crawl):
    with playing(crawl, pages("a.example", 50), **AUTO) as play:
        play.hours([0, 1, 2], DOWN)
        assert play.reset(30) > 1
        crawl.sql("UPDATE urls SET visited = 2 WHERE visited = 0")
        play.reset(40)
        assert (play.result.last_try.outcomes_noted.finished, play.hosts_down) == (0, 1)
    assert "means finished, add it to RECRAWL_URLS_STATUS_VISITED" in crawl.cli("check").out


@only("sqlite")
def test_a_url_that_fails_while_a_reset_is_at_work_still_backs_off(crawl, monkeypatch):
    with playing(crawl, pages("a.example", 1), retry_backoff="1d") as play:
        play.reset(0)
        with monkeypatch.context() as patch:
            patch.setattr("jobs.queue.ledger.ledger.Ledger.used_of_caps", lambda *_, **__: play.fetch(DOWN))
            assert play.reset(1) == 0
        assert play.reset(2) == 0


@only("sqlite")
def test_the_table_of_hosts_is_bounded(crawl):
    with playing(crawl, pages("a.example", 1) + pages("b.example", 1), retry_probe="1h") as play:
        play.hours([0, 1, 29 * DAY, 29 * DAY + 1], "url LIKE '%a.example%'")
        assert crawl.value("SELECT COUNT(*) FROM recrawl_known_hosts") == 2
        play.reset(31 * DAY)
        assert crawl.sql("SELECT host FROM recrawl_known_hosts") == [("b.example",)]


@only("sqlite")
def test_with_the_reset_off_a_requeue_keeps_our_tables_bounded(crawl):
    crawl.create(pages("a.example", 5) + pages("b.example", 5)).with_cooldowns()
    crawl.settings.update(reset_schedule="off", retry_backoff="1h", cooldown_requeue="true")
    for hour, host, status in ((0, "a", -1), (2, "a", 1), (4, "b", 0)):
        crawl.cool((f"{host}.example", at(hour - 1)))
        assert crawl.run("cooldown", at=at(hour)).counts.rows_affected == 5
        crawl.sql(f"UPDATE urls SET visited = {status} WHERE visited = 0")
    assert [crawl.value(f"SELECT COUNT(*) FROM recrawl_{name}") for name in ("failed_urls", "releases")] == [0, 1]


@only("sqlite", "postgres")
def test_a_requeue_obeys_probing_and_the_operators_word_skips_it(crawl):
    crawl.create(pages("a.example", 30) + pages("b.example", 30) + pages("c.example", 30)).with_cooldowns()
    crawl.settings.update(retry_probe="1d", retry_max_per_host=20, cooldown_requeue="true")
    for expected in (1, 0):
        crawl.cool(("a.example", -1))
        assert crawl.run("cooldown").counts.rows_affected == expected
        crawl.sql("UPDATE urls SET visited = -1")
    for flags in (["--dry-run"], []):
        report = crawl.report("run", "reset", "--host", "a.example", "--host", "b.example", *flags)
        assert (report["rows_affected"], report["held"]["host_limit"]) == (40, 20)
    assert crawl.value("SELECT MAX(silent_since) FROM recrawl_known_hosts") == 0


def test_outcomes_are_credited_once_to_the_run_that_released_the_urls(crawl):
    with playing(crawl, [*pages("a.example", 6), ("not a url", -1)], retry_track="true") as play:
        assert play.reset(0) == 7
        assert vars(play.result.outcomes) == {"finished": 0, "failed_again": 0, "pending": 7}
        crawl.sql("UPDATE urls SET visited = 1 WHERE id IN (1, 7)", "DELETE FROM urls WHERE id = 2")
        crawl.sql("UPDATE urls SET visited = -1 WHERE id IN (3, 4)", "UPDATE urls SET visited = 2 WHERE id = 5")
        assert play.reset(1) == 2  # Tracking holds nothing.
        assert vars(play.result.last_try.outcomes_noted) == {"finished": 3, "failed_again": 2, "pending": 0}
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
    with crawl.queue(**AUTO) as queue:
        play = Play(crawl, queue)
        assert play.hours([0], DOWN) == {0: 2}
        play.hours(range(1, 40, 3), UP)
        hosts = [(row.host, row.finished, row.failed_again) for row in listing.hosts(play.forecast(at(40)))]
    assert hosts == [("a%41", 7, 1), ("o'neil.example", 7, 1)]


@only("sqlite", "postgres")
def test_a_crash_in_mid_run_probes_no_host_twice_and_loses_no_outcome(crawl):
    hosts = 3000
    crawl.create([(f"https://h{n % hosts}.example/{n}", -1) for n in range(2 * hosts)], audited=True)
    crawl.settings.update(retry_probe="1h", lease_duration="2s")
    crawl.owe_one_run()
    daemon = crawl.start_in_mid_run("serve")
    daemon.signal(signal.SIGKILL)
    daemon.wait()
    failed = crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0")  # before the run is resumed
    assert 0 < failed < hosts
    daemon = crawl.start("serve")
    wait_for(daemon.runs, 90)
    assert daemon.stop() == 0

    crawl.run()  # It gives the other hosts their probes.
    assert crawl.sql(f"SELECT DISTINCT SUM(releases) FROM urls GROUP BY id % {hosts}") == [(1,)]


@only("sqlite", "mysql")
def test_explain_the_listings_and_the_dry_run_see_what_the_next_reset_would(crawl):
    def stored():
        return [crawl.sql(f"SELECT * FROM recrawl_{name}") for name in ("known_hosts", "releases", "failed_urls")]

    with playing(crawl, pages("down.example", 40) + pages("up.example", 90) + [("not a url", -1)], **AUTO) as play:
        play.hours([0], "url LIKE '%up.example%'")
        before, now = stored(), at(1)
        listed = list(listing.skipped_urls(play.forecast(now)))
        assert {row.reason for row in listed} == {None, "backoff", "probing"}
        for row in listed[::13]:
            explained = play.explain(now, row.url)
            assert (explained.reason, explained.next_release_at) == (row.reason, row.next_release_at)

        dry = play.queue.runner(Listener(), NoRest(), lambda: now).dry_run(play.queue.job("reset"))
        up, down = listing.hosts(play.forecast(now))
        assert (up.state, down.state, down.silent_since, down.next_probe_at) == ("up", "down", at(0), at(4))
        assert dry.last_try.held_by_host == {"down.example": down.held, "up.example": up.held}
        assert len(list(listing.skipped_urls(play.forecast(now), hosts=[Host("down.example")]))) == 40
        assert stored() == before

        play.reset(1)
        assert play.result.counts == dry.counts
        still_skipped = [url for (url,) in crawl.sql("SELECT url FROM urls WHERE visited = -1 ORDER BY id")]
        assert still_skipped == [row.url for row in listed if row.reason]


@only("sqlite")
def test_a_url_goes_in_the_slot_that_explain_gives(crawl):
    with playing(crawl, pages("a.example", 9), **AUTO) as play:
        play.reset(0)
        url = crawl.value("SELECT MIN(url) FROM urls WHERE visited = -1")
        explained = play.explain(at(0), url)
        assert (explained.reason, explained.host_awaits_crawler) == ("probing", True)
        slot = (explained.next_slot_at - at(0)).total_seconds() / 3600
        for hour, status in ((slot - SECOND, -1), (slot + SECOND, 0)):
            play.reset(hour)
            assert crawl.value(f"SELECT visited FROM urls WHERE url = '{url}'") == status


@pytest.mark.parametrize("settings", [{}, {"retry_max_attempts": 1}], ids=["plain", "with a rule"])
def test_two_commands_stop_all_fetches_of_a_site_that_asks(crawl, tmp_path, settings):
    crawl.create(pages("a.example", 600) + pages("b.example", 2) + pages("c.example", 1)).settings.update(settings)
    crawl.run()
    crawl.sql("UPDATE urls SET visited = 2 WHERE id = 1")
    hosts = ("--host", "a.example", "--host", "B.example")
    said = crawl.cli("pause", *hosts).out
    assert "601 pending URLs" in said
    assert crawl.report(*said.rpartition("recrawl ")[2].split())["rows_affected"] == 601
    assert crawl.statuses() == [2] + [-1] * 601 + [0]

    assert crawl.run().counts.held == {"paused": 601}
    assert "recrawl resume --host a.example" in crawl.cli("explain", "https://a.example/1").out
    write_jobs(crawl, tmp_path, purge="DELETE FROM urls WHERE visited = -1")
    assert crawl.run("purge").state == "left_out"

    crawl.cli("resume", *hosts)
    assert crawl.run().counts.rows_affected == 601


@only("sqlite")
def test_check_lists_the_policies_and_warns_of_a_slow_schedule(crawl):
    def findings(**variables):
        return [(row["level"], row["message"]) for row in crawl.report("check", **variables)["findings"]]

    crawl.create([-1])
    assert ("ok", "A host gets at most 100 URLs from one reset to the next.") in findings(retry_max_per_host=100)
    assert [level for level, message in findings(retry_probe="1h") if "runs every 1d" in message] == ["warning"]


@pytest.mark.slow
def test_the_demo_shows_a_host_go_silent_and_come_back():
    demo = Process("demo")
    try:
        demo.wait_log(r"(?s)hosts are silent[^\n]*shop.*held_probing=.*hosts are back[^\n]*shop", timeout=90)
    finally:
        demo.close()
