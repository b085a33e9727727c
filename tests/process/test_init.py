"""`recrawl init`: from a crontab and an unfamiliar table to a service."""

import getpass
import json
import re
import shutil
import stat
from contextlib import closing

import pytest

from config.loading import load
from jobs.admin.moving.files import env_file_text
from jobs.admin.moving.old_reset import Unreadable, read_old_reset
from jobs.admin.moving.shell import program_of
from tests.conftest import every_database, first_install, only, program, server_of
from tests.project.test_deploy import call
from tests.support import old_resets
from tests.support.crawl import Crawl
from tests.support.old_resets import SECRET
from tests.support.processes import Process
from tests.support.screen import Screen
from tests.support.setups import KINDS

UPDATE = "UPDATE pages SET state = 'new' WHERE state = 'later'"
RESET = f'15 4 * * * mysql -p{SECRET} -e "{UPDATE}" >> log 2>&1\n'
OTHER_LINES = f"""\
MAILTO=ops
# timeout: 30s
0 1 * * * cd /srv && /usr/bin/flock -n /tmp/crawl.lock node crawl.js >> crawl.log 2>&1
30 2 * * 0 mysqldump -p{SECRET} crawler | gzip > /backup/$(date +\\%F).gz
# name: mine
@daily export A=1; ./crawl.js
@reboot touch started
"""
FIRST_USERS_SCRIPT = f"""\
const mysql = require('mysql2/promise');
(async () => {{
  const db = await mysql.createConnection({{ host: 'localhost', user: 'me', password: '{SECRET}' }});
  const [result] = await db.execute(`
    UPDATE urls
    SET visited = 0
    WHERE visited = -1
  `);
  console.log(`Reset ${{result.affectedRows}} URLs`);
}})();
"""


@pytest.fixture
def init(crawl, tmp_path):
    crawl.sql("CREATE TABLE pages (id INTEGER PRIMARY KEY, address VARCHAR(99), state VARCHAR(20))")
    states = ["new", "done", "done", "later", "later", "skipped"]
    crawl.insert("pages", "id address state", [(n, f"https://a.example/{n}", each) for n, each in enumerate(states)])

    def init(text, *options, code=0, **variables):
        return crawl.cli(*arguments(tmp_path, text), *options, code=code, **variables)

    return init


def arguments(folder, crontab):
    (folder / "old").write_bytes(crontab if isinstance(crontab, bytes) else crontab.encode())
    return ["init", "--crontab", folder / "old", "--dir", folder / "new"]


def with_its_files(folder, *arguments):
    with closing(Process(*arguments, "--json", "--env-file", folder / "new/recrawl.env").wait()) as process:
        assert process.code == 0, process.out
        return json.loads(process.out)


def answering(screen, *answers):
    """Type each answer once its question has come, and wait for the end."""
    with closing(screen):
        seen = 0
        for question, answer in answers:
            seen = screen.read_until(question, after=seen).raw.index(question, seen) + 1
            screen.type(f"{answer}\n")
        assert screen.read_until().process.returncode == 0, screen.raw
    return screen


@pytest.mark.parametrize("seed", range(12))
def test_the_reset_leaves_the_table_as_the_users_own_update_does(seed, tmp_path):
    with Crawl(server_of(KINDS[seed % len(KINDS)]), tmp_path) as crawl:
        check_a_drawn_line(seed, crawl, tmp_path)


@pytest.mark.slow
def test_nine_in_ten_drawn_lines_are_read(tmp_path):
    read = []
    for seed in range(100, 160):
        (folder := tmp_path / str(seed)).mkdir()
        with Crawl(server_of(KINDS[seed % len(KINDS)]), folder) as crawl:
            read.append(check_a_drawn_line(seed, crawl, folder))
    assert sum(read) >= 0.9 * len(read)


