"""Messages and the heartbeat, from real daemons to real servers."""

import re
import signal
import time
from datetime import timedelta

import pytest

from tests.conftest import only
from tests.support.clock import fake_clock
from tests.support.processes import EXECUTABLE
from tests.support.proxy import Proxy
from tests.support.receivers import SECRET, MailServer, WebServer
from tests.support.servers import free_port, wait_for


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def mail():
    with MailServer() as server:
        yield server


class Clock:
    """The daemons' clock. It moves in steps, because each must first see a trouble and then see that it has lasted."""

    def __init__(self, folder):
        self.offset = timedelta()
        self.variables, self._step = fake_clock(folder, self.offset)

    def advance(self, **span):
        self.offset += timedelta(**span)
        self._step(self.offset)

    def run_until(self, condition):
        for _ in range(200):
            if condition():
                return
            self.advance(seconds=30)
            time.sleep(0.3)
        pytest.fail("It did not happen in 100 minutes of the daemons' time.")

    def let_all_look(self, daemons, job):
        """Two rounds, so that a daemon which was going to repeat a message has had its grace time."""
        for _ in range(2):
            self.advance(minutes=2)
            for daemon in daemons:
                ticks = daemon.runs(job=job)
                wait_for(lambda: daemon.runs(job=job) > ticks)  # noqa: B023


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


def write_crontab(folder, *lines):
    (folder / "crontab").write_text("\n".join([f"HOME={folder}", "# name: tick", "@every 1s true", *lines]))
    return folder / "crontab"


def assert_no_secret(*processes):
    for process in processes:
        assert SECRET not in process.out + process.err and "Traceback" not in process.err


@only("mysql", "postgres")
@pytest.mark.slow
def test_three_replicas_send_one_message_for_a_failure_one_reminder_and_one_for_its_end(
    crawl, web, mail, clock, tmp_path
):
    settings = {"notify_url": f"{mail.url} {web.url}", "crontab": write_crontab(tmp_path), "log_level": "debug"}
    crawl.create([-1])
    daemons = [crawl.start("serve", reset_schedule="@every 2s", **settings, **clock.variables) for _ in range(3)]
    for daemon in daemons:
        daemon.wait_log("database ready", 90)
    crawl.sql("ALTER TABLE urls RENAME COLUMN visited TO seen")
    wait_for(lambda: all(daemon.metric("recrawl_job_failing", job_name="reset") for daemon in daemons))

    clock.run_until(lambda: web.messages and mail.mails)
    clock.let_all_look(daemons, "tick")
    titles = ["recrawl (urls): job reset is failing"]
    assert web.titles == mail.titles == titles and web.messages[0]["type"] == "failure"
    assert re.search(
        r"(?s)no column `visited`.*Job: reset\nQueue: urls\n.*Instance: \S+:\d+", web.messages[0]["message"]
    )

    clock.advance(days=1)
    titles.append("recrawl (urls): job reset is still failing")
    wait_for(lambda: len(web.messages) > 1)
    crawl.sql("ALTER TABLE urls RENAME COLUMN seen TO visited")
    titles.append("recrawl (urls): job reset works again")
    wait_for(lambda: len(web.messages) > 2 and len(mail.mails) > 2)
    ticks = daemons[0].runs(job="tick")  # each looks every 5 s; a step of the clock would make the job overdue
    wait_for(lambda: daemons[0].runs(job="tick") > ticks + 6)
    assert SECRET not in daemons[0].get("/metrics")[1] + str(crawl.sql("SELECT * FROM recrawl_daemons"))
    assert [daemon.stop() for daemon in daemons] == [0, 0, 0]
    assert web.titles == mail.titles == titles
    assert_no_secret(*daemons)


