"""Backoff, parking and the host cap, and the commands that go with them."""

import math
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from tests.conftest import first_install, only
from tests.support.proxy import Proxy

DAY = timedelta(days=1)
START = datetime(2027, 1, 1, 5, tzinfo=UTC)
A, B = "https://a.example/", "https://b.example/"


def released_on(crawl, times, **variables):
    """For each time, the ids that a reset releases. All of them then fail again."""
    released = []
    for time in times:
        assert crawl.run(at=time, **variables).status == "success"
        released.append([key for (key,) in crawl.sql("SELECT id FROM urls WHERE visited = 0 ORDER BY id")])
        crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0")
    return released


def days(count):
    return [START + day * DAY for day in range(count)]


def test_waits_grow_the_last_repeats_and_parking_keeps_the_url_skipped(crawl):
    released = released_on(crawl.create([-1]), days(12), retry_backoff="1d,3d", retry_max_attempts=4)
    assert [day for day, keys in enumerate(released) if keys] == [0, 1, 4, 7]
    assert crawl.run(at=START + 99 * DAY, retry_max_attempts=3).counts.held["parked"] == 1  # a lowered limit holds too
    assert crawl.statuses() == [-1]


def test_one_day_means_tomorrows_run_across_a_clock_change(crawl):
    times = [datetime(2027, 3, day, 5, tzinfo=ZoneInfo("Europe/Berlin")).astimezone(UTC) for day in (27, 28)]
    assert times[1] - times[0] == timedelta(hours=23)
    times[0] += timedelta(seconds=30)  # That run began late.
    assert released_on(crawl.create([-1]), [*times, times[1] + timedelta(hours=22)], retry_backoff="1d") == [
        [1],
        [1],
        [],
    ]


def test_attempts_pass_neither_to_a_reused_key_nor_beyond_success(crawl):
    crawl.create([-1] * 4).settings["retry_max_attempts"] = 1
    assert released_on(crawl, days(2)) == [[1, 2, 3, 4], []]
    crawl.sql(
        "UPDATE urls SET url = 'http://new/' WHERE id = 1",
        "UPDATE urls SET visited = 1 WHERE id = 2",
        "DELETE FROM urls WHERE id = 3",
    )
    assert released_on(crawl, days(1)) == [[1]]
    assert released_on(crawl, days(1)) == [[]]
    assert crawl.sql("SELECT key_id, attempts FROM recrawl_failed_urls ORDER BY 1") == [(1, 1), (4, 1)]
    crawl.sql("UPDATE urls SET visited = -1 WHERE id = 2")
    assert released_on(crawl, days(1)) == [[2]]


@only("mysql")
def test_finding_one_finished_url_among_many_held_ones_takes_no_lookup_of_those(crawl):
    crawl.create([-1] * 9000).settings["retry_max_attempts"] = 1
    crawl.run()
    crawl.sql("UPDATE urls SET visited = -1")
    crawl.run()
    crawl.sql("UPDATE urls SET visited = 1 WHERE id = 7000")
    with Proxy(crawl.server.port) as proxy:
        proxy.records = True
        assert crawl.report("run", "reset", database_url=proxy.route(crawl.url))["held"]["parked"] == 8999
    assert re.findall(rb"`urls`.`id` IN \(([\d,]+)\)", proxy.seen) == [b"7000"]
    assert crawl.sql("SELECT COUNT(*), SUM(key_id = 7000) FROM recrawl_failed_urls") == [(8999, 0)]


def test_every_url_of_a_capped_host_gets_its_turn(crawl):
    released = released_on(crawl.create([(f"{A}{n}", -1) for n in range(7)]), days(9), retry_max_per_host=3)
    window = math.ceil(7 / 3)
    assert {len(keys) for keys in released} == {3}
    assert all(len({key for keys in released[day : day + window] for key in keys}) == 7 for day in range(7))