def check_a_drawn_line(seed, crawl, folder):
    """Returns whether init has read it."""
    old = old_resets.draw(seed, crawl, folder)
    everything = f"SELECT * FROM {old.table} ORDER BY id"
    with crawl.engine.connect().execution_options(no_parameters=True) as conn:  # It is rolled back.
        conn.exec_driver_sql(old.update)
        expected = list(map(tuple, conn.exec_driver_sql(everything)))
    done = crawl.start(*arguments(folder, f"0 5 * * * {old.line}\n"), "--line", 1).wait()
    assert SECRET not in done.out + done.err and "Traceback" not in done.err, old
    assert done.code == 2 * old.is_built, (old, done.err)
    if done.code:
        assert not (folder / "new").exists()
        return False
    assert all(SECRET not in path.read_text() for path in (folder / "new").iterdir())
    crawl.cli("run", "reset", env_file=folder / "new/recrawl.env", state_enabled="false")
    assert crawl.sql(everything) == expected, old
    return True


@only("sqlite")
@pytest.mark.parametrize("name", old_resets.BUILT)
def test_a_statement_that_a_program_builds_is_refused_even_if_our_defaults_fit(crawl, tmp_path, name):
    (tmp_path / name).write_text(old_resets.BUILT[name]("UPDATE urls SET visited = 0 WHERE visited = -1"))
    done = crawl.create([-1]).cli(*arguments(tmp_path, f"@daily {tmp_path / name}"), "--line", 1, code=2)
    assert "cannot be read, because its UPDATE has placeholders" in done.err


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE urls SET visited = 0",
        "UPDATE urls SET visited = 0 WHERE ()",
        "BEGIN; UPDATE urls SET visited = 0 WHERE visited = -1; ROLLBACK",
        "db.exec('UPDATE urls SET visited = 0 WHERE visited = -1')",
        "UPDATE urls SET visited = 0 WHERE visited < 0",
        "UPDATE urls SET visited = 0 WHERE visited = -1 LIMIT 100",
        "UPDATE urls SET visited = 0 WHERE visited = -1 AND tries < 5 OR id = 1",
        "UPDATE urls SET visited = 0 WHERE NOT visited = -1",
        "UPDATE urls SET visited = 0 WHERE visited NOT IN (1, 2)",
        "UPDATE urls SET visited = 0 WHERE visited IS NOT NULL",
        "UPDATE urls SET visited = 0 WHERE tries BETWEEN 1 AND visited = 1",
        "UPDATE urls SET visited = 0 WHERE visited = -1 /*!50000 AND tries < 5 */",
        "UPDATE urls SET visited = 0, previous = visited WHERE visited = -1",
        "UPDATE urls SET visited = 0 WHERE visited = -1 AND id IN (SELECT MAX(id) FROM urls)",
        "UPDATE urls u JOIN hosts h ON h.id = u.host SET visited = 0 WHERE visited = -1",
        "UPDATE urls SET visited = 'a,b' WHERE visited = 'c'",
        "UPDATE urls SET visited = 0 WHERE visited = -1 AND tries < :most",
        "UPDATE urls SET visited = 0 WHERE visited = -1; UPDATE urls SET visited = 1 WHERE visited = 2",
    ],
)
def test_an_update_that_no_reset_equals_is_not_read(sql):
    with pytest.raises(Unreadable):
        read_old_reset([sql], "mysql")


def test_an_alias_gives_way_to_the_tables_name():
    old = read_old_reset(["UPDATE `urls` AS u SET u.visited = 0 WHERE (u.visited = -1 AND u.tries < 5)"], "mysql")
    assert (old.table, old.column, old.skipped, old.further_condition) == (
        "urls",
        "visited",
        ("-1",),
        "`urls`.tries < 5",
    )


@only("mysql")
def test_our_first_user_presses_enter_for_each_answer_but_the_url(crawl, tmp_path):
    (tmp_path / "reset-visited-minus1.js").write_text(FIRST_USERS_SCRIPT)
    line = f"0 5 * * * node {tmp_path}/reset-visited-minus1.js >> /var/log/reset-visited.log 2>&1\n"
    crawl.create([-1, -1, 1])
    screen = Screen(*arguments(tmp_path, OTHER_LINES + line))
    answering(screen, ("(not shown)", crawl.url), ("Which line", ""), ("Is that right?", ""))
    assert "UPDATE urls SET visited = 0 WHERE visited = -1 That matches 2 rows" in screen.words
    assert "Delete line 8 in cron" in screen.words and SECRET not in screen.raw and crawl.url not in screen.raw
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["recrawl.env", "recrawl.service"]
    assert with_its_files(tmp_path, "run", "reset")["rows_affected"] == 2


