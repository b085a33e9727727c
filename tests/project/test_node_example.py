"""The Node example crawls a flaky site on loopback into MySQL, with the daemon beside it."""

import json
import os
import shutil
import subprocess
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from datetime import timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.conftest import first_install, only, program
from tests.support.clock import fake_clock
from tests.support.processes import ROOT
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, first_install]

FAULTS = ("limited", "dated", "blocked", "empty", "slow")
AN_HOUR_OFF = "closed"  # this page fails once, and its host then cools until the test ends that
# Notes every release, and whether the URL's host was cooling at that moment.
AUDIT = """CREATE TRIGGER audit AFTER UPDATE ON urls FOR EACH ROW
INSERT INTO releases SELECT NEW.url, EXISTS (SELECT 1 FROM domain_cooldowns
    WHERE NEW.url LIKE CONCAT('http://', domain, '/%') AND cooldown_until > UTC_TIMESTAMP())
FROM DUAL WHERE OLD.visited = -1 AND NEW.visited = 0"""


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node") / "example"
    shutil.copytree(ROOT / "examples/node", folder, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run([program("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True, capture_output=True)
    return folder


def site(fetches):
    """Each port is a host. A page named after a fault has it twice, and then recovers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = self.path[1:]
            fetches[page].append(time.time())
            fault = page if len(fetches[page]) <= (1 if page == AN_HOUR_OFF else 2) else None
            time.sleep(6 if fault == "slow" else 0)
            statuses = {"limited": 429, "dated": 429, "blocked": 403, AN_HOUR_OFF: 503}
            waits = {"limited": "3", "dated": formatdate(time.time() + 4, usegmt=True), AN_HOUR_OFF: "3600"}
            with suppress(OSError):
                self.send_response(404 if page == "gone" else statuses.get(fault, 200))
                if fault in waits:
                    self.send_header("Retry-After", waits[fault])
                self.end_headers()
                self.wfile.write(b"" if fault == "empty" else b"<p>a page</p>")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


@only("mysql")
def test_every_page_that_recovers_is_finished_and_no_host_is_hurried(crawl, example):
    schema = (example / "schema.sql").read_text().split(";")[:-1]
    crawl.sql(*schema, "CREATE TABLE releases (url TEXT, was_cooling BOOL)", AUDIT)
    fetches = defaultdict(list)
    with ExitStack() as stack:
        for page in ("fine", "gone", AN_HOUR_OFF, *FAULTS):
            server = stack.enter_context(site(fetches))
            stack.callback(server.shutdown)
            urls = [(f"http://127.0.0.1:{server.server_port}/{name}",) for name in (page, f"{page}-sibling")]
            crawl.insert("urls", "url", urls)
        settings = {
            "cooldown_enabled": "true",
            "cooldown_timezone": "UTC",
            "cooldown_requeue": "true",
            "TZ": "Asia/Tokyo",
        }
        daemon = crawl.start("serve", reset_schedule="@every 2s", cooldown_schedule="@every 1s", **settings)
        env = os.environ | {
            "TZ": "Asia/Tokyo",
            "DATABASE_URL": crawl.url,
            "TIMEOUT_SECONDS": "3",
            "COOLDOWN_SECONDS": "1",
        }
        crawler = stack.enter_context(subprocess.Popen([program("node", "nodejs"), "crawler.js"], cwd=example, env=env))
        stack.callback(crawler.terminate)
        daemon.wait_log("held_cooldown=")
        is_long = "cooldown_until > UTC_TIMESTAMP() + INTERVAL 30 MINUTE"
        wait_for(lambda: crawl.sql(f"UPDATE domain_cooldowns SET cooldown_until = UTC_TIMESTAMP() WHERE {is_long}"))
        wait_for(lambda: set(crawl.statuses()) == {1}, 90)
    assert len(fetches["gone"]) == 1 and all(len(fetches[page]) >= 3 for page in FAULTS)
    for page in ("limited", "dated"):
        assert fetches[page][1] - fetches[page][0] >= 3 and fetches[f"{page}-sibling"][0] - fetches[page][0] >= 3
    releases = [was_cooling for _, was_cooling in crawl.sql("SELECT * FROM releases")]
    assert len(releases) >= 2 * len(FAULTS) and not any(releases)
    wait_for(lambda: daemon.metric("recrawl_cooldowns_expired_total") > 0)


def test_retry_after_in_each_of_its_forms(example):
    headers = ["120", "Thu, 01 Jan 1970 00:01:30 GMT", "Thursday, 01-Jan-70 00:01:30 GMT", "Thu Jan  1 00:01:30 1970"]
    headers += [None, "soon", "-5", "1.5", "9" * 30]
    seconds = f"{json.dumps(headers)}.map(header => flags.retryAfterSeconds(header, 7, 0))"
    script = f"import('./flags.js').then(flags => console.log({seconds}.join()))"
    output = subprocess.check_output(
        [program("node", "nodejs"), "-e", script], cwd=example, env=os.environ | {"TZ": "Asia/Tokyo"}
    )
    assert output == b"120,90,90,90,7,7,7,7,604800\n"


@only("mysql")
def test_a_site_that_goes_down_gets_only_probes_until_it_is_back(crawl, example):
    """The crawler keeps no cooldown table."""
    is_up, refused, served = threading.Event(), [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answers = is_up.is_set()
            (served if answers else refused).append(self.path)
            self.send_response(200 if answers else 503)
            self.end_headers()
            self.wfile.write(b"<p>a page</p>")

        def log_message(self, *_):
            pass

    crawl.sql((example / "schema.sql").read_text().split(";")[0])
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        crawl.insert("urls", "url", [(f"http://127.0.0.1:{server.server_port}/{page}",) for page in range(30)])
        env = os.environ | {"DATABASE_URL": crawl.url, "COOLDOWNS": "memory", "COOLDOWN_SECONDS": "0"}
        crawler = stack.enter_context(subprocess.Popen([program("node", "nodejs"), "crawler.js"], cwd=example, env=env))
        stack.callback(crawler.terminate)
        wait_for(lambda: set(crawl.statuses()) == {-1})
        refused.clear()
        daemon = crawl.start("serve", reset_schedule="@every 1s", retry_probe="1s,2s")
        wait_for(lambda: len(refused) >= 3, 60)
        is_up.set()
        wait_for(lambda: set(crawl.statuses()) == {1}, 90)
        assert daemon.stop() == 0
    releases = [run["rows_affected"] for run in reversed(crawl.history()) if run["rows_affected"]]
    assert max(releases[: len(refused)]) <= 2  # a probe, and once in a long while a URL whose slot has come
    assert len(set(refused)) == len(refused)
    assert len(served) == 30 and "domain_cooldowns" not in crawl.tables()


@only("mysql")
def test_auto_alone_gets_every_good_page_past_a_rate_limit_an_outage_and_empty_pages(crawl, example, tmp_path):
    """The crawler skips a cooling host's URLs without fetching them. The sites go by the daemon's faster clock."""
    limited, down, patchy = hosts = ("127.0.0.1", "127.0.0.2", "127.0.0.3")
    hour, load, served = 0, Counter(), set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host, page = self.server.server_address[0], int(self.path[1:])
            load[host, hour] += 1
            is_refused = (host == limited and load[host, hour] > 10) or (host == down and hour < 6)
            is_empty = host == patchy and page % 20 == 0
            self.send_response(503 if is_refused else 200)
            self.end_headers()
            self.wfile.write(b"" if is_empty else b"<p>a page</p>")
            if not (is_refused or is_empty):
                served.add((host, page))

        def log_message(self, *_):
            pass

    good = {(host, page) for host in hosts for page in range(60) if host != patchy or page % 20}
    crawl.sql((example / "schema.sql").read_text().split(";")[0])
    with ExitStack() as stack:
        for host in hosts:
            server = stack.enter_context(ThreadingHTTPServer((host, 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            crawl.insert("urls", "url", [(f"http://{host}:{server.server_port}/{page}",) for page in range(60)])
        env = os.environ | {"DATABASE_URL": crawl.url, "COOLDOWNS": "memory", "COOLDOWN_SECONDS": "1"}
        crawler = stack.enter_context(subprocess.Popen([program("node", "nodejs"), "crawler.js"], cwd=example, env=env))
        stack.callback(crawler.terminate)
        faked, step = fake_clock(tmp_path, timedelta())
        daemon = crawl.start("serve", retry="auto", **faked)
        daemon.wait_log("database ready")
        wait_for(lambda: 0 not in crawl.statuses())
        # The ports are part of the URLs, so their slots differ each time, and a page may back off for days.
        while served != good and hour < 30 * 24:
            time.sleep(1)  # the crawler's cooldowns end
            runs, hour = daemon.runs(), hour + (1 if hour < 24 else 12)
            step(timedelta(hours=hour))
            wait_for(lambda runs=runs: daemon.runs() > runs and 0 not in crawl.statuses())
    assert served == good and crawl.statuses().count(1) == len(good)
    assert sum(count for (host, _), count in load.items() if host == down) < 60 + 10
