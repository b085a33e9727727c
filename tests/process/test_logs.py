"""The log, when its reader is slow, has stopped or has gone, and when it is a terminal."""

import os
import pty
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.conftest import only
from tests.support.processes import EXECUTABLE, ROOT, environment, http_get
from tests.support.servers import free_port, wait_for


def python(code, **options):
    script = (
        f"from scheduler.observe import logs; import structlog; logs.configure(); log = structlog.get_logger()\n{code}"
    )
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, text=True, check=True, timeout=60, **options)


@only("sqlite")
@pytest.mark.parametrize("stderr", ["closed pipe", "unread pipe"])
def test_the_work_goes_on_and_sigterm_is_heard_without_a_reader(crawl, stderr):
    address = f"127.0.0.1:{free_port()}"
    daemon = crawl.create([-1]).start("serve", stderr=stderr, reset_schedule="@every 1s", metrics_address=address)
    for _ in range(2):
        wait_for(lambda: crawl.statuses() == [0])
        crawl.sql("UPDATE urls SET visited = -1")
    dropped = float(
        re.search(r"(?m)^recrawl_log_lines_dropped_total (.*)", http_get(f"http://{address}/metrics")[1])[1]
    )
    assert (dropped > 0) == (stderr == "closed pipe")  # a few lines can wait for a reader that may come back
    assert daemon.stop() == 0


@only("sqlite")
def test_every_line_of_a_flood_is_written_or_counted_and_the_loss_is_mentioned(crawl, tmp_path):
    flood = "until [ -e go ]; do sleep 0.1; done; yes $(seq -s '' 400) | head -3000"
    (tmp_path / "crontab").write_text(f"HOME={tmp_path}\n# name: flood\n@reboot {flood}\n")
    daemon = crawl.create([]).start("serve", stderr="pipe", crontab=tmp_path / "crontab")
    daemon.wait_log("database ready")
    daemon.log_pipe.stop_reading()
    (tmp_path / "go").touch()
    wait_for(lambda: daemon.runs(job="flood"))
    dropped = daemon.metric("recrawl_log_lines_dropped_total")
    daemon.log_pipe.read()
    assert int(daemon.wait_log(r"log lines dropped  count=(\d+)")[1]) == dropped == 3000 - daemon.err.count("line=123")
    assert "job=flood status=success" in daemon.err


def read_slowly(tmp_path, line, command, each_read, **variables):
    (tmp_path / "crontab").write_text(f"# name: flood\n@reboot {line}\n")
    env = environment({"crontab": tmp_path / "crontab", "reset_schedule": "off"} | variables)
    with subprocess.Popen(
        [EXECUTABLE, *command], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        log, deadline = bytearray(), time.monotonic() + 90
        try:
            while time.monotonic() < deadline and (data := os.read(process.stderr.fileno(), 16384)):
                log += data
                each_read(process, log)
                time.sleep(0.003)
            return process.wait(10), log.decode()
        finally:
            process.kill()


def test_a_reader_that_is_only_slow_loses_nothing_not_even_at_the_exit(tmp_path):
    code, log = read_slowly(tmp_path, "yes $(seq -s '' 400) | head -5000", ["run", "flood"], lambda *_: None)
    assert (code, log.count("line=123")) == (0, 5000) and "run finished" in log and "dropped" not in log


def test_a_command_that_floods_a_slow_reader_is_still_ended_at_a_stop(tmp_path):
    def stop_when_backed_up(process, log):
        if len(log) > 500_000:
            process.send_signal(signal.SIGTERM)

    code, log = read_slowly(tmp_path, "yes $(seq -s '' 400)", ["serve"], stop_when_backed_up)
    assert code == 0 and "job=flood status=interrupted" in log and log.rstrip().endswith("stopped")


@pytest.mark.parametrize(("variables", "word"), [({}, "\x1b[33mwarning\x1b[0m"), ({"NO_COLOR": "1"}, "warning")])
def test_the_level_has_colour_on_a_terminal(variables, word):
    screen, terminal = pty.openpty()
    try:
        python(r"log.warning('look', at='\x1b[2J')", stderr=terminal, env=variables)
        assert os.read(screen, 999).decode().split(" ", 1)[1] == rf"{word} look  at=\x1b[2J" + "\r\n"
    finally:
        os.close(screen)
        os.close(terminal)


def test_lines_can_be_redirected_and_the_module_is_light():
    code = """
with logs.redirected(print):
    log.info("inside")
log.info("outside")
import sys; print({"sqlalchemy", "pydantic"} & set(sys.modules))
"""
    done = python(code, capture_output=True)
    assert re.fullmatch(r"\S+ info  inside\nset\(\)\n", done.stdout) and re.fullmatch(
        r"\S+ info  outside\n", done.stderr
    )


@only("sqlite")
def test_the_journal_gets_each_lines_priority(crawl):
    script = 'JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2) exec "$0" "$@"'
    process = crawl.create([-1]).cli("run", "reset", launcher=["sh", "-c", script, EXECUTABLE], no_such_thing=1)
    assert [line[:3] for line in process.err.splitlines() if "run finished" in line] == ["<6>"]
    refused = crawl.cli("serve", launcher=["sh", "-c", script, EXECUTABLE], code=2, reset_schedule="often")
    assert refused.err.startswith("<3>") and "RECRAWL_RESET_SCHEDULE" in refused.err
    assert "<" not in crawl.cli("run", "reset", JOURNAL_STREAM="1:1").err
