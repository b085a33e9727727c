"""Draws the README's picture of a report, or times a report after a simulated year."""

import argparse
import random
import shutil
import tempfile
import time
from collections import Counter
from datetime import UTC
from functools import partial
from pathlib import Path

from benchmarks import simulation, worlds
from config.times import from_ms, to_ms, utc_now
from jobs.queue.ledger.days import Day, HostDay, Outage, add_to_day
from jobs.queue.policy.records import DAY
from jobs.report.making import days_of, make_report
from scheduler.cli.report import write_page
from scheduler.observe import logs
from tests.support.browser import opened
from tests.support.crawl import Crawl
from tests.support.processes import EXECUTABLE, ROOT
from tests.support.real_queue import RealQueue


def draw(crawl, page):
    world = worlds.draw(3, worlds.SKIPS_A_COOLING_HOST, days=28, size=6000)
    with crawl.create([]).queue(**simulation.AUTO) as queue:
        simulation.simulate(world, RealQueue(crawl, queue))
        now = from_ms(simulation.START + world.steps * simulation.STEP - 1)
        write_page(make_report(queue.with_rules, days_of(from_ms(simulation.START), now), now), page)
    with opened(shutil.which("chromium"), page) as (shown, _):
        charts = shown.locator(".charts").bounding_box()
        down_to_the_charts = {"x": 0, "y": 0, "width": 960, "height": charts["y"] + charts["height"]}
        shown.screenshot(path=ROOT / "docs/report.png", full_page=True, clip=down_to_the_charts)


def time_a_year(crawl, hosts=100_000):
    """Every host has outcomes on every day, and a skipped URL at the end."""
    names, chance, now = [f"www.host-{number}.example" for number in range(hosts)], random.Random(1), to_ms(utc_now())
    outcomes = [HostDay(chance.randrange(50), chance.randrange(5)) for _ in names]
    with crawl.create([(f"https://{name}/", -1) for name in names]).queue() as queue:
        for moment in range(now - 364 * DAY, now + 1, DAY):
            outcomes = outcomes[997:] + outcomes[:997]
            day = Day(
                finished_after=Counter({hours * 3600: 1000 for hours in range(1, 100)}),
                hosts=dict(zip(names, outcomes, strict=True)),
                outages=tuple(Outage(name, moment, 0) for name in chance.sample(names, 1000)),
            )
            queue.database.write(partial(add_to_day, queue.state, now=moment, news=day))
    print(f"The totals take {crawl.value('SELECT SUM(LENGTH(totals)) FROM recrawl_days') / 1e6:.1f} MB.")
    for since in ("7d", "365d"):
        began = time.monotonic()
        crawl.cli("report", "--since", since, launcher=[EXECUTABLE], **simulation.AUTO)
        print(f"`recrawl report --since {since}` took {time.monotonic() - began:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["picture", "year"])
    parser.add_argument("--html", type=Path, help="keep the picture's page here")
    arguments = parser.parse_args()
    logs.configure("warning", "text", UTC)
    with tempfile.TemporaryDirectory() as folder, Crawl(None, Path(folder)) as crawl:
        if arguments.what == "year":
            time_a_year(crawl)
        else:
            draw(crawl, (arguments.html or Path(folder, "report.html")).resolve())


if __name__ == "__main__":
    main()
