"""Reading a crontab as cron does, and better where cron says nothing."""

import os
import pwd
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import SettingsError
from config.jobfiles.crontab import parse_crontab, read_crontab
from jobs.commands.shell import environment

CRON_LINE = "0 5 * * * node /var/www/reset.js >> /var/log/reset.log 2>&1"


def parse(text, path="crontab"):
    return parse_crontab(text, UTC, Path(path), reserved_names=("reset", "cooldown")).commands


def test_the_cron_line_parses_as_it_stands():
    [command] = parse(CRON_LINE)
    assert (command.schedule.text, command.script) == ("0 5 * * *", CRON_LINE[10:])
    assert command.name.startswith("node-")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A = two  words ", "two  words"),
        ('A=" padded "', " padded "),
        ("A='x'", "x"),
        ('A=""', ""),
        ("A=$HOME/x", "$HOME/x"),
        ("A=v # c", "v # c"),
    ],
)
def test_variables(line, value):
    assert parse(f"{line}\n@daily true")[0].variables == {"A": value}


def test_an_assignment_and_a_zone_apply_to_the_lines_after_them():
    first, second, third = parse("0 5 * * * a\nA=1\nCRON_TZ=Asia/Tokyo\n0 5 * * * b\nCRON_TZ=\n0 5 * * * c")
    assert ("A" in first.variables, second.variables["A"]) == (False, "1")
    assert [c.schedule.next_after(datetime(2027, 1, 1, tzinfo=UTC)).hour for c in (first, second, third)] == [5, 20, 5]


@pytest.mark.parametrize(
    ("line", "script", "stdin"),
    [
        ("@daily cat%l1%l2", "cat", "l1\nl2\n"),
        ("@daily echo 'a%b'", "echo 'a", "b'\n"),
        (r"@daily date +\%F%50\%", "date +%F", "50%\n"),
        ("@daily echo a#b # c", "echo a#b # c", ""),
        ("  \t0\t5 * *  *\techo\ta", "echo\ta", ""),
        ("@reboot A=1 run", "A=1 run", ""),
    ],
)
def test_commands(line, script, stdin):
    [command] = parse(line)
    assert (command.script, command.stdin, command.at_start) == (script, stdin, "@reboot" in line)


def test_the_defaults_are_crons():
    env = environment(parse("@daily true")[0], {"SHELL": "/bin/fish"})
    assert (env["SHELL"], env["PATH"], set(env)) == ("/bin/sh", "/usr/bin:/bin", {"SHELL", "PATH", "HOME", "LOGNAME"})


def test_crlf_a_bom_and_no_final_newline(tmp_path):
    (tmp_path / "crontab").write_bytes(
        b"\xef\xbb\xbfA=1\r\nMAILTO=a@b.example\r\n@daily one\r\nMAILTO=c\r\n@daily two \xff"
    )
    crontab = read_crontab(tmp_path / "crontab", UTC)
    assert [command.script.encode(errors="surrogateescape") for command in crontab.commands] == [b"one", b"two \xff"]
    assert crontab.commands[0].variables["A"] == "1"


def test_names_survive_reordering_and_hold_no_argument():
    lines = [
        "@daily PW='hunter2 x' /usr/bin/dump -phunter2",
        "@daily T=$(cat hunter2) go",
        "@hourly tidy",
        "@hourly tidy",
    ]
    names = [command.name for command in parse("\n".join(lines))]
    assert sorted(names) == sorted(command.name for command in parse("\n".join(reversed(lines))))
    assert len(set(names)) == 4 and names[0].startswith("dump-") and "hunter" not in str(names)


def test_a_comment_names_the_next_line_only():
    text = "# name: tidy\n# nightly\n@daily a\n@daily b\n# name: old\n#0 5 * * * c\n@daily d"
    assert [command.name.partition("-")[0] for command in parse(text)] == ["tidy", "b", "d"]


def test_every_bad_line_is_reported_with_its_number_and_without_its_command():
    lines = {
        "61 5 * * * dump -phunter2": "minute field",
        "0 5 * * dump -phunter2": "day-of-week field",
        "0 5 * * *": "no command",
        "0 0 5 * * * dump": "six time fields",
        "dump -phunter2": "neither",
        "PW='hunter2": "quote",
        "CRON_TZ=Nowhere": "time zone",
        "# name: reset": "built-in",
        "0~30 5 * * * dump": "random time",
        "\u2022 0 5 * * * dump": "U+2022 BULLET",
        "17 * * * * nobody cd / && run-parts /etc/cron.hourly": "user column",
        "@daily www-data /usr/bin/php x": "Remove that column",
    }
    with pytest.raises(SettingsError) as raised:
        parse("@daily fine\n" + "\n".join(lines))
    for number, (problem, cause) in enumerate(zip(str(raised.value).splitlines(), lines.values(), strict=True), 2):
        assert f"line {number}: " in problem and cause in problem and "hunter" not in problem


def test_any_account_is_recognised_in_cron_d():
    with pytest.raises(SettingsError, match="`deploy` is a user column"):
        parse("@daily deploy ./run.sh", "/etc/cron.d/crawler")


def test_a_user_column_that_names_our_own_user_is_dropped():
    user = pwd.getpwuid(os.geteuid()).pw_name
    crontab = parse_crontab(f"17 * * * *\t{user}\t./run.sh  now", UTC, Path("crontab"))
    assert [(c.name, c.script) for c in crontab.commands] == [
        (parse("17 * * * * ./run.sh  now")[0].name, "./run.sh  now")
    ]
    assert "user column" in crontab.warnings[0]


