"""No content of the URL table makes a reset outgrow the memory that deploy/kubernetes.yaml gives it."""

import zlib

import pytest
from psycopg.types.datetime import DateLoader

from benchmarks.retries import measured
from jobs.admin import listing
from jobs.queue.forecast import Forecast
from jobs.queue.tables.hosts import host_of_entry, host_of_url
from tests.conftest import first_install, only
from tests.database.test_retries import START
from tests.support.sql_jobs import write_jobs

pytestmark = pytest.mark.slow

LIMIT_MB = 200


def fill(crawl, rows, url):
    crawl.create([]).sql(
        f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {rows}) "
        f"INSERT INTO urls (url, visited) SELECT {url}, -1 FROM numbers"
    )


def test_a_host_longer_than_dns_allows_is_unparsed():
    longest = "a." * 126 + "b"
    assert host_of_url(f"https://{longest}./").name == host_of_entry(longest).name == longest
    assert host_of_url(f"https://{longest}b/") is host_of_entry(f"{longest}b") is None


@only("sqlite")
def test_huge_hosts_and_urls(crawl):
    fill(crawl, 6000, "CASE WHEN n % 2 THEN 'https://' ELSE 'ftp://' END || 'a.example/' || n || HEX(ZEROBLOB(15000))")
    crawl.insert("urls", "url visited", [("https://" + "a." * 20_000 + "example/", -1)])
    crawl.with_cooldowns([("b.example", 600)]).settings.update(cooldown_subdomains="true", retry_max_per_host=10)
    process, peak = measured(crawl, "run", "reset", "--json")
    assert (process.json["rows_affected"], process.json["urls_unparsed"]) == (11, 1) and peak < LIMIT_MB


@only("sqlite")
@first_install
def test_half_a_million_hosts_under_a_cap(crawl):
    fill(crawl, 500_000, "'https://www.host-' || n || '.example/page'")
    process, peak = measured(crawl, "run", "reset", "--dry-run", "--json", retry_max_per_host=10)
    assert process.json["rows_affected"] == 500_000 and peak < LIMIT_MB


@only("mysql")  # where every batch names its rows in a list of keys
def test_a_resets_memory_does_not_follow_the_rows_that_it_releases(crawl):
    crawl.sql(f"CREATE TABLE urls (id {crawl.auto_key}, visited INT)", "INSERT INTO urls (visited) VALUES (-1)")
    crawl.cli("migrate")
    _, for_one_row = measured(crawl, "run", "reset")
    crawl.sql("UPDATE urls SET visited = -1", *["INSERT INTO urls (visited) SELECT visited FROM urls"] * 20)
    process, peak = measured(crawl, "run", "reset", "--json")
    assert process.json["rows_affected"] == 2**20 and peak - for_one_row < 30


def test_long_urls_are_read_whole_though_a_page_holds_only_their_start(crawl):
    urls = [f"https://{'u' * size}@a.example/{'é' * size}" for size in (1, 480, 490, 500, 3000)]
    for kind in ("TEXT", *(["BLOB"] if crawl.family == "mysql" else [])):
        crawl.sql("DROP TABLE IF EXISTS urls", f"CREATE TABLE urls (id {crawl.auto_key}, url {kind}, visited INT)")
        crawl.insert("urls", "url visited", [(url, -1) for url in [*urls, None]])
        with crawl.queue(retry_track="true") as queue:
            assert queue.urls().read([1, 2, 3, 4, 5]).url_crcs == [zlib.crc32(url.encode()) for url in urls]
            listed = [(row.url, row.host) for row in listing.skipped_urls(Forecast(queue.with_rules, START))]
        assert listed == [*((url, "a.example") for url in urls), ("", None)]


@only("postgres")
def test_a_connection_leaves_no_class_behind(crawl, tmp_path):
    """psycopg keeps each class of loader that it has seen."""
    write_jobs(crawl, tmp_path, job="SELECT 1")
    crawl.run("job")
    before = len(DateLoader.__subclasses__())
    crawl.run("job")
    assert len(DateLoader.__subclasses__()) == before