def test_the_cap_lasts_from_one_reset_to_the_next_requeues_included(crawl):
    crawl.create([(f"{host}{n}", -1) for host in (A, B) for n in range(5)]).with_cooldowns(
        [("b.example", START + DAY / 2)]
    )
    crawl.settings |= {"retry_max_per_host": 2, "cooldown_requeue": "true"}
    assert crawl.run(at=START).counts.held == {"cooldown": 5, "host_limit": 3}
    for expected in (2, 0):
        crawl.cool(("a.example", START), ("b.example", START))
        assert crawl.run("cooldown", at=START + DAY * 0.75).counts.rows_affected == expected
    assert crawl.report("run", "reset", "--host", "A.example")["rows_affected"] == 2
    assert crawl.run(at=START + DAY).counts.rows_affected == 3


@only("sqlite")
def test_a_reset_of_one_host_renews_the_caps_of_its_subdomains(crawl):
    crawl.create([("https://www.a.example/", -1)] * 3).settings.update(retry_max_per_host=1, cooldown_subdomains="true")
    crawl.run()
    assert crawl.report("run", "reset", "--host", "a.example")["rows_affected"] == 1


def test_a_cooldown_spends_no_attempts_and_revive_undoes_an_outage(crawl):
    crawl.create([(f"{A}1", -1), (f"{A}2", -1), (f"{B}1", -1), ("https://c.example/", -1)])
    crawl.with_cooldowns([("c.example", START + 2.5 * DAY)]).settings["retry_max_attempts"] = 2
    assert released_on(crawl, days(5)) == [[1, 2, 3], [1, 2, 3], [], [4], [4]]
    assert crawl.report("revive", "--all", "--dry-run") == {"revived": 4, "dry_run": True}
    for selection, keys in [([f"{A}2"], [2]), (["--since", "2027-01-04"], [2, 4]), (["--host", "b.example"], [3])]:
        crawl.cli("revive", *selection)
        assert set(keys) <= set(released_on(crawl, [START + 9 * DAY])[0]) <= {2, 3, 4}
    assert crawl.report("revive", "--all")["revived"] == 4 and crawl.statuses() == [-1] * 4
    assert crawl.report("revive", code=2)["error"]["code"] == "usage"


@first_install
def test_explain_gives_the_one_reason_and_the_time(crawl):
    hosts = ("parked", "cooling", "waiting", "capped", "capped", "done")
    crawl.create([(f"https://{host}.example/{n}", -1 if n in (1, 3) else 1) for n, host in enumerate(hosts, 1)])
    crawl.with_cooldowns().settings.update(retry_backoff="2d", retry_max_attempts=2, retry_max_per_host=1)
    now = datetime.now(UTC).replace(microsecond=0)
    crawl.sql("UPDATE urls SET visited = 0 WHERE id = 3")
    released_on(crawl, [now - 5 * DAY, now])
    crawl.sql("UPDATE urls SET visited = -1 WHERE id < 6")
    crawl.cool(("cooling.example", now + DAY), ("parked.example", now + DAY))
    rows = [crawl.report("explain", url)["rows"][0] for (url,) in crawl.sql("SELECT url FROM urls ORDER BY id")]
    assert [row["reason"] for row in rows] == ["parked", "cooldown", "backoff", None, "host_limit", None]
    assert [row["until"] for row in rows[1:3]] == [
        (now + wait).isoformat() for wait in (DAY, timedelta(hours=46, minutes=55))
    ]
    assert rows[2]["next_release_at"] >= rows[2]["until"] and rows[5]["state"] == "visited"
    assert "recrawl revive" in crawl.cli("explain", "https://parked.example/1").out
    assert crawl.report("explain", "https://no.example/", code=1)["error"]["code"] == "not_found"


def test_mark_writes_the_two_flags(crawl):
    crawl.create([0, 0, 0]).cli("mark", "visited", 1, 2)
    assert crawl.report("mark", "skipped", 2, 9, code=1)["missing"] == ["9"]
    assert "not a key" in crawl.cli("mark", "visited", 3, "3 OR 1=1", code=2).err
    assert crawl.statuses() == [1, -1, 0]


@only("mysql")
def test_mark_takes_composite_and_binary_keys(crawl):
    crawl.sql("CREATE TABLE urls (id BINARY(2), site VARCHAR(9), visited INT, PRIMARY KEY (id, site))")
    crawl.sql("INSERT INTO urls VALUES (0xab01, 'a,b', 0)")
    crawl.cli("mark", "skipped", "ab01,a,b")
    assert crawl.statuses() == [-1]
