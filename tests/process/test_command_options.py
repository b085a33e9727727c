"""A crontab line's options, and jobs that follow others."""

import signal

import pytest

from tests.conftest import every_database, only
from tests.process.test_crontab_jobs import is_running, pids_in
from tests.support.crawl import RARELY
from tests.support.processes import EXECUTABLE
from tests.support.proxy import Proxy
from tests.support.servers import wait_for


@pytest.fixture
def crontab(crawl, tmp_path, shorten):
    def write(*lines):
        (tmp_path / "crontab").write_text("\n".join([f"HOME={tmp_path}", *lines]))

    shorten(POLL_SECONDS=0.3)
    crawl.create([-1]).settings |= {"crontab": tmp_path / "crontab", "reset_schedule": RARELY, "lease_duration": "4s"}
    return write


def runs_of(crawl, job, *statuses):
    """Oldest first."""
    runs = reversed(crawl.report("history", "--job", job, "--limit", 999)["runs"])
    return [run for run in runs if not statuses or run["status"] in statuses]


def count_lines(path):
    return len(path.read_text().splitlines()) if path.exists() else 0


@every_database
def test_successes_while_no_daemon_was_there_are_followed_once(crawl, crontab, tmp_path):
    crontab("# name: crawl", "@after reset echo x >> crawled", "# name: last", "@after count echo x >> ended")
    (tmp_path / "jobs.sql").write_text(
        "-- name: count\n-- schedule: @after crawl\nUPDATE urls SET releases = releases + 1"
    )
    crawl.settings |= {"sql_jobs": tmp_path / "jobs.sql", "history_limit": 1}
    first = crawl.start("serve")
    first.wait_log("database ready")
    first.kill()
    for _ in range(3):
        crawl.run()
    daemons = [crawl.start("serve") for _ in range(2)]
    wait_for(lambda: count_lines(tmp_path / "ended"))
    assert [daemon.stop() for daemon in daemons] == [0, 0]
    assert (count_lines(tmp_path / "crawled"), crawl.value("SELECT releases FROM urls")) == (1, 1)


@only("sqlite")
def test_a_line_without_a_lease_can_be_followed_but_its_failure_is_not(crawl, crontab, tmp_path):
    crontab("# name: a", "@every 1s [ -e ready ] && rm ready", "# name: b", "@after a echo x >> followed")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs("failure", "a"))
    (tmp_path / "ready").touch()
    wait_for(lambda: daemon.runs(job="b"))
    failures = daemon.runs("failure", "a")
    wait_for(lambda: daemon.runs("failure", "a") > failures + 1)
    assert count_lines(tmp_path / "followed") == 1


def test_a_command_whose_daemon_is_killed_is_in_doubt_and_does_not_start_again(crawl, crontab, tmp_path):
    crontab("# name: crawl", "# retries: 3", "@after reset echo $$ >> pids; until [ -e go ]; do sleep 0.1; done")
    first = crawl.start("serve")
    first.wait_log("database ready")
    crawl.run()
    pids_in(tmp_path / "pids", 1)
    assert crawl.report("status")["jobs"]["crawl"]["running_on"]
    first.kill()
    (tmp_path / "go").touch()
    second = crawl.start("serve")
    wait_for(lambda: second.runs("failure", "crawl"))
    assert [run["error"]["code"] for run in runs_of(crawl, "crawl")] == ["in_doubt"]
    assert crawl.report("status", "--check", code=1)["problems"][0]["job"] == "crawl"
    crawl.run()
    wait_for(lambda: second.runs(job="crawl"))
    assert count_lines(tmp_path / "pids") == 2 and crawl.report("status", "--check")["healthy"]


