"""`crawl` is a new database. How a test chooses its kinds:

- `@only("mysql", ...)` narrows the kinds that it can run on.
- Each case runs on one of them, and cases take different ones. With `--every-database` it runs on all.
- `@every_database` is for a test in which the kind matters. `make test-slow` runs it on the other dialects too.
  MySQL and MariaDB are one dialect, and cases take turns at the two.

Our own tables are there already, from the script of `recrawl migrate --sql`.
A test that is marked `@first_install` starts without them.
"""

import functools
import gc
import os
import sys
import zlib
from collections import defaultdict
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import scheduler.daemon.serve  # noqa: F401  # so that `shorten` finds its constants
from tests.support.crawl import Crawl
from tests.support.processes import holders_of
from tests.support.servers import HOW_TO_GET, SERVERS, binary, programs, shared_folder, shared_server

KINDS = ("mysql", "mariadb", "postgres", "sqlite")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def only(*kinds):
    return pytest.mark.parametrize("crawl", kinds, indirect=True)


on_servers = only(*KINDS[:3])
own_server, every_database, first_install = (
    pytest.mark.own_server,
    pytest.mark.every_database,
    pytest.mark.first_install,
)


def missing(what, how):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} not found. To get it: {how}")


def program(name, package=None):
    return next(iter(programs(name)), None) or missing(name, f"apt-get install {package or name}")


def server_class(kind):
    return SERVERS[kind] if binary(kind) else missing(kind, HOW_TO_GET[kind])


def server_of(kind):
    return None if kind == "sqlite" else shared_server(server_class(kind).kind)


@pytest.fixture(scope="session")
def own_server_of():
    """Each worker starts these when a test asks for one."""
    with ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(server_class(kind)()))


@pytest.fixture
def crawl(request, own_server_of, tmp_path):
    kind = request.param
    is_own = kind != "sqlite" and request.node.get_closest_marker("own_server")
    with Crawl(own_server_of(kind) if is_own else server_of(kind), tmp_path) as crawl:
        if not request.node.get_closest_marker("first_install"):
            crawl.install()
        yield crawl
        print(crawl.logs())  # pytest shows this only if the test has failed


@pytest.fixture
def shorten(crawl, monkeypatch):
    """`shorten(LOCK_PATIENCE=1)` replaces a wait in this process, and in those that `crawl` starts."""

    def shorten(**waits):
        crawl.waits |= waits
        for constant, seconds in waits.items():
            for module in holders_of(constant):
                monkeypatch.setattr(module, constant, seconds)

    return shorten


def pytest_addoption(parser):
    parser.addoption("--every-database", action="store_true", help="run each case on every kind of database")
    parser.addoption("--setups", type=int, default=48, help="how many set-ups of the reset to draw")


def pytest_configure():
    shared_folder()  # before the workers start


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-database"):
        items[:] = _shared_out(items)
    items.sort(key=_place_in_line)


def _place_in_line(item):
    """Tests that mostly wait are mixed among those that compute, and the end is left to the shortest."""
    if item.path.name == "test_soak.py":
        return 0
    # Each test gets a fixed, arbitrary place. Slower kinds of test are kept to an earlier part of the run.
    part_of_the_run = {"process": 0.8, "database": 0.95}.get(item.path.parent.name, 1)
    if item.get_closest_marker("slow"):
        part_of_the_run = 0.5
    return part_of_the_run * zlib.crc32(item.nodeid.encode())


def _cases(items):
    """Tests that differ only in their database, by a name without it."""
    cases = defaultdict(list)
    for item in items:
        name, _, parameters = item.nodeid.partition("[")
        cases[name + parameters.replace(_kind(item), "", 1)].append(item)
    return cases


def _shared_out(items):
    """Each case gets one of its databases. A test marked `every_database` also gets any dialect that it lacks."""
    chosen, covered = [], set()
    for case, kinds in _cases(items).items():
        chosen.append(kinds[zlib.crc32(case.encode()) % len(kinds)])
        covered.add(_test_and_dialect(chosen[-1]))
    for item in items:
        if item.get_closest_marker("every_database") and _test_and_dialect(item) not in covered:
            item.add_marker(pytest.mark.slow)
            chosen.append(item)
            covered.add(_test_and_dialect(item))
    return chosen


def _test_and_dialect(item):
    return item.nodeid.partition("[")[0], _kind(item).replace("mariadb", "mysql")


def _kind(item):
    return item.callspec.params.get("crawl", "") if hasattr(item, "callspec") else ""


def pytest_collection_finish():
    """Otherwise each full collection of garbage goes through every imported library and every collected test."""
    if sys.version_info < (3, 14):  # From then on, Hypothesis takes a frozen generator for one that nobody holds.
        gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    narrowed = any("crawl" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "crawl" in metafunc.fixturenames and not narrowed:
        metafunc.parametrize("crawl", KINDS, indirect=True)


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])]
    for reason in sorted(set(reasons)):
        terminalreporter.write_line(f"{reasons.count(reason)} tests skipped: {reason}", yellow=True)