@only("postgres")
@pytest.mark.slow
def test_a_line_that_fails_on_one_replica_is_reported_once_with_its_output_as_text(crawl, web, mail, clock, tmp_path):
    (tmp_path / "full").touch()
    output = r"printf '<b>@everyone</b>\033[2J mysql://u:hunter2@db/x\n'"
    crontab = write_crontab(tmp_path, "# name: backup", f'@every 1s {output}; [ ! -e "$DISK" ]')
    crawl.create([]).settings |= {"notify_url": f"{web.url},{mail.url}", "crontab": crontab, **clock.variables}
    daemons = [crawl.start("serve", DISK=disk) for disk in ("fine", "full")]
    wait_for(lambda: daemons[0].metric("recrawl_job_failing", job_name="backup"), 90)
    clock.run_until(lambda: mail.mails)
    clock.let_all_look(daemons, "tick")
    [message] = web.messages
    assert "exited with status 1" in message["message"] and f":{daemons[1].pid}:" in message["message"]
    assert message["message"].endswith("<b>@\u200beveryone</b>\\x1b[2J mysql://u:***@db/x")
    html = mail.mails[0].get_body(["html"])
    assert "<b>" not in html.get_content() if html else "<b>" in mail.mails[0].get_body(["plain"]).get_content()

    (tmp_path / "full").unlink()
    wait_for(lambda: len(web.messages) > 1)
    clock.let_all_look(daemons, "tick")
    assert web.titles == ["recrawl (urls): job backup is failing", "recrawl (urls): job backup works again"]


@only("postgres")
@pytest.mark.slow
def test_a_database_that_stays_down_is_one_message_and_stops_the_heartbeat(crawl, web, clock):
    crawl.create([]).settings |= {"reset_schedule": "@every 1s", "notify_url": web.url, **clock.variables}
    with Proxy(crawl.server.port) as proxy:
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url), heartbeat_url=web.heartbeat_url)
        wait_for(lambda: web.beats and daemon.runs(), 90)
        proxy.is_down = True
        wait_for(lambda: daemon.get("/readyz")[0] == 503)
        beats = len(web.beats)
        clock.run_until(lambda: web.messages)
        assert len(web.beats) <= beats + 1  # one may have been on its way
        assert "Check that the server is up" in web.messages[0]["message"]
        beats, proxy.is_down = len(web.beats), False
        wait_for(lambda: len(web.messages) > 1 and len(web.beats) > beats)
        assert daemon.stop() == 0
    assert web.titles == ["recrawl (urls): the database is unavailable", "recrawl (urls): the database works again"]


@only("postgres")
@pytest.mark.slow
def test_a_message_is_tried_again_and_outlives_the_daemon_that_could_not_send_it(crawl, web, clock, tmp_path):
    crontab = write_crontab(tmp_path, "# name: bad", "@every 1s false")
    crawl.create([]).settings |= {"notify_url": web.url, "crontab": crontab, **clock.variables}
    web.status = 500
    first = crawl.start("serve")
    first.wait_log("database ready", 90)
    clock.run_until(lambda: web.requests > 1)
    first.wait_log("notification not sent .*500")
    assert first.stop() == 0
    requests, second = web.requests, crawl.start("serve")
    wait_for(lambda: web.requests > requests, 90)
    web.status = 200
    second.wait_log("notification sent")
    assert second.stop() == 0
    third = crawl.start("serve")
    third.wait_log("database ready", 90)
    clock.let_all_look([third], "tick")
    assert web.titles == ["recrawl (urls): job bad is failing"]
    assert_no_secret(first, second)


@only("sqlite")
def test_without_a_database_many_failures_are_one_message(crawl, web, clock, tmp_path):
    crontab = write_crontab(tmp_path, *(f"# name: bad{n}\n@reboot false" for n in range(8)))
    crawl.settings = {"reset_schedule": "off", "crontab": crontab, "notify_url": web.url, **clock.variables}
    daemon = crawl.start("serve", log_level="debug")
    wait_for(lambda: daemon.err.count("trouble seen") == 8, 90)  # a step before that would set them 30 s apart
    clock.run_until(lambda: web.messages)
    clock.let_all_look([daemon], "tick")
    assert web.titles == ["recrawl (urls): news of 8 jobs"] and "job bad7 is failing" in web.messages[0]["message"]


@only("sqlite")
def test_a_silent_receiver_delays_neither_a_job_nor_a_stop(crawl, web):
    web.is_answering.clear()
    url = f"http://me:p%40ss@{web.address}/{SECRET}/ü?status=up"
    daemon = crawl.create([-1]).start("serve", reset_schedule="@every 1s", heartbeat_url=url, log_level="debug")
    wait_for(lambda: web.requests)
    runs = daemon.runs()
    wait_for(lambda: daemon.runs() > runs + 1)
    assert daemon.get("/healthz")[0] == 200 and daemon.stop() == 0 and not web.beats
    web.is_answering.set()
    assert wait_for(lambda: web.beats)[0] == (f"/{SECRET}/%C3%BC?status=up", "Basic bWU6cEBzcw==")
    assert_no_secret(daemon)


