"""The cooldown list: holding, expiry, and the many ways in which crawlers store it."""

import re
import signal
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import ada_url
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.queue.tables.hosts import Host, HostList, host_of_entry, host_of_url
from tests.conftest import every_database, first_install, on_servers, only
from tests.support.crawl import OnBatch
from tests.support.proxy import Proxy
from tests.support.servers import wait_for

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
A_AND_B = [("https://a.example/1", -1), ("https://b.example/1", -1)]


def listed(crawl):
    return sorted(host for (host,) in crawl.sql("SELECT domain FROM domain_cooldowns"))


@pytest.mark.parametrize(
    ("entry", "url", "subdomains", "covered"),
    [
        ("xn--fa-hia.example", "https://faß.example/", False, True),
        ("faß.example", "https://fass.example/", False, False),
        ("a_b.example", "http://A_B.example/x", False, True),
        ("[::1]", "http://[0:0::1]:8080/", False, True),
        ("::1", "http://[::1]/", False, True),
        ("example.com.", "https://user:pw@Example.com/", False, True),
        ("example.com", "https://example.com./", False, True),
        ("example.com", " https:\\\\exam\tple.com\\x", False, True),
        ("example.com", "https://example.com:8443/", False, True),
        ("example.com:8443", "https://example.com:8443/", False, True),
        ("example.com:8443", "https://example.com/", False, False),
        ("example.com:443", "https://example.com/", False, True),
        ("example.com:80", "https://example.com/", False, False),
        ("https://example.com", "http://example.com/", False, True),
        ("example.com", "https://www.example.com/", False, False),
        ("example.com", "https://a.b.example.com/", True, True),
        ("example.com", "https://badexample.com/", True, False),
        ("example.com", "https://example.com@other.example/", True, False),
    ],
)
def test_hosts_are_compared_as_a_node_crawler_sees_them(entry, url, subdomains, covered):
    assert (host_of_url(url) in HostList([(host_of_entry(entry), NOON)], subdomains=subdomains)) is covered


def test_what_has_no_host():
    assert [host_of_url(url) for url in ("", "/page", "mailto:a@b.example", "http://a b/")] == [None] * 4
    assert host_of_entry("example.com") == Host("example.com", None)


@given(st.lists(st.sampled_from(["a", "z9", "0", "0x1", "-", "--", "xn--", "xn--bcher-kva", ".", "A"]), max_size=6))
def test_a_host_is_what_the_standards_parser_makes_of_it(parts):
    url = f"https://{''.join(parts)}"
    name = ada_url.check_url(url) and ada_url.URL(url).hostname.removesuffix(".")
    assert host_of_url(url) == (Host(name, 443) if name else None)


def test_the_reset_holds_cooling_hosts_and_passes_what_it_cannot_parse(crawl):
    crawl.create([*A_AND_B, ("https://c.example/", -1), ("no url", -1), (None, -1)])
    crawl.with_cooldowns([("a.example", -60), ("A.example", 3600), ("b.example", None), ("c.example", -60)])
    assert crawl.report("run", "reset", "--dry-run")["top_hosts"]["held"] == {"a.example": 1}
    report = crawl.report("run", "reset")
    assert (report["rows_affected"], report["held"]["cooldown"], report["urls_unparsed"]) == (4, 1, 2)
    assert crawl.statuses() == [-1, 0, 0, 0, 0]


def test_a_url_that_holds_a_separator_is_read_whole(crawl):
    crawl.create([("https://b.example/\x1f2\x1fhttps://a.example/", -1), *A_AND_B]).with_cooldowns([("a.example", 60)])
    crawl.cli("run", "reset")
    assert crawl.statuses() == [0, -1, 0]


def test_a_host_column_is_used_in_place_of_the_url(crawl):
    crawl.create([("a.example", -1), ("b.example", -1)]).with_cooldowns([("a.example", 60)])
    crawl.cli("run", "reset", urls_host_column="url")
    assert crawl.statuses() == [-1, 0]


def test_a_cooldown_added_in_mid_run_is_seen(crawl):
    crawl.create([("https://b.example/", -1)] * 5001 + [("https://a.example/", -1)] * 5).with_cooldowns()
    result = crawl.run(listener=OnBatch(lambda: crawl.cool(("a.example", 3600))))
    assert (result.counts.rows_affected, result.counts.held["cooldown"]) == (5001, 5)


def test_the_reset_fails_if_the_list_cannot_be_read(crawl):
    crawl.create([-1] * 6000).with_cooldowns()
    result = crawl.run(listener=OnBatch(lambda: crawl.sql("DROP TABLE domain_cooldowns")))
    assert result.status == "failure" and crawl.statuses()[-1] == -1


