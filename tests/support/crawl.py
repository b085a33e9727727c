"""A crawler's database, seen from the crawler's side."""

import json
import random
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import sqlalchemy as sa

from config.loading import load
from config.times import EPOCH
from jobs.assembly import Assembly
from jobs.catalog import BUILT_IN_NAMES, all_jobs, find_job
from jobs.run.listener import Listener
from jobs.run.registry import register_jobs
from jobs.run.stop import Stop
from jobs.state.migrate import migration_sql
from tests.support.processes import Process, environment
from tests.support.servers import wait_for

# Its last time is in 2024 and its next in 2052, so a test sees exactly one scheduled run.
RARELY = "@every 10000d"
AUTO_KEY = {"postgres": "BIGSERIAL PRIMARY KEY", "sqlite": "INTEGER PRIMARY KEY"}
COUNT_RELEASES = {
    "mysql": [
        "CREATE TRIGGER audit BEFORE UPDATE ON urls FOR EACH ROW "
        "SET NEW.releases = OLD.releases + (OLD.visited = -1 AND NEW.visited = 0)"
    ],
    "postgres": [
        "CREATE FUNCTION audit() RETURNS trigger AS $$ BEGIN NEW.releases = OLD.releases + 1; RETURN NEW; END $$ "
        "LANGUAGE plpgsql",
        "CREATE TRIGGER audit BEFORE UPDATE ON urls FOR EACH ROW WHEN (OLD.visited = -1 AND NEW.visited = 0) "
        "EXECUTE FUNCTION audit()",
    ],
    "sqlite": [
        "CREATE TRIGGER audit AFTER UPDATE OF visited ON urls WHEN OLD.visited = -1 AND NEW.visited = 0 "
        "BEGIN UPDATE urls SET releases = releases + 1 WHERE id = NEW.id; END"
    ],
}
_install_scripts = {}  # by dialect


class Queue(Assembly):
    def __init__(self, config):
        super().__init__(config.settings)
        self.config, self.jobs = config, all_jobs(config, self)

    @property
    def with_rules(self):
        return self.queue(self.config.retry_rules)

    def job(self, name):
        return find_job(self.jobs, name)

    def install_at(self, time, *names):
        """As if a daemon had first had these jobs at that time."""
        register_jobs(self.state, [self.job(name) for name in names], since=time, now=time)

    def run_due(self, name, now=None):
        """What a daemon that starts now does with that job."""
        runner = self.runner(Listener(), Stop(), lambda: now or datetime.now(UTC))
        runner.run_queue.set_jobs(self.jobs)
        return runner.run_due(self.job(name))


