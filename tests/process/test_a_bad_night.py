"""The commands for a night that has gone wrong, and the settings that they use beside a daemon."""

import random
from contextlib import closing

import pytest

from tests.conftest import on_servers, only
from tests.support.crawl import RARELY
from tests.support.screen import Screen, on_a_screen

SHOP = ("shop.example", "www.shop.example", "img.shop.example", "other.example")


def pages(*hosts, each=3, status=-1):
    return [(f"https://{host}/{number}", status) for host in hosts for number in range(each)]


def serve(crawl, **variables):
    daemon = crawl.start("serve", reset_schedule=RARELY, **variables)
    daemon.wait_log("database ready")
    return daemon


def test_mark_where_changes_the_rows_of_the_same_update_and_counts_them(crawl):
    crawl.create([1, 1, None, -1, 0, 1] * 500).settings["urls_where"] = "id <> 2"
    condition = "url LIKE '%h1.%' OR id < 6 -- a comment"
    expected = crawl.sql(f"SELECT id FROM urls WHERE visited = -1 OR (id <> 2 AND ({condition}\n)) ORDER BY id")
    count = len(expected) - 500

    assert crawl.report("mark", "skipped", "--where", condition, "--dry-run")["rows_affected"] == count
    assert crawl.statuses().count(-1) == 500
    assert crawl.report("mark", "skipped", "--where", condition)["rows_affected"] == count
    assert crawl.sql("SELECT id FROM urls WHERE visited = -1 ORDER BY id") == expected
    assert crawl.history() == []


@pytest.mark.parametrize(
    "condition",
    ["", "id = 1; DELETE FROM urls", "1 = 1) OR (1 = 1", "WHERE id = 1", "id > 0 LIMIT 1", "no_such = 1", "url = 'a"],
)
def test_mark_where_takes_only_one_condition(crawl, condition):
    assert "--where" in crawl.create([1, 1]).cli("mark", "skipped", "--where", condition, code=2).err
    assert crawl.statuses() == [1, 1]


@on_servers
def test_mark_leaves_a_locked_row_to_the_crawler_and_says_so(crawl):
    crawl.create([1] * 50).waits["LOCK_PATIENCE"] = 0.2
    with crawl.engine.connect() as conn:
        conn.exec_driver_sql("UPDATE urls SET releases = 1 WHERE id = 7")
        done = crawl.report("mark", "skipped", "--where", "id > 0", code=1)
    assert (done["rows_affected"], done["rows_locked"]) == (49, 1) and done["error"]["code"] == "rows_locked"


@only("sqlite")
@pytest.mark.parametrize(
    ("command", "status", "question"),
    [
        (["mark", "skipped", "--where", "id > 0"], 1, "Mark 1,001 rows skipped?"),
        (["run", "reset", "--force"], -1, "Release 1,001 URLs at once?"),
    ],
)
def test_a_terminal_is_asked_before_over_a_thousand_rows_change(crawl, command, status, question):
    crawl.create([status] * 1001)
    with closing(Screen(*command, **crawl.settings)) as screen:
        assert screen.read_until(question).type("n\n").read_until().process.returncode == 1
    assert set(crawl.statuses()) == {status}
    done = on_a_screen(crawl, *command, "--yes")
    assert status not in crawl.statuses() and "1,001" in done.words and "info" not in done.words


@only("sqlite")
def test_a_whole_site_is_paused_and_shows_everywhere(crawl):
    crawl.create([*pages(*SHOP), *pages("www.shop.example", each=2, status=0)]).settings["retry_track"] = "true"
    paused = crawl.report("pause", "--host", "shop.example")
    assert (paused["skipped"], paused["other_hosts"]) == (3, ["www.shop.example", "img.shop.example"])
    assert "recrawl pause --host '*.shop.example'" in crawl.cli("pause", "--host", "shop.example").out

    paused = crawl.report("pause", "--host", "*.shop.example", "--for", "1h")
    assert (paused["skipped"], paused["pending"], paused["other_hosts"]) == (6, 2, [])
    listed = {each["host"]: each["paused_until"] for each in crawl.report("status")["paused_hosts"]}
    assert listed == {"shop.example": None, "*.shop.example": paused["paused_until"]}
    assert crawl.report("mark", "skipped", "--host", "*.shop.example")["rows_affected"] == 2
    assert crawl.report("run", "reset", "--force")["rows_affected"] == 3
    for command in ("hosts", "report"):
        assert {each["host"] for each in crawl.report(command)["hosts"] if each["paused"]} == set(SHOP[:3])
    said = crawl.cli("resume", "--host", "www.shop.example").out
    assert "Resumed nothing" in said and "The pause of *.shop.example still covers" in said
    assert "resume --host '*.shop.example'" in crawl.cli("explain", "https://www.shop.example/2").out


