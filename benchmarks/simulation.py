"""Simulated crawls, hour by hour: the cron line against the real jobs with the settings of deploy/recommended.env.

The crawler is the same for every way of retrying. It fetches each pending URL within the hour.
"""

import argparse
import os
import sqlite3
import statistics
import tempfile
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import structlog

from benchmarks.worlds import DAY, LIMITED_HOSTS, WORLDS
from config.envfile import PREFIX, read_env_file
from jobs.catalog import database_jobs
from jobs.run.listener import Listener
from jobs.state.job_states import register
from tests.support.crawl import Crawl
from tests.support.processes import ROOT

START = datetime(2027, 1, 1, tzinfo=UTC)
NIGHTLY, HOURLY, UNPROBED, PROBED = WAYS = ("nightly cron", "hourly cron", "without probing", "recommended")
# A database in memory has no disk to wait for.
FAST_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def _recommended_settings():
    file = read_env_file(ROOT / "deploy/recommended.env", "the simulation")
    assert not file.problems and not file.remarks, file
    return {name.removeprefix(PREFIX).lower(): given.text for name, given in file.variables.items()}


RECOMMENDED = _recommended_settings()


@dataclass
class Tally:
    wasted_by_day: Counter = field(default_factory=Counter)  # retries that failed
    delays: dict = field(default_factory=dict)  # hours from the first failure to success, by URL
    largest_burst: int = 0  # retries of one host in one hour


class NoRest(threading.Event):
    """On SQLite a job rests between batches, so that the crawler can write. Here the two take turns anyway."""

    def wait(self, timeout=None):
        return False


def fetch_pending(db, world, hour, tally):
    load, retries, marks = Counter(), Counter(), []
    for (key,) in db.execute("SELECT id FROM urls WHERE visited = 0").fetchall():
        url = world.urls[key]
        load[url.host] += 1
        works, is_blocked = world.works(url, hour, load[url.host]), world.is_down(url.host, hour)
        if world.keeps_cooldown_table and (is_blocked or world.is_limited(url.host, load[url.host])):
            end = START + timedelta(hours=hour + (DAY if is_blocked else 1))
            entry = (url.host, f"h{url.host}.example", end.timestamp())
            db.execute("REPLACE INTO domain_cooldowns VALUES (?, ?, ?)", entry)
        if hour > url.found_at:
            retries[url.host] += 1
            if works:
                tally.delays[key] = hour - url.found_at
            else:
                tally.wasted_by_day[hour // DAY] += 1
        marks.append((1 if works else -1, key))
    db.executemany("UPDATE urls SET visited = ? WHERE id = ?", marks)
    tally.largest_burst = max([tally.largest_burst, *retries.values()])


@contextmanager
def cron_line(db, hours):
    def retry(now):
        if now.hour in hours:
            with db:
                db.execute("UPDATE urls SET visited = 0 WHERE visited = -1")

    yield retry


@contextmanager
def real_jobs(crawl, settings):
    clock = [START]
    with crawl.queue(**settings) as queue:
        runner, jobs = queue.runner(Listener(), NoRest(), lambda: clock[0]), database_jobs(queue.jobs)
        since = {job: register(queue.state, job.name, job.schedule, START) for job in jobs}

        def retry(now):
            clock[0] = now
            for job in jobs:
                assert not runner.run_due(job, since[job])

        yield retry


def simulate(world, way):
    tally, known = Tally(), 0
    settings = RECOMMENDED | ({"retry_probe": None} if way == UNPROBED else {})
    with tempfile.TemporaryDirectory(dir=FAST_FOLDER) as folder, Crawl(None, folder) as crawl:
        crawl.create([]).sql("PRAGMA journal_mode = WAL")
        crawl.sql("CREATE INDEX by_status ON urls (visited)")
        if world.keeps_cooldown_table:
            crawl.with_cooldowns().settings["cooldown_requeue"] = "true"
        with closing(sqlite3.connect(f"{folder}/crawl.db")) as db:
            cron_hours = {NIGHTLY: [5], HOURLY: range(DAY)}.get(way)
            with cron_line(db, cron_hours) if cron_hours else real_jobs(crawl, settings) as retry:
                for hour in range(world.days * DAY):
                    retry(START + timedelta(hours=hour))
                    with db:
                        while known < len(world.urls) and world.urls[known].found_at == hour:
                            url = f"https://h{world.urls[known].host}.example/{known}"
                            db.execute("INSERT INTO urls VALUES (?, ?, 0, 0)", (known, url))
                            known += 1
                        fetch_pending(db, world, hour, tally)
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
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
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