@only("sqlite")
def test_with_no_update_to_read_each_proposal_can_be_changed(crawl, init, tmp_path):
    crawl.sql("CREATE TABLE webhook_jobs (id INTEGER PRIMARY KEY, url TEXT, status TEXT)")
    screen = answering(
        Screen(*arguments(tmp_path, "0 4 * * 1 yarn reset\n"), **crawl.settings),
        ("Which line", 1),
        ("queue? [webhook_jobs]", "pags"),
        ("status?", "state"),
        ("queue? [pags]", "pages"),
        ("status? [state]", ""),
        ("[later,skipped]", "later"),
        ("fetched? [new]", ""),
        ("condition", ""),
        ("assignment", ""),
        ("Is that right?", "n"),
        *(("queue? [pages]", ""), ("status? [state]", ""), ("[later]", ""), ("[new]", "")),
        ("condition", "id > 3"),
        ("assignment", ""),
        ("Is that right?", ""),
        ("[address]", ""),
        ("[done]", "done,skipped"),
    )
    assert "later (2 rows)" in screen.words
    assert with_its_files(tmp_path, "run", "reset")["rows_affected"] == 1
    written = (tmp_path / "new/recrawl.env").read_text()
    assert "SCHEDULE='0 4 * * 1'" in written and "VISITED=done,skipped" in written and "URL_COLUMN=address" in written


@every_database
@first_install
def test_with_all_the_other_lines_move_at_crons_times(crawl, init, tmp_path):
    said = init(f"{OTHER_LINES}CRON_TZ=Asia/Tokyo\n{RESET}", "--line", 9, "--all", timezone="Europe/Berlin")
    assert SECRET not in said.out + said.err and "Line 7 stays in cron" in said.out
    assert "Delete lines 3, 4, 6, 9 in cron" in said.out and crawl.tables() == ["pages"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").iterdir()} == {0o600}

    assert f"`{UPDATE}`. That matches 2 rows" in str(with_its_files(tmp_path, "check")["findings"]).replace("\\", "")
    schedule = with_its_files(tmp_path, "schedule", "--from", "2027-01-04T12:00Z", "--count", 1)
    assert schedule["jobs"] == {
        "reset": ["2027-01-05T04:15:00+09:00"],
        "crawl": ["2027-01-05T09:00:00+09:00"],  # 01:00 in Berlin
        "mysqldump": ["2027-01-10T10:30:00+09:00"],
        "mine": ["2027-01-05T08:00:00+09:00"],
    }
    assert schedule["options"]["crawl"] == {}
    assert with_its_files(tmp_path, "run", "reset")["rows_affected"] == 2


@only("sqlite")
def test_the_shells_zone_moves_no_line(init, tmp_path):
    init(RESET, "--line", 1, TZ="Pacific/Chatham")
    assert "Chatham" not in (tmp_path / "new/recrawl.env").read_text()


@only("sqlite")
@pytest.mark.parametrize(
    ("line", "more"),
    [
        (f'sqlite3 x.db "{UPDATE}"; node crawler.js', "runs crawler.js"),
        (f'test -f on && sqlite3 x.db "{UPDATE}"', "runs test"),
        (f'sqlite3 x.db "{UPDATE}; DELETE FROM log"', "sends other SQL"),
        (f'psql -c "{UPDATE}; SELECT refresh_stats()"', "sends other SQL"),
        (f'sqlite3 x.db "{UPDATE}" ".backup b.db"', "sends other SQL"),
        (f'[ -f paused ] || sqlite3 x.db "{UPDATE}"', "runs test"),
    ],
)
def test_a_line_that_does_more_is_not_to_be_deleted(init, line, more):
    said = init(f"@daily {line}", "--line", 1).out
    assert f"does more than reset: it {more}" in said and "Take the reset out of line 1" in said
    assert "Delete line" not in said


@only("sqlite")
def test_nothing_is_written_unless_all_is_well_and_nothing_is_overwritten(crawl, init, tmp_path):
    assert "--line N, or give --line 0 for none. Line 1 changes pages.state" in init(RESET, code=2).err
    assert "line 7 is no job with times" in init(OTHER_LINES, "--line", 7, code=2).err
    assert "old, line 2: it is neither" in init(f"{RESET}nonsense", "--line", 1, "--all", code=2).err
    assert "RECRAWL_URLS_TABLE: it differs" in init(RESET, "--line", 1, code=2, urls_table="other").err
    assert "Run init on a terminal" in init("@daily yarn reset", "--line", 1, code=2).err
    crawl.create([0, 1, 2, 3])
    assert "our defaults do not fit" in init("", code=2).err
    assert not (tmp_path / "new").exists()
    crawl.sql("UPDATE urls SET visited = -1")
    assert "does not come from line 1" in init("@daily yarn reset", "--line", 1).out
    shutil.rmtree(tmp_path / "new")
    assert "passed over" in init(f"{RESET}nonsense", "--line", 1).err
    assert "overwrites no file" in init(RESET, "--line", 1, code=2).err


@only("mysql")
def test_a_number_that_mysql_finds_equal_to_every_word_is_refused(init):
    line = '''@daily mysql -e "UPDATE pages SET state = 'new' WHERE state = 0"'''
    assert "finds other rows than its values name" in init(line, "--line", 1, code=2).err


@only("sqlite")
def test_a_crontab_that_is_denied_is_not_taken_for_an_empty_one(crawl, tmp_path):
    (tmp_path / "crontab").write_text("#!/bin/sh\necho 'You are not allowed to use this program.' >&2; exit 1\n")
    (tmp_path / "crontab").chmod(0o755)
    assert "not allowed" in crawl.create([-1]).cli("init", "--dir", tmp_path / "new", code=2, PATH=tmp_path).err


@only("sqlite")
def test_a_crontab_as_people_save_it_gives_the_same_files(init, tmp_path):
    text, found = OTHER_LINES + RESET, []
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.strip().encode("utf-16")):
        init(data, "--line", 8, "--all")
        found.append({path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()})
        shutil.rmtree(tmp_path / "new")
    assert found[0] == found[1] == found[2]