@only("sqlite")
def test_revive_leaves_alone_what_was_taken_back_and_other_ports(crawl):
    crawl.create(pages("a.example", "b.example", "b.example:8080")).settings["retry"] = "auto"
    crawl.cli("run", "reset", "--force")
    crawl.cli("mark", "skipped", "--host", "a.example")
    crawl.sql("UPDATE urls SET visited = -1")
    assert crawl.report("revive", "--host", "b.example:8080")["revived"] == 3
    assert crawl.report("revive", "--all")["revived"] == 3

    crawl.cli("run", "reset", "--force", "--host", "b.example")
    hosts = {each["host"]: (each["failed_again"], each["state"]) for each in crawl.report("hosts")["hosts"]}
    assert hosts == {"a.example": (0, "unknown"), "b.example": (6, "down")}


@only("sqlite")
def test_hosts_are_sorted_by_any_count(crawl):
    crawl.create(pages("wasteful.example")).settings["retry_track"] = "true"
    crawl.run()
    crawl.sql("UPDATE urls SET visited = -1")
    crawl.insert("urls", "url visited", pages("large.example", each=9))
    for count, first in [("skipped", "large.example"), ("failed_again", "wasteful.example")]:
        assert [each["host"] for each in crawl.report("hosts", "--sort", count, "--limit", 1)["hosts"]] == [first]


@only("sqlite")
def test_the_report_tells_untracked_days_and_the_backlog_now(crawl):
    crawl.create(pages("a.example", each=1200)).run()
    crawl.settings["retry_track"] = "true"
    text = crawl.cli("report").out
    assert "not tracked" in text and "The backlog is 0 skipped URLs now. Its daily peak was 1,200" in text
    crawl.run()
    assert "not tracked" not in crawl.cli("report").out


@only("sqlite")
def test_check_warns_of_what_does_not_go_with_auto_and_suggests_the_error_column(crawl, tmp_path):
    crawl.create([-1]).sql("ALTER TABLE urls ADD last_error TEXT")
    (tmp_path / "crontab").write_text('0 6 * * * sqlite3 crawl.db "DELETE FROM urls WHERE visited = -1"\n')
    plain = crawl.cli("check", crontab=tmp_path / "crontab").out
    assert "RECRAWL_URLS_ERROR_COLUMN=last_error" in plain and "deletes from" not in plain
    warned = crawl.cli("check", crontab=tmp_path / "crontab", retry="auto", reset_schedule="0 5 * * *").out
    assert "deletes from `urls`" in warned and "Unset RECRAWL_RESET_SCHEDULE" in warned


CHOICES = {
    "retry": ["auto", "off"],
    "retry_max_per_host": [2, 5],
    "retry_max_attempts": [1, "off"],
    "retry_backoff": ["1d", "off"],
    "urls_status_skipped": ["-1", "-1,-2"],
}


@only("sqlite")
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_a_daemons_and_a_shells_variables_acts_as_if_the_shell_had_both(crawl, seed):
    chance = random.Random(seed)
    daemons, shells = (
        {name: chance.choice(values) for name, values in CHOICES.items() if chance.random() < 0.5} for _ in range(2)
    )
    crawl.create(pages("a.example", "b.example", each=8)).run(retry_track="true")
    crawl.sql("UPDATE urls SET visited = -1")
    crawl.insert("urls", "url visited", pages("c.example", each=8) + pages("d.example", status=-2))

    def in_force(**variables):
        return {each["variable"]: each["value"] for each in crawl.report("config", **variables)["settings"]}

    def result(*options, **variables):
        run = crawl.report("run", "reset", *options, **variables)
        return run["rows_affected"], run["held"]

    both = {"reset_schedule": RARELY} | daemons | shells
    expected_settings, expected = in_force(**both), result("--dry-run", **both)
    serve(crawl, **daemons)
    assert in_force(**shells) == expected_settings
    assert result("--dry-run", **shells) == expected == result(**shells)


@only("sqlite")
def test_sql_is_never_taken_from_a_daemon(crawl):
    serve(crawl.create([-1, -1]), urls_where="id = 1")
    for command in (["run", "reset"], ["urls"], ["mark", "visited", "2"]):
        assert "RECRAWL_URLS_WHERE" in crawl.cli(*command, code=2).err
    assert crawl.report("status")["healthy"] and crawl.statuses() == [-1, -1]


@only("sqlite")
def test_a_shell_that_names_no_database_reads_the_file_of_init(crawl, tmp_path):
    (folder := tmp_path / "recrawl").mkdir()
    (folder / "recrawl.env").write_text(f"RECRAWL_DATABASE_URL={crawl.url}\nRECRAWL_RETRY_MAX_PER_HOST=1\n")
    crawl.create(pages("a.example")).settings["XDG_CONFIG_HOME"] = tmp_path
    assert crawl.report("run", "reset", "--dry-run")["rows_affected"] == 3
    assert crawl.report("run", "reset", "--dry-run", database_url=None)["rows_affected"] == 1
    assert str(folder / "recrawl.env") in crawl.cli("config", database_url=None).out
