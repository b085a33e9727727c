"""`check` gives advice that works, and no advice that is wrong."""

import shlex
from datetime import UTC
from pathlib import Path

import pytest

from config.jobfiles.crontab import parse_crontab
from config.settings import Settings
from config.times import EPOCH
from jobs.admin.check import crontab
from tests.conftest import every_database, first_install, only

pytestmark = first_install

# The table, its columns, the status column, and the values of a pending, a finished, a skipped and another row.
SHAPES = {
    "feapder": ("spider_task", {"url": "VARCHAR(255)", "state": "INT"}, "state", (0, 1, -1, 2)),
    "StormCrawler": (
        "urls",
        {"url": "VARCHAR(255)", "status": "VARCHAR(16) DEFAULT 'DISCOVERED'", "host": "VARCHAR(128)"},
        "status",
        ("DISCOVERED", "FETCHED", "FETCH_ERROR", "ERROR"),
    ),
    "pyspider": (
        "news",
        {"url": "VARCHAR(255)", "status": "INT", "taskid": "VARCHAR(64)", "fetch": "TEXT"},
        "status",
        (1, 2, 3, 4),
    ),
    "Prisma": (
        "Job",
        {"targetUrl": "VARCHAR(255)", "crawlStatus": "VARCHAR(16)", "httpStatus": "INT"},
        "crawlStatus",
        ("PENDING", "COMPLETED", "FAILED", "RUNNING"),
    ),
    "hand-made": (
        "crawl_queue",
        {"url": "VARCHAR(255)", "status": "VARCHAR(16)"},
        "status",
        ("pending", "done", "retry later", "processing"),
    ),
}


def pasted(text):
    """The variables that a shell would get from the suggested lines."""
    return dict(shlex.split(line)[0].split("=", 1) for line in text.splitlines() if line.startswith("RECRAWL_"))


