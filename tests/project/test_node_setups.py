"""The Node example with a new account, and with no cooldown table."""

import os
import subprocess

import pytest

from tests.conftest import first_install, only, program
from tests.project.test_node_example import example  # noqa: F401
from tests.support.servers import free_port, wait_for

pytestmark = [pytest.mark.slow, first_install]


def crawl_everything(crawl, folder, **variables):
    """Runs the crawler until no URL is pending, and returns what it printed."""
    command, env = [program("node", "nodejs"), "crawler.js"], os.environ | variables
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as crawler:
        try:
            wait_for(lambda: 0 not in crawl.statuses() or crawler.poll() is not None)
        finally:
            crawler.terminate()
        return crawler.stdout.read()


@only("mysql")
def test_an_account_that_has_never_logged_in(crawl, example):  # noqa: F811
    """One login by any other client would fill the server's cache, and hide the fault until the next restart."""
    crawl.create([("not a URL, so it is finished without a fetch", 0)])
    crawl_everything(crawl, example, DATABASE_URL=crawl.account("SELECT, UPDATE ON urls"))
    assert crawl.statuses() == [1]


@only("mysql")
def test_cooldowns_in_memory_spare_a_host_and_need_no_table(crawl, example):  # noqa: F811
    dead_host = f"http://127.0.0.1:{free_port()}"
    crawl.create([(f"{dead_host}/first", 0), (f"{dead_host}/second", 0)])
    printed = crawl_everything(crawl, example, DATABASE_URL=crawl.url, COOLDOWNS="memory")
    assert (printed, crawl.statuses()) == (f"skipped {dead_host}/first, cooling for 3600 s\n", [-1, -1])
