"""Crontab lines as real processes."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.conftest import only
from tests.support.processes import EXECUTABLE, http_get
from tests.support.servers import free_port, wait_for

pytestmark = only("sqlite")


@pytest.fixture
def crontab(crawl, tmp_path):
    """Writes the file, with HOME in the test's folder. There is no database unless the test asks for one."""

    def write(*lines):
        (tmp_path / "crontab").write_text("\n".join([f"HOME={tmp_path}", *lines]))

    crawl.settings = {"crontab": tmp_path / "crontab", "reset_schedule": "off"}
    return write


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def pids_in(path, count):
    wait_for(lambda: path.exists() and len(path.read_text().split()) == count)
    return path.read_text().split()


def test_a_line_with_redirections_runs_and_shows_everywhere(crawl, crontab, tmp_path):
    crawl.create([]).settings["database_url"] = crawl.url
    (tmp_path / "reset.js").write_text("echo out; echo err >&2")
    crontab(
        "# name: old",
        f"0 5 * * * sh {tmp_path}/reset.js >> {tmp_path}/reset.log 2>&1",
        "# name: bad",
        "@every 1s exit 3",
    )
    assert crawl.report("run", "old")["status"] == "success" and (tmp_path / "reset.log").read_text() == "out\nerr\n"
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs("failure", "bad") and crawl.report("history", "--job", "bad")["runs"])
    assert "status 3" in crawl.report("status")["jobs"]["bad"]["last_run"]["error"]["message"]
    assert wait_for(lambda: daemon.metric("recrawl_job_last_success_timestamp_seconds", job_name="old"))
    assert list(crawl.report("schedule")["jobs"]) == ["reset", "old", "bad"]
    warning = "Line 3 (old) makes URLs pending, as the reset does"
    (tmp_path / "reset.js").write_text("db.run('UPDATE urls SET visited = 0 WHERE visited = -1')")
    assert warning in crawl.cli("check", reset_schedule="@daily").out and warning not in crawl.cli("check").out
    crawl.cli("pause", "bad")
    wait_for(lambda: daemon.metric("recrawl_job_paused", job_name="bad"))


def test_a_paused_line_does_not_run_at_the_start(crawl, crontab, tmp_path):
    crawl.create([]).settings["database_url"] = crawl.url
    crontab("# Name: the crawler's box", "# name: boot", "@reboot touch ran", "# name: tick", "@every 1s true")
    crawl.cli("pause", "boot")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs(job="tick") >= 2)
    assert not (tmp_path / "ran").exists()


def test_what_a_command_gets(crawl, crontab, tmp_path):
    crontab("B=file", "SHELL=/bin/bash", "# name: show", "@daily env; echo $0 in $PWD; cat; printf 'a\\033b' >&2%l1%l2")
    inherited = {"A": "daemon", "B": "daemon", "NOTIFY_SOCKET": "@nobody-listens", "database_password": "hunter2"}
    lines = re.findall(r'stream=\w+ line="?(.*?)"?$', crawl.cli("run", "show", **inherited).err, re.MULTILINE)
    assert {"A=daemon", "B=file", f"/bin/bash in {tmp_path}", "l1", "l2", r"a\x1bb"} <= set(lines)
    assert not re.search("RECRAWL_|NOTIFY|hunter2", " ".join(lines))


def test_reboot_runs_once_and_equal_lines_both_run_through_a_database_outage(crawl, crontab, tmp_path):
    crontab("@reboot echo x >> boots", "@reboot echo x >> boots", "# name: tick", "@every 1s true")
    daemon = crawl.start("serve", database_url=f"mysql://root@127.0.0.1:{free_port()}/x", reset_schedule=None)
    wait_for(lambda: daemon.runs(job="tick"))
    daemon.signal(signal.SIGHUP)
    daemon.wait_log("crontab reloaded")
    ticks = daemon.runs(job="tick")
    wait_for(lambda: daemon.runs(job="tick") > ticks)
    assert (tmp_path / "boots").read_text() == "x\nx\n"


def test_a_running_line_is_not_started_again_and_delays_no_reset(crawl, crontab, tmp_path):
    crontab("# name: slow", "@every 1s echo $$ >> pids; sleep 100")
    daemon = crawl.create([-1]).start("serve", database_url=crawl.url, reset_schedule="@every 1s")
    wait_for(lambda: daemon.metric("recrawl_job_skipped_total", job_name="slow") >= 2 and daemon.runs() >= 2)
    assert "run skipped  job=slow" in daemon.err and daemon.metric("recrawl_job_running", job_name="slow") == 1
    crawl.cli("run", "slow", code=75)
    assert daemon.stop() == 0 and len((tmp_path / "pids").read_text().split()) == 1


