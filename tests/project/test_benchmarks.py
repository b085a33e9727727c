"""The simulation runs the rules without a database. This shows that the real jobs would have done the same."""

from dataclasses import replace

import pytest

from benchmarks import simulation, worlds
from tests.conftest import only
from tests.support.real_queue import RealQueue


@only("sqlite")
@pytest.mark.parametrize("crawler", ["cooling", "backlog"])
@pytest.mark.slow
def test_the_simulation_and_the_real_jobs_agree(crawl, crawler):
    world = worlds.mixed_hosts(crawler, seed=1, days=3, links=400)
    world = replace(world, urls=[url for url in world.urls if url.host < 25])
    with crawl.create([]).queue(**simulation.AUTO) as assembly:
        real = simulation.simulate(world, "auto", RealQueue(crawl, assembly))
    assert real == simulation.simulate(world, "auto") and real.delays.total() > 10 and real.failed_retries > 10
