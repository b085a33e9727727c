"""What a release writes: further assignments, and statuses that are NULL or booleans."""

import pytest

from tests.conftest import every_database, only

pytestmark = every_database

SET = "note = 'back: 100%, :x %(y)s', was = visited, releases = releases + 1 -- why not"


def with_notes(crawl):
    crawl.create([("https://a.example/", -1), ("https://b.example/", -1), ("https://b.example/2", 1)])
    crawl.sql("ALTER TABLE urls ADD note VARCHAR(50)", "ALTER TABLE urls ADD was INT")
    return crawl


def notes(crawl):
    return crawl.sql("SELECT visited, note, was, releases FROM urls ORDER BY id")


@pytest.mark.parametrize("policy", [{}, {"retry_backoff": "1d"}], ids=["plain", "policy"])
def test_further_assignments_go_with_each_release(crawl, policy):
    with_notes(crawl).cli("run", "reset", "--dry-run", urls_set=SET, **policy)
    crawl.cli("run", "reset", urls_set=SET, **policy)
    assert notes(crawl) == [(0, "back: 100%, :x %(y)s", -1, 1)] * 2 + [(1, None, None, 0)]


def test_they_go_with_a_requeue_too(crawl):
    with_notes(crawl).with_cooldowns([("a.example", -9)]).cli("run", "cooldown", cooldown_requeue="true", urls_set=SET)
    assert [row[2:] for row in notes(crawl)] == [(-1, 1), (None, 0), (None, 0)]


def test_they_go_with_the_single_statement_too(crawl):
    crawl.sql("CREATE TABLE urls (visited INT, n INT)", "INSERT INTO urls VALUES (-1, 5), (1, 5)")
    crawl.cli("run", "reset", urls_set="n = n + 1")
    assert crawl.sql("SELECT visited, n FROM urls ORDER BY 1") == [(0, 6), (1, 5)]


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        ("note = NULL, ID = id + 1", "part of the key"),
        ("url = 'x'", "the URL"),
        ("visited = 1", "the status"),
        ("nte = NULL", "Did you mean `note`?"),
        ("note = missing + 1", "the server refuses it"),
    ],
)
def test_wrong_assignments_are_refused_before_anything_is_changed(crawl, assignments, cause):
    message = with_notes(crawl).report("run", "reset", code=2, urls_set=assignments)["error"]["message"]
    assert message.startswith("RECRAWL_URLS_SET") and cause in message and crawl.statuses() == [-1, -1, 1]


@pytest.mark.parametrize("policy", [{}, {"retry_max_attempts": 1}], ids=["plain", "policy"])
@pytest.mark.parametrize(
    ("column", "labels", "stored"),
    [
        ("VARCHAR(9)", ("failed", "NULL", "done"), ("failed", None, "done")),
        ("VARCHAR(9)", ("NULL,failed", "new", "done"), (None, "new", "done")),
        ("BOOLEAN", ("false", "NULL", "true"), (False, None, True)),
        ("BOOLEAN", ("true", "false", "NULL"), (True, False, None)),
    ],
)
def test_null_and_booleans_as_statuses(crawl, column, labels, stored, policy):
    skipped, pending, visited = stored
    crawl.sql(f"CREATE TABLE urls (id INT PRIMARY KEY, url VARCHAR(99), visited {column})")
    crawl.insert("urls", "id url visited", [(n, f"https://a.example/{n}", status) for n, status in enumerate(stored)])
    names = ("urls_status_skipped", "urls_status_pending", "urls_status_visited")
    crawl.settings |= dict(zip(names, labels, strict=True)) | policy
    with crawl.queue() as queue:
        assert queue.urls().count() == {"pending": 1, "skipped": 1, "visited": 1, "other": 0}
    assert crawl.run().counts.rows_affected == 1 and crawl.statuses() == [pending, pending, visited]
    crawl.sql("UPDATE urls SET visited = :status WHERE id = 0", status=skipped)
    assert crawl.run().counts.held["parked"] == bool(policy)


@only("mysql")
def test_a_bit_as_the_status_and_a_null_that_the_column_cannot_hold(crawl):
    crawl.sql("CREATE TABLE urls (id INT PRIMARY KEY, visited BIT NOT NULL)", "INSERT INTO urls VALUES (1, 1), (2, 0)")
    crawl.settings["urls_status_skipped"] = "true"
    assert "is NOT NULL" in crawl.cli("run", "reset", code=2, urls_status_pending="NULL").err
    assert crawl.report("run", "reset", urls_status_pending="false")["rows_affected"] == 1
    assert crawl.value("SELECT SUM(visited) FROM urls") == 0
