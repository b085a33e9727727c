"""When simulated hosts are down. An outage is the range of the steps that begin in it.

The figures are those of 186 sites that public monitors watched for 90 days or more: 90 by Upptime status pages
(ODbL 1.0), and 96 SPARQL endpoints by SmartDataAnalytics/lodservatory (Apache-2.0).
"""

import csv
import math
from collections import defaultdict
from typing import NamedTuple

DAY, MONTH, YEAR = 24, 30 * 24, 365 * 24


class Recorded(NamedTuple):
    mean_outages: float  # in a site's month
    median_outages: float
    hours: tuple[float, float, float]  # of an outage: the median, and the 90th and 99th percentile
    lost_in_a_year: float  # the share of sites


UPPTIME, SPARQL = Recorded(4.2, 1.5, (0.33, 3.1, 88), 0.16), Recorded(2.8, 1.1, (1.0, 4.0, 278), 0.08)


def drawn_from_the_figures(chance, steps, steps_in_an_hour):
    """A host is of either group. How often it fails is log-normal among hosts, which fits the mean and the median."""
    group, hours = chance.choice((UPPTIME, SPARQL)), steps / steps_in_an_hour
    spread = math.sqrt(2 * math.log(group.mean_outages / group.median_outages))
    rate, down, moment = chance.lognormvariate(math.log(group.median_outages), spread) / MONTH, set(), 0
    while (moment := moment + chance.expovariate(rate)) < hours:
        end = moment + _length(group, chance.random())
        down.update(range(math.ceil(moment * steps_in_an_hour), math.ceil(min(end, hours) * steps_in_an_hour)))
        moment = end
    if chance.random() < group.lost_in_a_year * hours / YEAR:
        down.update(range(chance.randrange(steps), steps))
    return down


def _length(group, share):
    """Between the recorded percentiles, and beyond them, the tail is a straight line on a log-log scale."""
    median, p90, p99 = group.hours
    if share < 0.9:
        return median * (p90 / median) ** (math.log(0.5 / (1 - share)) / math.log(5))
    return p90 * (p99 / p90) ** math.log10(0.1 / (1 - share))


class Replayed:
    """A CSV file with a row for each outage, or one with empty `down_*` for a site that had none.

    It needs the columns site, observed_from, observed_to, down_from and down_to. Times are epoch seconds.
    """

    def __init__(self, path):
        sites = defaultdict(list)
        with open(path, newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                outages = sites[row["site"], int(row["observed_from"]) / 3600, int(row["observed_to"]) / 3600]
                if row["down_from"]:
                    outages.append((int(row["down_from"]) / 3600, int(row["down_to"]) / 3600))
        self._sites = list(sites.items())

    def __call__(self, chance, steps, steps_in_an_hour):
        """A random stretch of a random site's record, which begins while the site is up."""
        hours = steps / steps_in_an_hour
        for _ in range(1000):
            (_, first, last), outages = chance.choice(self._sites)
            start = chance.uniform(first, last - hours)
            spans = [[math.ceil((time - start) * steps_in_an_hour) for time in outage] for outage in outages]
            down = {step for begin, end in spans for step in range(max(begin, 0), min(end, steps))}
            if last - first >= hours and 0 not in down:
                return down
        raise ValueError(f"The record has no site that was up, and was watched for {hours // DAY} days.")
