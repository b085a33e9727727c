"""One bad row never stops the others, and rows that we cannot see are never taken for success."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from config.times import EPOCH
from tests.conftest import every_database, only
from tests.support.servers import wait_for

THREE_HOSTS = [(f"https://{host}.example/", -1) for host in "abc"]
REFUSE = {
    "mysql": [
        "CREATE TRIGGER refuse BEFORE UPDATE ON urls FOR EACH ROW "
        "IF {rows} THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'not this one'; END IF"
    ],
    "postgres": [
        "CREATE FUNCTION refuse() RETURNS trigger AS $$ BEGIN RAISE 'not this one'; END $$ LANGUAGE plpgsql",
        "CREATE TRIGGER refuse BEFORE UPDATE ON urls FOR EACH ROW WHEN ({rows}) EXECUTE FUNCTION refuse()",
    ],
    "sqlite": [
        "CREATE TRIGGER refuse BEFORE UPDATE ON urls WHEN {rows} BEGIN SELECT RAISE(ABORT, 'not this one'); END"
    ],
}


def refuse(crawl, rows):
    crawl.sql(*(statement.format(rows=rows) for statement in REFUSE[crawl.family]))


@pytest.mark.parametrize("policy", [{}, {"retry_max_attempts": 5, "retry_max_per_host": 9999}], ids=["plain", "policy"])
@every_database
def test_a_row_that_breaks_a_unique_index_is_left_and_named(crawl, policy):
    crawl.create([-1] * 10_000).sql("CREATE UNIQUE INDEX one_of_each ON urls (url, visited)")
    crawl.insert("urls", "url visited", [(crawl.value("SELECT url FROM urls WHERE id = 300"), 0)])
    report = crawl.report("run", "reset", code=1, **policy)
    assert (report["status"], report["rows_affected"], report["rows_failed"]) == ("partial", 9999, 1)
    message = report["error"]["message"]
    assert "key 300" in message and ("one_of_each" in message or "UNIQUE" in message) and report["rows_locked"] == 0
    assert crawl.sql("SELECT id FROM urls WHERE visited = -1") == [(300,)] and crawl.history()[0]["rows_failed"] == 1
    if policy:
        assert crawl.open_releases() == [key for key in range(1, 10_001) if key != 300]


def test_rows_that_a_trigger_refuses_are_tried_again_until_it_lets_them_through(crawl):
    crawl.create([-1] * 700).owe_one_run()
    refuse(crawl, "NEW.id IN (1, 2, 300, 700)")
    daemon = crawl.start("serve")
    daemon.wait_log("status=partial rows_affected=696 .*rows_failed=4.*not this one")
    crawl.sql(
        "UPDATE urls SET visited = -1 WHERE id = 5", "DROP TRIGGER refuse" + " ON urls" * (crawl.kind == "postgres")
    )
    wait_for(daemon.runs)
    assert [(run["status"], run["rows_affected"], run["rows_failed"]) for run in crawl.history()] == [
        ("success", 700, 0)
    ]
    assert crawl.sql("SELECT id FROM urls WHERE visited = -1") == [(5,)]


@pytest.mark.slow
def test_a_run_stops_early_if_most_rows_are_refused(crawl):
    refuse(crawl.create([-1] * 5000), "NEW.id > 0")
    report = crawl.report("run", "reset", code=1)
    assert (report["status"], report["rows_affected"]) == ("failure", 0) and 0 < report["rows_failed"] < 100
    assert "stopped early" in report["error"]["message"] and "not this one" in report["error"]["message"]


@only("postgres")
def test_known_bad_rows_do_not_keep_a_resumed_run_from_the_good_ones(crawl):
    crawl.create([-1] * 600).owe_one_run()
    refuse(crawl, "NEW.id <= 40")
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM urls WHERE id > 200 FOR UPDATE")
        crawl.start("serve").wait_log("run finished")
    wait_for(lambda: crawl.statuses().count(0) == 560)


@only("mysql", "mariadb")
def test_a_statement_that_cannot_be_rolled_back_is_not_tried_again(crawl, tmp_path):
    crawl.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT CHECK (n < 9)) ENGINE=MyISAM", "INSERT INTO t VALUES (1, 0), (2, 8)"
    )
    (tmp_path / "jobs.sql").write_text(
        "-- name: add\n-- schedule: @every 10000d\n-- catch-up: on\nUPDATE t SET n = n + 1"
    )
    crawl.settings |= {"sql_jobs": tmp_path / "jobs.sql", "reset_schedule": "off"}
    with crawl.queue() as queue:
        queue.install_at(EPOCH, "add")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs("failure", "add"))
    assert daemon.stop() == 0 and "may stay done" in daemon.err
    crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
    with crawl.queue() as queue:
        assert queue.run_due("add") is None
    assert crawl.sql("SELECT n FROM t ORDER BY id") == [(1,), (8,)]


@only("postgres")
def test_many_bad_rows_at_the_front_do_not_stop_the_rest(crawl):
    refuse(crawl.create([-1] * 2000), "NEW.id <= 100")
    report = crawl.report("run", "reset", code=1)
    assert (report["status"], report["rows_affected"], report["rows_failed"]) == ("partial", 1900, 100)


@only("postgres")
@pytest.mark.parametrize("policy", [None, "SELECT"])
def test_row_level_security_that_hides_every_row_is_named(crawl, policy):
    url = crawl.create([-1]).account("SELECT, UPDATE ON urls")
    crawl.settings |= {"database_url": url, "state_enabled": "false"}
    daemon = crawl.start("serve", reset_schedule="@every 1s")
    wait_for(daemon.runs)
    policies = [f"CREATE POLICY p ON urls FOR {policy} USING (true)"] if policy else []
    crawl.sql("ALTER TABLE urls ENABLE ROW LEVEL SECURITY", *policies, "UPDATE urls SET visited = -1")
    daemon.wait_log("status=failure.*row-level security")
    assert daemon.stop() == 0
    for command in (["check"], ["run", "reset"]):
        assert "row-level security" in crawl.report(*command, code=2)["error"]["message"]
    crawl.sql(f"CREATE POLICY ours ON urls TO u{crawl.name} USING (true)")
    assert "row-level security" in crawl.cli("check").out and crawl.report("run", "reset")["rows_affected"] == 1


def test_a_null_that_enters_the_key_in_mid_run_fails_the_resumed_run_with_its_cause(crawl):
    crawl.sql("CREATE TABLE urls (id INT UNIQUE, visited INT)")
    crawl.insert("urls", "id visited", [(n, -1) for n in range(3000)])
    crawl.owe_one_run()
    first = crawl.start_in_mid_run("serve")
    first.signal(signal.SIGTERM)
    first.wait()
    crawl.sql("INSERT INTO urls VALUES (NULL, 1)")
    crawl.start("serve").wait_log(r"status=failure.*key changed in mid-run, from \(id\).*NULL")
    crawl.hold_back_the_next_try()
    assert -1 in crawl.statuses() and crawl.report("run", "reset")["status"] == "success" and -1 not in crawl.statuses()


@only("mysql", "mariadb")
def test_a_key_that_cannot_be_paged_through_is_explained(crawl):
    crawl.sql("CREATE TABLE urls (id INT, flag BIT(1), visited INT, PRIMARY KEY (id, flag))")
    crawl.sql("INSERT INTO urls VALUES (1, 0, -1)")
    [key] = (finding["message"] for finding in crawl.report("check")["findings"] if finding["topic"] == "key")
    assert "`flag` is BIT" in key and "Add a primary key" not in key
    assert crawl.report("run", "reset")["rows_affected"] == 1


def cooldown_list(crawl, column, times, **settings):
    crawl.create(THREE_HOSTS).sql(
        f"CREATE TABLE domain_cooldowns (domain VARCHAR(99) PRIMARY KEY, cooldown_until {column})"
    )
    lenient = ["SET SESSION sql_mode = ''"] if crawl.family == "mysql" else []
    for host, stored in times.items():
        crawl.sql(*lenient, "INSERT INTO domain_cooldowns VALUES (:host, :time)", host=f"{host}.example", time=stored)
    crawl.settings |= {"cooldown_enabled": "true", "cooldown_timezone": "UTC", "cooldown_requeue": "true", **settings}


def listed(crawl):
    return sorted(host[0] for (host,) in crawl.sql("SELECT domain FROM domain_cooldowns"))


def assert_only_a_is_held(crawl, stored):
    """Host a has the bad row, and the cooldowns of b and c have ended."""
    expiry = crawl.cli("run", "cooldown")
    assert (listed(crawl), crawl.statuses()) == (["a"], [-1, 0, 0])
    assert "host=a.example" in expiry.err and str(stored) in expiry.err
    assert crawl.run().counts.held["cooldown"] == 1
    assert crawl.report("cooldown", "remove", "a.example")["removed"] == 1
    assert crawl.report("run", "reset")["rows_affected"] == 1


def test_a_cooldown_that_is_no_date_holds_its_host_alone(crawl):
    ended = "2020-01-01T00:00:00Z"
    cooldown_list(crawl, "VARCHAR(40)", {"a": "Invalid Date", "b": ended, "c": ended})
    assert "a.example is held" in str(crawl.report("check")["findings"])
    assert_only_a_is_held(crawl, "Invalid Date")


@only("mysql", "mariadb")
def test_a_cooldown_with_a_zero_month_holds_its_host_alone(crawl):
    cooldown_list(crawl, "DATETIME", {"a": "2026-00-00", "b": "2020-01-01", "c": "2020-01-01"})
    assert_only_a_is_held(crawl, "2026-00-00")


def test_seconds_among_milliseconds_hold_their_host_alone(crawl):
    cooldown_list(
        crawl, "BIGINT", {"a": 1600000000, "b": 16 * 10**11, "c": 16 * 10**11}, cooldown_time_format="epoch_ms"
    )
    assert_only_a_is_held(crawl, 1600000000)


@only("sqlite")
def test_a_column_that_turns_mostly_wrong_fails_the_runs(crawl):
    cooldown_list(crawl, "TEXT", {})
    crawl.insert("domain_cooldowns", "domain cooldown_until", [(f"h{n}.example", "soon") for n in range(3)])
    assert "no time in a known format" in crawl.run().error.message and crawl.statuses() == [-1] * 3


@pytest.mark.parametrize("form", ["epoch", "epoch_ms"])
def test_the_largest_safe_integer_means_for_ever(crawl, form):
    cooldown_list(crawl, "BIGINT", {"a": 9007199254740991}, cooldown_time_format=form)
    done = crawl.cli("run", "reset")
    assert crawl.statuses() == [-1, 0, 0] and "unreadable" not in done.err
    assert crawl.report("run", "cooldown")["cooldowns_expired"] == 0


@only("postgres")
def test_a_year_that_python_cannot_hold_means_for_ever(crawl):
    cooldown_list(crawl, "TIMESTAMPTZ", {"a": "275760-09-13 00:00:00Z"})
    assert crawl.run().counts.held["cooldown"] == 1


@only("mysql", "mariadb")
def test_a_zero_date_is_not_cooling_and_is_expired_like_any_other(crawl):
    cooldown_list(crawl, "DATETIME", {"a": "0000-00-00", "b": "2020-01-01", "c": "0000-00-00"})
    end = crawl.report("cooldown", "add", "c.example", "--for", "1h")["until"]
    assert crawl.report("run", "cooldown")["cooldowns_expired"] == 2 and crawl.statuses() == [0, 0, -1]
    assert crawl.report("cooldown", "list")["cooldowns"] == [{"host": "c.example", "until": end}]


@only("sqlite")
@pytest.mark.parametrize(
    "stored",
    [
        "2027-01-01 05:00:00 +0000 UTC",
        "2027-01-01 14:00:00.000000001 +0900 JST m=+3600.012",
        "2027-01-01 02:00:00 -0300 -03",
        "2027-01-01 05:00:00 UTC",
    ],
)
def test_times_as_go_and_ruby_print_them(crawl, stored):
    cooldown_list(crawl, "TEXT", {"a": stored}, cooldown_timezone=None)
    end, second = datetime(2027, 1, 1, 5, tzinfo=UTC), timedelta(seconds=1)
    assert [crawl.run(at=at).counts.held["cooldown"] for at in (end - second, end + second)] == [1, 0]