@pytest.mark.parametrize(
    ("text", "script", "warning"),
    [
        ("@daily dump -phunter2 > $(date +%F).sql", "dump -phunter2 > $(date +", "line 1: a bare `%`"),
        ("RANDOM_DELAY=30\n@daily go", "go", "RANDOM_DELAY"),
        ("0 0 5 * * MON go", "MON go", "sixth time field"),
        ("0 0 5 * * mon-fri go", "mon-fri go", "sixth time field"),
        ("# name: Nightly backup\n@daily go", "go", "line 1: this comment names no job"),
        ("0 0 31 2 * go", "go", "never comes"),
        ("@daily go\u00a0now", "go\u00a0now", "no-break space"),
    ],
)
def test_a_doubtful_line_is_kept_with_a_warning(text, script, warning):
    crontab = parse_crontab(text, UTC, Path("crontab"))
    assert [command.script for command in crontab.commands] == [script]
    assert len(crontab.warnings) == 1 and warning in crontab.warnings[0] and "hunter" not in crontab.warnings[0]


def test_sound_lines_get_no_warning():
    text = 'MAILTO=""\n@daily date +\\%F\n0 5 * * mon monit reload\n# name: a\n@reboot go'
    assert parse_crontab(text, UTC, Path("crontab")).warnings == ()


def test_a_file_without_jobs_gets_a_warning():
    assert parse_crontab("", UTC, Path("crontab")).warnings == ("RECRAWL_CRONTAB: crontab holds no job.",)


def test_a_parked_line_keeps_its_name_and_never_fires():
    [command] = parse("# name: old\n0 0 31 2 * go")
    assert (command.name, command.at_start, command.schedule.next_after(datetime.now(UTC))) == ("old", False, None)


@pytest.mark.parametrize(
    ("line", "schedule", "script"),
    [
        ("\u00a00\u00a05 * * *\u00a0go", "0 5 * * *", "go"),
        ("\uff10\u3000\uff15 \uff0a * 1\u20135 echo \uff11", "0 5 * * 1-5", "echo \uff11"),
        ("@minutely go", "* * * * *", "go"),
        ("@every 30 minutes go", "@every 30m", "go"),
        ("@every 1h 30m go", "@every 1h30m", "go"),
        ("@every 1h30m 7z a", "@every 1h30m", "7z a"),
    ],
)
def test_a_schedule_as_people_type_it(line, schedule, script):
    [command] = parse(line)
    assert (command.schedule.canonical, command.script) == (schedule, script)


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "crontab").write_text("#\n" * 600_000)
    with pytest.raises(SettingsError, match="larger than 1 MB"):
        read_crontab(tmp_path / "crontab", UTC)


PIECES = [
    "0 5 * * * ",
    "@reboot ",
    "@every ",
    "*/0",
    "# name: ",
    "CRON_TZ=",
    "PATH=",
    "root ",
    "A=",
    *"%\\'\" \t\n\r*-,/15a\0",
]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join))
def test_any_text_gives_jobs_or_a_located_error(text):
    try:
        commands = parse(text)
    except SettingsError as error:
        assert all(problem.startswith("RECRAWL_CRONTAB: crontab, line ") for problem in str(error).split("\n"))
    else:
        assert len({command.name for command in commands}) == len(commands)
        assert all(command.script and "\0" not in command.script for command in commands)


def test_options_belong_to_the_next_line_alone():
    text = "#Timeout = 2h\n# name: a\n\n# catch_up: YES\n@daily true\n# retries: 3\n# 0 5 * * * old\n@After a true"
    first, second = parse(text)
    assert first.options.as_written() == {"catch-up": "on", "timeout": "2h"} and first.needs_a_lease
    assert second.options.as_written() == {} and second.schedule.after == "a"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# timeout: it depends\n@daily true", "line 1: this is only a comment, because it has no value"),
        ("# batches: on\n@daily true", "line 1: `batches` is only a comment here"),
        ("@daily true\n# timeout: 2h\n\n@daily false", "line 2: this is only a comment, because no job follows"),
        ("@daily true\n# timeout: 2h", "line 2: this is only a comment, because no job follows"),
    ],
)
def test_a_comment_that_is_not_taken_for_an_option_gets_a_warning(text, words):
    crontab = parse_crontab(text, UTC, Path("crontab"))
    assert [words in warning for warning in crontab.warnings] == [True]
    assert not any(command.options.as_written() for command in crontab.commands)


@pytest.mark.parametrize(
    "text",
    ["# replicas: each\n@after reset true", "# replicas: one\n@reboot true", "# retries: 1\n# retries: 2\n@daily x"],
)
def test_options_that_contradict_each_other_are_refused(text):
    with pytest.raises(SettingsError, match="line 2"):
        parse(text)


@pytest.mark.parametrize("remark", ["# @alice owns this", "# 2024-05-01 10:00 moved here", "# 3 4 copies are kept"])
def test_a_remark_is_not_taken_for_a_line_that_is_commented_out(remark):
    [command] = parse(f"# name: backup\n# replicas: one\n{remark}\n@daily true")
    assert command.name == "backup" and command.needs_a_lease


def test_a_crontab_has_at_most_a_thousand_jobs():
    text = "".join(f"0 5 * * * echo {number}\n" for number in range(45_000))
    with pytest.raises(SettingsError, match="line 1001: a crontab may have 1,000 jobs"):
        parse_crontab(text, UTC, Path("crontab"))
