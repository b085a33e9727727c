"""What the retry rules cost: run time, rows read by a requeue, and memory. Prints Markdown."""

import argparse
import re
import statistics
import sys
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from benchmarks.crawler import HOSTS, crawling
from benchmarks.simulation import AUTO
from benchmarks.speed import OPTIONS, fill, print_row, settle, skip_rows
from tests.support.crawl import Crawl
from tests.support.processes import EXECUTABLE
from tests.support.servers import HOW_TO_GET, SERVERS, binary

PARTS = ("rules", "hourly", "hosts", "requeue", "memory")
OUR_RETRY_TABLES = ("failed_urls", "days", "known_hosts", "releases", "host_releases", "crawlers")
COOLDOWNS = {"cooldown_enabled": "true", "cooldown_time_format": "epoch"}
# Runs a command, and then writes its peak memory in KB to stderr.
WITH_PEAK = (
    "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]); "
    "print('peak', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr); sys.exit(code)"
)


def measured(crawl, *arguments, **variables):
    """The ended process of a command, and its peak memory in MB."""
    process = crawl.start(*arguments, launcher=[sys.executable, "-c", WITH_PEAK, EXECUTABLE], **variables).wait(3600)
    assert process.code == 0, process.err
    return process, int(re.search(r"peak (\d+)$", process.err)[1]) / 1024


def print_header(*titles):
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def forget_retries(crawl):
    crawl.sql(*(f"TRUNCATE recrawl_{table}" for table in OUR_RETRY_TABLES))


def time_round(crawl, rows, seed, parts):
    """Yields the name and the report of each reset. A fifth of the rows are skipped for each."""

    def reset(**variables):
        settle(crawl)
        with crawling(crawl.engine, rows, seed):
            return measured(crawl, "run", "reset", "--json", **variables)[0].json

    def release_an_hour_ago(percent, its_seed):
        """Then the round's fifth of the rows are skipped, and any other released ones finish."""
        forget_retries(crawl)
        finish_all()
        skip_rows(crawl, percent, its_seed)
        assert crawl.run(at=datetime.now(UTC) - timedelta(hours=1), retry_track="true").status == "success"
        skip_rows(crawl, 20, seed)
        crawl.sql("UPDATE urls SET visited = 1 WHERE visited = 0")

    def finish_all():
        crawl.sql("UPDATE urls SET visited = 1 WHERE visited != 1")

    skip_rows(crawl, 20, seed)
    yield "plain", reset()
    if "rules" in parts:
        crawl.sql("DELETE FROM domain_cooldowns")
        crawl.cool(*((f"h{number}.example", 86400) for number in range(0, HOSTS, 10)))
        cap = max(1, round(rows * 0.2 / HOSTS * 0.75))
        for name, its_seed in (("most releases failed again", seed), ("most releases finished", seed + 100)):
            release_an_hour_ago(25, its_seed)
            yield f"every rule, {name}", reset(**AUTO, **COOLDOWNS, retry_max_per_host=cap, retry_max_attempts=6)
    if "hourly" in parts:
        release_an_hour_ago(20, seed)
        assert crawl.run(**AUTO).status == "success"  # It finds that every release has failed again.
        report = reset(**AUTO)
        assert report["rows_affected"] < rows / 1000, report
        yield "releases next to nothing", report
    finish_all()


def print_times(crawl, rows, rounds, parts):
    reports = defaultdict(list)
    for seed in range(1, rounds + 1):
        for name, report in time_round(crawl, rows, seed, parts):
            reports[name].append(report)
    seconds = {name: statistics.median(run["duration_seconds"] for run in runs) for name, runs in reports.items()}
    print_header("server", "reset", "released", "held", "run s", "x plain")
    for name, (first, *_) in reports.items():
        counts = (f"{first['rows_affected']:,}", f"{sum(first['held'].values()):,}")
        print_row([crawl.kind, name, *counts, f"{seconds[name]:.2f}", f"{seconds[name] / seconds['plain']:.2f}"])


def create_copy(crawl, table, host):
    """A copy of the URL table with a host column, which the SQL expression `host` fills. Every row is finished."""
    crawl.sql(
        f"CREATE TABLE {table} (id BIGINT PRIMARY KEY, url VARCHAR(255), host VARCHAR(255), visited SMALLINT)",
        f"INSERT INTO {table} SELECT id, CONCAT('https://', {host}, '/page/', id), {host}, 1 FROM urls",
    )


def rows_read(crawl, table):
    """By the server's own count. MySQL and MariaDB count the rows of every table."""
    if crawl.kind != "postgres":
        name = "Rows_read" if crawl.kind == "mariadb" else "Innodb_rows_read"
        return int(crawl.sql(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])
    time.sleep(1)  # A session reports its figures as it ends.
    from_indexes = f"(SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = '{table}')"
    return int(crawl.value(f"SELECT seq_tup_read + {from_indexes} FROM pg_stat_user_tables WHERE relname = '{table}'"))


