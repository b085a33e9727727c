"""`recrawl init`: from a crontab and an unfamiliar table to a daemon."""

import json
import re
import shutil
import stat
from contextlib import closing
from datetime import UTC
from pathlib import Path

import pytest

from config.database.url import DatabaseUrl
from config.jobfiles.crontab import parse_crontab
from config.loading import load
from jobs.admin.cron_lines import plain_update_of, program_of
from jobs.admin.moving import env_file_text
from tests.conftest import every_database, first_install, only, program
from tests.project.test_deploy import DEPLOY, call
from tests.support.processes import EXECUTABLE, Process
from tests.support.screen import Screen
from tests.support.servers import wait_for

SECRET = "s3cret-Word"
OTHER_LINES = f"""\
MAILTO=ops
# The nightly crawl
0 1 * * * cd /srv && /usr/bin/flock -n /tmp/crawl.lock node crawl.js >> crawl.log 2>&1
30 2 * * 0 mysqldump -p{SECRET} crawler | gzip > /backup/$(date +\\%F).gz
*/5 * * * * mysql -p{SECRET} -e "UPDATE pages SET state = 'new' WHERE state = 'busy'"
# name: mine
@daily export A=1; ./crawl.js
@reboot touch started
"""


@pytest.fixture
def init(crawl, tmp_path):
    crawl.sql("CREATE TABLE pages (id INTEGER PRIMARY KEY, address VARCHAR(99), state VARCHAR(20))")
    states = ["new", "done", "done", "later", "later", "busy"]
    crawl.insert("pages", "id address state", [(n, f"https://a.example/{n}", each) for n, each in enumerate(states)])

    def init(text, code=0, **variables):
        (tmp_path / "old").write_bytes(text if isinstance(text, bytes) else text.encode())
        return crawl.cli("init", "--crontab", tmp_path / "old", "--dir", tmp_path / "new", code=code, **variables)

    return init


def reset_line(crawl):
    update = "UPDATE pages SET state = 'new' WHERE state = 'later'"
    url = crawl.engine.url
    client = {
        "mysql": f"mysql -h127.0.0.1 -P {url.port} -u me -p{SECRET} {url.database} -e",
        "postgres": f"PGPASSWORD={SECRET} /usr/bin/psql -q -p {url.port} -d {url.database} -c",
        "sqlite": f"cd {Path(url.database).parent} && sqlite3 {Path(url.database).name}",
    }[crawl.family]
    return f'15 4 * * * {client} "{update}" >> log 2>&1\n'


def with_its_files(tmp_path, *arguments):
    with closing(Process(*arguments, "--json", "--env-file", tmp_path / "new/recrawl.env").wait()) as process:
        assert process.code == 0, process.out
        return json.loads(process.out)


