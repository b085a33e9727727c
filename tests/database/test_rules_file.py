"""RECRAWL_RETRY_RULES and RECRAWL_URLS_ERROR_COLUMN at work."""

import signal

import pytest

from benchmarks.simulation import AUTO
from tests.conftest import every_database, only
from tests.support.play import DOWN, UP, Play, at
from tests.support.servers import wait_for

RULES = """\
[[rule]]
host = "*.Partner.example"
max_per_host = 3

[[rule]]
error = "*enotfound*"
backoff = "2d"

[[rule]]
host = "banned.example"
release = false

[[rule]]
host = "*"
max_per_host = 1
backoff = "off"
"""


def create(crawl, tmp_path, rules, rows, error_type="TEXT"):
    """Each row is a host and an error."""
    crawl.sql(f"CREATE TABLE urls (id {crawl.auto_key}, url VARCHAR(255), visited INT, problem {error_type})")
    crawl.insert(
        "urls", "url visited problem", [(f"https://{host}/{n}", -1, why) for n, (host, why) in enumerate(rows)]
    )
    (tmp_path / "rules.toml").write_text(rules)
    crawl.settings |= {"retry_rules": tmp_path / "rules.toml", "urls_error_column": "problem"}


@every_database
def test_the_first_matching_rule_that_sets_a_limit_wins(crawl, tmp_path):
    rows = [("www.partner.example", None)] * 4 + [("partner.example", "")] * 2 + [("banned.example", "403")]
    create(crawl, tmp_path, RULES, [*rows, ("gone.example", "getaddrinfo ENOTFOUND \x1b[2J gone.example")])
    assert crawl.run().counts.held == {"rule": 1, "host_limit": 2}
    crawl.sql("UPDATE urls SET visited = -1")
    listed = [(row["reason"], row["error"][:11], row["rules"]) for row in crawl.report("urls")["urls"]]
    assert listed[3] == (None, "-1", [1, 13]) and listed[5] == (None, "-1", [13])
    assert listed[6:] == [("rule", "403", [9, 13]), ("backoff", "getaddrinfo", [5, 13])]
    assert [row["rules"] for row in crawl.report("hosts")["hosts"]] == [[1, 13], [13], [9, 13], [5, 13]]
    assert f"rule at line 9 of {tmp_path}" in " ".join(crawl.cli("explain", "https://banned.example/6").out.split())
    explained = crawl.cli("explain", "https://gone.example/7").out
    assert "ENOTFOUND" in explained and "\x1b" not in explained


def test_a_cap_for_one_error_leaves_the_hosts_other_urls_their_turns(crawl, tmp_path):
    rows = [("a.example", 429)] * 20 + [("a.example", 503)] * 20
    create(crawl, tmp_path, "[[rule]]\nerror = 429\nmax_per_host = 2", rows, error_type="INT")
    with crawl.queue(**AUTO) as queue:
        play = Play(crawl, queue)
        for hour in range(0, 30, 3):
            play.reset(hour)
            assert crawl.value("SELECT COUNT(*) FROM urls WHERE visited = 0 AND problem = 429") <= 2
            play.fetch(UP)
    assert crawl.statuses()[20:] == [1] * 20


@only("sqlite")
def test_a_rules_own_limit_counts_every_failure_under_auto(crawl, tmp_path):
    create(crawl, tmp_path, '[[rule]]\nerror = "*ENOTFOUND*"\nmax_attempts = 2', [("gone.example", "ENOTFOUND")])
    with crawl.queue(**AUTO) as queue:
        play = Play(crawl, queue)
        assert len(play.hours(range(0, 200, 20), DOWN)) == 2
    assert play.result.counts.held == {"parked": 1}


@only("postgres", "mysql")
@every_database
def test_without_an_error_column_the_error_is_the_status(crawl, tmp_path):
    labels = "ENUM ('new', 'done', 'timeout', 'blocked')"
    crawl.sql(f"CREATE TYPE state AS {labels}" if crawl.kind == "postgres" else "SELECT 1")
    crawl.sql(
        f"CREATE TABLE urls (id INT PRIMARY KEY, url TEXT, visited {'state' if crawl.kind == 'postgres' else labels})"
    )
    crawl.sql("INSERT INTO urls VALUES (1, 'https://a.example/1', 'timeout'), (2, 'https://a.example/2', 'blocked')")
    (tmp_path / "rules.toml").write_text('[[rule]]\nerror = "blocked"\nrelease = false')
    statuses = {"urls_status_pending": "new", "urls_status_visited": "done", "urls_status_skipped": "timeout,blocked"}
    crawl.run(at=at(0), retry_rules=tmp_path / "rules.toml", **statuses)
    assert crawl.statuses() == ["new", "blocked"]


@only("sqlite")
def test_sighup_reads_the_rules_again_and_a_bad_edit_keeps_the_old_ones(crawl, tmp_path):
    create(crawl, tmp_path, '[[rule]]\nhost = "*"\nrelease = false', [("a.example", "x"), ("b.example", "y")])
    daemon = crawl.start("serve", reset_schedule="@every 1s")
    daemon.wait_log("held_rule=2")
    (tmp_path / "rules.toml").write_text('[[rule]]\nerror = "y"\nrelease = "no"')
    daemon.signal(signal.SIGHUP)
    daemon.wait_log("(?s)not reloaded[^\n]*line 3.*held_rule=2")
    assert "rules.toml, line 3" in crawl.cli("run", "reset", code=2).err
    (tmp_path / "rules.toml").write_text('[[rule]]\nerror = "y"\nrelease = false')
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: crawl.statuses() == [0, -1])


@only("sqlite")
@pytest.mark.parametrize("command", ["check", "run reset"])
def test_a_wrong_error_column_is_refused(crawl, command):
    assert (
        crawl.create([-1])
        .report(*command.split(), urls_error_column="eror", code=2)["error"]["message"]
        .startswith("RECRAWL_URLS_ERROR_COLUMN")
    )