def test_expiry_with_duplicate_rows_requeues_only_hosts_that_are_free(crawl):
    crawl.create([*A_AND_B, ("https://c.example/", -1)])
    crawl.with_cooldowns([("a.example", -9), ("a.example", 3600), ("b.example", -9), ("b.example", -5), ("d", None)])
    for flags in (["--dry-run"], []):
        assert len(listed(crawl)) == 5
        report = crawl.report("run", "cooldown", *flags, cooldown_requeue="true")
        assert (report["cooldowns_expired"], report["rows_affected"]) == (3, 1)
    assert (listed(crawl), crawl.statuses()) == (["a.example", "d"], [-1, 0, -1])


def test_expiry_alone_releases_nothing(crawl):
    crawl.create(A_AND_B).with_cooldowns([("a.example", -9)])
    daemon = crawl.start("serve", cooldown_schedule="@every 1s")
    wait_for(lambda: daemon.metric("recrawl_cooldowns_expired_total") == 1)
    wait_for(lambda: daemon.metric("recrawl_cooldowns_active") == 0)
    assert (listed(crawl), crawl.statuses()) == ([], [-1, -1])


@on_servers
def test_with_nothing_expired_the_url_table_is_not_touched(crawl):
    crawl.create(A_AND_B, table="pages").with_cooldowns([("a.example", 60)]).cli("migrate", urls_table="pages")
    with Proxy(crawl.server.port) as proxy:
        proxy.records = True
        crawl.cli("run", "cooldown", database_url=proxy.route(crawl.url), cooldown_requeue="true", urls_table="pages")
    assert b"domain_cooldowns" in proxy.seen and not re.search(rb"(FROM|UPDATE) \S*pages", proxy.seen)


@pytest.mark.parametrize("keyed", [True, False])
def test_a_cooldown_extended_while_it_is_being_expired_stays(crawl, keyed):
    crawl.create(A_AND_B).with_cooldowns([("a.example", -9), ("b.example", -9)])
    if not keyed:
        crawl.sql(
            "ALTER TABLE domain_cooldowns RENAME TO old",
            "CREATE TABLE domain_cooldowns AS SELECT domain, cooldown_until FROM old",
        )
    assert ("no usable key" in crawl.cli("check").out) is not keyed
    extend = f"UPDATE domain_cooldowns SET cooldown_until = {int(time.time()) + 3600} WHERE domain = 'a.example'"
    result = crawl.run("cooldown", listener=OnBatch(lambda: crawl.sql(extend)), cooldown_requeue="true")
    assert (result.counts.cooldowns_expired, listed(crawl)) == (1, ["a.example"])


@on_servers
def test_expiry_does_not_wait_for_a_row_that_the_crawler_holds(crawl):
    crawl.create([]).with_cooldowns([("a.example", -9)] + [(f"h{n}.example", -9) for n in range(59)])
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql(f"UPDATE domain_cooldowns SET cooldown_until = {int(time.time()) + 3600} WHERE id = 1")
        assert crawl.report("run", "cooldown")["cooldowns_expired"] == 59  # so many that MySQL would rather scan
    assert listed(crawl) == ["a.example"]


@on_servers
def test_a_crash_between_release_and_expiry(crawl):
    crawl.create(A_AND_B, audited=True).with_cooldowns([("a.example", -9)])
    crawl.settings |= {"cooldown_requeue": "true", "lease_duration": "2s"}
    crawl.owe_one_run("cooldown")
    with Proxy(crawl.server.port) as proxy:
        proxy.trap(lambda: daemon.signal(signal.SIGKILL), at=rb"DELETE FROM .domain_cooldowns")
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url))
        assert daemon.wait().code == -9
    assert (listed(crawl), crawl.statuses()) == (["a.example"], [0, -1])
    crawl.sql("UPDATE urls SET visited = -1")
    successor = crawl.start("serve")
    wait_for(lambda: successor.runs(job="cooldown"))
    assert [(run["rows_affected"], run["cooldowns_expired"]) for run in crawl.history()] == [(1, 1)]
    assert (listed(crawl), crawl.statuses()) == ([], [-1, -1])


def assert_ends_at_noon(crawl, column, stored, **variables):
    crawl.create(A_AND_B).sql(
        f"CREATE TABLE domain_cooldowns (domain VARCHAR(99) PRIMARY KEY, cooldown_until {column})"
    )
    crawl.insert("domain_cooldowns", "domain cooldown_until", [("a.example", stored)])
    crawl.settings |= {"cooldown_enabled": "true", **variables}
    before, after = NOON - timedelta(seconds=2), NOON + timedelta(seconds=2)
    assert (
        crawl.run(at=before).counts.held["cooldown"],
        crawl.run("cooldown", at=before).counts.cooldowns_expired,
    ) == (
        1,
        0,
    )
    assert (crawl.run(at=after).counts.held["cooldown"], crawl.run("cooldown", at=after).counts.cooldowns_expired) == (
        0,
        1,
    )
    end = datetime.fromisoformat(crawl.report("cooldown", "add", "b.example", "--for", "2h")["until"])
    assert abs(end - datetime.now(UTC) - timedelta(hours=2)) < timedelta(minutes=5)
    assert crawl.report("cooldown", "list")["cooldowns"] == [{"host": "b.example", "until": end.isoformat()}]


