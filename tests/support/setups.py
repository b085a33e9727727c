"""Whole set-ups of the reset that are drawn at random, each with a simulated crawler on a real database."""

import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from jobs.admin import listing
from jobs.queue.forecast import Forecast
from jobs.queue.ledger.hosts import pause_hosts
from jobs.queue.tables.hosts import Host
from jobs.run.listener import Listener
from jobs.state.schema import TABLES
from tests.support.crawl import NoRest

KINDS = ("mysql", "mariadb", "postgres", "sqlite")
START = datetime(2026, 3, 2, 0, 1, tzinfo=UTC)
SKIPPED, PENDING, FINISHED = -1, 0, 1
HOSTS = ("big.example", "dead.example", "shop.example", "www.shop.example", "banned.example", "small.example")
KEYS = {  # the key's columns, and their values for the nth row that is inserted
    "integer": ("id BIGINT PRIMARY KEY", lambda n: {"id": n}),
    "gaps": ("id BIGINT PRIMARY KEY", lambda n: {"id": n * 1000 + n * n}),
    "text": ("id VARCHAR(20) PRIMARY KEY", lambda n: {"id": f"k{n * 7919 % 10007}"}),
    "composite": ("part INT NOT NULL, id INT NOT NULL, PRIMARY KEY (part, id)", lambda n: {"part": n % 3, "id": n}),
    "unique": ("id BIGINT NOT NULL UNIQUE", lambda n: {"id": n}),
    "none": ("id BIGINT", lambda n: {"id": n}),
}
TIMEOUTS_CAP, SHOP_CAP = 2, 5
RULES = f"""
[[rule]]
host = "banned.example"
release = false

[[rule]]
error = "timeout"
max_per_host = {TIMEOUTS_CAP}

[[rule]]
host = "shop.example"
max_per_host = {SHOP_CAP}
backoff = "5h"
"""


@dataclass(frozen=True, kw_only=True)
class Setup:
    seed: int
    kind: str
    rows: int
    batch: int  # the most rows in one
    key: str
    index: str | None
    crawler: str  # it marks the rows that it has fetched, deletes the finished ones, or replaces the failed ones
    variables: dict
    has_rules_file: bool
    has_cooldowns: bool
    pauses_hosts: bool
    runs_for_one_host: bool
    locks_rows: bool
    refuses_rows: bool

    @property
    def probes(self):
        return self.variables.get("retry") == "auto"


def draw(seed):
    chance = random.Random(seed)

    def sometimes(share, **variables):
        return variables if chance.random() < share else {}

    has_rules, has_cooldowns, kind = chance.random() < 0.65, chance.random() < 0.35, KINDS[seed % len(KINDS)]
    variables = sometimes(0.3, urls_where="n % 9 <> 0 OR n < 5") | sometimes(0.5, urls_set="tries = tries + 1")
    variables |= sometimes(0.3, urls_host_column="host") | sometimes(0.25, throttle_idle="1%")
    if has_rules:
        variables |= sometimes(0.45, retry="auto") | sometimes(0.35, retry_backoff="3h,1d")
        variables |= sometimes(0.5, retry_max_per_host=chance.choice([1, 7, 30]))
        variables |= sometimes(0.3, retry_max_attempts=chance.choice([1, 2]))
    if has_cooldowns:
        variables |= sometimes(0.6, cooldown_requeue="true") | sometimes(0.3, cooldown_subdomains="true")
    pauses_hosts, runs_for_one_host = chance.random() < 0.45, chance.random() < 0.3
    needs_a_key = has_rules or has_cooldowns or pauses_hosts or runs_for_one_host
    key = chance.choice([key for key in KEYS if key != "none" or not needs_a_key])
    return Setup(
        seed=seed,
        kind=kind,
        rows=chance.choice([12, 60, 120]),
        batch=chance.choice([5, 11, 20]),
        key=key,
        index=chance.choice([None, "visited", "visited, id", "host"]),
        crawler=chance.choice(["marks", "deletes", "replaces"]),
        variables=variables,
        has_rules_file=has_rules and chance.random() < 0.35,
        has_cooldowns=has_cooldowns,
        pauses_hosts=pauses_hosts,
        runs_for_one_host=runs_for_one_host,
        locks_rows=chance.random() < 0.3 and kind != "sqlite" and key != "none",  # SQLite has no row locks.
        refuses_rows=chance.random() < 0.2 and key != "none",
    )


