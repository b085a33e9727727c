"""Throwaway database servers on loopback, started from whatever binaries the machine has."""

import atexit
import fcntl
import functools
import glob
import os
import pickle
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

HOW_TO_GET = {
    "mysql": "micromamba create -p DIR -c conda-forge 'mysql-server=8.4.*', then add DIR/bin to PATH",
    "mariadb": "apt-get install mariadb-server",
    "postgres": "apt-get install postgresql",
}
# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = {"user": "nobody"} if os.geteuid() == 0 else {}
# Creating our tables for each test would mostly wait for the disk. A killed server still loses nothing.
NO_SYNCING = ["--innodb-flush-log-at-trx-commit=2", "--innodb-flush-method=nosync", "--skip-innodb-doublewrite"]


def _memory_folder():
    """Each test leaves hundreds of files, and on a disk making and deleting them is much of its time."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8e9 else None


def free_port():
    """A port below the ephemeral range, so that no client socket takes it during a restart.

    We hold the UDP port of that number until we exit. That keeps other workers from choosing it while it is not in use.
    """
    claim = socket.socket(type=socket.SOCK_DGRAM)
    atexit.register(claim.close)
    while True:
        address = ("127.0.0.1", 10000 + uuid.uuid4().int % 20000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(address)
            claim.bind(address)
            return address[1]


def wait_for(condition, timeout=40, what="the condition"):
    """It asks less often as the wait goes on, so that it leaves the machine to what it waits for."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"timed out waiting for {what}"
        time.sleep(min(0.02 + waited / 8, 0.3))
    return value


def programs(name):
    folders = [*os.get_exec_path(), "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    return [path for folder in folders if (path := shutil.which(name, path=folder))]


@functools.cache
def binary(kind):
    """The server program for `kind`, or None. MariaDB installs a `mysqld` too."""
    found = programs({"mysql": "mysqld", "mariadb": "mariadbd", "postgres": "postgres"}[kind])
    if kind == "mysql":
        found = [path for path in found if b"MariaDB" not in subprocess.check_output([path, "--version"])]
    return Path(found[0]).resolve() if found else None


@functools.cache
def shared_folder():
    """For all that one run of the tests shares. The first process to ask makes it, and its workers inherit it."""
    if "TEST_SERVERS_FOLDER" not in os.environ:
        os.environ["TEST_SERVERS_FOLDER"] = tempfile.mkdtemp(prefix="recrawl-shared-")
        atexit.register(_clear_shared_folder)
    return Path(os.environ["TEST_SERVERS_FOLDER"])


def _clear_shared_folder():
    for record in shared_folder().glob("*.server"):
        server, pid = pickle.loads(record.read_bytes())
        with suppress(ProcessLookupError):
            os.kill(pid, server.stop_signal)
        shutil.rmtree(server.folder, ignore_errors=True)
    shutil.rmtree(shared_folder(), ignore_errors=True)


@contextmanager
def _one_at_a_time(name):
    with open(shared_folder() / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


_started_here = []  # Python would warn of a process that it loses sight of


@functools.cache
def shared_server(kind):
    """One for all workers. It has no `process`, so no test can stop it."""
    record = shared_folder() / f"{kind}.server"
    with _one_at_a_time(record.name):
        if not record.exists():
            server = SERVERS[kind]("--max-connections=500").__enter__()
            _started_here.append(process := server.process)
            del server.process
            record.write_bytes(pickle.dumps((server, process.pid)))
    return pickle.loads(record.read_bytes())[0]


class Server:
    stop_signal = signal.SIGTERM
    run_as = {}

    def __init__(self, *options, durable=False, run_as=None):
        self.run_as = run_as or self.run_as
        self.options = list(options)
        self.durable = durable
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"recrawl-{self.kind}-", dir=None if durable else _memory_folder()))
        self.data = self.folder / "data"
        self.process = None
        if self.run_as:
            shutil.chown(self.folder, **self.run_as)

    def __enter__(self):
        try:
            self.initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder, ignore_errors=True)

    def call(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, **self.run_as)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder, **self.run_as)
        wait_for(self.answers, 120, f"{self.kind} to start")

    def answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.sql("SELECT 1")
        except sa.exc.DBAPIError:
            time.sleep(0.1)
            return False

    def crash(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)

    def engine(self, database):
        url = self.url(database).replace("://", f"+{self.driver}://")
        return sa.create_engine(url + ("?ssl_disabled=true" if self.driver == "pymysql" else ""), poolclass=sa.NullPool)

    def sql(self, *statements):
        with self.engine(self.admin_database).connect() as conn:
            conn.execution_options(isolation_level="AUTOCOMMIT", no_parameters=True)
            for statement in statements:
                result = conn.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def url(self, database, port=None):
        return f"{self.scheme}://{self.admin}@127.0.0.1:{port or self.port}/{database}"

    def writable_copy(self):
        """A second, running server with all that this read-only one has committed: the target of a failover."""
        copy = type(self)(*self.options, durable=self.durable, run_as=self.run_as)
        copy.initialize = lambda: self.copy_data(copy)
        return copy.__enter__()

    def create_database(self):
        name = "t" + uuid.uuid4().hex[:12]
        self.sql(f"CREATE DATABASE {name}")
        return name