@pytest.mark.parametrize("column", ["DATETIME", "TIMESTAMP"])
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles"])
@every_database
def test_wall_times_are_read_in_the_crawlers_zone(crawl, column, zone):
    column = "TIMESTAMP(3)" if crawl.kind == "postgres" and column == "DATETIME" else column
    assert_ends_at_noon(crawl, column, f"{NOON.astimezone(ZoneInfo(zone)):%F %T}", cooldown_timezone=zone)


@pytest.mark.parametrize(
    ("column", "stored", "variables"),
    [
        ("INT", int(NOON.timestamp()), {"cooldown_time_format": "epoch"}),
        ("DOUBLE PRECISION", NOON.timestamp() + 0.25, {"cooldown_time_format": "epoch"}),
        ("BIGINT", int(NOON.timestamp()) * 1000, {"cooldown_time_format": "epoch_ms"}),
        ("BIGINT", int(NOON.timestamp()) * 10**6, {"cooldown_time_format": "epoch_us"}),
        ("BIGINT", int(NOON.timestamp()) - 3600, {"cooldown_time_format": "epoch", "cooldown_duration": "1h"}),
        ("VARCHAR(40)", "2027-01-01T12:00:00.000Z", {}),
        ("VARCHAR(40)", "2027-01-01 21:00:00.000 +09:00", {}),
    ],
)
@every_database
def test_other_ways_to_store_the_time(crawl, column, stored, variables):
    assert_ends_at_noon(crawl, column, stored, **variables)


@only("sqlite")
def test_an_epoch_as_text_in_a_column_with_no_type(crawl):
    assert_ends_at_noon(crawl, "", str(int(NOON.timestamp())), cooldown_time_format="epoch")


@only("postgres")
@pytest.mark.parametrize("column", ["TIMESTAMP", "TIMESTAMPTZ"])
def test_a_cooldown_without_an_end(crawl, column):
    crawl.create(A_AND_B).sql(f"CREATE TABLE domain_cooldowns (domain TEXT PRIMARY KEY, cooldown_until {column})")
    crawl.sql("INSERT INTO domain_cooldowns VALUES ('a.example', 'infinity'), ('b.example', '-infinity')")
    crawl.cli("run", "reset", cooldown_enabled="true", cooldown_timezone="UTC")
    assert crawl.statuses() == [-1, 0]


@only("sqlite")
def test_statuses_that_cannot_match_do_not_lose_the_requeue(crawl):
    crawl.sql("CREATE TABLE urls (id INTEGER PRIMARY KEY, url TEXT, visited TEXT)")
    crawl.with_cooldowns([("a.example", -9)]).sql("INSERT INTO urls VALUES (1, 'http://a.example/', 'failed')")
    crawl.cli("run", "cooldown", code=2, cooldown_requeue="true")
    assert listed(crawl) == ["a.example"]


@only("postgres")
def test_a_time_with_a_zone_needs_no_setting(crawl):
    assert_ends_at_noon(crawl, "TIMESTAMPTZ", NOON)


@pytest.mark.parametrize(
    ("column", "stored", "form", "message"),
    [
        ("TIMESTAMP", "2027-01-01 12:00:00", "datetime", "RECRAWL_COOLDOWN_TIMEZONE"),
        ("TIMESTAMP", "2027-01-01 12:00:00", "epoch", "Use datetime"),
        ("BIGINT", 1800000000, "datetime", "epoch"),
        ("BIGINT", 1800000000000, "epoch", "That looks like epoch_ms"),
        ("BIGINT", 1800000000, "epoch_ms", "That looks like epoch."),
    ],
)
def test_a_time_that_would_be_misread_is_refused_by_the_jobs(crawl, column, stored, form, message):
    crawl.create(A_AND_B).sql(f"CREATE TABLE domain_cooldowns (domain VARCHAR(99), cooldown_until {column})")
    crawl.insert("domain_cooldowns", "domain cooldown_until", [("a.example", stored)])
    for job in ("reset", "cooldown"):
        assert message in crawl.cli("run", job, code=2, cooldown_enabled="true", cooldown_time_format=form).err
    assert (listed(crawl), crawl.statuses()) == (["a.example"], [-1, -1])


