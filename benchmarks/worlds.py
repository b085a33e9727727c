"""Simulated crawls, each of whose traits is drawn at random. All but the recorded outages is invented.

Times are steps of ten minutes from the start, which is a Friday's midnight. A URL's key is its place, from 1.
"""

import math
import random
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from benchmarks.outages import drawn_from_the_figures

HOUR = 6
DAY = 24 * HOUR
NEVER = math.inf
GOOD_FOR = 5 * DAY  # A good page works for at least this long between being found and the end.
_FLAKY_SHARE, _SITEMAPS = 0.045, 30


class Traits(NamedTuple):
    hosts: int
    dead_share: float
    flaky_hours: int  # for which a flaky URL fails at first, on average
    failure_share: float  # of the requests, at random
    old_dead_share: float | None  # of the URLs that were skipped before the install; None if there are none
    limited_share: float  # of the hosts, which then allow from 5 to 300 requests an hour
    bans: bool  # for a day, at four times the limit
    runs: str
    order: str
    cools_after: int  # failures, after which the crawler skips a host's rows without fetching them
    cools_for: int  # steps; 0 if it never does that
    tries: int  # of each URL, one after the other


CHOICES = Traits(
    hosts=(1, 10, 200, 1000),
    dead_share=(0.005, 0.02, 0.1, 0.4),
    flaky_hours=(1, 6, 48),
    failure_share=(0, 0.01, 0.03, 0.1, 0.3),
    old_dead_share=(None, 0.3, 0.9),
    limited_share=(0, 0.1, 1 / 3),
    bans=(False, True),
    runs=("always", "hourly", "nightly", "on weekdays"),
    order=("oldest", "newest", "random", "by priority"),
    cools_after=(1, 3),
    cools_for=(0, 0, 0, 2, HOUR, 6 * HOUR),
    tries=(1, 3),
)
# Our first user's crawler skips a host for an hour after any failure.
SKIPS_A_COOLING_HOST = Traits(200, 0.02, 1, 0, None, 1 / 3, False, "always", "oldest", 1, HOUR, 1)


class Url(NamedTuple):
    host: int
    found_at: int  # -1 if it was skipped before the install
    works_from: float
    priority: float


@dataclass(frozen=True)
class World:
    traits: Traits
    steps: int
    urls: list[Url]  # in the order in which the crawler finds them
    down: dict[int, set[int]]  # the steps in which each host is down
    limits: dict[int, int]  # requests in an hour, for the hosts that have a limit

    def requests_in(self, step):
        """How many the crawler can make. A nightly one starts an hour after the cron line."""
        hour, is_weekday = step % DAY // HOUR, (step // DAY + 4) % 7 < 5
        return {
            "always": 600,
            "hourly": 3600 * (step % HOUR == 1),
            "nightly": 1800 * (6 <= hour < 14),
            "on weekdays": 1800 * (is_weekday and 9 <= hour < 17),
        }[self.traits.runs]

    def good_keys(self):
        down_until = {
            host: list(accumulate(step in down for step in range(self.steps))) for host, down in self.down.items()
        }

        def works_for(url):
            if url.works_from >= self.steps:
                return 0
            start = max(0, math.ceil(url.works_from) - 1)
            return self.steps - start - (down_until[url.host][-1] - down_until[url.host][start])

        return [key for key, url in enumerate(self.urls, 1) if works_for(url) >= GOOD_FOR]


def draw(seed, traits=None, *, days=30, size=15_000, outages=drawn_from_the_figures):
    chance = random.Random(seed)
    traits = traits or Traits._make(map(chance.choice, CHOICES))
    hosts, steps = range(traits.hosts), days * DAY
    zipf = list(accumulate(1 / (rank + 1) for rank in hosts))

    def url(host, found_at, dead_share):
        kind, works_from = chance.random(), found_at
        if kind < dead_share:
            works_from = NEVER
        elif kind < dead_share + _FLAKY_SHARE:
            works_from += chance.expovariate(1 / (traits.flaky_hours * HOUR))
        return Url(host, found_at, works_from, chance.random())

    def some_hosts(count):
        return chance.choices(hosts, cum_weights=zipf, k=count)

    def some_time():
        return chance.randrange(steps * 2 // 3)

    urls = [url(host, -1, traits.old_dead_share) for host in some_hosts(size // 5 if traits.old_dead_share else 0)]
    urls += [url(host, some_time(), traits.dead_share) for host in some_hosts(size * 3 // 5)]
    for host, found_at in [(chance.choice(hosts), some_time()) for _ in range(_SITEMAPS)]:
        urls += [url(host, found_at, traits.dead_share) for _ in range(chance.randint(50, 350) * size // 15_000)]
    limits = {host: round(5 * 60 ** chance.random()) for host in hosts if chance.random() < traits.limited_share}
    down = {host: outages(chance, steps, HOUR) for host in hosts}
    return World(traits, steps, sorted(urls, key=lambda url: url.found_at), down, limits)