class MySQL(Server):
    kind = scheme = admin_database = "mysql"
    driver, admin = "pymysql", "root"
    stop_signal = signal.SIGKILL

    def basics(self):
        is_root = os.geteuid() == 0 and not self.run_as
        return ["--no-defaults", f"--datadir={self.data}", *(["--user=root"] if is_root else [])]

    def initialize(self):
        """Making a data folder takes many seconds, so the first is kept for later servers."""
        if self.run_as:
            self.install()
            return
        template = shared_folder() / self.kind
        with _one_at_a_time(self.kind):
            if template.exists():
                shutil.copytree(template, self.data)
            else:
                self.install()
                shutil.copytree(self.data, template, ignore=shutil.ignore_patterns("auto.cnf"))  # the server's UUID

    def install(self):
        self.call(binary("mysql"), *self.basics(), "--initialize-insecure", "--innodb-flush-method=nosync")

    def own_options(self):
        cheaper = ["--sync-binlog=0", "--performance-schema=OFF", "--innodb-log-writer-threads=OFF"]
        return ["--mysqlx=OFF", *([] if self.durable else cheaper)]

    def command(self):
        return [
            binary(self.kind),
            *self.basics(),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            f"--tmpdir={self.folder}",
            *([] if self.durable else NO_SYNCING),
            *self.own_options(),
            *self.options,
        ]

    def kill_connections(self, database):
        for (number,) in self.sql(f"SELECT id FROM information_schema.processlist WHERE db = '{database}'"):
            try:
                self.sql(f"KILL {number}")
            except sa.exc.DBAPIError as error:
                assert error.orig.args[0] == 1094  # it has just left

    def set_read_only(self, on):
        self.sql(f"SET GLOBAL read_only = {int(on)}")

    def limit_connections(self, user, count):
        self.sql(f"ALTER USER {user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS {count}")

    def copy_data(self, copy):
        """The files of a frozen server are what a crash would leave, and the copy recovers from them likewise."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            copy.call("cp", "-R", self.data, copy.data)
        finally:
            self.process.send_signal(signal.SIGCONT)


class MariaDB(MySQL):
    kind = "mariadb"

    def install(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", f"--tmpdir={self.folder}"]
        self.call(programs("mariadb-install-db")[0], *self.basics(), *options)

    def own_options(self):
        return ["--character-set-server=utf8mb4"]


class Postgres(Server):
    kind = admin = admin_database = "postgres"
    scheme, driver = "postgresql", "psycopg"
    stop_signal = signal.SIGQUIT
    run_as = UNPRIVILEGED

    def initialize(self):
        self.call(binary("postgres").with_name("initdb"), "-D", self.data, "-U", "postgres", "-E", "UTF8", "-N")
        (self.data / "pg_hba.conf").write_text(
            "local all all trust\n"
            "host all,replication postgres 127.0.0.1/32 trust\n"
            "host all all 127.0.0.1/32 scram-sha-256\n"
        )

    def command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder]
        # Autovacuum would visit the database of every finished test, once a minute.
        cheaper = ["--fsync=off", "--autovacuum=off"]
        return [binary("postgres"), "-D", self.data, *address, *([] if self.durable else cheaper), *self.options]

    def kill_connections(self, database):
        self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'")

    def set_read_only(self, on):
        with self.engine("postgres").connect() as conn:
            conn.execution_options(isolation_level="AUTOCOMMIT")
            conn.exec_driver_sql("SET default_transaction_read_only = off")
            conn.exec_driver_sql(f"ALTER SYSTEM SET default_transaction_read_only = {'on' if on else 'off'}")
            conn.exec_driver_sql("SELECT pg_reload_conf()")
        wait_for(lambda: self.sql("SHOW default_transaction_read_only") == [("on" if on else "off",)])

    def limit_connections(self, user, count):
        self.sql(f"ALTER ROLE {user} CONNECTION LIMIT {count}")

    def copy_data(self, copy):
        """A transaction that began before the server turned read-only may still commit, so it is waited for."""
        [(now,)] = self.sql("SELECT now()::text")
        earlier = f"SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend' AND xact_start < '{now}'"
        wait_for(lambda: not self.sql(earlier))
        source = ["-h", "127.0.0.1", "-p", str(self.port), "-U", self.admin]
        copy.call(binary("postgres").with_name("pg_basebackup"), *source, "-D", copy.data, "-N", "-c", "fast")
        (copy.data / "postgresql.auto.conf").write_text("")


SERVERS = {"mysql": MySQL, "mariadb": MariaDB, "postgres": Postgres}
