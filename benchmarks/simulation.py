"""Simulated crawls, hour by hour: the cron line against the real rules with the settings of deploy/recommended.env.

The crawler is the same for every way of retrying. It fetches each pending URL within the hour.
"""

import argparse
import os
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.memory_queue import SKIPPED, VISITED, MemoryQueue
from benchmarks.worlds import DAY, LIMITED_HOSTS, WORLDS
from config.envfile import PREFIX, read_env_file

START, HOUR = 1_798_761_600_000, 3_600_000  # milliseconds; the first is 2027-01-01
NIGHTLY, HOURLY, UNPROBED, PROBED = WAYS = ("nightly cron", "hourly cron", "without probing", "recommended")


def _recommended_settings():
    file = read_env_file(Path(__file__).parents[1] / "deploy/recommended.env", "the simulation")
    assert not file.problems and not file.remarks, file
    return {name.removeprefix(PREFIX).lower(): given.text for name, given in file.variables.items()}


RECOMMENDED = _recommended_settings()


@dataclass
class Tally:
    wasted_by_day: Counter = field(default_factory=Counter)  # retries that failed
    delays: dict = field(default_factory=dict)  # hours from the first failure to success, by URL
    largest_burst: int = 0  # retries of one host in one hour


def fetch_pending(queue, world, hour, tally):
    load, retries = Counter(), Counter()
    for key in queue.pending():
        url = world.urls[key]
        load[url.host] += 1
        works, is_blocked = world.works(url, hour, load[url.host]), world.is_down(url.host, hour)
        if world.keeps_cooldown_table and (is_blocked or world.is_limited(url.host, load[url.host])):
            queue.cool(f"h{url.host}.example", START + (hour + (DAY if is_blocked else 1)) * HOUR)
        if hour > url.found_at:
            retries[url.host] += 1
            if works:
                tally.delays[key] = hour - url.found_at
            else:
                tally.wasted_by_day[hour // DAY] += 1
        queue.mark(key, VISITED if works else SKIPPED)
    tally.largest_burst = max([tally.largest_burst, *retries.values()])


def retry(queue, way, hour):
    if way == HOURLY or (way == NIGHTLY and hour % DAY == 5):
        queue.cron_line()
    elif way != NIGHTLY:
        queue.reset(START + hour * HOUR)
        queue.expire_cooldowns(START + hour * HOUR)


def simulate(world, way, queue=None):
    queue = queue or MemoryQueue(**RECOMMENDED | ({"retry_probe": None} if way == UNPROBED else {}))
    tally, known = Tally(), 0
    for hour in range(world.days * DAY):
        retry(queue, way, hour)
        while known < len(world.urls) and world.urls[known].found_at == hour:
            host = f"h{world.urls[known].host}.example"
            queue.add(known, f"https://{host}/{known}", host)
            known += 1
        fetch_pending(queue, world, hour, tally)
    return tally


class Figures(NamedTuple):
    wasted: int
    recovered: int
    share_of_nightly: float  # of the URLs that the nightly cron line recovered
    mean_delay: float
    # Spreading out a limited host's URLs gains time, which would hide what the waits cost the other hosts.
    mean_delay_elsewhere: float
    late_delay_elsewhere: float  # the 95th percentile
    largest_burst: int

    @classmethod
    def of(cls, runs):
        """`runs` has the world, its tally and the nightly cron line's tally, for each seed. Their URLs are pooled."""
        delays = [(world.urls[key].host, delay) for world, tally, _ in runs for key, delay in tally.delays.items()]
        elsewhere = [delay for host, delay in delays if host not in LIMITED_HOSTS]
        shared = sum(len(tally.delays.keys() & nightly.delays.keys()) for _, tally, nightly in runs)
        return cls(
            wasted=sum(tally.wasted_by_day.total() for _, tally, _ in runs),
            recovered=len(delays),
            share_of_nightly=shared / sum(len(nightly.delays) for *_, nightly in runs),
            mean_delay=statistics.mean(delay for _, delay in delays),
            mean_delay_elsewhere=statistics.mean(elsewhere),
            late_delay_elsewhere=statistics.quantiles(elsewhere, n=20)[-1],
            largest_burst=max(tally.largest_burst for _, tally, _ in runs),
        )


def print_table(name, seeds, tallies):
    worlds = {seed: WORLDS[name](seed) for seed in seeds}

    def figures(way, seeds):
        return Figures.of([(worlds[seed], tallies[name, seed, way], tallies[name, seed, NIGHTLY]) for seed in seeds])

    ways, first = [figures(way, seeds) for way in WAYS], worlds[seeds[0]]
    nightly = ways[0]
    rows = {
        "wasted fetches": lambda way: f"{way.wasted:,}",
        "times fewer than nightly": lambda way: f"{nightly.wasted / way.wasted:.2f}",
        "URLs recovered": lambda way: f"{way.recovered:,}",
        "share of nightly's recoveries": lambda way: f"{way.share_of_nightly:.2%}",
        "mean delay, hours": lambda way: f"{way.mean_delay:.1f}",
        "as a share of nightly's": lambda way: f"{way.mean_delay / nightly.mean_delay:.2f}",
        "mean delay on hosts with no rate limit": lambda way: f"{way.mean_delay_elsewhere:.1f}",
        "95th percentile on those hosts": lambda way: f"{way.late_delay_elsewhere:.0f}",
        "most retries of one host in an hour": lambda way: f"{way.largest_burst:,}",
    }
    print(f"\n## {name}: {len(first.urls):,} simulated URLs over {first.days} days, seeds {seeds}\n")
    print(f"| | {' | '.join(WAYS)} |\n|{' --- |' * (len(WAYS) + 1)}")
    for title, cell in rows.items():
        print(f"| {title} | {' | '.join(map(cell, ways))} |")
    print()
    for seed in seeds:
        cron, ours = figures(NIGHTLY, [seed]), figures(PROBED, [seed])
        print(
            f"Seed {seed}: {cron.wasted / ours.wasted:.1f} times fewer wasted fetches, "
            f"{ours.mean_delay / cron.mean_delay:.2f} of the delay, {ours.share_of_nightly:.2%} of the recoveries."
        )


def plot(tallies, names, seed, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        world = WORLDS[name](seed)
        for way in (NIGHTLY, UNPROBED, PROBED):
            axes.plot([tallies[name, seed, way].wasted_by_day[day] for day in range(world.days)], label=way)
        outage = world.network_outage
        axes.axvspan(outage.start // DAY - 0.5, (outage.stop - 1) // DAY + 0.5, color="0.9", label="own network down")
        axes.set(title=name, xlabel="simulated day", ylim=(0, None))
    figure.axes[0].set(ylabel="retries that failed, per day")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def simulate_case(case):
    name, seed, way = case
    return simulate(WORLDS[name](seed), way)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[1, 2, 3], help="only the focused crawl gets more than the first"
    )
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--plot", type=Path, help="draw the first seed into this file")
    arguments = parser.parse_args()
    # The focused crawl varies most, because much depends on whether one of its few large hosts dies.
    seeds = {name: arguments.seeds if name == "focused" else arguments.seeds[:1] for name in arguments.worlds}
    # The longest cases go first, so that no process is left with one at the end.
    cases = [(name, seed, way) for way in WAYS[::-1] for name in reversed(seeds) for seed in seeds[name]]
    with ProcessPoolExecutor(arguments.processes) as pool:
        tallies = dict(zip(cases, pool.map(simulate_case, cases), strict=True))
    for name in seeds:
        print_table(name, seeds[name], tallies)
    if arguments.plot:
        plot(tallies, arguments.worlds, arguments.seeds[0], arguments.plot)


if __name__ == "__main__":
    main()