@only("postgres")
def test_a_command_is_ended_before_its_lease_can_pass_to_another_daemon(crawl, crontab, tmp_path):
    crontab("# name: backup", "# replicas: one", "@every 1s trap '' TERM; echo $$ >> pids; exec sleep 600")
    with Proxy(crawl.server.port) as proxy:
        crawl.start("serve", database_url=proxy.route(crawl.url))
        [cut_off] = pids_in(tmp_path / "pids", 1)
        other = crawl.start("serve")
        other.wait_log("database ready")
        assert crawl.cli("run", "backup", code=75) and count_lines(tmp_path / "pids") == 1
        proxy.is_down = True
        _, taken_over = pids_in(tmp_path / "pids", 2)
        assert not is_running(cut_off) and is_running(taken_over)
    assert other.stop() == 0 and not is_running(taken_over)


@only("sqlite")
@pytest.mark.parametrize(("option", "status"), [("catch-up: on", "success"), ("replicas: one", "interrupted")])
def test_a_missed_time_is_made_up_only_if_asked(crawl, crontab, tmp_path, option, status):
    crontab("# name: backup", f"# {option}", f"{RARELY} touch done")
    first = crawl.start("serve")
    first.wait_log("database ready")
    assert first.stop() == 0
    crawl.sql("UPDATE recrawl_job_states SET scheduled_since = 0 WHERE job = 'backup'")
    crawl.start("serve").wait_log(f"job=backup status={status}")
    assert (tmp_path / "done").exists() == (status == "success")


@only("sqlite")
@pytest.mark.parametrize("when", ["@reboot", "@after reset"])
def test_retries_and_a_time_limit_of_its_own(crawl, crontab, tmp_path, when):
    third_time = "echo x >> tries; [ $(wc -l < tries) = 3 ]"
    lines = ["# name: mends", "# retries: 5", f"{when} {third_time}", "# name: slow", "# timeout: 1s", "# retries: 1"]
    crontab(*lines, f"{when} echo x >> slow; echo so far; sleep 600")
    daemon = crawl.start("serve", crontab_timeout="1h")
    daemon.wait_log("database ready")
    crawl.run()
    wait_for(lambda: runs_of(crawl, "mends", "success") and count_lines(tmp_path / "slow") == 2)
    [slow] = wait_for(lambda: runs_of(crawl, "slow", "failure"))
    assert (slow["error"]["code"], slow["output"], len(runs_of(crawl, "mends"))) == ("timeout", "so far", 1)
    assert "| so far" in crawl.cli("history", "--job", "slow").out and count_lines(tmp_path / "slow") == 2


@only("sqlite")
def test_a_running_line_shows_and_no_new_copy_starts_beside_one_that_a_killed_daemon_left(crawl, crontab, tmp_path):
    crontab("# name: long", "@every 1s echo $$ >> pids; until [ -e go ]; do sleep 0.1; done")
    first = crawl.start("serve")
    [run] = wait_for(lambda: runs_of(crawl, "long"))
    assert run["status"] == "running" and crawl.report("status")["jobs"]["long"]["running_on"] == run["instance"]
    first.kill()
    second = crawl.start("serve")
    second.wait_log("run skipped")
    assert count_lines(tmp_path / "pids") == 1
    (tmp_path / "go").touch()
    wait_for(lambda: second.runs(job="long"))


@only("sqlite")
def test_check_and_schedule_show_options_and_what_follows_what(crawl, crontab):
    crontab("# name: crawl", "# timeout: 90m", "# retries: 2", "@after reset true")
    for command in ("check", "schedule"):
        out = crawl.cli(command).out
        assert "followed by crawl" in out and "crawl: @after reset; line 5 runs true; timeout: 1h30m; retries: 2" in out
    assert crawl.report("schedule")["after"] == {"crawl": "reset"}


