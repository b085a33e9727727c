"""Releasing a host's URLs when its cooldown ends: through an index, or gathered with other hosts."""

from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from jobs.queue.tables import host_index
from jobs.queue.tables.hosts import Host, HostList
from tests.conftest import on_servers, only

START = datetime(2027, 1, 1, tzinfo=UTC)
HOT = ["hot.example", "HOT.Example", "hot.example.", " hot.example", "https://hot.example/", "hot.example:8080"]
OTHERS = ["not-hot.example", "www.hot.example", "hôt.example", "", None]


def with_host_column(crawl, hosts):
    crawl.sql(f"CREATE TABLE urls (id {crawl.auto_key}, url VARCHAR(255), host VARCHAR(255), visited INT)")
    crawl.insert("urls", "url host visited", [("", host, -1) for host in hosts])
    crawl.with_cooldowns().settings.update(urls_host_column="host", cooldown_requeue="true")


def released_hosts(crawl):
    return [host for (host,) in crawl.sql("SELECT host FROM urls WHERE visited = 0 ORDER BY id")]


def advice(crawl):
    return next(row["message"] for row in crawl.report("check")["findings"] if row["topic"] == "requeue")


def test_a_host_index_finds_every_spelling_and_reads_no_other_hosts_rows(crawl):
    crowd = [f"h{n % 100}.example" for n in range(3000)]
    with_host_column(crawl, [*OTHERS, *HOT, "Faß.example", "xn--fa-hia.example", "fass.example", *crowd])
    crawl.sql(advice(crawl).rpartition(": ")[2], "ANALYZE TABLE urls" if crawl.family == "mysql" else "ANALYZE urls")
    assert "through the index `urls_by_host`" in advice(crawl)
    with crawl.queue() as queue, patch.object(host_index, "_VALUES_PER_READ", 7):
        urls = queue.urls()
        read = urls.skipped_pages(HostList([(Host("hot.example"), START)], subdomains=False))
        assert len(HOT) <= sum(len(page.keys) for page in read(None, urls.last_key())) <= len(HOT) + len(OTHERS)
    crawl.cool(("hot.example", -1), ("faß.example", -1))
    assert crawl.run("cooldown").counts.cooldowns_expired == 2
    assert released_hosts(crawl) == [*HOT, "Faß.example", "xn--fa-hia.example"]


@only("postgres")
def test_an_index_that_keeps_no_order_is_not_used(crawl):
    with_host_column(crawl, HOT + OTHERS)
    crawl.sql("CREATE INDEX hashed ON urls USING hash (host)")
    assert "This index would help" in advice(crawl)
    crawl.cool(("hot.example", -1))
    crawl.run("cooldown")
    assert released_hosts(crawl) == HOT


@only("sqlite")
def test_a_wildcard_covers_the_subdomains_of_its_domain(crawl):
    with_host_column(crawl, ["hot.example", "www.hot.example", "a.b.hot.example", "www.not-hot.example"])
    crawl.sql("CREATE INDEX by_host ON urls (host)")
    crawl.cool(("*.hot.example", 600))
    assert "match no URL" not in crawl.cli("check").out
    assert crawl.run().counts.held["cooldown"] == 2
    assert released_hosts(crawl) == ["hot.example", "www.not-hot.example"]
    crawl.sql("UPDATE urls SET visited = -1", "UPDATE domain_cooldowns SET cooldown_until = cooldown_until - 601")
    crawl.run("cooldown")
    assert released_hosts(crawl) == ["www.hot.example", "a.b.hot.example"]


@only("sqlite")
def test_ended_cooldowns_are_gathered_so_that_requeueing_takes_a_tenth_of_the_time(crawl):
    with_host_column(crawl, ["a.example", "b.example", "c.example"])
    crawl.cool(*((f"{name}.example", START + timedelta(minutes=minute)) for minute, name in enumerate("abc", 1)))
    with crawl.queue() as queue:
        job = queue.job("cooldown")
        queue.install_at(START, job.name)

        def released_after(minute):
            assert queue.run_due(job.name, START + timedelta(minutes=minute)).state == "success"
            return len(released_hosts(crawl))

        assert released_after(1) == 1
        crawl.sql("UPDATE recrawl_runs SET duration_seconds = 30")  # as if the table were large
        assert [released_after(minute) for minute in (2, 3, 5)] == [1, 1, 1]
        assert crawl.value("SELECT COUNT(*) FROM domain_cooldowns") == 2
        assert released_after(6) == 3 and crawl.value("SELECT COUNT(*) FROM domain_cooldowns") == 0


@on_servers
def test_a_cooldown_stays_until_its_locked_url_is_out(crawl, shorten):
    with_host_column(crawl, ["a.example", "a.example", "b.example"])
    crawl.cool(("a.example", -1), ("b.example", -1))
    shorten(LOCK_PATIENCE=0.5)
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM urls WHERE id = 1 FOR UPDATE")
        assert crawl.run("cooldown").status == "partial"
    assert crawl.statuses() == [-1, 0, 0] and crawl.sql("SELECT domain FROM domain_cooldowns") == [("a.example",)]
    assert crawl.run("cooldown").counts.cooldowns_expired == 1 and crawl.statuses() == [0, 0, 0]
