"""Compares ways to reset under a writing crawler, on a fresh server, in alternating rounds. Prints Markdown."""

import argparse
import os
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from benchmarks import methods
from benchmarks.crawler import HOSTS, crawling
from tests.support.crawl import Crawl
from tests.support.processes import EXECUTABLE
from tests.support.servers import HOW_TO_GET, SERVERS, binary

# The table fits in memory. Durability, and MySQL's binlog, are as they come.
OPTIONS = {
    "mysql": ["--innodb-buffer-pool-size=4G", "--innodb-redo-log-capacity=2G"],
    "mariadb": ["--innodb-buffer-pool-size=4G", "--innodb-log-file-size=2G"],
    "postgres": ["--shared_buffers=4GB", "--max_wal_size=8GB"],
}
CASES = {"20%": (20, False), "1%": (1, False), "20%+index": (20, True), "1%+index": (1, True)}
METHODS = {
    "recrawl": methods.recrawl,
    "SQL-job": methods.sql_job,
    "released": methods.last_release,
    "UPDATE": methods.single_update,
    "UPDATE-RC": partial(methods.single_update, isolation="READ COMMITTED"),
    "django-mysql": methods.django_mysql,
}
COLUMNS = ("server", "rows", "case", "method", "run s", "x UPDATE", "worst ms", "p99 ms", "errors", "peak MB")


def fill(crawl, rows):
    crawl.sql(
        f"CREATE TABLE urls (id {crawl.auto_key}, url VARCHAR(255) NOT NULL, "
        "visited SMALLINT NOT NULL, seen INT DEFAULT 0)"
    )
    crawl.sql("CREATE TABLE digits (n INT PRIMARY KEY)")
    crawl.insert("digits", "n", [(n,) for n in range(1000)])
    parts = ["'https://h'", f"(i % {HOSTS})", "'.example/page/'", "i"]
    url = f"CONCAT({', '.join(parts)})" if crawl.server else " || ".join(parts)
    for start in range(1, rows, 100_000):
        crawl.sql(
            f"INSERT INTO urls (id, url, visited) "
            f"SELECT i, {url}, 1 "
            f"FROM (SELECT {start} + a.n * 1000 + b.n AS i FROM digits a, digits b WHERE a.n < 100) numbers ORDER BY i"
        )
    crawl.sql("CREATE UNIQUE INDEX by_url ON urls (url)")
    if crawl.kind == "postgres":
        crawl.sql(f"SELECT setval('urls_id_seq', {rows})")
    crawl.cli("migrate")


def skip_rows(crawl, percent, seed):
    """Marks a pseudo-random share of the rows, the same for each method of a round."""
    scatter = f"abs(hashint8(id + {seed}000000000))" if crawl.kind == "postgres" else f"CRC32(CONCAT({seed}, '/', id))"
    crawl.sql(f"UPDATE urls SET visited = -1 WHERE MOD({scatter}, 100) < {percent}")


def settle(crawl):
    """So that no method pays for cleaning up after the one before it."""
    with crawl.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
        conn.exec_driver_sql("VACUUM ANALYZE urls" if crawl.kind == "postgres" else "ANALYZE TABLE urls")
    for _ in range(100):  # until the server's background work has died down
        before = cpu_seconds(crawl.server.process.pid)
        time.sleep(0.2)
        if cpu_seconds(crawl.server.process.pid) - before < 0.04:
            break


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(crawl, name, rows, percent, seed):
    skip_rows(crawl, percent, seed)
    settle(crawl)
    with crawling(crawl.engine, rows, seed) as samples:
        time.sleep(0.1)
        seconds, changed, peak = METHODS[name](crawl)
        ended = time.monotonic()
    assert changed > rows * percent / 200
    # recrawl's process also starts up and exits, which is not its run.
    start = ended - seconds - (0.3 if peak else 0)
    during = sorted(took for began, took, _ in samples if began + took > start)
    return {
        "seconds": seconds,
        "worst": during[-1] * 1000,
        "p99": during[int(len(during) * 0.99)] * 1000,
        "errors": sum(failed for *_, failed in samples),
        "peak": peak,
        "samples": [(began - start, took) for began, took, _ in samples],
    }


def compare(crawl, rows, case, names, rounds):
    percent = CASES[case][0]
    results = defaultdict(list)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(measure(crawl, name, rows, percent, number + 1))

    def median(name, figure):
        return statistics.median(result[figure] or 0 for result in results[name])

    for name in names:
        ratio = f"{median(name, 'seconds') / median('UPDATE', 'seconds'):.2f}" if "UPDATE" in names else ""
        figures = [
            f"{median(name, 'seconds'):.2f}",
            ratio,
            f"{median(name, 'worst'):.0f}",
            f"{median(name, 'p99'):.0f}",
        ]
        errors, peak = sum(result["errors"] for result in results[name]), median(name, "peak")
        print_row([crawl.kind, f"{rows / 1e6:g}M", case, name, *figures, errors, f"{peak:.0f}" if peak else ""])
    return results


def print_row(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name in (name for name in ("UPDATE", "django-mysql", "recrawl") if name in results):
        typical = sorted(results[name], key=lambda result: result["worst"])[len(results[name]) // 2]
        starts, ends, ms = zip(*((at, at + took, took * 1000) for at, took in typical["samples"]), strict=True)
        [dots] = axes.plot(starts, ms, ".", markersize=4, label=name)
        axes.hlines(ms, starts, ends, color=dots.get_color())  # as long as the write waited
    axes.set(yscale="log", xlim=(-0.1, None), xlabel="seconds into the reset", ylabel="each crawler write, ms")
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)


def idle_share(crawl, seconds):
    daemon = crawl.start("serve", launcher=[EXECUTABLE])
    daemon.wait_log("database ready")
    time.sleep(3)
    before = cpu_seconds(daemon.pid)
    time.sleep(seconds)
    share = (cpu_seconds(daemon.pid) - before) / seconds
    daemon.stop()
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--millions", nargs="+", type=float, default=[1, 10], help="table sizes")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--idle", type=int, default=120, help="seconds to watch an idle daemon; 0 to skip")
    parser.add_argument("--plot", type=Path, help="draw the first case's latencies into this file")
    arguments = parser.parse_args()
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    idle = None
    for kind in arguments.servers:
        if not binary(kind):
            print(f"{kind} is skipped. To get it: {HOW_TO_GET[kind]}")
            continue
        for rows in (int(millions * 1e6) for millions in arguments.millions):
            with SERVERS[kind](*OPTIONS[kind], durable=True) as server, Crawl(server, None) as crawl:
                crawl.settings["database_url"] += "?sslmode=disable"  # as for the other methods
                fill(crawl, rows)
                for case in sorted(arguments.cases, key=lambda case: CASES[case][1]):
                    if CASES[case][1] and "by_status" not in str(sa.inspect(crawl.engine).get_indexes("urls")):
                        crawl.sql("CREATE INDEX by_status ON urls (visited)")
                    left_out = {"UPDATE-RC", "django-mysql"} if kind == "postgres" else set()
                    results = compare(
                        crawl, rows, case, [n for n in arguments.methods if n not in left_out], arguments.rounds
                    )
                    if arguments.plot:
                        plot(results, arguments.plot)
                        arguments.plot = None
                if arguments.idle and idle is None:
                    idle = idle_share(crawl, arguments.idle)
    if idle is not None:
        print(f"\nThe idle daemon used {idle:.2%} of a core over {arguments.idle} s.")


if __name__ == "__main__":
    main()
