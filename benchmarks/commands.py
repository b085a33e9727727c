"""Times each command as a whole process under `auto`, on each database and at each size. Prints Markdown."""

import argparse
import tempfile
import time
from contextlib import ExitStack, nullcontext

from benchmarks.crawler import crawling
from benchmarks.methods import peak_megabytes
from benchmarks.speed import OPTIONS, fill, print_row, settle
from tests.support.crawl import Crawl
from tests.support.processes import EXECUTABLE
from tests.support.servers import SERVERS

EIGHTH = "id * 2654435761 % 4294967291 % 8"  # It scatters the rows into eight equal parts.
MARKED_BY_A_BUG, SKIPPED = f"{EIGHTH} = 0", f"{EIGHTH} = 1"
READING = (
    "run reset --dry-run",
    "urls --csv",
    "hosts --limit 20",
    "explain https://h7.example/page/7",
    "explain h7.example",
    "status",
    "report",
    "check",
)


class Timings:
    def __init__(self, crawl):
        self.crawl, self.seconds, self.stalls, self.peak = crawl, {}, {}, 0

    def command(self, name, *arguments):
        began = time.monotonic()
        process = self.crawl.start(*(arguments or name.split()), launcher=[EXECUTABLE])
        self.peak = max(self.peak, peak_megabytes(process))
        self.seconds[name] = time.monotonic() - began
        assert process.code == 0, process.err

    def update(self, name, statement):
        began = time.monotonic()
        self.crawl.sql(statement)
        self.seconds[name] = time.monotonic() - began

    def under_a_crawler(self, rows, action, name, *arguments):
        """Also note the crawler's slowest write. The simulated crawler needs a server."""
        if self.crawl.server:
            settle(self.crawl)
        with crawling(self.crawl.engine, rows, 1) if self.crawl.server else nullcontext([]) as samples:
            action(name, *arguments)
        self.stalls[name] = max((took for _, took, _ in samples), default=None)


def measure(crawl, rows):
    fill(crawl, rows)
    crawl.settings["retry"] = "auto"
    timings = Timings(crawl)

    marking = f"UPDATE urls SET visited = -1 WHERE {MARKED_BY_A_BUG}"
    for action, name, arguments in [
        (timings.update, "the UPDATE", [marking]),
        (timings.command, "mark --where", ["mark", "skipped", "--where", MARKED_BY_A_BUG]),
    ]:
        timings.under_a_crawler(rows, action, name, *arguments)
        crawl.sql("UPDATE urls SET visited = 1 WHERE visited <> 1")
    timings.command("mark, one key", "mark", "visited", 1)
    timings.command("mark, 20,000 keys", "mark", "visited", *range(1, rows, rows // 20_000))

    crawl.sql(f"UPDATE urls SET visited = -1 WHERE {SKIPPED} OR id = 7")
    timings.command("run reset")
    crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0")
    for command in READING:
        timings.command(command)
    timings.command("pause --host h8.example")
    timings.command("run reset --force")
    timings.command("mark skipped --host h9.example")
    timings.command("revive --all")
    crawl.sql("DELETE FROM urls WHERE visited = 0")
    timings.command("run reset, after the crawler has deleted", "run", "reset")
    return timings


def on_a_fresh_database(kind, rows):
    with ExitStack() as stack:
        server = None if kind == "sqlite" else stack.enter_context(SERVERS[kind](*OPTIONS[kind], durable=True))
        crawl = stack.enter_context(Crawl(server, stack.enter_context(tempfile.TemporaryDirectory())))
        if server:
            crawl.settings["database_url"] += "?sslmode=disable"  # as for the UPDATE
        return measure(crawl, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=[*SERVERS, "sqlite"], default=[*SERVERS, "sqlite"])
    parser.add_argument("--millions", nargs="+", type=float, default=[0.1, 2], help="table sizes")
    arguments = parser.parse_args()
    results = [
        [on_a_fresh_database(kind, int(size * 1e6)) for size in arguments.millions] for kind in arguments.servers
    ]

    def row(name, figure):
        print_row([name, *(" / ".join(map(figure, sizes)) for sizes in results)])

    print_row([f"seconds at {' / '.join(f'{size:g}M' for size in arguments.millions)} rows", *arguments.servers])
    print_row(["---"] * (len(results) + 1))
    for name in results[0][0].seconds:
        row(name, lambda timings, name=name: f"{timings.seconds[name]:.1f}")
    for name in results[0][0].stalls:
        row(f"longest wait under {name}, ms", lambda timings, name=name: _milliseconds(timings.stalls[name]))
    row("peak of any command, MB", lambda timings: f"{timings.peak:.0f}")


def _milliseconds(seconds):
    return "-" if seconds is None else f"{seconds * 1000:.0f}"


if __name__ == "__main__":
    main()
