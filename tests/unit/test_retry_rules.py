"""The retry rules against a model of them, and in short simulated crawls."""

from collections import Counter

from benchmarks import simulation, worlds
from benchmarks.memory_queue import SKIPPED, MemoryQueue
from jobs.queue.policy.decision import REASONS, Hold, HostTerms, Policy, Url
from jobs.queue.policy.host_control import Allowance
from tests.support.retry_model import generated_case

HOUR = 3_600_000


def test_a_hold_has_one_reason_and_ends_with_the_longest_wait():
    policy, url = Policy(backoff=(10,), max_attempts=2), Url(1, "a.example", 443, 0, attempts=1, released_at=100)
    down = Allowance(0, "probing", next_probe=130)
    assert policy.decide(url, HostTerms(), 110) is None
    assert policy.decide(url, HostTerms(), 109) == Hold("backoff", 110)
    assert policy.decide(url, HostTerms(cooling_until=105), 101) == Hold("cooldown", 110)
    assert policy.decide(url, HostTerms(down), 101) == Hold("backoff", 130)
    assert policy.decide(url, HostTerms(down), 120) == Hold("probing", 130)
    assert policy.decide(url._replace(attempts=2), HostTerms(down, 105), 101) == Hold("parked")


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
                queue.cool(host, (now + span) * HOUR)
            for key, status in model.status.items():
                queue.mark(key, status)
            counts = queue.reset(now * HOUR) if turn.job == "reset" else queue.expire_cooldowns(now * HOUR)
            assert (counts, queue.status) == (model.run(turn.job, now), model.status), (seed, now)
            seen += counts
    assert min(seen[reason] for reason in (*REASONS, "released")) > 500


def figures(world, way):
    tally = simulation.simulate(world, way)
    return simulation.Figures.of([(world, tally, tally)])


def test_the_recommended_settings_waste_less_and_bound_bursts():
    world = worlds.flaky_urls(seed=1, days=4, per_day=100)
    cron, ours = figures(world, simulation.NIGHTLY), figures(world, simulation.PROBED)
    assert ours.wasted < cron.wasted
    assert ours.largest_burst <= 100 < cron.largest_burst


def test_probing_wastes_less_where_hosts_fail_as_wholes():
    world = worlds.focused(seed=1, days=4)
    assert figures(world, simulation.PROBED).wasted < figures(world, simulation.UNPROBED).wasted / 2
