"""Short runs of the soak and the simulation."""

from benchmarks import simulation, soak
from tests.conftest import only


@only("mysql")
def test_one_fault_of_each_kind_breaks_no_promise(crawl):
    survived, facts, broken = soak.soak(crawl.server, len(soak.FAULTS), seed=1)
    assert survived == dict.fromkeys(soak.FAULTS, 1) and facts["URLs released"] > soak.ROWS
    assert broken == dict.fromkeys(broken, 0)


def test_the_recommended_settings_waste_less_and_bound_bursts():
    urls = simulation.world(seed=1, days=6, per_day=100)
    cron, ours = (simulation.simulate(urls, 6, way) for way in (None, simulation.RECOMMENDED))
    assert ours.wasted_by_day.total() < cron.wasted_by_day.total()
    assert ours.largest_burst <= 100 < cron.largest_burst
