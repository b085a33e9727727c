"""The retry rules without a database: against a model, under any sequence of events, and in simulated crawls."""

import random
from collections import Counter

import pytest

from benchmarks import simulation, worlds
from benchmarks.memory_queue import PENDING, SKIPPED, VISITED, MemoryQueue
from benchmarks.outages import Replayed
from jobs.queue.ledger.host_states import dump_state, load_state
from jobs.queue.policy.decision import REASONS, Hold, Limits, Terms, Url, decide
from jobs.queue.policy.host_control import Allowance, HostController
from jobs.queue.policy.host_state import DAY, HOUR, UNKNOWN_HOST, HostReport
from tests.support.retry_model import generated_case, ms


def test_a_hold_has_one_reason_and_ends_with_the_longest_wait():
    limits, url = Limits(backoff=(10,), max_attempts=2), Url(1, "a.example", 443, 0, attempts=1, released_at=100)
    down = Allowance(0, "probing", next_probe=130)
    assert decide(url, Terms(limits), 110) is None
    assert decide(url, Terms(limits), 109) == Hold("backoff", 110)
    assert decide(url, Terms(limits, cooling_until=105), 101) == Hold("cooldown", 110)
    assert decide(url, Terms(limits, down), 101) == Hold("backoff", 130)
    assert decide(url, Terms(limits, down), 120) == Hold("probing", 130)
    assert decide(url._replace(attempts=2), Terms(limits, down, cooling_until=105), 101) == Hold("parked")
    assert decide(url._replace(attempts=2), Terms(limits._replace(release=False)), 101) == Hold("rule")


def test_the_rules_follow_the_model():
    seen = Counter()
    for seed in range(600):
        model, rounds = generated_case(seed, rounds=14)
        queue, now = MemoryQueue(**model.settings), 0
        for key, host in model.hosts.items():
            queue.add(key, model.url(key), host, SKIPPED)
        for turn in rounds:
            now += turn.hours
            model.crawl(turn, now)
            for host, span in turn.cooldowns:
                queue.cool(host, ms(now + span))
            for key, status in model.status.items():
                queue.mark(key, status)
            counts = queue.reset(ms(now)) if turn.job == "reset" else queue.expire_cooldowns(ms(now))
            assert (counts, queue.status) == (model.run(turn.job, now), model.status), (seed, now)
            seen += counts
    assert min(seen[reason] for reason in {*REASONS, "released"} - {"rule"}) > 500


def host_with(count, **settings):
    queue = MemoryQueue(**settings)
    for key in range(count):
        queue.add(key, f"https://a.example/{key}", "a.example", SKIPPED)
    return queue


def rounds(queue, hours, works, *, cools=False):
    """How many URLs each reset releases, by hour. `works` is given the hour, the key and its place in the round."""
    sizes = {}
    for hour in hours:
        queue.reset(ms(hour))
        is_cooling = False
        for place, key in enumerate(queue.pending()):
            sizes[hour], is_good = place + 1, not is_cooling and works(hour, key, place)
            is_cooling = cools and not is_good
            queue.mark(key, VISITED if is_good else SKIPPED)
    return sizes


@pytest.mark.parametrize("settings", [simulation.AUTO, simulation.BY_HAND], ids=["auto", "by hand"])
def test_a_rate_limit_is_learned(settings):
    sizes = list(rounds(host_with(3000, **settings), range(48), lambda hour, key, place: place < 30).values())
    assert sizes[:3] == [1, 5, 25] and sizes[4] == 30 and len(sizes) == 48
    assert min(sizes[4:]) == 30 and max(sizes[4:]) <= 46 and sum(sizes[4:]) < 1.2 * 30 * 44


@pytest.mark.parametrize("settings", [simulation.AUTO, simulation.BY_HAND], ids=["auto", "by hand"])
def test_empty_pages_under_a_cooling_crawler_cost_no_good_page(settings):
    queue = host_with(500, **settings)
    rounds(queue, range(10 * 24), lambda hour, key, place: key % 20, cools=True)
    assert [key for key, status in queue.status.items() if status != VISITED] == list(range(0, 500, 20))


