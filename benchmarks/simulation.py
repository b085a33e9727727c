"""Simulated crawls that are drawn at random: the nightly cron line against the product's own rules."""

import argparse
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import worlds
from benchmarks.memory_queue import PENDING, SKIPPED, VISITED, MemoryQueue
from benchmarks.outages import Replayed, drawn_from_the_figures
from benchmarks.worlds import DAY, HOUR, NEVER

START, STEP = 1_798_761_600_000, 600_000  # milliseconds; the first is 2027-01-01
AUTO = {"retry": "auto"}
_CRON_AT = 5 * HOUR


@dataclass(frozen=True)
class Tally:
    missed: float  # the share of the good pages that were never fetched
    delay: int  # steps from a good page's first being skipped to its fetch, or to the end, added up
    failed_retries: int  # fetches of a URL that had been skipped, which failed


class SimulatedCrawler:
    def __init__(self, world, queue):
        self._world, self._queue, self._chance = world, queue, random.Random(0)
        self.skipped_at, self.fetched_at, self.failed_retries = {}, {}, 0
        self._load, self._failures, self._cooling_until, self._banned_until = Counter(), Counter(), Counter(), Counter()

    def work(self, step):
        world, traits = self._world, self._world.traits
        if step % HOUR == 0:
            self._load.clear()
        budget = world.requests_in(step)
        for key in self._in_order() if budget else ():
            url, works = world.urls[key - 1], False
            if step >= self._cooling_until[url.host]:
                if budget <= 0:
                    return
                for _ in range(traits.tries):
                    budget -= 1
                    if works := self._fetch(url, step):
                        break
                self.failed_retries += key in self.skipped_at and not works
                self._failures[url.host] = 0 if works else self._failures[url.host] + 1
                if self._failures[url.host] >= traits.cools_after:
                    self._cooling_until[url.host], self._failures[url.host] = step + traits.cools_for, 0
            (self.fetched_at if works else self.skipped_at).setdefault(key, step)
            self._queue.mark(key, VISITED if works else SKIPPED)

    def _in_order(self):
        keys, order = self._queue.pending(), self._world.traits.order
        if order == "random":
            self._chance.shuffle(keys)
        elif order == "by priority":
            keys.sort(key=lambda key: self._world.urls[key - 1].priority)
        return keys[::-1] if order == "newest" else keys

    def _fetch(self, url, step):
        world, host = self._world, url.host
        self._load[host] += 1
        limit = world.limits.get(host, NEVER)
        if world.traits.bans and self._load[host] > 4 * limit:
            self._banned_until[host] = step + DAY
        is_up = self._load[host] <= limit and step >= self._banned_until[host] and step not in world.down[host]
        return is_up and step >= url.works_from and self._chance.random() >= world.traits.failure_share


def simulate(world, queue=None):
    """Under the hourly reset of `queue`. Without one, under the nightly cron line."""
    is_cron, queue = queue is None, queue or MemoryQueue()
    crawler, known = SimulatedCrawler(world, queue), 0
    for step in range(world.steps):
        while known < len(world.urls) and (url := world.urls[known]).found_at <= step:
            known += 1
            queue.add(
                known,
                f"https://h{url.host}.example/{known}",
                f"h{url.host}.example",
                PENDING if url.found_at >= 0 else SKIPPED,
            )
            if url.found_at < 0:
                crawler.skipped_at[known] = 0
        if is_cron and step % DAY == _CRON_AT:
            queue.cron_line()
        elif not is_cron and step % HOUR == 0:
            queue.reset(START + step * STEP)
        crawler.work(step)

    good, fetched_at = world.good_keys(), crawler.fetched_at
    return Tally(
        missed=sum(key not in fetched_at for key in good) / max(1, len(good)),
        delay=sum(
            fetched_at.get(key, world.steps) - crawler.skipped_at[key] for key in good if key in crawler.skipped_at
        ),
        failed_retries=crawler.failed_retries,
    )


class Comparison(NamedTuple):
    seed: int
    traits: worlds.Traits
    cron: Tally
    auto: Tally

    @property
    def delay(self):
        return (self.auto.delay + 1) / (self.cron.delay + 1)

    @property
    def failed_retries(self):
        return (self.auto.failed_retries + 1) / (self.cron.failed_retries + 1)

    def __str__(self):
        missed = f"missed {self.auto.missed:.2%} (cron {self.cron.missed:.2%})"
        return f"{self.seed}: delay {self.delay:.2f}, failed retries {self.failed_retries:.2f}, {missed}, {self.traits}"


def compare(seed, traits=None, outages=drawn_from_the_figures):
    world = worlds.draw(seed, traits, outages=outages)
    return Comparison(seed, world.traits, simulate(world), simulate(world, MemoryQueue(**AUTO)))


def summary(found):
    """Failed retries are compared only where cron misses under 5% of the pages. Elsewhere it hardly fetches."""
    fetching = [each for each in found if each.cron.missed < 0.05]
    return {
        "worlds": len(found),
        "delay": geometric_mean(each.delay for each in found),
        "worst delay": max(each.delay for each in found),
        "worlds slower than cron": sum(each.delay > 1 for each in found),
        "worlds with 0.5% more pages missed": sum(each.auto.missed > each.cron.missed + 0.005 for each in found),
        "worlds with 0.5% fewer pages missed": sum(each.auto.missed < each.cron.missed - 0.005 for each in found),
        "worlds in which cron misses under 5%": len(fetching),
        "failed retries in those": geometric_mean([each.failed_retries for each in fetching] or [1]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000, help="the rules were tuned on seeds below 1000")
    parser.add_argument("--worlds", type=int, default=60)
    parser.add_argument("--cooling", action="store_true", help="only the crawler that skips a cooling host")
    parser.add_argument("--outages", type=Path, metavar="FILE", help=f"replay a record of outages. {Replayed.__doc__}")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    outages = Replayed(arguments.outages) if arguments.outages else drawn_from_the_figures
    traits = worlds.SKIPS_A_COOLING_HOST if arguments.cooling else None
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.worlds)

    with ProcessPoolExecutor(arguments.processes) as pool:
        found = list(pool.map(partial(compare, traits=traits, outages=outages), seeds))
    print(*sorted(found, key=lambda each: each.delay), sep="\n")
    for name, value in summary(found).items():
        print(f"{name}: {round(value, 2)}")


if __name__ == "__main__":
    main()
