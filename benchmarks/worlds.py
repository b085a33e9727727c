"""Simulated crawls: hosts, their URLs, and the kind of crawler. All but the recorded outages is invented.

Times are whole hours from the start, and a URL's key is its place in `World.urls`.
"""

import math
import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.outages import DAY, drawn_from_the_figures, long_and_invented

NEVER = math.inf
GOOD_FOR = 5 * DAY  # A good page works for at least this long between being found and the end.


class Url(NamedTuple):
    host: int
    found_at: int
    works_from: float


class Crawler(NamedTuple):
    runs_every: int = 1  # hours; the first run of a day is at 06:00
    run_hours: int = 1  # A run takes this long, so a host allows that many times its hourly limit.
    share_per_run: float = 1  # of the pending URLs, at random
    cools_hosts: bool = False  # after a failure, it skips the host's other URLs of that run without fetching them
    is_banned_at: float = NEVER  # times a host's limit; a ban lasts a day


CRAWLERS = {
    "cooling": Crawler(cools_hosts=True),
    "blunt": Crawler(is_banned_at=3),
    "nightly": Crawler(runs_every=DAY, run_hours=8),
    "backlog": Crawler(share_per_run=1 / DAY),
}


@dataclass(frozen=True)
class World:
    days: int
    urls: list[Url]  # in the order in which the crawler finds them
    down_hours: dict[int, set[int]]  # by host
    limits: dict[int, int]  # fetches in an hour, for the hosts that have a limit
    crawler: Crawler
    network_outage: range = range(0)  # the crawler's own, in which every fetch fails

    def is_up(self, host, hour):
        return hour not in self.down_hours[host] and hour not in self.network_outage

    def is_good(self, url):
        hours = range(math.ceil(min(url.works_from, self.days * DAY)), self.days * DAY)
        return (
            len(hours) - sum(hour in hours for hour in {*self.down_hours[url.host], *self.network_outage}) >= GOOD_FOR
        )


def mixed_hosts(crawler, seed, outages=drawn_from_the_figures, days=30, links=9000):
    """200 hosts. A third have a rate limit, from 5 to 300 fetches an hour. 30 sitemaps have 200 URLs on average."""
    chance, hosts = random.Random(seed), range(200)
    limits = {host: round(5 * 60 ** chance.random()) for host in chance.sample(hosts, len(hosts) // 3)}
    sitemaps = [(chance.choice(hosts), chance.randint(50, 350)) for _ in range(30)]
    urls = _urls(chance, hosts, days, links, sitemaps, dead=0.015, flaky=0.045)
    return World(days, urls, {host: outages(chance, days * DAY) for host in hosts}, limits, CRAWLERS[crawler])


def long_outages(host_count, seed, outages=None, days=40, links=13_333):
    """Hosts fail as wholes and for long, whatever `outages` says. Ten have a limit of 100, and a sitemap of 300."""
    chance, hosts, limits = random.Random(seed), range(host_count), dict.fromkeys(range(1, 11), 100)
    urls = _urls(chance, hosts, days, links, [(host, 300) for host in limits], dead=0.02, flaky=0.10)
    down_hours = {host: long_and_invented(chance, days * DAY) for host in hosts}
    outage_start = days // 3 * DAY + chance.randrange(DAY)
    return World(days, urls, down_hours, limits, Crawler(), range(outage_start, outage_start + DAY))


WORLDS = {name: partial(mixed_hosts, name) for name in CRAWLERS}
WORLDS |= {"focused": partial(long_outages, 150), "broad": partial(long_outages, 5000)}


def _urls(chance, hosts, days, links, sitemaps, *, dead, flaky):
    """Links are found through the first two thirds of the time, on hosts of Zipf-distributed size.

    The URLs of a sitemap, which is a host and a size, are all found at once. A share `dead` of the URLs never works.
    A share `flaky` fails at first, for an exponential time with a mean of two hours.
    """
    span, weights = days * DAY * 2 // 3, [1 / (host + 1) for host in hosts]
    found = [(host, chance.randrange(span)) for host in chance.choices(hosts, weights, k=links)]
    for host, size in sitemaps:
        found += [(host, chance.randrange(span))] * size
    urls = []
    for host, hour in sorted(found, key=lambda pair: pair[1]):
        draw = chance.random()
        delay = NEVER if draw < dead else chance.expovariate(1 / 2) if draw < dead + flaky else 0
        urls.append(Url(host, hour, hour + delay))
    return urls
