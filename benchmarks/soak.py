"""Three replicas and a writing crawler, under seeded random faults. Exits 1 if any promise was broken."""

import argparse
import logging
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise

import sqlalchemy as sa

from tests.support.crawl import COUNT_RELEASES, Crawl
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS, wait_for

ROWS = 4000
PERIOD = 4  # seconds between scheduled times
LEASE = 2
FAULTS = (
    "kill -9",
    "SIGTERM",
    "SIGSTOP",
    "killed connection",
    "restart",
    "lose commit reply",
    "read-only",
    "go silent",
)
# Every release is noted with the run that was under way, in the releasing transaction itself.
NOTE = "INSERT INTO audit SELECT NEW.id, (SELECT MAX(id) FROM recrawl_runs)"
AUDIT = {
    "mysql": [
        f"CREATE TRIGGER note AFTER UPDATE ON urls FOR EACH ROW IF NEW.releases > OLD.releases THEN {NOTE}; END IF"
    ],
    "postgres": [
        f"CREATE FUNCTION note() RETURNS trigger AS $$ BEGIN {NOTE}; RETURN NEW; END $$ LANGUAGE plpgsql",
        "CREATE TRIGGER note AFTER UPDATE ON urls FOR EACH ROW WHEN (NEW.releases > OLD.releases) "
        "EXECUTE FUNCTION note()",
    ],
}


