"""The simulation runs the rules without a database. This shows that the real jobs would have done the same."""

from dataclasses import replace

import pytest

from benchmarks import simulation, worlds
from benchmarks.memory_queue import MemoryQueue
from jobs.run.listener import Listener
from jobs.state.tables import from_ms
from tests.conftest import only
from tests.support.crawl import NoRest


class RealQueue(MemoryQueue):
    """Copies the crawler's marks to a database before each reset, and its releases back."""

    def __init__(self, crawl, assembly):
        super().__init__()
        self._crawl, self._assembly, self._new_rows = crawl, assembly, []

    def add(self, key, url, host):
        super().add(key, url, host)
        self._new_rows.append((key, url, 0))

    def reset(self, now):
        crawl, new_rows, self._new_rows = self._crawl, self._new_rows, []
        crawl.insert("urls", "id url visited", new_rows)
        with crawl.engine.begin() as conn:
            if marks := [(status, key) for key, status in self.status.items()]:
                conn.exec_driver_sql("UPDATE urls SET visited = ? WHERE id = ?", marks)
        runner = self._assembly.runner(Listener(), NoRest(), lambda: from_ms(now))
        assert runner.run_now(self._assembly.job("reset")).status == "success"
        for (key,) in crawl.sql("SELECT id FROM urls WHERE visited = 0"):
            self.mark(key, 0)


@only("sqlite")
@pytest.mark.parametrize("crawler", ["cooling", "backlog"])
@pytest.mark.slow
def test_the_simulation_and_the_real_jobs_agree(crawl, crawler):
    world = worlds.mixed_hosts(crawler, seed=1, days=3, links=400)
    world = replace(world, urls=[url for url in world.urls if url.host < 25])
    with crawl.create([]).queue(**simulation.AUTO) as assembly:
        real = simulation.simulate(world, "auto", RealQueue(crawl, assembly))
    assert real == simulation.simulate(world, "auto") and real.delays.total() > 10 and real.failed_retries > 10