def print_requeues(crawl):
    create_copy(
        crawl, "hosted", f"CONCAT(CASE WHEN MOD(id, {HOSTS}) < 10 THEN 'H' ELSE 'h' END, MOD(id, {HOSTS}), '.example')"
    )
    crawl.sql(f"UPDATE hosted SET visited = -1 WHERE MOD(id, {5 * HOSTS}) < {HOSTS}", "DELETE FROM domain_cooldowns")
    settings = COOLDOWNS | {"urls_table": "hosted", "urls_host_column": "host", "cooldown_requeue": "true"}
    settings |= {"retry_max_per_host": 100}
    print_header("server", "requeue of one host", "rows in the table", "released", "rows read", "run s")
    for number, name in enumerate(("no index", "host index")):
        if number:
            crawl.sql("CREATE INDEX by_host ON hosted (host)")
        crawl.sql("ANALYZE hosted" if crawl.kind == "postgres" else "ANALYZE TABLE hosted")
        crawl.cool((f"h{number + 1}.example", -1))
        total = crawl.value("SELECT COUNT(*) FROM hosted")
        before = rows_read(crawl, "hosted")
        report = measured(crawl, "run", "cooldown", "--json", **settings)[0].json
        read = rows_read(crawl, "hosted") - before
        assert report["rows_affected"] and report["cooldowns_expired"] == 1, report
        print_row(
            [crawl.kind, name, f"{total:,}", report["rows_affected"], f"{read:,}", f"{report['duration_seconds']:.2f}"]
        )
    crawl.sql("DROP TABLE hosted")


def print_memory(crawl, hosts):
    create_copy(crawl, "scattered", f"CONCAT('www.host-', MOD(id, {hosts}), '.example')")
    settings = AUTO | {"urls_table": "scattered"}
    commands = {
        "a reset that probes every host": ("run", "reset"),
        "a dry run, after every probe has failed": ("run", "reset", "--dry-run"),
        "hosts": ("hosts", "--csv"),
        "urls": ("urls", "--csv"),
        "a reset that notes those failures": ("run", "reset"),
    }
    print_header("server", f"every row skipped, on {hosts:,} hosts", "peak MB")
    for name, arguments in commands.items():
        crawl.sql("UPDATE scattered SET visited = -1 WHERE visited != -1")
        print_row([crawl.kind, name, f"{measured(crawl, *arguments, **settings)[1]:.0f}"])
    crawl.sql("DROP TABLE scattered")


def print_growth_with_hosts(crawl):
    """The same rows, a fifth of them skipped, on 3,000 hosts and on thirty times as many."""
    commands = {
        "a reset that probes every host": ("run", "reset"),
        "the next, which notes their failures": ("run", "reset"),
        "the next": ("run", "reset"),
        "dry run": ("run", "reset", "--dry-run"),
        "hosts": ("hosts", "--csv", "--limit", 20),
        "urls": ("urls", "--csv"),
        "explain": ("explain", "www.host-5.example"),
    }
    print_header("server", "hosts", *(f"{name}, s" for name in commands))
    for hosts in (3001, 90_001):  # Neither is a multiple of five, so every host has skipped rows.
        table, seconds = f"on_{hosts}", []
        create_copy(crawl, table, f"CONCAT('www.host-', MOD(id, {hosts}), '.example')")
        for arguments in commands.values():
            crawl.sql(f"UPDATE {table} SET visited = -1 WHERE MOD(id, 5) = 0 AND visited != -1")
            began = time.monotonic()
            measured(crawl, *arguments, **AUTO, urls_table=table)
            seconds.append(f"{time.monotonic() - began:.1f}")
        print_row([crawl.kind, f"{hosts:,}", *seconds])
        crawl.sql(f"DROP TABLE {table}")


def run(kind, *, rows=1_000_000, rounds=3, parts=PARTS):
    """Measures on a fresh server of this kind."""
    with SERVERS[kind](*OPTIONS[kind], durable=True) as server, Crawl(server, None) as crawl:
        crawl.settings["database_url"] += "?sslmode=disable"
        fill(crawl, rows)
        crawl.sql(f"CREATE TABLE domain_cooldowns (id {crawl.auto_key}, domain VARCHAR(255), cooldown_until BIGINT)")
        if "requeue" in parts:
            print_requeues(crawl)
        if "hosts" in parts:
            print_growth_with_hosts(crawl)
        if "memory" in parts:
            print_memory(crawl, rows // 2)
        if {"rules", "hourly"} & set(parts):
            print_times(crawl, rows, rounds, parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--millions", type=float, default=1, help="the table's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    for kind in arguments.servers:
        if binary(kind):
            run(kind, rows=int(arguments.millions * 1e6), rounds=arguments.rounds, parts=arguments.parts)
        else:
            print(f"{kind} is skipped. To get it: {HOW_TO_GET[kind]}")


if __name__ == "__main__":
    main()
