"""What a person sees on a terminal, and what a pipe gets instead."""

import csv
import io
import os
import re
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from scheduler.cli.app import recrawl
from scheduler.cli.times import relative
from tests.conftest import only
from tests.support.processes import EXECUTABLE, Process, environment
from tests.support.screen import Screen, on_a_screen
from tests.support.servers import wait_for

pytestmark = only("sqlite")
LONG_URL = f"https://{'long-' * 10}name.example/{'path/' * 30}"
MARKUP_URL = "https://h.example/[bold red]x[/bold red][/]:smile:\x1b]0;title\x07\x1b[2J"
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@pytest.mark.parametrize("arguments", ["--help", "--version"])
def test_help_and_version_import_no_database_stack(crawl, arguments):
    process = crawl.cli(*arguments.split(), launcher=[sys.executable, "-X", "importtime", "-m", "scheduler"])
    modules = set(re.findall(r"^import time:.*\| +([\w.]+)$", process.err, re.MULTILINE))
    assert "click" in modules and not modules & {"sqlalchemy", "pydantic", "alembic", "apscheduler"}


def test_every_commands_help_has_examples_that_name_real_options(crawl):
    for command in (*recrawl.commands.values(), *recrawl.commands["cooldown"].commands.values()):
        options = {
            flag
            for each in (command, *getattr(command, "commands", {}).values())
            for p in each.params
            for flag in p.opts
        }
        assert command.name in command.epilog and set(re.findall(r" (--[a-z-]+)", command.epilog)) <= options
    assert "Examples:\n  recrawl run reset --dry-run\n" in crawl.cli("run", "--help").out
    assert "..." not in crawl.cli("--help").out.partition("Commands:")[2]


def test_colour_is_for_a_terminal_that_wants_it(crawl):
    wrong = {"urls_status_column": "visted", "no_such_thing": "1", "code": 2}
    raw = on_a_screen(crawl.create([-1]), "check", **wrong).raw
    assert all(
        re.search(f"\x1b\\[{code}m{word}", raw) for word, code in {"ok": 32, "warning": 33, "error": "1;31"}.items()
    )
    assert "\x1b" not in on_a_screen(crawl, "check", NO_COLOR="1", **wrong).raw
    piped = crawl.cli("check", FORCE_COLOR="1", COLUMNS=20, **wrong)
    assert "\x1b" not in piped.out and "table `urls` has no column `visted`. Did you mean `visited`?\n" in piped.out
    assert piped.err == ""  # The warning that `check` lists is not logged too.


@pytest.mark.slow
def test_everything_fits_80_columns_and_stored_text_stays_text(crawl, tmp_path):
    name = "a-job-with-a-name-that-is-as-long-as-any-name-may-be-0123456789"
    (tmp_path / "crontab").write_text(f"# name: {name}\n0,5,10,15,20,25,30,35,40,45,50,55 * * * * exit 3\n")
    crawl.create([(LONG_URL, -1), (MARKUP_URL, -1)]).settings |= {
        "crontab": tmp_path / "crontab",
        "retry_backoff": "1d",
    }
    crawl.cli("run", name, code=1)
    crawl.cli("run", "reset")
    crawl.sql("UPDATE urls SET visited = -1")
    screens = {name: on_a_screen(crawl, name) for name in ("check", "config", "status", "history", "hosts", "urls")}
    for screen in screens.values():
        assert max(map(len, screen.lines)) <= 80 and "\x1b" not in COLOUR.sub("", screen.raw), screen.raw
    first_column = "".join(line.partition("  ")[0] for line in screens["urls"].lines).replace(" ", "")
    assert LONG_URL in first_column and "[boldred]x[/boldred][/]:smile:\\x1b]0;title\\x07" in first_column
    assert re.search(r"\d\d:\d\d (now|\d+ \w+ ago) reset success 2", screens["history"].words)
    assert "…" not in "".join(screen.raw for screen in screens.values())
    assert "status 3" in screens["history"].words and name in crawl.cli("history").out
    assert "\x1b[2J" not in on_a_screen(crawl, "urls", "--csv").raw + crawl.cli("explain", MARKUP_URL + "x", code=1).err


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "now"),
        (-1, "1 second ago"),
        (59.9, "in 1 minute"),
        (3500, "in 58 minutes"),
        (-7300, "2 hours ago"),
        (86400 * 3, "in 3 days"),
    ],
)
def test_relative_times(crawl, seconds, text):
    now = datetime(2027, 1, 5, tzinfo=UTC)
    assert relative(now + timedelta(seconds=seconds), now) == text