class Crawl:
    def __init__(self, server, folder):
        """`server` is None for SQLite."""
        self.server, self.kind = server, server.kind if server else "sqlite"
        self.family = "mysql" if self.kind == "mariadb" else self.kind
        if server:
            self.name = server.create_database()
            self.url, self.engine = server.url(self.name), server.engine(self.name)
        else:
            self.url = f"sqlite:///{folder}/crawl.db"
            self.engine = sa.create_engine(self.url, poolclass=sa.NullPool, connect_args={"timeout": 20})
        self.settings = {"database_url": self.url}
        self.auto_key = AUTO_KEY.get(self.kind, "BIGINT AUTO_INCREMENT PRIMARY KEY")
        self.waits = {}
        self._processes, self._last_queue = [], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.close()
        if self._last_queue:
            self._last_queue.close()

    def install(self):
        """Creates our tables as a DBA would."""
        if self.family not in _install_scripts:
            with closing(Queue(self._config({}))) as queue:
                _install_scripts[self.family] = migration_sql(queue.database, None, None).split(";\n")[:-1]
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT", no_parameters=True) as conn:
            if not self.server:
                conn.exec_driver_sql("PRAGMA synchronous = OFF")
            for statement in _install_scripts[self.family]:
                conn.exec_driver_sql(statement)

    def sql(self, *statements, **parameters):
        with self.engine.begin() as conn:
            for statement in statements:
                result = conn.execute(sa.text(statement), parameters)
            return [tuple(row) for row in result] if result.returns_rows else result.rowcount

    def value(self, query):
        return self.sql(query)[0][0]

    def insert(self, table, columns, rows):
        columns = columns.split() if isinstance(columns, str) else columns
        names, marks = ", ".join(map(self.quote, columns)), ", ".join(f":p{n}" for n in range(len(columns)))
        statement = sa.text(f"INSERT INTO {self.quote(table)} ({names}) VALUES ({marks})")
        if rows := [{f"p{n}": value for n, value in enumerate(row)} for row in rows]:
            with self.engine.begin() as conn:
                conn.execute(statement, rows)

    def quote(self, name):
        return self.engine.dialect.identifier_preparer.quote_identifier(name)

    def tables(self):
        return sorted(sa.inspect(self.engine).get_table_names())

    def create(self, rows, *, table="urls", audited=False):
        """Each row is a status, or (URL, status). Ids count from 1."""
        self.sql(
            f"CREATE TABLE {table} (id {self.auto_key}, url VARCHAR(255), visited SMALLINT, releases INT DEFAULT 0)"
        )
        rows = [
            row if isinstance(row, tuple) else (f"https://h{n % 7}.example/{n}", row) for n, row in enumerate(rows, 1)
        ]
        self.insert(table, "url visited", rows)
        if audited:
            self.sql(*COUNT_RELEASES[self.family])
        return self

    def statuses(self, table="urls"):
        return [status for (status,) in self.sql(f"SELECT visited FROM {table} ORDER BY id")]

    def open_releases(self):
        """The keys of the released URLs whose outcome no reset has noted yet."""
        return sorted(key for (keys,) in self.sql("SELECT key_list FROM recrawl_releases") for key in json.loads(keys))

    def with_cooldowns(self, ends=()):
        """A list in epoch seconds, whose hosts need not be unique. `ends` is (host, seconds from now or a time)."""
        self.sql(f"CREATE TABLE domain_cooldowns (id {self.auto_key}, domain VARCHAR(255), cooldown_until BIGINT)")
        self.settings |= {"cooldown_enabled": "true", "cooldown_time_format": "epoch"}
        self.cool(*ends)
        return self

    def cool(self, *ends):
        def epoch(end):
            return None if end is None else int(end.timestamp() if isinstance(end, datetime) else time.time() + end)

        self.insert("domain_cooldowns", "domain cooldown_until", [(host, epoch(end)) for host, end in ends])

    def start(self, *arguments, **variables):
        self._processes.append(Process(*arguments, waits=self.waits, **self.settings | variables))
        return self._processes[-1]

    def start_in_mid_run(self, *arguments, **variables):
        """Returns once the first batch has committed. The run goes no further until `let_go`, but it can be stopped."""
        process = self.start(*arguments, is_held=True, throttle_idle="1%", **variables)  # so that no batches overlap
        wait_for((process.folder / "gate").exists, what="the first batch")
        return process

    def cli(self, *arguments, code=0, **variables):
        process = self.start(*arguments, **variables).wait()
        assert process.code == code and "Traceback" not in process.err, process.out + process.err
        return process

    def report(self, *arguments, **variables):
        return self.cli(*arguments, "--json", **variables).json

    def history(self, **variables):
        return self.report("history", "--limit", 10000, **variables)["runs"]

    @contextmanager
    def queue(self, **variables):
        """The program's parts in this process, with our tables migrated."""
        with closing(Queue(self._config(variables))) as queue:
            queue.state = queue.store.for_writing()
            yield queue

    def run(self, job="reset", *, at=None, listener=None, **variables):
        """One run in this process, at a time of the test's choosing.

        As in a daemon, runs with the same settings share their connections and compiled statements.
        """
        config = self._config(variables)
        if self._last_queue and self._last_queue.config != config:
            self._last_queue.close()
            self._last_queue = None
        self._last_queue = self._last_queue or Queue(config)
        return run_on(self._last_queue, job, at, listener)

    def _config(self, variables):
        return load(environment(self.settings | variables), reserved_names=BUILT_IN_NAMES)

    def logs(self):
        """The end of what each process has written to stderr."""
        return "\n".join(f"--- process {process.pid}\n{process.err[-3000:]}" for process in self._processes)

    def owe_one_run(self, job="reset"):
        """As if a daemon had been installed long ago, and was down at the last scheduled time."""
        self.settings |= {"reset_schedule": RARELY, f"{job}_schedule": RARELY}
        with self.queue() as queue:
            queue.install_at(EPOCH, job)

    def hold_back_the_next_try(self):
        """A daemon soon tries a failed run again, and a command that met that try would find the job running."""
        wait_for(lambda: self.sql("UPDATE recrawl_runs SET retry_at = retry_at + 3600000 WHERE status = 'failure'"))

    def freeze(self, process):
        """On SQLite we hold the file's lock meanwhile. A process frozen with that lock would shut out all others."""
        with self.engine.connect() as conn:
            if not self.server:
                conn.exec_driver_sql("BEGIN EXCLUSIVE")
            process.freeze()

    def account(self, *grants, password="s3cret-Pw"):
        """The URL of a new account. A grant reads `SELECT ON urls`."""
        user = f"u{self.name}"
        if self.kind == "postgres":
            self.sql(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
        else:
            self.sql(f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY :password", password=password)
        self.grant(*grants)
        return self.url.replace(f"//{self.server.admin}@", f"//{user}:{password}@")

    def grant(self, *grants):
        for grant in grants:
            self.sql(f"GRANT {grant} TO u{self.name}" + ("" if self.kind == "postgres" else "@'127.0.0.1'"))

    @contextmanager
    def writing(self, write, *, pause=0.002, through_faults=False):
        """Calls `write(conn)` in one transaction after another, and checks at the end that none failed."""
        done, errors = threading.Event(), []
        pooled = sa.create_engine(self.engine.url, connect_args={} if self.server else {"timeout": 20})
        if not self.server:
            # SQLite has no queue for its lock. A writer shuts everyone else out, readers too, if it never rests, or if
            # it holds the lock while it waits for a busy disk.
            pause = max(pause, 0.01)
            sa.event.listen(pooled, "connect", lambda driver, _: driver.execute("PRAGMA synchronous = OFF"))

        def work():
            deadline = time.monotonic() + 3600
            while not done.wait(pause) and time.monotonic() < deadline:
                try:
                    with pooled.begin() as conn:
                        write(conn)
                except sa.exc.DBAPIError as error:
                    errors.append(error)
                    done.wait(0.05)

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield errors
        finally:
            done.set()
            thread.join()
            pooled.dispose()
        assert through_faults or not errors, errors[0]


def run_on(queue, job, at=None, listener=None):
    return queue.runner(listener or Listener(), Stop(), lambda: at or datetime.now(UTC)).run_now(queue.job(job))


def fail_again(conn):
    """A crawler whose every fetch fails, so that a URL that is released twice shows."""
    for key in conn.exec_driver_sql("SELECT id FROM urls WHERE visited = 0 LIMIT 50").scalars().all()[::10]:
        conn.exec_driver_sql(f"UPDATE urls SET visited = -1 WHERE id = {key} AND visited = 0")


class OnBatch(Listener):
    """Calls `action` once, after the first batch."""

    def __init__(self, action):
        self.action = action

    def advanced(self, job, rows):
        action, self.action = self.action, None
        if action:
            action()


class NoRest(Stop):
    """On SQLite a job rests between batches, so that the crawler can write. Here the two take turns anyway."""

    def wait(self, timeout=None):
        return False


class DescendingWriter(Listener):
    """A crawler that writes two rows just ahead of the sweep, the higher one first.

    The sweep waits for one more such transaction after each batch, so the two always meet.
    """

    def __init__(self, update, rows):
        self._update, self._rows, self._chance = update, rows, random.Random(1)
        self._position, self._transactions, self.written = 0, 0, set()

    def advanced(self, job, rows):
        self._position += rows
        before = self._transactions
        wait_for(lambda: self._transactions > before, what="the crawler")

    def write(self, conn):
        low = min(self._position + self._chance.randrange(1, 1500), self._rows - 1000)
        for key in (low + self._chance.randrange(1, 900), low):
            if conn.exec_driver_sql(f"{self._update} WHERE id = {key}").rowcount:
                self.written.add(key)
        self._transactions += 1