@only("sqlite")
def test_a_refused_heartbeat_is_logged_without_its_url(crawl, web):
    web.status = 404
    daemon = crawl.create([]).start("serve", heartbeat_url=web.heartbeat_url, log_level="debug")
    daemon.wait_log("heartbeat not sent .*HTTP status 404")
    assert_no_secret(daemon)


@only("sqlite")
def test_the_notify_command_says_which_receiver_failed_and_why(crawl, web, mail, tmp_path):
    (tmp_path / "urls").write_text(f"# the team\r\n{mail.url}\r\n\r\n'{web.url}'\r\n")
    crawl.settings = {"log_level": "debug"}
    sent = crawl.cli("notify", notify_url_file=tmp_path / "urls")
    assert mail.titles == web.titles == ["recrawl (urls): a test message"] and sent.out.count("Sent") == 2

    dead = f"127.0.0.1:{free_port()}"
    urls = (
        f"json://{dead}/{SECRET} mailto://u:{SECRET}@{dead}?from=a@example.com&to=b@example.com&mode=insecure {web.url}"
    )
    failed = crawl.cli("notify", code=1, notify_url=urls)
    assert re.findall(r"Not sent to receiver (\d).*Connection error", failed.err) == ["1", "2"]
    assert len(web.messages) == 2
    assert "it is not set" in crawl.cli("notify", code=2).err
    assert_no_secret(sent, failed)


@only("sqlite")
def test_a_url_that_apprise_cannot_use_is_a_wrong_setting(crawl, web):
    crawl.create([]).settings["log_level"] = "debug"
    for command, url, words in [
        ("serve", f"{web.url} nosuch://{SECRET}", "URL 2 of 2"),
        ("notify", web.heartbeat_url, "json://"),
        ("notify", SECRET, "cannot use the URL"),
    ]:
        refused = crawl.cli(command, code=2, notify_url=url)
        assert "RECRAWL_NOTIFY_URL" in refused.err and words in refused.err
        assert_no_secret(refused)
    assert not web.requests


@only("sqlite")
def test_apprise_is_needed_only_with_the_url(crawl, web, tmp_path):
    (tmp_path / "apprise.py").write_text("raise ImportError")
    crawl.create([-1]).settings |= {"launcher": [EXECUTABLE], "PYTHONPATH": tmp_path}
    daemon = crawl.start("serve", reset_schedule="@every 1s", heartbeat_url=web.heartbeat_url)
    wait_for(lambda: daemon.runs() and web.beats)
    assert daemon.stop() == 0
    assert "`notify` extra" in crawl.cli("serve", code=2, notify_url=web.url).err


@pytest.fixture
def hasty(shorten):
    shorten(GRACE=timedelta(seconds=2), POLL_SECONDS=0.3)


@only("sqlite")
def test_a_line_that_fails_every_other_time_and_one_that_hangs_are_one_message_each(crawl, web, tmp_path, hasty):
    lines = ["# name: flaky", "@every 1s rm flag || ! touch flag", "# name: stuck", "@every 1s sleep 600"]
    lines += ["# name: patient", "# timeout: 1h", "@every 1s sleep 600"]
    crawl.settings = {"reset_schedule": "off", "crontab": write_crontab(tmp_path, *lines), "notify_url": web.url}
    daemon = crawl.start("serve")
    wait_for(lambda: len(web.messages) > 1)
    successes = daemon.runs(job="flaky")
    wait_for(lambda: daemon.runs(job="flaky") > successes + 1)
    assert daemon.stop() == 0
    assert sorted(web.titles) == [f"recrawl (urls): job {name} is failing" for name in ("flaky", "stuck")]


@only("sqlite")
def test_known_secrets_are_masked_output_stays_text_and_an_edit_closes_the_notice(crawl, web, tmp_path, hasty):
    printed = f"$PGPASSWORD {web.heartbeat_url} https://gh0st@a.example ![x](http://a.example) @bob a@b.example"
    crontab = write_crontab(tmp_path, "PGPASSWORD=hunter22", f'@every 1s echo "{printed}"; false')
    crawl.create([]).settings |= {"crontab": crontab, "notify_url": web.url, "heartbeat_url": web.heartbeat_url}
    daemon = crawl.start("serve")
    last_line = wait_for(lambda: web.messages)[0]["message"].splitlines()[-1]
    assert last_line == "    *** *** https://***@a.example ![x]\u200b(http://a.example) @\u200bbob a@b.example"
    assert "hunter22" not in daemon.err + str(crawl.history()) + crawl.cli("history").out
    write_crontab(tmp_path, "@every 1s true")
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: len(web.messages) > 1)
    assert web.titles[1].endswith("has been edited or removed")
    assert_no_secret(daemon)


