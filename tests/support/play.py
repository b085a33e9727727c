"""The real reset hour by hour, with a crawler that the test plays."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from jobs.admin.single_urls import explain
from jobs.queue.forecast import Forecast
from jobs.queue.ledger.hosts import count_down
from jobs.run.listener import Listener
from tests.support.crawl import NoRest

START = datetime(2027, 1, 1, tzinfo=UTC)
DAY = 24


def pages(host, count):
    return [(f"https://{host}/{page}", -1) for page in range(count)]


def at(hour):
    return START + timedelta(hours=hour)


class Play:
    def __init__(self, crawl, queue):
        self.crawl, self.queue, self.result = crawl, queue, None

    def reset(self, hour, job="reset"):
        self.result = self.queue.runner(Listener(), NoRest(), lambda: at(hour)).run_now(self.queue.job(job))
        assert self.result.error is None
        return self.result.counts.rows_affected

    def fetch(self, works):
        """`works` is an SQL condition."""
        self.crawl.sql(f"UPDATE urls SET visited = CASE WHEN {works} THEN 1 ELSE -1 END WHERE visited = 0")

    def hours(self, hours, works):
        """A reset and the crawler's turn for each hour. Returns how many URLs each reset released, if any."""
        counts = {}
        for hour in hours:
            if count := self.reset(hour):
                counts[hour] = count
                self.fetch(works)
        return counts

    def forecast(self, now, *hosts):
        return Forecast(self.queue.with_rules, now, hosts)

    def explain(self, now, url):
        return explain(self.queue.with_rules, url, now)[0]

    @property
    def hosts_down(self):
        with self.queue.database.connect() as conn:
            return count_down(self.queue.state, conn)


UP, DOWN = "1 = 1", "1 = 0"


@contextmanager
def playing(crawl, rows, **variables):
    crawl.create(rows).settings.update(variables)
    with crawl.queue() as queue:
        yield Play(crawl, queue)
