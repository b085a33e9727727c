"""Simulated crawls, hour by hour: the cron line against the product's own retry rules. Prints Markdown."""

import argparse
import os
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.memory_queue import SKIPPED, VISITED, MemoryQueue
from benchmarks.outages import DAY, Replayed, drawn_from_the_figures
from benchmarks.worlds import NEVER, WORLDS

START, HOUR = 1_798_761_600_000, 3_600_000  # milliseconds; the first is 2027-01-01
AUTO = {"retry": "auto"}
BY_HAND = {
    "retry_probe": "4h,8h,12h",
    "retry_backoff": "12h,2d,8d,32d",
    "retry_max_attempts": 6,
    "retry_max_per_host": 100,
}
NIGHTLY_CRON, HOURLY_CRON = "nightly cron", "hourly cron"
WAYS = {NIGHTLY_CRON: {}, HOURLY_CRON: {}, "auto": AUTO, "by hand": BY_HAND}


@dataclass
class Tally:
    """For one crawl, or added up for several."""

    good_pages: int = 0
    missed: int = 0  # good pages that were never fetched
    failed_retries: int = 0  # fetches of a URL that had been skipped, which failed
    delays: Counter = field(default_factory=Counter)  # pages, by the hours from being skipped to being fetched

    def __add__(self, other):
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def missed_share(self):
        return self.missed / self.good_pages

    @property
    def mean_delay(self):
        return sum(hours * pages for hours, pages in self.delays.items()) / self.delays.total()

    @property
    def late_delay(self):
        """The 95th percentile."""
        return sorted(self.delays.elements())[self.delays.total() * 19 // 20]


class SimulatedCrawler:
    def __init__(self, world, queue):
        self.tally, self._world, self._queue, self._chance = Tally(), world, queue, random.Random(0)
        self._skipped_at, self._banned_until = {}, Counter()

    def work(self, hour):
        crawler = self._world.crawler
        if (hour - 6) % crawler.runs_every:
            return
        load, cooling = Counter(), set()
        for key in self._queue.pending():
            if self._chance.random() >= crawler.share_per_run:
                continue
            url, works = self._world.urls[key], False
            if url.host not in cooling:
                load[url.host] += 1
                works = self._fetch(url, hour, load[url.host])
                self.tally.failed_retries += key in self._skipped_at and not works
            if not works:
                self._skipped_at.setdefault(key, hour)
                cooling.update([url.host] if crawler.cools_hosts else [])
            elif key in self._skipped_at:
                self.tally.delays[hour - self._skipped_at[key]] += 1
            self._queue.mark(key, VISITED if works else SKIPPED)

    def _fetch(self, url, hour, load):
        """`load` counts this run's fetches from the host, this one included."""
        world, host = self._world, url.host
        limit = world.limits.get(host, NEVER) * world.crawler.run_hours
        if load > limit * world.crawler.is_banned_at:
            self._banned_until[host] = hour + DAY
        return hour >= url.works_from and load <= limit and hour >= self._banned_until[host] and world.is_up(host, hour)


def simulate(world, way, queue=None):
    queue = queue or MemoryQueue(**WAYS[way])
    crawler, known = SimulatedCrawler(world, queue), 0
    for hour in range(world.days * DAY):
        if way == HOURLY_CRON or (way == NIGHTLY_CRON and hour % DAY == 5):
            queue.cron_line()
        elif way != NIGHTLY_CRON:
            queue.reset(START + hour * HOUR)
        while known < len(world.urls) and world.urls[known].found_at == hour:
            host = f"h{world.urls[known].host}.example"
            queue.add(known, f"https://{host}/{known}", host)
            known += 1
        crawler.work(hour)
    good, status = [key for key, url in enumerate(world.urls) if world.is_good(url)], queue.status
    return crawler.tally + Tally(good_pages=len(good), missed=sum(status[key] != VISITED for key in good))


def simulate_ways(ways, outages, case):
    name, seed = case
    world = WORLDS[name](seed, outages)
    return {way: simulate(world, way) for way in ways}


def print_rows(name, ways, seeds):
    """`seeds` has each way's tally, for each seed. The ranges are those of single seeds."""
    cron = sum((seed[NIGHTLY_CRON] for seed in seeds), Tally())
    for way in ways:
        total = sum((seed[way] for seed in seeds), Tally())
        fewer = [seed[NIGHTLY_CRON].failed_retries / seed[way].failed_retries for seed in seeds]
        delay = [seed[way].mean_delay / seed[NIGHTLY_CRON].mean_delay for seed in seeds]
        cells = [name, way, f"{total.missed_share:.2%}", f"{total.failed_retries:,}"]
        if way == NIGHTLY_CRON:
            cells += ["", f"{total.mean_delay:.1f} h", ""]
        else:
            cells.append(f"{cron.failed_retries / total.failed_retries:.2f} ({min(fewer):.2f} to {max(fewer):.2f})")
            cells.append(f"{total.mean_delay:.1f} h")
            cells.append(f"{total.mean_delay / cron.mean_delay:.2f} ({min(delay):.2f} to {max(delay):.2f})")
        print(f"| {' | '.join(cells)} | {total.late_delay} h |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crawls", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--ways", nargs="+", choices=list(WAYS)[1:], default=["auto"], help="beside the nightly line")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(11, 19), help="tune on seeds above 100")
    parser.add_argument("--outages", type=Path, metavar="FILE", help=f"replay a record of outages. {Replayed.__doc__}")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    ways = [NIGHTLY_CRON, *arguments.ways]
    outages = Replayed(arguments.outages) if arguments.outages else drawn_from_the_figures
    titles = ["crawl", "retried by", "good pages missed", "failed retries", "times fewer", "mean delay"]
    titles += ["as a share of cron's", "95th percentile"]
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    with ProcessPoolExecutor(arguments.processes) as pool:
        for name in arguments.crawls:
            cases = [(name, seed) for seed in arguments.seeds]
            print_rows(name, ways, list(pool.map(partial(simulate_ways, ways, outages), cases)))


if __name__ == "__main__":
    main()