@only("postgres")
@pytest.mark.parametrize("options", [[], ["--all"]])
def test_the_unit_is_valid_and_logs_in_as_init_did(init, tmp_path, options):
    shell = {"PGSSLMODE": "prefer", "PGPASSWORD": SECRET, "LOGNAME": "somebody-else"}
    init(f"{RESET}@daily true", "--line", 1, *options, **shell)
    unit = (tmp_path / "new/recrawl.service").read_text()
    analyze = program("systemd-analyze", "systemd")
    assert "recrawl.service" not in call(analyze, "verify", tmp_path / "new/recrawl.service").replace(
        "recrawl.service is marked", ""
    )
    assert f"User={getpass.getuser()}\n" in unit and "Environment=PGSSLMODE=prefer\n" in unit
    assert SECRET not in unit and SECRET in (tmp_path / "new/recrawl.env").read_text()
    assert ("ProtectSystem=strict" in unit) == (not options)
    assert call(*re.search("ExecStart=(.*) serve", unit)[1].split(), "--version").startswith("recrawl ")


@pytest.mark.parametrize("value", ["plain", "two words", "it's", 'a"b$c`d\\e', 'it\'s "$x" \\n #', "ü"])
def test_a_value_reads_back_from_the_env_file(tmp_path, value):
    (tmp_path / "env").write_text(env_file_text({"RECRAWL_DATABASE_PASSWORD": value}))
    assert load({}, tmp_path / "env", needs_database=False).settings.database_password.get_secret_value() == value


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (f"PGPASSWORD={SECRET} timeout 5m nice -n 5 /usr/bin/psql -f x", "psql"),
        (f"cd /srv; curl -u me:{SECRET} https://a.example/cron.php > out.sh", "curl"),
        (f"PGPASSWORD=`echo {SECRET} | base64 -d` psql -f x", "psql"),
        (f"redis-cli -a {SECRET}.sh ping", "redis-cli"),
        (f"$REDIS_CLI -a {SECRET} ping", "sh"),
        (f"nice $REDIS_CLI -a {SECRET} ping", "sh"),
        ("python3 -m scrapy crawl", "python3"),
    ],
)
def test_a_lines_program_is_named_without_its_secrets(script, name):
    assert program_of(script) == name