def warnings(crawl, **variables):
    findings = crawl.report("check", **variables)["findings"]
    return [each["message"] for each in findings if each["level"] == "warning" and each["topic"] != "hazard"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_suggested_settings_release_the_right_rows(crawl, shape):
    table, columns, status, values = SHAPES[shape]
    definitions = ", ".join(f"{crawl.quote(name)} {kind}" for name, kind in columns.items())
    crawl.sql(
        f"CREATE TABLE {crawl.quote(table)} (id {crawl.auto_key}, {definitions})",
        "CREATE TABLE accounts (id INT, status VARCHAR(9))",
        "CREATE TABLE fetch_log (url VARCHAR(255), http_status INT)",
    )
    crawl.insert(table, list(columns)[:2], [(f"https://h.example/{value}", value) for value in values])
    crawl.settings |= pasted(crawl.cli("check", code=2).out) | {"retry_backoff": "1d"}
    report = crawl.report("check")
    assert "1 pending, 1 skipped, 1 visited, 1 other" in str(report) and report["suggested_settings"] == {}
    crawl.run()
    pending, finished, _, other = values
    rows = crawl.sql(f"SELECT {crawl.quote(status)} FROM {crawl.quote(table)} ORDER BY id")
    assert rows == [(pending,), (finished,), (pending,), (other,)]


@only("postgres")
def test_an_enum_gives_its_labels_even_when_the_table_is_empty(crawl):
    crawl.sql("CREATE TYPE s AS ENUM ('QUEUED', 'DONE', 'FAILED')", 'CREATE TABLE "Job" (id INT, url TEXT, status s)')
    suggested = crawl.report("check", code=2)["suggested_settings"]
    assert list(suggested.values()) == ["Job", "status", "QUEUED", "DONE", "FAILED"]


@only("sqlite")
def test_a_status_that_cannot_be_guessed_is_left_to_the_user(crawl):
    crawl.sql("CREATE TABLE links (url TEXT, state TEXT)", "INSERT INTO links VALUES ('a', 'new'), ('b', 'kaputt')")
    text = crawl.cli("check", code=2).out
    assert "# Set RECRAWL_URLS_STATUS_SKIPPED too" in text and "`kaputt`" in text
    assert "RECRAWL_URLS_STATUS_SKIPPED" not in pasted(text)


@only("sqlite")
def test_no_table_like_a_queue_gets_no_suggestion(crawl):
    crawl.sql("CREATE TABLE accounts (id INT, status TEXT)")
    assert crawl.report("check", code=2)["suggested_settings"] == {}


def test_rows_in_progress_are_no_reason_to_doubt_the_statuses(crawl):
    assert warnings(crawl.create([2, 2, 1])) == []
    crawl.sql("UPDATE urls SET visited = 3 WHERE id = 1")
    assert "RECRAWL_URLS_STATUS_*" in warnings(crawl)[0]


@pytest.mark.parametrize(
    ("line", "is_the_reset"),
    [
        ("node reset.js >> /var/log/reset.log 2>&1", True),
        ("node other.js", False),
        ('mysql crawl -e "UPDATE urls SET visited = 0 WHERE visited = -1"', True),
        ("psql -c 'update public.\"urls\" u set note=null, visited=0 where id > 5 and visited in (-2, -1)'", True),
        ("mysql crawl%UPDATE `urls` SET `visited`=0 WHERE `visited`=-1;", True),
        ('mysql crawl -e "UPDATE sessions SET active = 0 WHERE seen < NOW()" >> /var/log/reset.log', False),
        ('mysql crawl -e "UPDATE urls_archive SET visited = 0 WHERE visited = -1"', False),
        ('mysql crawl -e "UPDATE urls SET visited = 0 WHERE visited = 2"', False),
        ('mysql crawl -e "UPDATE urls SET priority = 0 WHERE visited = -1"', False),
        ("cd /app && git reset --hard", False),
        ("/app/reset-passwords.sh > /var/log/reset.log", False),
    ],
)
def test_only_a_line_like_the_reset_is_taken_for_it(line, is_the_reset, tmp_path):
    (tmp_path / "reset.js").write_text("db.run('UPDATE urls SET visited = 0 WHERE visited = -1')")
    parsed = parse_crontab(f"HOME={tmp_path}\n0 5 * * * {line}\n", UTC, Path("crontab"))
    found = crontab.findings(Settings(timezone="UTC"), parsed, "postgresql" if "psql" in line else "mysql", EPOCH)
    assert [finding.level for finding in found] == ["warning"] * is_the_reset


def test_a_pending_value_that_new_rows_do_not_get_is_doubted(crawl):
    crawl.sql(f"CREATE TABLE urls (id {crawl.auto_key}, url TEXT, visited VARCHAR(9) DEFAULT 'queued')")
    crawl.insert("urls", "visited", [("queued",), ("failed",)])
    crawl.settings |= {"urls_status_pending": "pending", "urls_status_skipped": "failed"}
    assert "set it to `queued`" in warnings(crawl)[0] and warnings(crawl, urls_status_pending="queued") == []
    assert "set it to `queued`" in crawl.cli("run", "reset").err


def test_a_cooldown_row_that_is_kept_by_default_is_pointed_out(crawl):
    crawl.create([]).with_cooldowns().sql("ALTER TABLE domain_cooldowns ADD strikes INT")
    [warning] = warnings(crawl)
    assert "RECRAWL_COOLDOWN_EXPIRE" in warning and "`strikes`" in warning
    assert warnings(crawl, cooldown_expire="delete") == []
    crawl.start("serve").wait_log("RECRAWL_COOLDOWN_EXPIRE.*`strikes`")


@only("sqlite")
def test_check_names_the_policy_of_an_env_file(crawl, tmp_path):
    (tmp_path / "env").write_text("RECRAWL_URLS_TABLE=urls\nexport RECRAWL_RETRY_BACKOFF=1d\n")
    assert warnings(crawl.create([]), env_file=tmp_path / "env") == []
    assert "1d" in crawl.cli("check", env_file=tmp_path / "env").out


@only("sqlite")
def test_check_reads_the_receivers_and_sends_nothing(crawl):
    good = crawl.create([]).cli("check", notify_url="json://me:s3cret@127.0.0.1:1/hook").out
    bad = crawl.cli("check", code=2, notify_url="nonsense://s3cret").out
    assert "Messages go to" in good and "RECRAWL_NOTIFY_URL" in bad and "s3cret" not in good + bad


@only("sqlite")
def test_what_check_lists_is_not_logged_too(crawl):
    crawl.create([-1]).with_cooldowns([("h1.example", 3600)] * 4)
    crawl.insert("domain_cooldowns", "domain cooldown_until", [("odd.example", "Invalid Date")])
    done = crawl.cli("check")
    assert "odd.example is held for now" in done.out and done.err == ""


def queue_with(crawl, statuses, table="queue", columns=""):
    crawl.sql(f"CREATE TABLE {table} (id INT PRIMARY KEY, url TEXT, status VARCHAR(20){columns})")
    crawl.insert(table, "id url status", [(key, f"/page/{key}", status) for key, status in enumerate(statuses.split())])


@only("sqlite")
@pytest.mark.parametrize(
    ("statuses", "skipped", "unplaced"),
    [
        ("new ok throttled server_error dns_error gone", "dns_error,server_error,throttled", "`gone`"),
        ("pending completed failed skipped", "skipped", "`failed`"),
    ],
)
def test_every_status_that_it_cannot_place_is_named(crawl, statuses, skipped, unplaced):
    queue_with(crawl, statuses)
    assert f"not placed: {unplaced}." in crawl.cli("check", code=2).out
    suggested = crawl.report("check", code=2)["suggested_settings"]
    assert suggested["RECRAWL_URLS_STATUS_SKIPPED"] == skipped
    assert f"The other rows hold {unplaced}." in crawl.cli("check", **suggested).out


@only("sqlite")
def test_no_other_table_is_suggested_than_the_one_that_is_named(crawl):
    queue_with(crawl, "pending done failed")
    crawl.sql("CREATE TABLE work (id INT PRIMARY KEY, phase INT)")
    assert crawl.report("check", urls_table="work", code=2)["suggested_settings"] == {}


@only("sqlite")
def test_urls_without_hosts_and_the_crawlers_own_retry_columns_are_pointed_out(crawl):
    queue_with(crawl, "0 1 -1", table="urls", columns=", attempts INT, next_fetch_at INT")
    out = crawl.cli("check", urls_status_column="status", retry="auto", urls_set="attempts = 0").out
    assert "3 of the first 3 URLs have no readable host" in out and "has `next_fetch_at`. If the crawler" in out


def messages(crawl, code=0, **settings):
    return "\n".join(each["message"] for each in crawl.report("check", code=code, **settings)["findings"])


def settings_in(text):
    """The settings in a message, as a shell would read them."""
    pairs = (word.split("=", 1) for word in shlex.split(text[text.index("RECRAWL_") :].partition("\n")[0]))
    return {name.removeprefix("RECRAWL_").lower(): value for name, value in pairs}


def test_a_crawlers_own_counter_gets_a_setting_to_paste(crawl):
    crawl.sql(f"CREATE TABLE urls (id {crawl.auto_key}, visited INT, try_count INT)")
    crawl.sql("INSERT INTO urls (visited, try_count) VALUES (-1, 3)")
    crawl.run(**settings_in(messages(crawl).partition("has `try_count`")[2]))
    assert crawl.sql("SELECT visited, try_count FROM urls") == [(0, 0)]


@every_database
def test_statuses_in_a_constraint_and_a_url_behind_a_key_are_suggested(crawl):
    crawl.sql(
        "CREATE TABLE url_strings (id INTEGER PRIMARY KEY, url VARCHAR(99))",
        "CREATE TABLE queued (id INTEGER PRIMARY KEY, url_id INT, status VARCHAR(9), "
        "FOREIGN KEY (url_id) REFERENCES url_strings (id), CHECK (status IN ('todo', 'done', 'retry')))",
        "INSERT INTO url_strings VALUES (1, 'https://a.example/')",
    )
    suggested = crawl.report("check", code=2)["suggested_settings"]
    crawl.settings |= {name.removeprefix("RECRAWL_").lower(): value for name, value in suggested.items()}
    crawl.sql("INSERT INTO queued VALUES (1, 1, 'retry')")
    assert crawl.report("run", "reset", "--host", "a.example")["rows_affected"] == 1


@only("mysql")
def test_statuses_in_a_columns_comment_are_suggested(crawl):
    crawl.sql("CREATE TABLE tasks (id INT KEY, url TEXT, state INT COMMENT '1: waiting, 2: done, 5: retry later')")
    suggested = crawl.report("check", code=2)["suggested_settings"]
    assert [suggested[f"RECRAWL_URLS_STATUS_{kind}"] for kind in ("PENDING", "VISITED", "SKIPPED")] == ["1", "2", "5"]


def test_a_cooldown_table_of_another_name_works_as_suggested_and_odd_times_are_told(crawl):
    kind = "TIMESTAMP" if crawl.kind == "postgres" else "DATETIME"
    crawl.create([("https://b.example/", -1)]).sql(
        f"CREATE TABLE bans (host VARCHAR(99) PRIMARY KEY, banned_until {kind})",
        "INSERT INTO bans VALUES ('a.example', NULL), ('b.example', '9999-12-31 00:00:00')",
    )
    text = messages(crawl, **settings_in(messages(crawl).partition("To use it")[2]))
    assert "The time is NULL in 1 row" in text
    assert "b.example never ends" in text


@only("sqlite")
def test_jobs_that_go_badly_with_the_rules_are_named(crawl, tmp_path):
    (tmp_path / "crontab").write_text("0 6 * * * cd /srv && node crawler.js --token=s3cret")
    (tmp_path / "jobs.sql").write_text(
        "-- name: again\n-- schedule: @daily\nUPDATE urls SET visited = 0 WHERE visited = -1"
    )
    text = messages(crawl.create([-1]), retry="auto", crontab=tmp_path / "crontab", sql_jobs=tmp_path / "jobs.sql")
    assert "give it the schedule `@after reset`" in text
    assert "obeys no rule, pause or cooldown" in text
    assert "line 1 runs crawler.js" in text
    assert "s3cret" not in text