def test_a_run_shows_a_bar_and_says_its_result_once(crawl):
    piped = crawl.create([-1] * 600).cli("run", "reset", "--dry-run")
    assert "/600" not in piped.err and "run finished" in piped.err
    screen = on_a_screen(crawl, "run", "reset")
    assert "600/600" in screen.raw and "run finished" not in screen.raw
    assert re.fullmatch(r"reset: success in [\d.]+s\. 600 URLs put back to pending\.", screen.words)


def test_a_log_line_does_not_break_the_bar(crawl):
    crawl.create([-1] * 600).sql("CREATE TABLE keyless AS SELECT url, visited FROM urls")
    screen = on_a_screen(crawl, "run", "reset", urls_table="keyless")
    assert "/600" in screen.raw.partition("no usable key")[0] and "/600" in screen.raw.partition("no usable key")[2]
    [line] = [line for line in screen.lines if "no usable key" in line]
    assert re.match(r"\d{4}-", line) and "/600" not in line


def test_a_failures_cause_is_shown_wherever_the_output_goes(crawl):
    crawl.create([-1]).sql("CREATE TRIGGER no BEFORE UPDATE ON urls BEGIN SELECT RAISE(ABORT, 'not today'); END")
    assert on_a_screen(crawl, "run", "reset", code=1).words.count("not today") == 1
    assert "not today" in on_a_screen(crawl, "run", "reset", "--json", code=1, stdout=subprocess.DEVNULL).words
    assert "not today" in crawl.cli("run", "reset", code=1).err


