"""The four retry rules without a database: one by one, under any sequence of events, and in simulated crawls."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from benchmarks import simulation, worlds
from benchmarks.memory_queue import PENDING, SKIPPED, VISITED, MemoryQueue
from benchmarks.outages import Replayed
from jobs.queue.policy.limits import RetryLimits
from jobs.queue.policy.records import DAY, HOUR, Past
from jobs.queue.policy.rules import why_held

LONGEST_WAIT = 14 * DAY + 16 * DAY  # the last backoff, and then the rarest slot


def ms(hours):
    return simulation.START + hours * HOUR


def host_with(count, **settings):
    queue = MemoryQueue(**settings or simulation.AUTO)
    for key in range(1, count + 1):
        queue.add(key, f"https://a.example/{key}", "a.example", SKIPPED)
    return queue


def releases(queue, hours, works):
    """The keys that each reset releases, by hour. `works` is given the hour and the key."""
    found = {}
    for hour in hours:
        if keys := queue.reset(ms(hour)):
            found[hour] = keys
        for key in keys:
            queue.mark(key, VISITED if works(hour, key) else SKIPPED)
    return found


def test_a_hold_has_one_reason():
    limits, past = RetryLimits(backoff=(10,), max_attempts=2), Past(failures=1, attempts=1, released_at=100)
    assert [why_held(7, past, limits, None, now) for now in (109, 110)] == ["backoff", None]
    assert why_held(7, Past(2, 2, 100), limits, None, 101) == "parked"
    assert why_held(7, Past(2, 2, 100), limits._replace(release=False), None, 101) == "rule"


def test_a_url_waits_longer_after_each_failed_retry():
    hours = list(releases(host_with(1), range(60 * 24), lambda *_: False))
    gaps = [later - earlier for earlier, later in pairwise(hours)]
    for gap, backoff in zip(gaps[:7], (2, 12, 48, 96, 192, 336, 336), strict=True):
        assert 0.55 * backoff <= gap <= max(backoff, 4)


def test_a_backlog_is_spread_over_a_day_even_if_nothing_is_heard_of_it():
    queue = host_with(2400)
    sizes = [len(queue.reset(ms(hour))) for hour in range(25)]
    assert sum(sizes) == 2400
    assert sizes[0] == 1
    assert 60 < min(sizes[1:]) <= max(sizes) < 140


def test_a_silent_host_gets_ever_fewer_slots_and_a_probe_at_least_daily():
    by_hour = releases(host_with(16_000), range(10 * 24), lambda *_: False)
    assert 700 < sum(len(keys) for hour, keys in by_hour.items() if hour >= 9 * 24) < 1300
    probes = list(releases(host_with(30), range(10 * 24), lambda *_: False))
    assert max(later - earlier for earlier, later in pairwise(probes)) <= 24


def test_each_success_earns_one_more_url_and_so_does_a_first_time_fetch():
    queue = host_with(50)
    [probe] = queue.reset(ms(0))
    queue.mark(probe, VISITED)
    for key in range(100, 107):
        queue.add(key, f"https://a.example/{key}", "a.example", VISITED)
    assert len(queue.reset(ms(0) + 1)) == 8


def test_a_slot_that_falls_in_a_cooldown_or_in_downtime_stays_owed():
    cooled, down = host_with(500), host_with(500)
    for hour in range(25):
        cooled.reset(ms(hour), cooling=["a.example"])
    down.reset(ms(0))
    for queue in (cooled, down):
        queue.reset(ms(25))
        assert set(queue.status.values()) == {PENDING}


def test_an_old_backlog_that_is_mostly_dead_gives_up_its_good_pages():
    queue = host_with(1000)
    releases(queue, range(3 * 24), lambda _, key: key % 10 == 0)
    assert Counter(queue.status.values())[VISITED] == 100


def test_random_time_outs_do_not_choke_a_large_site():
    queue, chance = host_with(1600), random.Random(1)
    releases(queue, range(2 * 24), lambda _, key: key % 2 and chance.random() > 0.02)
    assert Counter(queue.status.values())[VISITED] == 800


def test_after_an_hour_without_a_network_a_url_goes_again_within_four():
    assert list(releases(host_with(1), range(9), lambda hour, _: hour > 0))[1] <= 4


def test_an_outage_parks_nothing_but_a_dead_url_among_good_ones_is_parked():
    queue = host_with(40, retry="auto", retry_max_attempts=1)
    releases(queue, range(5 * 24), lambda *_: False)
    assert {past.attempts for past in queue.pasts.values()} == {0}
    releases(queue, range(5 * 24, 20 * 24), lambda _, key: key % 10)
    assert [key for key, status in queue.status.items() if status != VISITED] == [10, 20, 30, 40]
    assert any(past.attempts for past in queue.pasts.values())


def test_a_cap_is_a_ceiling_over_the_floor_and_every_url_gets_its_turn():
    by_hour = releases(host_with(300, retry="auto", retry_max_per_host=3), range(24 * 12), lambda _, key: key % 2)
    assert max(map(len, by_hour.values())) == 3
    assert len({key for keys in by_hour.values() for key in keys}) == 300


@pytest.mark.parametrize("seed", range(20))
def test_no_skipped_url_waits_for_more_than_30_days(seed):
    """Whatever the outcomes and the past. Days count from the first reset, and while the clock is not put back.

    A cooldown or downtime may put a release off, but only until the next reset that is free to make it.
    """
    chance = random.Random(seed)
    queue, now = host_with(chance.choice([1, 3, 40])), ms(0)
    waiting_since, fates, longest = dict.fromkeys(queue.status, now), [SKIPPED], 0
    queue.reset(now)
    for _ in range(400):
        step = chance.choice([HOUR] * 40 + [0, 5 * HOUR, DAY] * 10 + [9 * DAY, 40 * DAY, -HOUR // 2, -365 * DAY])
        now, is_cooling = now + step, chance.random() < 0.2
        if step < 0:
            waiting_since = dict.fromkeys(waiting_since, now + HOUR)
        queue.reset(now, cooling=["a.example"] * is_cooling)
        if not is_cooling:
            longest = max([longest, *(now - waiting_since[key] for key in queue.keys_with[SKIPPED])])

        if chance.random() < 0.05:
            fates = chance.choice([[SKIPPED], [SKIPPED] * 9 + [VISITED], [PENDING], [PENDING, SKIPPED, 2]])
        for key in [key for key, status in queue.status.items() if status != SKIPPED]:
            queue.mark(key, chance.choice(fates))
            waiting_since[key] = now
    assert 0 < longest <= LONGEST_WAIT


@pytest.mark.slow
@pytest.mark.parametrize("traits", [worlds.SKIPS_A_COOLING_HOST, None], ids=["skips a cooling host", "drawn"])
def test_auto_against_the_nightly_cron_line(traits):
    """One world each, so the bounds are wider than the figures in the docs."""
    found = simulation.compare(7, traits)
    assert found.delay < 0.6
    assert found.auto.missed <= found.cron.missed


def test_a_record_of_outages_is_replayed(tmp_path):
    (tmp_path / "outages.csv").write_text("site,observed_from,observed_to,down_from,down_to\n7,0,36000,9000,18000\n")
    assert Replayed(tmp_path / "outages.csv")(random.Random(1), 20, 2) == set(range(5, 10))
