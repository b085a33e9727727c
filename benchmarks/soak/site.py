"""What the faults strike: a server, a simulated crawler, and three daemons that each have a proxy."""

import re
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from benchmarks.soak.audit import COUNTERS, CRONTAB, PERIOD, RETRY_RULES, SQL_JOB, TABLE_OF, URLS, create_tables
from tests.support.crawl import Crawl
from tests.support.processes import Process
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS

LEASE = 2  # seconds, as are the next three
TIMEOUT = 4
LONGEST_RECOVERY = 60
LONGEST_SILENT_STALL = 30
CONNECTIONS = 90  # the account's limit, which three replicas never reach by themselves
NOT_JUST_PLANNED = rb"(?<!EXPLAIN )(?<!JSON\) )(?<!FROM ')"
_COMPLAINT = re.compile(r"^\S+ (warning|error) ", re.MULTILINE)


class Failed(Exception):
    """The daemons did not survive a fault."""


@dataclass(eq=False)
class Replica:
    proxy: Proxy
    daemon: Process | None = None

    def answers(self, path):
        with suppress(OSError):
            return self.daemon.code is None and "metrics=" in self.daemon.err and self.daemon.get(path)[0] == 200
        return False


class Crawler:
    """Fails what was released at once, so that a second release would show, and finishes other pages."""

    def __init__(self, crawl):
        self._crawl, self._stack, self._writes = crawl, ExitStack(), 0
        self.finished = set()

    def start(self):
        self._stack.enter_context(self._crawl.writing(self._write, pause=0.05, through_faults=True))

    def stop(self):
        self._stack.close()

    def _write(self, conn):
        keys = conn.exec_driver_sql(f"SELECT id FROM urls WHERE visited = 0 AND id <= {URLS} LIMIT 500").scalars().all()
        if keys:
            conn.exec_driver_sql(f"UPDATE urls SET visited = -1 WHERE id IN ({','.join(map(str, keys))})")
        self._writes += 1
        page = URLS + 1 + self._writes % URLS
        conn.exec_driver_sql(f"UPDATE urls SET visited = 1 WHERE id = {page}")
        conn.exec_driver_sql(f"UPDATE counters SET touches = touches + 1 WHERE id = {self._writes * 37 % COUNTERS}")
        conn.commit()
        self.finished.add(page)