class Soak:
    def __init__(self, crawl, proxies, seed):
        self.crawl, self.proxies, self.chance = crawl, proxies, random.Random(seed)
        crawl.create([-1] * ROWS + [0] * ROWS).cli("migrate")
        crawl.sql(
            "CREATE TABLE audit (url_id BIGINT, run_id BIGINT)", *COUNT_RELEASES[crawl.family], *AUDIT[crawl.family]
        )
        tables = "ALL TABLES IN SCHEMA public" if crawl.kind == "postgres" else "*"
        self.url = crawl.account(f"SELECT, INSERT, UPDATE, DELETE ON {tables}")
        self.daemons = [self.start(proxy) for proxy in proxies]
        self.finished, self.healthy, self.next_key = set(), [], ROWS

    def start(self, proxy):
        times = {"reset_schedule": f"@every {PERIOD}s", "lease_duration": f"{LEASE}s", "database_timeout": "2s"}
        return self.crawl.start("serve", database_url=proxy.route(self.url), history_limit=10**6, **times)

    def write(self, conn):
        """Fails what was released at once, so that a second release would show, and finishes another page."""
        keys = conn.exec_driver_sql(f"SELECT id FROM urls WHERE visited = 0 AND id <= {ROWS} LIMIT 500").scalars().all()
        if keys:
            conn.exec_driver_sql(f"UPDATE urls SET visited = -1 WHERE id IN ({','.join(map(str, keys))})")
        self.next_key = ROWS + 1 + self.next_key % ROWS
        conn.exec_driver_sql(f"UPDATE urls SET visited = 1 WHERE id = {self.next_key}")
        conn.commit()
        self.finished.add(self.next_key)

    def strike(self, fault):
        """The fault hits whichever replica is in mid-run, in one of its first batches."""
        server, skip, calm_since = self.crawl.server, self.chance.randrange(3), time.time()
        signals = {"kill -9": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGSTOP": signal.SIGSTOP}
        on_server = {
            "killed connection": lambda: server.kill_connections(self.crawl.name),
            "restart": server.crash,
            "read-only": lambda: None,
        }
        for proxy, daemon in zip(self.proxies, self.daemons, strict=True):
            action = (
                (lambda daemon=daemon: daemon.signal(signals[fault]))
                if fault in signals
                else on_server.get(fault, fault)
            )
            proxy.trap(action, skip=skip)
        [hit] = wait_for(lambda: [n for n, proxy in enumerate(self.proxies) if proxy.sprung.is_set()], what="a batch")
        self.healthy.append((calm_since, self.proxies[hit].sprung_at))
        for proxy in self.proxies:
            proxy.disarm()
        if fault in ("kill -9", "SIGTERM"):
            self.daemons[hit].wait()
            self.daemons[hit] = self.start(self.proxies[hit])
        elif fault == "SIGSTOP":
            time.sleep(LEASE + 1 + self.chance.random())
            self.daemons[hit].signal(signal.SIGCONT)
        elif fault == "restart":
            server.start()
        elif fault == "read-only":
            server.set_read_only(True)
            time.sleep(1 + self.chance.random())
            server.set_read_only(False)

    def recovers(self, struck_at):
        """Whether the run that was hit, or that of a later time, succeeds with every replica alive."""

        def succeeded():
            with suppress(sa.exc.DBAPIError):
                return self.crawl.value(
                    f"SELECT COUNT(*) FROM recrawl_runs WHERE status = 'success' AND id >= {struck_at}"
                )

        with suppress(AssertionError):
            if wait_for(succeeded, 60) and all(daemon.code is None for daemon in self.daemons):
                return True
        print("no recovery", *(daemon.err[-1500:] for daemon in self.daemons), sep="\n\n", flush=True)
        return False

    def run(self, faults):
        survived = Counter()
        with self.crawl.writing(self.write, pause=0.05, through_faults=True):
            for fault in faults:
                self.strike(fault)
                survived[fault] += bool(self.recovers(self.crawl.value("SELECT MAX(id) FROM recrawl_runs")))
        last = self.crawl.value("SELECT MAX(id) FROM recrawl_runs")
        assert self.recovers(last + 1)
        for daemon in self.daemons:
            daemon.stop()
        return survived

    def audit(self):
        sql, value = self.crawl.sql, self.crawl.value
        slots = [slot / 1000 for (slot,) in sql("SELECT slot FROM recrawl_runs ORDER BY slot")]
        absent = [time for a, b in pairwise(slots) for time in range(int(a) + PERIOD, int(b), PERIOD)]
        missed = [time for time in absent if any(start <= time <= end for start, end in self.healthy)]
        audited = dict(sql("SELECT run_id, COUNT(*) FROM audit GROUP BY run_id"))
        done = {key for (key,) in sql("SELECT id FROM urls WHERE visited = 1")}
        return {
            "runs": len(slots),
            "times collapsed into a later run": len(absent) - len(missed),
            "URLs released": sum(audited.values()),
        }, {
            "runs missed": len(missed),
            "runs doubled": len(slots) - len(set(slots)),
            "URLs released twice in a run": len(sql("SELECT 1 FROM audit GROUP BY run_id, url_id HAVING COUNT(*) > 1")),
            "runs with a wrong count": sum(
                audited.get(key, 0) != count for key, count in sql("SELECT id, rows_affected FROM recrawl_runs")
            ),
            "rows lost": len(self.finished - done) + value("SELECT COUNT(*) FROM urls WHERE visited = -1"),
        }


def soak(server, count, seed):
    """Returns the faults survived by kind, some facts, and the counts that must be 0."""
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(server.port)) for _ in range(3)]
        run = Soak(stack.enter_context(Crawl(server, None)), proxies, seed)
        faults = [FAULTS[number % len(FAULTS)] for number in range(count)]
        run.chance.shuffle(faults)
        return run.run(faults), *run.audit()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=SERVERS, default="mysql")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # the crawler loses its connections too
    with SERVERS[arguments.server](durable=True) as server:
        survived, facts, broken = soak(server, arguments.faults, arguments.seed)
    print(f"faults survived: {survived.total()} of {arguments.faults} {dict(survived)}")
    for name, count in (facts | broken).items():
        print(f"{name}: {count}")
    return int(survived.total() < arguments.faults or any(broken.values()))


if __name__ == "__main__":
    sys.exit(main())
