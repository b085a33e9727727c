"""The report's totals and advice, and a host's story."""

import shlex
from collections import Counter
from datetime import timedelta
from functools import partial
from math import ceil

import pytest

from benchmarks import simulation, worlds
from benchmarks.simulation import AUTO
from config.times import format_duration
from jobs.admin.host_story import host_story
from jobs.queue.backlog import kind_of
from jobs.queue.ledger.days import HOSTS_A_DAY, Day, HostDay, Outage, add_to_day, read_days
from jobs.report import summary
from jobs.report.making import days_of, make_report
from jobs.state.job_days import DAYS_KEPT
from tests.conftest import every_database, only
from tests.support.play import DAY, DOWN, UP, at, pages, playing
from tests.support.real_queue import RealQueue


def report_at(queue, hour, days):
    return make_report(queue.with_rules, days_of(at(hour) - timedelta(days=days), at(hour)), at(hour))


class CountingQueue(RealQueue):
    """Counts, apart from the product, what each reset could see."""

    def __init__(self, crawl, assembly):
        super().__init__(crawl, assembly)
        self.counts, self.delays, self._first_release, self._open = Counter(), [], {}, set()

    def reset(self, now):
        for key in [key for key in self._open if self.status[key] != 0]:
            self._open.remove(key)
            self.counts["failed_again"] += self.status[key] == -1
            self.delays += [(now - self._first_release[key]) / 1000] * (self.status[key] == 1)
        skipped = [key for key, status in self.status.items() if status == -1]
        self.counts[now // 86_400_000] = max(self.counts[now // 86_400_000], len(skipped))
        super().reset(now)
        for key in (key for key in skipped if self.status[key] == 0):
            self._open.add(key)
            self._first_release.setdefault(key, now)
            self.counts["released"] += 1


@only("sqlite")
@pytest.mark.slow
@pytest.mark.parametrize(("seed", "traits"), [(2, worlds.SKIPS_A_COOLING_HOST._replace(hosts=10)), (1022, None)])
def test_each_sentence_is_true_of_a_simulated_crawl_though_history_keeps_one_run(crawl, seed, traits):
    """In the second world, pages come later than under cron."""
    world = worlds.draw(seed, traits, days=3, size=600)
    with crawl.create([]).queue(**AUTO, history_limit=1) as assembly:
        simulation.simulate(world, queue := CountingQueue(crawl, assembly))
        found = report_at(assembly, 3 * DAY - 1, days=3)
    released, failed, delays = queue.counts.pop("released"), queue.counts.pop("failed_again"), sorted(queue.delays)
    peaks = [count for _, count in sorted(queue.counts.items())]
    skipped = Counter(url.split("/")[2] for (url,) in crawl.sql("SELECT url FROM urls WHERE visited = -1"))
    host = min(skipped, key=lambda name: (-skipped[name], name))
    half, most = (format_duration(timedelta(seconds=delays[ceil(len(delays) * share) - 1])) for share in (0.5, 0.9))
    assert list(summary.sentences(found)) == [
        f"recrawl made {released:,} releases.",
        f"Of the {len(delays) + failed:,} whose outcome it saw, {len(delays):,} finished and {failed:,} failed again.",
        f"Half of the finished ones took up to {half} from their first release, and 9 in 10 up to {most}.",
        f"The backlog is {skipped.total():,} skipped URLs now. "
        f"Its daily peak {'grew' if peaks[-1] > peaks[0] else 'fell'} from {peaks[0]:,} to {peaks[-1]:,}.",
        f"{host} has the most skipped URLs: {skipped[host]:,}.",
    ]
    assert {each.host for each in found.hosts} <= set(skipped)
    assert crawl.value("SELECT COUNT(*) FROM recrawl_runs") == 1


@every_database
def test_an_outage_is_told_from_its_first_release_to_its_end_beside_the_period_before(crawl):
    with playing(crawl, pages("a.example", 1), **AUTO, history_limit=2) as play:
        assert list(play.hours([0, 1, 8, 9], DOWN)) == [0, 8]
        story = host_story(play.forecast(at(10)), "a.example")
        assert (story.row.state, story.row.silent_since, story.row.skipped, story.held["backoff"]) == (
            "down",
            at(0),
            1,
            1,
        )
        assert [(day.finished, day.failed_again) for day in story.days] == [(0, 2)]
        assert list(play.hours([40, 41], UP)) == [40]
        found, outages = report_at(play.queue, 42, days=1), host_story(play.forecast(at(42)), "a.example").outages
    assert (found.period.released, found.period.finished, found.period.median_seconds) == (1, 1, 41 * 3600)
    assert (found.previous.released, found.previous.failed_again, found.previous.outages_began) == (2, 2, 1)
    assert found.hosts == found.outages == []  # It has nothing waiting.
    assert [(each.began_at, each.ended_at) for each in outages] == [(at(0), at(41))]
    assert [(job.job, job.runs, job.failures, job.rows) for job in found.jobs] == [("reset", 2, 0, 1)]
    assert list(summary.sentences(found))[:2] == [
        "recrawl made 1 release (the period before: 2).",
        "Of the 1 whose outcome it saw, 1 finished and 0 failed again (the period before: 0 and 2).",
    ]


@only("sqlite")
def test_a_dead_host_gets_a_command_to_paste_and_that_ends_the_advice(crawl):
    with playing(
        crawl, pages("dead.example", 30) + pages("o'dd.example", 10) + pages("*", 10) + pages("few.example", 3), **AUTO
    ) as play:
        play.hours([0, 1], DOWN)
        assert report_at(play.queue, 13 * DAY, days=30).advice == []
        [advice] = report_at(play.queue, 15 * DAY, days=30).advice
        assert advice.paste.count("silent for 15 days") == 2
        for line in advice.paste.splitlines():
            crawl.cli(*shlex.split(line, comments=True)[1:])
        assert report_at(play.queue, 15 * DAY, days=30).advice == []


@only("sqlite")
@pytest.mark.parametrize(("works", "pastes"), [(UP, ["max_per_host = 8"]), ("id % 2 = 0", [])])
def test_a_limit_is_called_too_low_only_if_the_host_takes_all_it_gets(crawl, works, pastes):
    with playing(crawl, pages("a.example", 100), retry_max_per_host=2) as play:
        play.hours(range(8), works)
        assert [each.paste.splitlines()[-1] for each in report_at(play.queue, 9, days=1).advice] == pastes


@only("sqlite")
@pytest.mark.parametrize(("fetched", "words"), [(0, "seems to have stopped"), (20, "cannot keep up")])
def test_a_crawler_that_leaves_releases_pending_is_named(crawl, fetched, words):
    with playing(crawl, pages("a.example", 200), retry_track="true") as play:
        play.reset(0)
        crawl.sql(f"UPDATE urls SET visited = 1 WHERE id <= {fetched}")
        assert report_at(play.queue, 30, days=2).advice == []  # No reset has looked yet.
        play.reset(30)
        [advice] = report_at(play.queue, 30, days=2).advice
    assert words in advice.message and f"{200 - fetched} released URLs" in advice.message


@only("sqlite")
def test_the_totals_stay_bounded_and_keep_the_busiest_hosts(crawl):
    hosts = {f"h{number}.example": HostDay(number, 1) for number in range(2 * HOSTS_A_DAY)}
    busy = Day(failed_again=len(hosts), hosts=hosts, outages=tuple(Outage(name, 1, 0) for name in hosts))
    with crawl.create([]).queue() as queue, queue.database.connect() as conn:
        add = partial(add_to_day, queue.state, conn)
        for day in range(DAYS_KEPT + 5):
            add(day * 86_400_000, busy if day == 9 else Day(failed_again=1))
        days = read_days(queue.state, conn, range(1000))
    assert sorted(days) == list(range(5, DAYS_KEPT + 5)) and days[9].failed_again == len(hosts)
    assert set(days[9].hosts) == set(list(hosts)[HOSTS_A_DAY:]) and len(days[9].outages) == 100


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("getaddrinfo ENOTFOUND www.a.example", "getaddrinfo ENOTFOUND ..."),
        ("connect ETIMEDOUT 192.0.2.1:443", "connect ETIMEDOUT ..."),
        ("HTTP 503 for https://a.example/x?y=1\n  at fetch", "HTTP 503 for ..."),
        ("timeout of 30000ms exceeded", "timeout of ...ms exceeded"),
    ],
)
def test_errors_that_differ_only_in_particulars_are_of_one_kind(error, kind):
    assert kind_of(error) == kind