@every_database
@first_install
def test_a_crontab_and_an_unfamiliar_table_become_a_daemon(crawl, init, tmp_path):
    said = init(f"HOME={tmp_path}\n{OTHER_LINES}CRON_TZ=Asia/Tokyo\n{reset_line(crawl)}", timezone="Europe/Berlin")
    assert SECRET not in said.out + said.err
    assert "Job mysql would gain from being an SQL job" in said.out
    assert crawl.tables() == ["pages"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").iterdir()} == {0o600}

    assert with_its_files(tmp_path, "check")["ok"]
    times = with_its_files(tmp_path, "schedule", "--from", "2027-01-04T12:00Z", "--count", 1)["jobs"]
    assert times == {
        "reset": ["2027-01-05T04:15:00+09:00"],
        "crawl": ["2027-01-05T09:00:00+09:00"],  # 01:00 in Berlin
        "mysqldump": ["2027-01-10T10:30:00+09:00"],
        "mysql": ["2027-01-04T21:05:00+09:00"],
        "mine": ["2027-01-05T08:00:00+09:00"],
        "touch": [],
    }
    assert with_its_files(tmp_path, "run", "reset")["rows_affected"] == 2
    crawl.settings = {"env_file": tmp_path / "new/recrawl.env"}
    crawl.start("serve")
    wait_for((tmp_path / "started").exists)


@only("sqlite")
@pytest.mark.parametrize(
    "line",
    [
        "node reset.js",
        "node /var/www/html/reset-visited-minus1.js >> /var/log/reset-visited.log 2>&1",
        *(
            line.replace("SQL", """ "UPDATE pages SET state = 'new' WHERE state = 'later'" """).strip()
            for line in (
                "sqlite3 /srv/staging/crawl.db SQL",
                "test -f enabled && sqlite3 {file} SQL",
                "cd /srv || sqlite3 {file} SQL",
                "sleep 600; sqlite3 {file} SQL",
                "flock -n crawl.lock sqlite3 {file} SQL",
                "sqlite3 {file} .dump SQL > dump.sql",
                "sqlite3 {file} SQL && echo ok > stamp",
            )
        ),
        """mysql other -e "UPDATE pages SET state = 'new' WHERE state = 'later'" """,
        """sqlite3 {file} "UPDATE pages SET state = 'new', n = 0 WHERE state = 'later'" """,
        """sqlite3 {file} "UPDATE pages SET state = 'new' WHERE state = 'later'" && ./crawl""",
    ],
)
def test_a_line_that_only_may_be_the_reset_stays_in(crawl, init, tmp_path, line):
    line = line.format(file=crawl.engine.url.database)
    assert "Line 1 may be the old reset" in init(f"0 4 * * * {line}").out
    assert (tmp_path / "new/crontab").read_text().endswith(f"\n0 4 * * * {line}\n")
    assert with_its_files(tmp_path, "schedule")["jobs"]["reset"] == []


@only("sqlite")
def test_on_a_terminal_it_asks_for_what_it_cannot_tell(crawl, init, tmp_path):
    (tmp_path / "old").write_text("0 4 * * * node reset.js\n")
    with closing(Screen("init", "--crontab", tmp_path / "old", "--dir", tmp_path / "new")) as screen:
        screen.read_until("(not shown)").type(f"{crawl.url}\n")
        screen.read_until("What does 'busy' mean?").type("skipped\n")
        screen.read_until("back to pending?").type("y\n").read_until()
    assert re.search(r"later +2 +skipped\s+busy +1 +\?", "\n".join(screen.lines))
    assert crawl.url not in screen.raw
    assert with_its_files(tmp_path, "run", "reset")["rows_affected"] == 3
    assert "RECRAWL_RESET_SCHEDULE='0 4 * * *'" in (tmp_path / "new/recrawl.env").read_text()


@only("sqlite")
def test_nothing_is_written_unless_all_is_well_and_nothing_is_overwritten(crawl, init, tmp_path):
    assert "old, line 2: it is neither" in init("@daily true\nnonsense", code=2).err
    assert not (tmp_path / "new").exists()
    init("")
    assert "overwrites no file" in init("", code=2).err
    shutil.rmtree(tmp_path / "new")
    crawl.sql("UPDATE pages SET state = 'q' WHERE state = 'later'")
    assert "Set RECRAWL_URLS_STATUS_SKIPPED" in init("", code=2).err
    assert not (tmp_path / "new").exists()


@only("sqlite")
def test_a_crontab_as_people_save_it_gives_the_same_files(crawl, init, tmp_path):
    text, found = OTHER_LINES + reset_line(crawl), []
    for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.strip().encode("utf-16")):
        init(data)
        found.append({path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()})
        shutil.rmtree(tmp_path / "new")
    assert found[0] == found[1] == found[2]