def test_each_daemon_runs_the_line(crawl, crontab, tmp_path):
    crontab("@reboot echo $$ >> pids; sleep 100")
    daemons = [crawl.start("serve") for _ in range(2)]
    pids_in(tmp_path / "pids", 2)
    assert [daemon.stop() for daemon in daemons] == [0, 0]


@pytest.mark.parametrize("how", ["timeout", "shutdown"])
def test_the_whole_group_gets_sigterm_and_then_sigkill(crawl, crontab, tmp_path, how):
    polite = "trap 'echo bye > polite; exit' TERM; echo $$ >> pids; sleep 100 & wait"
    (tmp_path / "polite.sh").write_text(polite)
    (tmp_path / "deaf.sh").write_text("trap '' TERM; echo $$ >> pids; exec sleep 100 > /dev/null 2>&1")
    crontab("# name: family", "@reboot (sh polite.sh & sh deaf.sh & wait) & wait")
    daemon = crawl.start("serve", crontab_timeout="3s" if how == "timeout" else None)
    pids = pids_in(tmp_path / "pids", 2)
    if how == "timeout":
        daemon.wait_log("status=failure .*error_code=timeout")
    assert daemon.stop() == 0 and (how == "timeout" or "status=interrupted" in daemon.err)
    wait_for(lambda: not any(map(is_running, pids)), 5)
    assert (tmp_path / "polite").exists()


def test_sighup_reloads_and_a_bad_edit_keeps_the_old_jobs(crawl, crontab):
    crontab("# name: old", "@every 1s true")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs(job="old"))
    crontab("# name: new", "@every 1s true", "99 * * * * true")
    daemon.signal(signal.SIGHUP)
    daemon.wait_log("crontab not reloaded.*line 4")
    assert "line 4" in crawl.cli("serve", code=2).err
    runs = daemon.runs(job="old")
    wait_for(lambda: daemon.runs(job="old") > runs)
    crontab("# name: new", "@every 1s true")
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: daemon.runs(job="new"))
    runs = daemon.runs(job="old")
    wait_for(lambda: daemon.runs(job="new") >= 3)
    assert daemon.runs(job="old") == runs and daemon.metric("recrawl_job_running", job_name="old") is None


def test_under_nohup_sighup_still_reloads_the_daemon_and_does_not_end_a_run(crawl, crontab, tmp_path):
    crontab("# name: slow", "@yearly echo begun; while [ ! -e go ]; do sleep 0.1; done")
    daemon, run = (crawl.start(*command, launcher=["nohup", EXECUTABLE]) for command in (["serve"], ["run", "slow"]))
    daemon.wait_log("job scheduled")
    wait_for(lambda: "begun" in run.out + run.err)
    run.signal(signal.SIGHUP)
    daemon.signal(signal.SIGHUP)
    daemon.wait_log("crontab reloaded")
    (tmp_path / "go").touch()
    assert run.wait().code == 0


@pytest.mark.slow
def test_100_mb_without_a_newline_take_no_memory(crawl, crontab, tmp_path):
    crontab("# name: flood", "@reboot until [ -e go ]; do sleep 0.1; done; head -c 100000000 /dev/zero | tr '\\0' x")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.metric("recrawl_job_running", job_name="flood"))

    def peak_kb():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1])

    before, address = peak_kb(), daemon.address
    (tmp_path / "go").touch()
    wait_for(lambda: re.search(r'flood",status="success"} 1', http_get(f"http://{address}/metrics")[1]), 90)
    assert peak_kb() - before < 10_000
    assert sum(map(len, re.findall("line=(x+)", daemon.err))) == 100_000_000


def test_as_process_1_it_reaps_orphans_and_hears_sigterm(crawl, crontab, tmp_path):
    isolate = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow PID namespaces")
    crontab("# name: orphans", "@reboot for n in 1 2 3; do (sleep 0.1 &) ; done; sleep 1")
    daemon = crawl.start("serve", launcher=[*isolate, EXECUTABLE])
    daemon.wait_log("job=orphans status=success")

    def children(pid):
        return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()

    [init] = children(daemon.pid)
    wait_for(lambda: len(children(init)) == 1, 5)
    os.kill(int(init), signal.SIGTERM)
    assert daemon.wait().code == 0
