"""A database as it is really run: backed up, moved, replicated, and full of odd bytes."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from config.database.url import DatabaseUrl
from jobs.sweep.pace import FIRST_BATCH
from tests.conftest import every_database, first_install, only, program, server_class
from tests.project.test_compatibility import launcher_of
from tests.support import released
from tests.support.crawl import RARELY, Crawl, OnBatch
from tests.support.servers import binary, wait_for
from tests.support.sql_jobs import counters, create_counters, execute, write_jobs


def dump_command(crawl):
    address = f"-h 127.0.0.1 {'-p' if crawl.kind == 'postgres' else '-P'} {crawl.server.port}"
    if crawl.kind == "postgres":
        return f"{binary('postgres').with_name('pg_dump')} {address} -U postgres --inserts {crawl.name}"
    return f"{program('mariadb-dump', 'mariadb-client')} --no-defaults {address} -u root {crawl.name}"


def restore(crawl, script):
    client = [binary("postgres").with_name("psql"), "-v", "ON_ERROR_STOP=1", crawl.url]
    if crawl.kind != "postgres":
        address = ["-h", "127.0.0.1", "-P", str(crawl.server.port)]
        client = [program("mariadb"), "--no-defaults", *address, "-u", "root", crawl.name]
    subprocess.run(client, input=script, check=True, stdout=subprocess.DEVNULL, text=True)


def run_count(crawl):
    return crawl.value("SELECT COUNT(*) FROM recrawl_runs")


# Moving


@only("mariadb", "postgres")
@every_database
def test_after_a_move_nothing_is_written_to_the_old_server(crawl, own_server_of, tmp_path):
    crawl.create([-1]).settings["retry_max_attempts"] = 1
    write_jobs(crawl, tmp_path, "@every 1s", paused="UPDATE urls SET releases = 9")
    crawl.cli("pause", "paused")
    (tmp_path / "url").write_text(crawl.url)
    crawl.settings |= {"database_url": None, "database_url_file": tmp_path / "url", "reset_schedule": "@every 1s"}
    daemon = crawl.start("serve")
    wait_for(daemon.runs)
    crawl.sql("UPDATE urls SET visited = -1")

    with Crawl(own_server_of(crawl.kind), None) as new:
        restore(new, subprocess.check_output(dump_command(crawl), shell=True, text=True))
        new.sql("UPDATE recrawl_leases SET expires_at = 0")  # The dump may be from the middle of a run.
        (tmp_path / "next").write_text(new.url)
        (tmp_path / "next").replace(tmp_path / "url")
        daemon.wait_log("(?s)database has moved.*run finished")
        for each in (crawl, new):
            each.insert("urls", "id url visited", [(2, "https://new.example/", -1)])
        left_behind = run_count(crawl)
        wait_for(lambda: new.statuses() == [-1, 0])

        assert (crawl.statuses(), run_count(crawl)) == ([-1, -1], left_behind)
        assert new.history()[-1]["rows_affected"] == 1
        assert new.value("SELECT MAX(releases) FROM urls") == 0
        assert daemon.stop() == 0


@only("sqlite")
def test_an_sqlite_file_that_is_replaced_by_its_backup_is_reopened(crawl, tmp_path):
    crawl.create([-1]).sql("PRAGMA journal_mode = WAL")
    shutil.copy(tmp_path / "crawl.db", tmp_path / "backup.db")
    daemon = crawl.start("serve", reset_schedule="@every 1s")
    wait_for(daemon.runs)
    daemon.freeze()
    for name in ("crawl.db-wal", "crawl.db-shm"):
        (tmp_path / name).unlink()
    os.replace(tmp_path / "backup.db", tmp_path / "crawl.db")
    daemon.signal(signal.SIGCONT)
    wait_for(lambda: crawl.statuses() == [0])


@only("postgres")
@first_install
@pytest.mark.slow
def test_an_account_and_a_schema_of_one_name_give_one_queue_with_all_that_was_stored(crawl):
    url = crawl.create([-1]).account("SELECT, UPDATE ON urls", f"CREATE ON DATABASE {crawl.name}")
    crawl.settings |= {"database_url": url, "state_schema": f"u{crawl.name}"}
    old = launcher_of(released.THIRD)
    for command in (("run", "reset"), ("run", "reset"), ("pause", "reset")):
        crawl.cli(*command, launcher=old)
    names = f"SELECT DISTINCT queue FROM u{crawl.name}.recrawl_runs ORDER BY 1"
    assert crawl.sql(names) == [("public.urls",), ("urls",)]

    crawl.cli("run", "reset")
    assert crawl.sql(names) == [("public.urls",)]
    assert len(crawl.history()) == 3
    assert crawl.report("status")["jobs"]["reset"]["paused"]


# Replicas of the database


@contextmanager
def two_servers(kind, first_options, second_options):
    with ExitStack() as stack:
        yield [stack.enter_context(server_class(kind)(*options)) for options in (first_options, second_options)]


@pytest.mark.slow
def test_a_subscriber_keeps_up_through_an_install_and_an_upgrade():
    old = launcher_of(released.THIRD)
    with two_servers("postgres", ["--wal-level=logical"], []) as servers, ExitStack() as stack:
        for is_upgrade in (False, True):
            crawl, subscriber = (stack.enter_context(Crawl(server, None)) for server in servers)
            crawl.create([-1])
            subscriber.create([])
            if is_upgrade:
                crawl.cli("run", "reset", launcher=old)
                restore(subscriber, subprocess.getoutput(f"{dump_command(crawl)} --schema-only -t 'recrawl_*'"))
            crawl.sql("CREATE PUBLICATION everything FOR ALL TABLES")
            restore(subscriber, f"CREATE SUBSCRIPTION {crawl.name} CONNECTION '{crawl.url}' PUBLICATION everything")

            tables = crawl.tables()
            for command in (["check"], ["run", "reset"], ["migrate"]):
                refused = crawl.cli(*command, code=2)
                assert "--schema-only" in refused.out + refused.err
            assert crawl.tables() == tables

            restore(subscriber, crawl.cli("migrate", "--sql", "--schema-only").out)
            crawl.cli("migrate", "--yes")
            restore(subscriber, f"ALTER SUBSCRIPTION {crawl.name} REFRESH PUBLICATION")
            crawl.insert("urls", "visited", [(-1,)])
            crawl.cli("run", "reset")
            wait_for(lambda: subscriber.statuses() == [0, 0] and run_count(subscriber) == run_count(crawl))  # noqa: B023
            restore(subscriber, f"DROP SUBSCRIPTION {crawl.name}")


@pytest.mark.slow
def test_a_filtered_mysql_replica_keeps_up_through_an_install_and_an_upgrade():
    old = launcher_of(released.THIRD)
    filtered = ["--server-id=2", "--replicate-do-db=crawler"]
    with two_servers("mysql", [], filtered) as (source, replica), Crawl(source, None) as crawl:
        source.sql("CREATE DATABASE crawler")
        crawl.engine, crawl.settings["database_url"] = source.engine("crawler"), source.url("crawler")
        crawl.create([-1])
        replica.sql("CREATE DATABASE upgraded")  # 0.3.0 would have stopped it otherwise
        crawl.cli("migrate", state_schema="upgraded", launcher=old)
        replica.sql(
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {source.port}",
            "CHANGE REPLICATION SOURCE TO SOURCE_USER = 'root'",
            "START REPLICA",
        )
        wait_for(lambda: replica.sql("SHOW TABLES FROM upgraded LIKE 'recrawl_job_days'"))
        replica.sql("DROP DATABASE upgraded")

        for number, schema in enumerate((None, "installed", "upgraded"), 2):
            crawl.insert("urls", "visited", [(-1,)])
            crawl.cli("run", "reset", state_schema=schema)
            pending = [(number,)]
            wait_for(lambda: replica.sql("SELECT COUNT(*) FROM crawler.urls WHERE visited = 0") == pending)  # noqa: B023


# Backups


@only("mariadb", "postgres")
@every_database
@pytest.mark.slow
def test_a_dump_that_lasts_several_leases_completes_beside_a_standby(crawl, tmp_path):
    crawl.create([1] * 20000)
    # The dump holds its locks for as long as nobody reads it.
    line = f"@after reset {dump_command(crawl)} | (sleep 13; cat) > {tmp_path}/dump.sql"
    (tmp_path / "crontab").write_text(f"# name: backup\n# replicas: one\n{line}\n")
    crawl.settings |= {"crontab": tmp_path / "crontab", "reset_schedule": RARELY, "lease_duration": "4s"}
    for daemon in [crawl.start("serve") for _ in range(2)]:
        daemon.wait_log("database ready")
    crawl.run()
    ended = "SELECT status FROM recrawl_runs WHERE job = 'backup' AND status <> 'running'"
    assert wait_for(lambda: crawl.sql(ended), 60) == [("success",)]
    assert "ump complete" in (tmp_path / "dump.sql").read_text()[-300:]


def test_migrate_creates_a_table_that_was_dropped(crawl):
    crawl.create([-1]).sql("DROP TABLE recrawl_notices")
    assert "Run `recrawl migrate`" in crawl.cli("check", code=1).out
    assert crawl.report("migrate")["changed"]
    assert crawl.report("run", "reset")["rows_affected"] == 1


# Text


def recreate_in(crawl, encoding):
    crawl.server.sql(f"DROP DATABASE {crawl.name}")
    how = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0" if crawl.kind == "postgres" else f"CHARSET {encoding}"
    crawl.server.sql(f"CREATE DATABASE {crawl.name} {how}")
    if crawl.kind == "postgres":
        crawl.engine = crawl.server.engine(f"{crawl.name}?client_encoding=utf8")


@pytest.mark.parametrize(
    ("crawl", "encoding"),
    [("postgres", "SQL_ASCII"), ("postgres", "LATIN1"), ("mysql", "latin1")],
    indirect=["crawl"],
)
@pytest.mark.parametrize("key", ["id", "url"])
@first_install
def test_stray_bytes_stop_no_release_and_no_record(crawl, tmp_path, encoding, key):
    recreate_in(crawl, encoding)
    execute(crawl, f"CREATE TABLE urls (id INT, url VARCHAR(99), visited INT, PRIMARY KEY ({key}))")
    for number in range(1, 41):
        data = f"https://h{number}.example/".encode() + (b"caf\xe9\x81" if number % 3 else "café".encode())
        url = f"convert_from('\\x{data.hex()}', '{encoding}')" if crawl.kind == "postgres" else f"X'{data.hex()}'"
        execute(crawl, f"INSERT INTO urls VALUES ({number}, {url}, -1)")
    for retry in ("off", "auto"):
        execute(crawl, "UPDATE urls SET visited = -1")
        assert crawl.report("run", "reset", retry=retry, urls_where="url <> 'é'")["rows_affected"] == 40

    (tmp_path / "crontab").write_text("# name: tick\n@daily echo ✓ é; false\n")
    crawl.cli("run", "tick", crontab=tmp_path / "crontab", code=1)
    assert crawl.history()[0]["output"] == ("? é" if encoding == "LATIN1" else "✓ é")


# Other things that happen to a table


@only("postgres")
def test_a_key_whose_type_changes_ends_the_stopped_run_and_the_next_starts_afresh(crawl, tmp_path):
    create_counters(crawl, 400)
    write_jobs(crawl, tmp_path, bump="UPDATE t SET n = 1")
    crawl.start_in_mid_run("run", "bump").stop()
    crawl.sql("ALTER TABLE t ALTER id TYPE TEXT")
    assert crawl.report("run", "bump", code=2)["error"]["code"] == "mapping"
    crawl.cli("run", "bump")
    assert counters(crawl) == {1: 400}


@only("mysql")
def test_batches_grow_although_the_old_cron_line_has_taken_their_rows(crawl):
    listener, batches = OnBatch(lambda: crawl.sql("UPDATE urls SET visited = 0")), []
    after_the_first = listener.advanced
    listener.advanced = lambda job, rows: (batches.append(rows), after_the_first(job, rows))
    crawl.create([-1] * 5000).run(listener=listener)
    assert len(batches) < 5000 / FIRST_BATCH / 10


@only("postgres")
@first_install
def test_check_names_grants_to_anybody_and_row_security_on_our_tables(crawl):
    crawl.create([-1]).sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
    for command in ("check", "migrate", "check"):
        assert ("PUBLIC may write to the recrawl_* tables" in crawl.cli(command).out) == (command == "check")
    url = crawl.account("SELECT, UPDATE ON urls")
    for table in ("recrawl_runs", "recrawl_schema_version"):
        crawl.sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
        assert f"`{table}` has row-level security" in crawl.cli("check", database_url=url, code=2).out


def test_libpqs_default_ca_applies(tmp_path, monkeypatch):
    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crt").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert DatabaseUrl.parse("postgres://db/crawl?sslmode=verify-full").tls.ca == f"{tmp_path}/.postgresql/root.crt"
    assert DatabaseUrl.parse("postgres://db/crawl?sslmode=verify-full&sslrootcert=system").tls.ca is None