class Site:
    def __init__(self, kind_of_server, chance, *, has_rules):
        self._kind, self.chance, self._has_rules = kind_of_server, chance, has_rules
        self.longest_recovery = LONGEST_RECOVERY
        self.calm_spans, self._calm_since = [], None  # the times between a recovery and the next fault

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recrawl-soak-")))
            (self.folder / "jobs.sql").write_text(SQL_JOB)
            (self.folder / "crontab").write_text(f"HOME={self.folder}\n{CRONTAB}")
            self.server = SERVERS[self._kind]().__enter__()
            stack.callback(lambda: self.server.__exit__())  # after a failover, this is another one
            self.crawl = stack.enter_context(Crawl(self.server, None))
            create_tables(self.crawl)
            tables = "ALL TABLES IN SCHEMA public" if self._kind == "postgres" else "*"
            self.url = self.crawl.account(f"SELECT, INSERT, UPDATE, DELETE ON {tables}")
            self.limit_connections(CONNECTIONS)
            self.replicas = [Replica(stack.enter_context(Proxy(self.server.port))) for _ in range(3)]
            self.replace(*self.replicas)
            self.crawler = Crawler(self.crawl)
            self.crawler.start()
            stack.callback(self.crawler.stop)
            self.await_recovery()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def replace(self, *replicas):
        """Starts a new daemon in each one's place, as a service manager would."""
        for replica in replicas:
            if replica.daemon:
                replica.daemon.kill()
            replica.daemon = self.crawl.start(
                "serve",
                stderr="pipe",
                database_url=replica.proxy.route(self.url),
                database_timeout=f"{TIMEOUT}s",
                lease_duration=f"{LEASE}s",
                reset_schedule=f"@every {PERIOD}s",
                sql_jobs=self.folder / "jobs.sql",
                crontab=self.folder / "crontab",
                history_limit=10**6,
                **(RETRY_RULES if self._has_rules else {}),
            )

    def move_to(self, server):
        """New connections go to `server`, and so do the crawler and the audit."""
        self.server = self.crawl.server = server
        self.crawl.engine = server.engine(self.crawl.name)
        for replica in self.replicas:
            replica.proxy.switch_to(server.port)

    def limit_connections(self, count):
        self.server.limit_connections(sa.make_url(self.url).username, count)

    def in_mid_run(self, action=lambda replica: None):
        """Waits for the first or second batch of either job, and returns the replicas that `action` hit there.

        `action` is a function of the replica, or one of the proxy's own.
        """
        table, skip = self.chance.choice(list(TABLE_OF.values())), self.chance.randrange(2)
        for replica in self.replicas:
            bound = (lambda replica=replica: action(replica)) if callable(action) else action
            replica.proxy.trap(bound, at=NOT_JUST_PLANNED + rb"UPDATE [`\"]?" + table.encode(), skip=skip)
        try:
            self.watch(lambda: any(replica.proxy.sprung.is_set() for replica in self.replicas), "a batch", every=0.01)
        finally:
            for replica in self.replicas:
                replica.proxy.disarm()
            hit = [replica for replica in self.replicas if replica.proxy.sprung.is_set()]
            self.end_calm(min((replica.proxy.sprung_at for replica in hit), default=None))
        return hit

    def end_calm(self, at=None):
        if self._calm_since:
            self.calm_spans.append((self._calm_since, at or time.time()))
        self._calm_since = None

    def await_recovery(self):
        """Each job's latest run, or a later one, succeeds, and every replica is healthy and ready."""
        self._await_success({job: self._latest_run(job) for job in TABLE_OF})
        self.watch(
            lambda: all(replica.answers(path) for replica in self.replicas for path in ("/healthz", "/readyz")),
            "every replica to be healthy and ready",
        )
        self._calm_since = time.time()

    def await_new_runs(self, count=1):
        """Each job has `count` successful runs that began after now."""
        self._await_success({job: self._latest_run(job) + 1 for job in TABLE_OF}, count)

    def await_new_run(self, job):
        """Returns the replica that did it."""
        self._await_success({job: self._latest_run(job) + 1})
        latest = f"SELECT instance FROM recrawl_runs WHERE job = '{job}' AND status = 'success' ORDER BY id DESC"
        instance = self.crawl.value(latest)
        return next(replica for replica in self.replicas if f"instance={instance}" in replica.daemon.err)

    def await_complaint(self, since):
        """For a fault that no daemon can work through. `since` is what `complaints` gave before it."""
        self.watch(lambda: self.complaints() > since or not self._all_healthy(), "a daemon to say that it is stuck")

    def complaints(self):
        return sum(len(_COMPLAINT.findall(replica.daemon.err)) for replica in self.replicas)

    def watch(self, condition, what, every=0.2):
        """Waits for `condition`. Fails too if a job stands still while /healthz says 200 and nothing is logged."""
        began = looked = time.monotonic()
        signs, quiet_since = {}, dict.fromkeys(TABLE_OF, began)
        while not condition():
            time.sleep(every)
            now = time.monotonic()
            if now - began > self.longest_recovery:
                raise Failed(f"It waited {self.longest_recovery} s for {what}.")
            if now - looked < 2:
                continue
            looked, complaints, is_healthy = now, self.complaints(), self._all_healthy()
            for job in TABLE_OF:
                sign = (complaints, self._ask(f"SELECT SUM(rows_affected) FROM recrawl_runs WHERE job = '{job}'"))
                if sign != signs.setdefault(job, sign) or not is_healthy:
                    signs[job], quiet_since[job] = sign, now
                elif now - quiet_since[job] > LONGEST_SILENT_STALL:
                    raise Failed(f"The job {job} stood still while /healthz said 200 and nothing was logged.")

    def evidence(self):
        columns = "id, job, slot, status, tries, rows_affected, instance, error_code"
        runs = self.crawl.sql(f"SELECT {columns} FROM recrawl_runs ORDER BY id DESC LIMIT 8")
        logs = (f"\nexit status {replica.daemon.code}:\n{replica.daemon.err[-3000:]}" for replica in self.replicas)
        return "\n".join([columns, *map(str, runs), *logs])

    def _all_healthy(self):
        return all(replica.answers("/healthz") for replica in self.replicas)

    def _await_success(self, first_ids, count=1):
        wanted = " OR ".join(f"(job = '{job}' AND id >= {first})" for job, first in first_ids.items())
        jobs = f"SELECT job FROM recrawl_runs WHERE status = 'success' AND ({wanted}) GROUP BY job"
        query = f"SELECT COUNT(*) FROM ({jobs} HAVING COUNT(*) >= {count}) AS done"
        self.watch(lambda: self._ask(query) == len(first_ids), f"a successful run of {' and of '.join(first_ids)}")

    def _latest_run(self, job):
        return self.crawl.value(f"SELECT MAX(id) FROM recrawl_runs WHERE job = '{job}'") or 0

    def _ask(self, query):
        with suppress(sa.exc.DBAPIError):
            return self.crawl.value(query)