@pytest.mark.parametrize("settings", [simulation.AUTO, simulation.BY_HAND], ids=["auto", "by hand"])
@pytest.mark.parametrize("days", [3, 11, 100])
def test_a_host_with_one_url_is_tried_within_a_day_of_its_return(settings, days):
    probes = rounds(host_with(1, **settings), range(days * 24 + 48), lambda hour, key, place: hour >= days * 24)
    assert days * 24 <= max(probes) <= days * 24 + 24 and len(probes) <= 2.3 * days + 4


def test_the_wait_before_a_probe_follows_the_age_of_the_outage():
    assert list(rounds(host_with(50, retry="auto"), range(100), lambda *_: False)) == [0, 2, 4, 8, 16, 31, 54, 77]


def test_a_slow_crawler_gets_large_rounds_and_a_host_that_is_down_ever_smaller_ones():
    queue, sizes = host_with(1000, retry="auto"), []
    for day in range(5):
        for hour in range(24):
            queue.reset(ms(day * 24 + hour))
        sizes.append(len(pending := queue.pending()))
        for key in pending:
            queue.mark(key, VISITED if day == 0 else SKIPPED)
    assert queue.pace.is_slow and sizes[1:] == [100, 4, 1, 1]


def test_news_in_two_reports_takes_no_host_down_that_has_answered():
    controller, answer, failures = HostController("auto"), HostReport(), HostReport()
    answer.add_finished(ms(0))
    for crc in range(5):
        failures.add_failed(ms(0), crc, attempts=1)
    for reports in ((answer, failures), (failures, answer)):
        host = UNKNOWN_HOST
        for report in reports:
            host = controller.observe(host, report, ms(1))
        assert (host.is_down, controller.allowance(host, ms(1)).turns) == (False, 5)


def restart(queue):
    """Only what is stored survives."""
    queue.hosts = {name: load_state(dump_state(host)) for name, host in queue.hosts.items()}


@pytest.mark.parametrize("crawls_every", [1, 24], ids=["hourly", "nightly"])
def test_no_past_leaves_a_good_url_on_a_live_host_held_for_ever(crawls_every):
    """After the arbitrary past, the crawler skips all that follows a dead URL, which is the worst that one does."""
    steps = [HOUR] * 8 + [0, 5 * HOUR, DAY, 9 * DAY, -HOUR // 2, -DAY, 365 * DAY, -365 * DAY]
    for seed in range(60):
        chance = random.Random(seed)
        queue, now = host_with(chance.choice([1, 2, 3, 10, 40]), retry="auto"), ms(0)
        for _ in range(chance.randrange(80)):
            queue.reset(now := now + chance.choice(steps))
            fates = chance.choice([[SKIPPED], [SKIPPED] * 9 + [VISITED], [PENDING], [PENDING, SKIPPED], [VISITED]])
            for key in queue.pending():
                queue.mark(key, chance.choice(fates))
            if chance.random() < 0.1:
                queue.mark(chance.choice(list(queue.status)), SKIPPED)
                restart(queue)
        dead = {key for key in queue.status if chance.random() < 0.3}
        for hour in range(0, 365 * 24, 1 if crawls_every == 1 else 6):
            if all(status == VISITED or key in dead for key, status in queue.status.items()):
                break
            queue.reset(now + hour * HOUR)
            is_cooling = False
            for key in queue.pending() if hour % crawls_every == 0 else ():
                is_cooling |= key in dead
                queue.mark(key, SKIPPED if is_cooling else VISITED)
        else:
            pytest.fail(f"seed {seed}: {queue.hosts}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crawl_name", "fewer", "delay"), [("cooling", 0.7, 0.5), ("blunt", 6, 0.5), ("nightly", 2.5, 1.3)]
)
def test_auto_against_the_nightly_cron_line(crawl_name, fewer, delay):
    """One seed, so the bounds are wider than the figures in the docs."""
    world = worlds.WORLDS[crawl_name](101)
    cron, auto = (simulation.simulate(world, way) for way in (simulation.NIGHTLY_CRON, "auto"))
    assert auto.missed_share <= 0.002 and cron.failed_retries / auto.failed_retries >= fewer
    assert auto.mean_delay / cron.mean_delay <= delay


def test_a_record_of_outages_is_replayed(tmp_path):
    (tmp_path / "outages.csv").write_text("site,observed_from,observed_to,down_from,down_to\n7,0,36000,9000,18000\n")
    assert Replayed(tmp_path / "outages.csv")(random.Random(1), 10) == {3, 4}