@pytest.mark.parametrize(("arguments", "code"), [("urls", 0), ("urls --json", 0), ("check", 0), ("status --check", 1)])
def test_a_reader_that_has_gone_changes_no_exit_status(crawl, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    command, env = [EXECUTABLE, *arguments.split()], environment(crawl.create([-1] * 500).settings)
    with open(writer, "w") as closed:
        done = subprocess.run(command, env=env, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (code, "")


def test_a_full_disk_is_one_message(crawl):
    with open("/dev/full", "w") as full:
        screen = on_a_screen(crawl.create([-1]), "urls", "--csv", code=1, stdout=full)
    assert screen.words == "error: The output cannot be written: No space left on device. Check where it goes."


def test_lists_are_short_on_a_terminal_and_whole_elsewhere(crawl):
    crawl.create([(f"https://h{number % 30}.example/{number}", -1) for number in range(100)] + [1, 0])
    words = on_a_screen(crawl, "urls").words
    assert words.count("https://") == 20 and "There are more" in words
    assert [line.split("\t")[0] for line in crawl.cli("urls").out.splitlines()] == [
        url for (url,) in crawl.sql("SELECT url FROM urls WHERE visited = -1 ORDER BY id")
    ]
    assert len(crawl.report("urls")["urls"]) == 100 and len(crawl.report("urls", "--limit", 3)["urls"]) == 3
    assert len(crawl.report("urls", "--host", "H0.example")["urls"]) == 4
    assert crawl.report("urls", "--held", "parked") == {"urls": []}
    hosts = crawl.report("hosts")["hosts"]
    assert [host["skipped"] for host in hosts] == [4] * 10 + [3] * 20
    first, second = csv.DictReader(io.StringIO(crawl.cli("hosts", "--csv", "--limit", 2).out))
    assert (first["host"], first["skipped"], second["host"]) == ("h0.example", "4", "h1.example")
    assert crawl.report("urls", "--csv", code=2)["error"]["code"] == "usage"
    assert crawl.report("hosts", code=2, urls_table="absent")["error"]["code"] == "mapping"


def test_a_csv_cell_is_never_a_formula(crawl):
    formulas = ['=HYPERLINK("http://x.example","a,b")', "+1+1", "-1+1", "@SUM(A1)", "\t=1", " =1"]
    plain = ['https://h.example/a,"b"\nc', "https://h.example/=1"]
    out = crawl.create([(url, -1) for url in formulas + plain]).cli("urls", "--csv").out
    assert [row["url"] for row in csv.DictReader(io.StringIO(out))] == [f"'{cell}" for cell in formulas] + plain


def test_an_at_sign_in_a_path_is_no_password(crawl):
    url = "https://h.example:8080/users/@bob"
    crawl.create([(url, -1)])
    assert crawl.report("explain", url)["url"] == url and f"{url}x" in crawl.cli("explain", f"{url}x", code=1).err
    assert all(url in crawl.cli("urls", *form).out for form in ((), ("--json",), ("--csv",)))
    assert url in crawl.cli("config", urls_where=f"url <> '{url}'").out


def test_one_of_a_thing_is_singular(crawl):
    crawl.create([-1]).settings["retry_max_attempts"] = 1
    crawl.run()
    assert crawl.cli("mark", "skipped", 1).out == "1 row marked skipped.\n"
    assert "after 1 release," in crawl.cli("explain", "https://h1.example/1").out
    crawl.run()
    assert "of 1 URL are" in crawl.cli("revive", "--all").out


def test_config_shows_each_settings_source_and_no_secret(crawl, tmp_path):
    file = tmp_path / "recrawl.env"
    file.write_text(
        "RECRAWL_RETRY_BACKOFF=1d 2d\nRECRAWL_URLS_TABLE=old\nRECRAWL_NOTIFY_URL=json://u:s3cret@127.0.0.1\n"
    )
    given = {"database_url": "mysql://me:s3cret@127.0.0.1:1/crawl", "urls_table": "pages", "env_file": file}
    listed = {each["variable"]: (each["value"], each["source"]) for each in crawl.report("config", **given)["settings"]}
    assert listed["RECRAWL_RETRY_BACKOFF"] == ("1d,2d", f"{file}, line 1")
    assert listed["RECRAWL_URLS_TABLE"] == ("pages", "environment")
    assert listed["RECRAWL_RESET_SCHEDULE"] == ("0 5 * * *", "default") and listed["RECRAWL_NOTIFY_URL"][0] == "***"
    assert "s3cret" not in str(listed) + crawl.cli("config", **given).out + on_a_screen(crawl, "config", **given).raw
    assert "RECRAWL_DATABASE_URL " in crawl.cli("config", database_url=None).out


@pytest.mark.parametrize("words", ["FILE cooldown list", "cooldown FILE list", "cooldown list FILE"])
def test_an_env_file_may_be_named_at_any_level(crawl, tmp_path, words):
    crawl.create([]).with_cooldowns([("a.example", 3600)])
    (tmp_path / "env").write_text(
        "".join(f"RECRAWL_{name.upper()}={value}\n" for name, value in crawl.settings.items())
    )
    with closing(Process(*words.replace("FILE", f"--env-file={tmp_path}/env").split())) as process:
        assert process.wait().code == 0 and "a.example" in process.out


def test_two_env_files_are_refused(crawl):
    assert "given twice" in crawl.cli("--env-file", "a", "check", "--env-file", "b", code=2).err


@pytest.mark.slow
def test_on_a_terminal_a_run_asks_before_it_overrides_the_daemon(crawl):
    crawl.create([-1]).start("serve", retry_max_attempts=3).wait_log("database ready")
    wait_for(lambda: crawl.report("status")["daemons"])
    crawl.settings["retry_max_attempts"] = 5
    for answer, code, status in (("\n", 1, -1), ("y\n", 0, 0)):
        with closing(Screen("run", "reset", **crawl.settings)) as screen:
            screen.read_until("[y/N]").type(answer).read_until()
            assert "RECRAWL_RETRY_MAX_ATTEMPTS" in screen.words
            assert (screen.process.returncode, crawl.statuses()) == (code, [status])
    with closing(Screen("run", "reset", **crawl.settings)) as screen:
        screen.read_until("[y/N]").process.terminate()
        assert screen.read_until().process.returncode == 143
    for flag in ("--yes", "--dry-run", "--json"):
        assert "[y/N]" not in on_a_screen(crawl, "run", "reset", flag).raw


def test_hosts_says_since_when_a_host_is_silent(crawl):
    crawl.create([(f"https://a.example/{n}", -1) for n in range(3)])
    crawl.settings |= {"retry_probe": "4h", "reset_schedule": "@hourly"}
    crawl.run()
    crawl.sql("UPDATE urls SET visited = -1")
    assert "failing since" in on_a_screen(crawl, "hosts").raw


def test_escape_sequences_stay_text_in_a_piped_csv(crawl):
    out = crawl.create([(MARKUP_URL, -1)]).cli("urls", "--csv").out
    assert "\x1b" not in out and "\\x1b[2J" in out