def test_an_orms_table_is_cleared_kept_and_added_to(crawl):
    table, until, blocked = map(crawl.quote, ("DomainCooldowns", "blockedUntil", "isBlocked"))
    crawl.create(A_AND_B).sql(
        f"CREATE TABLE {table} (id {crawl.auto_key}, hostname VARCHAR(99), {until} TIMESTAMP NULL, {blocked} BOOLEAN, "
        f"{crawl.quote('updatedAt')} {'TIMESTAMP' if crawl.kind == 'postgres' else 'DATETIME'} NOT NULL)"
    )
    hint = "RECRAWL_COOLDOWN_TABLE=DomainCooldowns RECRAWL_COOLDOWN_HOST_COLUMN=hostname "
    hint += "RECRAWL_COOLDOWN_TIME_COLUMN=blockedUntil"
    assert hint in crawl.cli("check").out
    crawl.settings |= dict(pair.split("=") for pair in hint.split()) | {
        "cooldown_enabled": "true",
        "cooldown_flag_column": "isBlocked",
        "cooldown_timezone": "UTC",
        "cooldown_expire": "clear",
    }
    for host in ("a.example", "b.example"):
        crawl.cli("cooldown", "add", host, "--for", "1h")
    assert crawl.report("cooldown", "remove", "b.example")["removed"] == 1
    later, state = datetime.now(UTC) + timedelta(hours=2), f"SELECT {until} IS NULL, {blocked} FROM {table} ORDER BY id"
    assert crawl.run("cooldown", at=later, cooldown_expire="keep").counts.cooldowns_expired == 0
    assert crawl.sql(state) == [(False, True), (True, False)]
    assert crawl.run("cooldown", at=later).counts.cooldowns_expired == 1
    crawl.cli("cooldown", "add", "b.example", "--for", "1h")
    assert crawl.sql(state) == [(True, False), (False, True)]


@first_install
def test_only_migrate_creates_the_list_and_add_never_shortens(crawl):
    crawl.create(A_AND_B)
    crawl.settings |= {"cooldown_enabled": "true", "cooldown_timezone": "UTC"}
    assert "recrawl migrate" in crawl.cli("run", "reset", code=2).err
    crawl.cli("migrate")
    first, shorter, longer = (
        crawl.report("cooldown", "add", "Faß.example.", "--for", span)["until"] for span in ("2h", "1h", "3h")
    )
    assert first == shorter < longer and listed(crawl) == ["xn--fa-hia.example"]
    assert "not recalled" in crawl.cli("cooldown", "add", "a.example", "--for", "90m").out
    findings = crawl.cli("check").out
    assert "a.example ends in 1h" in findings and "No URL matches 1 cooling host: xn--fa-hia.example" in findings
    assert "not a host" in crawl.cli("cooldown", "add", "a b", "--for", "1h", code=2).err
    crawl.cli("cooldown", "remove", "faß.example")
    assert listed(crawl) == ["a.example"]


LOST_WITH_THE_ROW = {
    "a column": ["ALTER TABLE domain_cooldowns ADD strikes INT"],
    "a cascade": [
        "ALTER TABLE urls RENAME TO unused",
        "CREATE TABLE urls (id INTEGER PRIMARY KEY, url VARCHAR(99), visited INT, domain VARCHAR(99), "
        "FOREIGN KEY (domain) REFERENCES domain_cooldowns (domain) ON DELETE CASCADE)",
        "INSERT INTO urls VALUES (1, 'https://a.example/', -1, 'a.example')",
    ],
}


@pytest.mark.parametrize("loss", LOST_WITH_THE_ROW)
def test_by_default_an_ended_cooldown_is_kept_if_more_would_go_with_it(crawl, loss):
    crawl.create([("https://a.example/", -1)]).sql(
        "CREATE TABLE domain_cooldowns (domain VARCHAR(99) PRIMARY KEY, cooldown_until BIGINT)",
        "INSERT INTO domain_cooldowns VALUES ('a.example', 1500000000)",
        *LOST_WITH_THE_ROW[loss],
    )
    crawl.settings |= {"cooldown_enabled": "true", "cooldown_time_format": "epoch"}
    if crawl.server:
        url = crawl.account("SELECT, UPDATE ON urls", "SELECT, UPDATE, DELETE ON domain_cooldowns")
        assert crawl.report("run", "cooldown", database_url=url, state_enabled="false")["cooldowns_expired"] == 0
    assert crawl.report("run", "cooldown")["cooldowns_expired"] == 0
    assert "clear" in crawl.cli("run", "cooldown", code=2, cooldown_requeue="true").err
    assert crawl.report("cooldown", "remove", "a.example")["removed"] == 1
    assert crawl.statuses() == [-1] and crawl.value("SELECT COUNT(*) FROM domain_cooldowns") == 1