@only("sqlite")
@pytest.mark.parametrize(
    ("lines", "variables", "words"),
    [
        (["@after rest true"], {}, "line 2: there is no job `rest` for it to follow. Did you mean `reset`?"),
        (
            ["# name: a", "@after b true", "# name: b", "@after a true"],
            {},
            "line 3: it would never run, because a follows b",
        ),
        (["# replicas: one", "@daily true"], {"database_url": None, "reset_schedule": "off"}, "line 3: `@after`, `rep"),
        (["# catch-up: on", "@daily true"], {"state_enabled": "false"}, "Enable RECRAWL_STATE_ENABLED"),
        ([], {"reset_schedule": "@after x"}, "RECRAWL_RESET_SCHEDULE: `@after` is for SQL jobs"),
    ],
    ids=["unknown", "cycle", "no database", "no tables", "built in"],
)
def test_what_cannot_work_is_refused_with_its_line(crawl, crontab, lines, variables, words):
    crontab(*lines)
    assert words in crawl.cli("serve", code=2, **variables).err


@only("sqlite")
def test_a_line_runs_as_written_under_an_ascii_locale(crawl, crontab, tmp_path):
    crontab("WHO=Jürgen", "# name: greet", "@daily echo Grüße $WHO > greeting")
    crawl.cli("run", "greet", launcher=[EXECUTABLE], LANG="C", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert (tmp_path / "greeting").read_text() == "Grüße Jürgen\n"


@only("sqlite")
@pytest.mark.parametrize("ending", ["timeout", "stop"])
def test_ending_a_command_ends_its_whole_session(crawl, crontab, tmp_path, ending):
    """`timeout` makes a process group of its own, and the shell inside it ignores SIGTERM."""
    stubborn = "sh -c 'trap \"\" TERM; echo $$ > pid; sleep 60'"
    crontab(
        "# name: crawl", "# timeout: 1s" * (ending == "timeout"), f"@reboot cd . && timeout 3h {stubborn} >> log 2>&1"
    )
    daemon = crawl.start("serve", stop_timeout="1s")
    [pid] = pids_in(tmp_path / "pid", 1)
    if ending == "stop":
        daemon.signal(signal.SIGTERM)
    daemon.wait_log("run finished .*job=crawl")
    assert not is_running(pid)


@only("sqlite")
def test_a_line_that_is_running_shuts_out_a_run_by_hand_whatever_the_temporary_folder(crawl, crontab, tmp_path):
    crontab("# name: long", "@reboot echo $$ > pid; sleep 60")
    crawl.start("serve", stop_timeout="1s")
    pids_in(tmp_path / "pid", 1)
    (tmp_path / "empty").mkdir()
    crawl.cli("run", "long", code=75, TMPDIR=str(tmp_path / "empty"))


@only("sqlite")
def test_what_a_line_leaves_in_the_background_does_not_keep_it_from_running_again(crawl, crontab):
    crontab("# name: starter", "@daily sleep 5 > /dev/null 2>&1 &")
    assert [crawl.report("run", "starter")["status"] for _ in range(2)] == ["success", "success"]


@only("sqlite")
def test_pythons_own_locale_does_not_reach_a_command(crawl, crontab):
    crontab("# name: show", '@daily echo "[$LC_CTYPE]"')
    bare = ["env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE", EXECUTABLE]
    assert crawl.report("run", "show", launcher=bare)["output"] == "[]"


@only("sqlite")
@pytest.mark.parametrize(
    ("lines", "code", "words"),
    [
        (["# name: first", "@daily true", "@after reset first echo"], 2, "`@after` takes one job"),
        (["MAILTO=ops", "@daily true"], 0, "RECRAWL_NOTIFY_URL: set it"),
        (["@daily -n true"], 2, "cronie's `-n`"),
        (["# retry-delay: 5m", "@daily true"], 0, "retry-wait"),
        (["# retry-wait: 5m", "@daily true"], 2, "Add `# retries: 3`"),
        (["# replicas: one", "# retries: 2", "# retry-wait: 30m", "@daily true"], 2, "an hour or more"),
        (["nonsense"] * 40_000, 2, "line 21:"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_slip_is_named(crawl, crontab, lines, code, words):
    crontab(*lines)
    process = crawl.cli("check", code=code)
    assert words in process.out + process.err
    assert "line 22:" not in process.out + process.err