@only("postgres", "mysql")
@pytest.mark.parametrize("change", ["password", "table"])
@pytest.mark.slow
def test_a_daemon_with_other_work_outlasts_a_restart_into_a_refusal(crawl, web, tmp_path, hasty, change):
    tables = "ALL TABLES IN SCHEMA public" if crawl.kind == "postgres" else "*"
    crawl.create([-1])
    crawl.settings |= {"database_url": crawl.account(f"SELECT, INSERT, UPDATE, DELETE ON {tables}")}
    crawl.settings |= {"crontab": write_crontab(tmp_path), "notify_url": web.url, "reset_schedule": "@every 1s"}
    first = crawl.start("serve")
    wait_for(first.runs)
    assert first.stop() == 0
    user = f"u{crawl.name}" + ("" if crawl.kind == "postgres" else "@'127.0.0.1'")
    expiry = "VALID UNTIL '2001-01-01'" if crawl.kind == "postgres" else "PASSWORD EXPIRE"
    renewal = "VALID UNTIL 'infinity'" if crawl.kind == "postgres" else "IDENTIFIED BY 's3cret-Pw'"
    crawl.sql(f"ALTER USER {user} {expiry}" if change == "password" else "ALTER TABLE urls RENAME TO gone")
    crawl.cli("serve", code=2, crontab=None, notify_url=None)  # It would have nothing to do.
    daemon = crawl.start("serve")
    wait_for(lambda: web.messages and daemon.runs(job="tick"))
    assert web.titles[0].endswith("the database is unavailable" if change == "password" else "job reset is failing")
    crawl.sql(f"ALTER USER {user} {renewal}" if change == "password" else "ALTER TABLE gone RENAME TO urls")
    wait_for(daemon.runs)


@only("sqlite")
def test_daemons_in_conflict_fail_the_check_and_send_one_message(crawl, web, hasty):
    crawl.create([]).settings["notify_url"] = web.url
    _, other = crawl.start("serve"), crawl.start("serve", urls_status_skipped="-2")
    assert "RECRAWL_URLS_STATUS_SKIPPED" in wait_for(lambda: web.messages)[0]["message"]
    assert [problem["kind"] for problem in crawl.report("status", "--check", code=1)["problems"]] == ["conflict"]
    assert other.stop() == 0
    wait_for(lambda: len(web.messages) > 1)
    assert web.titles == ["recrawl (urls): the daemons are in conflict", "recrawl (urls): the daemons agree again"]


@only("sqlite")
def test_the_notify_command_tries_the_heartbeat_too(crawl, web):
    assert crawl.report("notify", heartbeat_url=web.heartbeat_url) == {"sent": ["the heartbeat's URL"]}
    web.reply = b"OK (not found)"
    assert "did not count" in crawl.cli("notify", heartbeat_url=web.heartbeat_url, code=1).err


@only("sqlite")
def test_what_cron_would_have_mailed_is_sent_once_a_day(crawl, mail, clock, tmp_path):
    dump = '@every 1s (echo "Unknown database, as $DB_PASSWORD" >&2; false) | gzip > backup.gz'
    lines = ["DB_PASSWORD=hunter-22", "MAILTO=ops", "# name: backup", dump, "# name: quiet", "@every 1s true"]
    crontab = write_crontab(tmp_path, *lines, 'MAILTO=""', "# name: chatty", "@every 1s echo hello")
    crawl.create([]).settings |= {"notify_url": mail.url, "crontab": crontab, **clock.variables}
    for _ in range(2):  # A restart does not repeat it.
        daemon = crawl.start("serve")
        daemon.wait_log("database ready")
        wait_for(lambda: daemon.runs(job="backup") > 3 and mail.titles)  # noqa: B023
        assert daemon.stop() == 0
    assert mail.titles == ["recrawl (urls): job backup has printed something"]
    assert "Unknown database, as ***" in mail.mails[0].get_body(["plain"]).get_content()

    clock.advance(days=1)
    crawl.start("serve")
    wait_for(lambda: mail.titles.count(mail.titles[0]) == 2)