@only("sqlite")
def test_the_drop_in_is_valid_and_lifts_the_whole_sandbox(init, tmp_path):
    init("@daily true")
    unit, text = tmp_path / "recrawl.service", (DEPLOY / "recrawl.service").read_text()
    unit.write_text(text.replace("/opt/recrawl/bin/recrawl", EXECUTABLE))
    (tmp_path / "recrawl.service.d").mkdir()
    drop_in = (tmp_path / "new/recrawl.conf").read_text()
    (tmp_path / "recrawl.service.d/init.conf").write_text(drop_in)
    assert "recrawl.service" not in call(program("systemd-analyze", "systemd"), "verify", unit)
    sandbox = text[text.index("DynamicUser") : text.index("SystemCallErrorNumber")]
    assert set(re.findall(r"(?m)^(\w+)=", sandbox)) <= set(re.findall(r"(?m)^(\w+)=", drop_in))


@pytest.mark.parametrize("value", ["plain", "two words", "it's", 'a"b$c`d\\e', 'it\'s "$x" \\n #', "ü"])
def test_a_value_reads_back_from_the_env_file(tmp_path, value):
    (tmp_path / "env").write_text(env_file_text({"RECRAWL_DATABASE_PASSWORD": value}))
    assert load({}, tmp_path / "env", needs_database=False).settings.database_password.get_secret_value() == value


@pytest.mark.parametrize(
    ("script", "name", "update"),
    [
        (f"PGPASSWORD={SECRET} timeout 5m nice -n 5 /usr/bin/psql -f x", "psql", None),
        (f"cd /srv; curl -u me:{SECRET} https://a.example/cron.php > out.sh", "curl", None),
        (f"PGPASSWORD=`echo {SECRET} | base64 -d` psql -f x", "psql", None),
        (f"redis-cli -a {SECRET}.sh ping", "redis-cli", None),
        ("python3 -m scrapy crawl", "python3", None),
        ("mysql -u db other -e 'UPDATE urls SET visited = 0 WHERE visited = -1'", "mysql", None),
        ("mysql -h staging db -e 'UPDATE urls SET visited = 0 WHERE visited = -1'", "mysql", None),
        ("mysql --defaults-file=x db -e 'UPDATE urls SET visited = 0 WHERE visited = -1'", "mysql", None),
        (
            "mysql -Ddb -e 'UPDATE urls SET visited = 0 WHERE visited = 3' 2> log",
            "mysql",
            ("urls", "visited", "0", "3"),
        ),
        (
            "mysql db --execute='update `urls` set visited=0 where visited in (-1, -2);'",
            "mysql",
            ("urls", "visited", "0", "-1,-2"),
        ),
        ("mysql db -e 'UPDATE urls SET visited = 0 WHERE visited = -1 AND id > 5'", "mysql", None),
        ("mysql db -e 'UPDATE urls SET visited = 0 WHERE visited = -1' -e 'DROP TABLE x'", "mysql", None),
    ],
)
def test_what_a_line_shows(tmp_path, script, name, update):
    [command] = parse_crontab(f"@daily {script}", UTC, tmp_path).commands
    assert program_of(command) == name
    assert plain_update_of(command, DatabaseUrl.parse("mysql://me@localhost/db")) == update


@only("sqlite")
def test_a_line_that_retires_skipped_urls_is_not_the_reset(crawl, init, tmp_path):
    assert "in place of line 2" in init(reset_line(crawl).replace("'new'", "'dead'") + reset_line(crawl)).out
    assert "PENDING=new\n" in (tmp_path / "new/recrawl.env").read_text()


@only("sqlite")
def test_the_statuses_of_an_empty_table_come_from_the_line(crawl, init, tmp_path):
    crawl.sql("DELETE FROM pages")
    assert "from later to new" in init(reset_line(crawl)).out
    assert with_its_files(tmp_path, "check")["ok"]


@only("sqlite")
def test_a_reset_line_that_another_follows_stays_in(crawl, init, tmp_path):
    assert "Line 2 may be the old reset" in init(f"# name: requeue\n{reset_line(crawl)}@after requeue true").out
    assert with_its_files(tmp_path, "check")["ok"]