class Killed(BaseException):
    """It ends a run as `kill -9` does: nothing more is stored, and the lease is not given back."""


class AfterBatches(Listener):
    def __init__(self, count, action):
        self._left, self._action = count, action

    def advanced(self, job, rows):
        self._left -= 1
        if self._left == 0:
            self._action()


class World:
    """A set-up's tables and crawler, and what the test itself knows of them. A URL is known by its number, `n`."""

    def __init__(self, crawl, setup, folder):
        self.crawl, self.setup, self.chance, self.now = crawl, setup, random.Random(setup.seed), START
        self.paused, self.cooling, self.failures = {}, {}, Counter()  # the ends by host, and the counts by URL
        self.refused, self._inserted, self._urls = set(), 0, 0
        self._create_tables()
        crawl.settings |= {"reset_schedule": "@hourly", **setup.variables}
        if setup.has_cooldowns:
            crawl.with_cooldowns().settings["cooldown_schedule"] = "@hourly"
        if setup.has_rules_file:
            (folder / "rules.toml").write_text(RULES)
            crawl.settings |= {"retry_rules": folder / "rules.toml", "urls_error_column": "error"}

    def __enter__(self):
        self._stack = ExitStack()
        self.crawl.engine = sa.create_engine(self.crawl.engine.url)  # with a pool, for speed
        self._stack.callback(self.crawl.engine.dispose)
        self.queue = self._stack.enter_context(self.crawl.queue())
        self.queue.install_at(START, *(job.name for job in self.queue.jobs))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _create_tables(self):
        setup = self.setup
        others = "n INT, url VARCHAR(99), host VARCHAR(99), error VARCHAR(20), visited INT, tries INT, is_bad INT"
        refusal = ", CHECK (visited <> 0 OR is_bad = 0)" if setup.refuses_rows else ""
        self.crawl.sql(f"CREATE TABLE urls ({others}, {KEYS[setup.key][0]}{refusal})")
        if setup.index:
            self.crawl.sql(f"CREATE INDEX its_index ON urls ({setup.index})")
        self._add_urls(setup.rows, [SKIPPED] * 5 + [PENDING, FINISHED])

    def _add_urls(self, count, statuses):
        rows = []
        for n in range(self._urls + 1, self._urls + count + 1):
            [host], status = self.chance.choices(HOSTS, [8, 4, 4, 2, 1, 1]), self.chance.choice(statuses)
            is_bad = self.setup.refuses_rows and status == SKIPPED and self.chance.random() < 0.04
            self.refused |= {n} if is_bad else set()
            has_a_host = self.chance.random() > 0.03
            url, error = f"https://{host}/{n}" if has_a_host else f"page {n}", self.chance.choice(["timeout", "429"])
            row = {"n": n, "url": url, "host": host if has_a_host else None, "error": error, "visited": status}
            rows.append(row | {"tries": 0, "is_bad": int(is_bad)})
        self._urls += count
        self._insert(rows)

    def _insert(self, rows):
        keyed = [row | KEYS[self.setup.key][1](self._inserted + number) for number, row in enumerate(rows, 1)]
        self._inserted += len(rows)
        if keyed:
            self.crawl.insert("urls", list(keyed[0]), [list(row.values()) for row in keyed])

    def rows(self, where="1 = 1"):
        with self.crawl.engine.connect() as conn:
            return _rows(conn, where)

    def skipped(self):
        """The skipped rows that RECRAWL_URLS_WHERE lets the reset see."""
        return self.rows(f"visited = -1 AND ({self.setup.variables.get('urls_where', '1 = 1')})")

    def after_the_cron_line(self):
        variables = self.setup.variables
        assignments = ", ".join(["visited = 0", *filter(None, [variables.get("urls_set")])])
        where = f"visited = -1 AND ({variables.get('urls_where', '1 = 1')}) AND is_bad = 0"
        with self.crawl.engine.connect() as conn:  # It is rolled back.
            conn.execute(sa.text(f"UPDATE urls SET {assignments} WHERE {where}"))
            return _rows(conn, "1 = 1")

    def fetch(self, *, fails_all=False):
        """The crawler's turn. It leaves some URLs pending, and finds new ones."""
        failed, finished = [], []
        for row in self.rows("visited = 0").values():
            fails = fails_all or row.host == "dead.example" or self.chance.random() < 0.4
            if fails_all or self.chance.random() < 0.85:
                (failed if fails else finished).append(row)
        self.failures.update(row.n for row in failed)
        self._write(finished, "DELETE FROM urls" if self.setup.crawler == "deletes" else "UPDATE urls SET visited = 1")
        if self.setup.crawler == "replaces":
            self._write(failed, "DELETE FROM urls")
            self._insert([row._asdict() | {"visited": SKIPPED} for row in failed])
        else:
            self._write(failed, "UPDATE urls SET visited = -1")
        if not fails_all:
            self._add_urls(self.setup.rows // 4, [SKIPPED, SKIPPED, PENDING, FINISHED])

    def _write(self, rows, statement):
        if rows:
            self.crawl.sql(f"{statement} WHERE n IN ({', '.join(str(row.n) for row in rows)})")

    def pause(self, host):
        self.paused[host] = self.now + timedelta(hours=self.chance.choice([2, 30]))
        pause_hosts(self.queue.state, [Host(host)], self.paused[host])

    def cool(self, host):
        end = self.now + timedelta(minutes=self.chance.choice([20, 100, 900]))
        self.cooling[host] = max(end, self.cooling.get(host, end))
        self.crawl.cool((host, end))

    def is_among(self, host, ends):
        names = [host, host.removeprefix("www.")] if host and "cooldown_subdomains" in self.setup.variables else [host]
        return any(ends.get(name, START) > self.now for name in names)

    def cap_of(self, row):
        """The group of URLs with which this one shares a cap, and that cap."""
        if self.setup.has_rules_file and row.error == "timeout":
            return (row.host, "timeout"), TIMEOUTS_CAP
        if self.setup.has_rules_file and row.host == "shop.example":
            return (row.host, None), SHOP_CAP
        return (row.host, None), self.setup.variables.get("retry_max_per_host")

    def runner(self, listener=None, stop=None):
        return self.queue.runner(listener or Listener(), stop or NoRest(), lambda: self.now)

    def listed(self):
        """What `recrawl urls` says of each skipped URL."""
        rows = listing.skipped_urls(Forecast(self.queue.with_rules, self.now))
        return {int(row.url.replace(" ", "/").rpartition("/")[2]): row for row in rows}

    def try_once(self, job, listener=None, stop=None):
        """What a daemon that starts now does with the job, once any wait between tries is over."""
        self.crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
        runner = self.runner(listener, stop)
        runner.run_queue.set_jobs([self.queue.job(job)])  # so that it waits for no other
        try:
            return runner.run_due(self.queue.job(job))
        except Killed:
            return None

    @contextmanager
    def locking(self, numbers):
        with self.crawl.engine.connect().execution_options(isolation_level="READ COMMITTED") as conn:
            for row in (row for row in self.rows().values() if row.n in numbers):
                part = f"AND part = {row.part}" if self.setup.key == "composite" else ""
                conn.execute(sa.text(f"SELECT 1 FROM urls WHERE id = :id {part} FOR UPDATE"), {"id": row.id})
            yield

    @contextmanager
    def undone_afterwards(self):
        """Every table gets back the rows that it has now."""
        names = ["urls", *TABLES.tables, *(["domain_cooldowns"] if self.setup.has_cooldowns else [])]
        with self.crawl.engine.connect() as conn:
            saved = {name: conn.exec_driver_sql(f"SELECT * FROM {name}").mappings().all() for name in names}
        yield
        with self.crawl.engine.begin() as conn:
            for name, rows in saved.items():
                conn.exec_driver_sql(f"DELETE FROM {name}")
                if rows:
                    conn.execute(sa.table(name, *map(sa.column, rows[0])).insert(), list(map(dict, rows)))


def _rows(conn, where):
    return {row.n: row for row in conn.execute(sa.text(f"SELECT * FROM urls WHERE {where} ORDER BY n"))}
