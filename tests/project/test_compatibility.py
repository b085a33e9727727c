"""Today's code against the released versions: it opens what they stored, and keeps the whole interface."""

import json
import re
import signal
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import every_database, first_install, only, server_of
from tests.support import released
from tests.support.crawl import RARELY, Crawl
from tests.support.processes import Process
from tests.support.proxy import Proxy
from tests.support.receivers import WebServer
from tests.support.servers import free_port, wait_for
from tests.support.sql_jobs import counters, create_counters, write_jobs

pytestmark = [pytest.mark.slow, first_install]

# The values of these keys differ from one call to the next, or are prose.
VARYING = {"started_at", "finished_at", "duration_seconds", "instance", "message", "overdue_seconds"}
REMOVED = {"learned_limit"}  # as the changelog says
# These differ too when the two versions have each done the work themselves, or name the newest migration.
VARYING_BETWEEN_COPIES = {
    "until",
    "next_release_at",  # It is now the latest time, as the changelog says.
    "paused_until",
    "last_released_at",
    "last_success_at",
    "version",
    "sql",
    "released_at",
    "median_seconds",
    "p90_seconds",
}


def launcher_of(release):
    try:
        return release.launcher()
    except released.NoHistory as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def old():
    return launcher_of(released.LATEST)


def assert_kept(was, now, varying=frozenset(), path="$"):
    """Everything in the JSON value `was` is in `now`, which may have more keys."""
    if isinstance(was, dict):
        was = {key: value for key, value in was.items() if key not in REMOVED}
        assert isinstance(now, dict), path
        assert was.keys() - now.keys() == set(), path
        for key, value in was.items():
            if key == "findings":  # there may be more of them, in any order
                assert all(finding.keys() >= {"level", "topic", "message"} for finding in now[key])
                assert {finding["topic"] for finding in value} <= {finding["topic"] for finding in now[key]}
            elif key in varying:
                assert type(value) is type(now[key]), (path, key, value, now[key])
            else:
                assert_kept(value, now[key], varying, f"{path}.{key}")
    elif isinstance(was, list):
        assert isinstance(now, list) and len(was) == len(now), (path, was, now)
        for number, pair in enumerate(zip(was, now, strict=True)):
            assert_kept(*pair, varying, f"{path}[{number}]")
    else:
        assert (type(was), was) == (type(now), now), path


@pytest.mark.parametrize("release", released.RELEASES, ids=lambda release: release.version)
def test_it_is_the_release_that_runs(release):
    process = Process("--version", launcher=launcher_of(release)).wait()
    assert process.out == f"recrawl {release.version}\n"
    process.close()
    assert release.evaluate("from jobs.state.migrate import REVISIONS; print(REVISIONS[-1])") == f"{release.revision}\n"


# What the release stored

PARKED, LOCKED, REFUSED = "https://parked.example/", "https://h5.example/", "https://h2999.example/"
CAPPED = [f"https://capped.example/{number}" for number in range(5)]
URLS = [PARKED, *CAPPED[:2], *(f"https://h{number}.example/" for number in range(3000)), *CAPPED[2:]]
DOCUMENTED_GRANTS = {
    "mysql": ["CREATE, SELECT, INSERT, UPDATE, DELETE ON *"],
    "postgres": ["SELECT, UPDATE ON urls", "CREATE ON SCHEMA public"],
}
READING_COMMANDS = (
    ("status",),
    ("history",),
    ("explain", PARKED),
    ("explain", CAPPED[-1]),
    ("run", "reset", "--dry-run"),
    ("run", "reset", "--dry-run", "--host", "capped.example"),
)


def leave_a_half_finished_run(crawl, old):
    """The release parks a URL, uses two thirds of a host's cap, misses a locked row, fails, and is paused."""
    crawl.create([(url, -1) for url in URLS], audited=True)
    crawl.settings |= {"reset_schedule": RARELY, "retry_max_attempts": 1, "retry_max_per_host": 3}
    if crawl.server:
        crawl.settings["database_url"] = crawl.account(*DOCUMENTED_GRANTS[crawl.family])
    crawl.cli("run", "reset", "--host", "parked.example", launcher=old)
    crawl.sql("UPDATE urls SET visited = -1")

    first = crawl.start("serve", launcher=old)
    first.wait_log("database ready")
    assert first.stop() == 0
    crawl.sql("UPDATE recrawl_jobs SET scheduled_since = 0")  # as if it had been installed long ago

    # The release cannot get past a row that breaks a constraint. How near it gets depends on the sizes of its batches.
    crawl.sql("CREATE UNIQUE INDEX once ON urls (url, visited)")
    crawl.insert("urls", "url visited", [(REFUSED, 0)])
    with crawl.engine.begin() as crawler:
        if crawl.server:
            crawler.exec_driver_sql(f"SELECT * FROM urls WHERE id = {URLS.index(LOCKED) + 1} FOR UPDATE")
        daemon = crawl.start("serve", launcher=old)
        daemon.wait_log("status=failure")
        assert daemon.stop() == 0
    crawl.sql(f"DELETE FROM urls WHERE id > {len(URLS)}")
    crawl.cli("pause", "reset", "--for", "2h", launcher=old)


def stored(crawl):
    tables = [table for table in crawl.tables() if table.startswith("recrawl_")]
    return {table: sorted(crawl.sql(f"SELECT * FROM {table}"), key=repr) for table in tables}


@every_database
def test_what_the_first_release_stored_opens_whole(crawl):
    old = launcher_of(released.FIRST)
    leave_a_half_finished_run(crawl, old)
    before = stored(crawl)
    assert before["recrawl_host_releases"] and bool(before["recrawl_locked_keys"]) == bool(crawl.server)
    reports = [crawl.report(*command, launcher=old) for command in READING_COMMANDS]
    status, history, parked, *_ = reports
    for report in reports:  # Thousands of hosts tie with one URL each, and any of them may be among the top ten.
        for name, hosts in report.get("top_hosts", {}).items():
            report["top_hosts"][name] = {host: count for host, count in hosts.items() if count > 1}
    unfinished, manual = history["runs"]
    assert status["jobs"]["reset"]["paused"] and parked["rows"][0]["reason"] == "parked"
    assert 2 < unfinished["rows_affected"] < URLS.index(REFUSED) and manual["rows_affected"] == 1

    def assert_shown_whole():
        for command, report in zip(READING_COMMANDS, reports, strict=True):
            assert_kept(report, crawl.report(*command), VARYING if "--dry-run" in command else set(), " ".join(command))

    assert "migration to" in crawl.cli("check").out and "recrawl migrate" in crawl.cli("status", code=2).err
    assert stored(crawl) == before
    crawl.cli("migrate")
    assert_shown_whole()

    # The crawler fails a URL that the run has passed. Without its attempts, only the cursor can keep it back.
    passed = URLS.index("https://h0.example/") + 1
    crawl.sql(f"UPDATE urls SET visited = -1 WHERE id = {passed}")
    crawl.cli("revive", URLS[passed - 1])
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.metric("recrawl_job_paused", job_name="reset"))
    assert_kept(history, {"runs": crawl.history()})
    crawl.cli("resume", "reset")
    wait_for(daemon.runs)

    finished, still_manual = crawl.history()
    assert_kept(manual, still_manual)
    assert (finished["status"], finished["started_at"]) == ("success", unfinished["started_at"])
    assert finished["rows_affected"] == 3003 and (finished["held"]["parked"], finished["held"]["host_limit"]) == (1, 2)
    never_released = [url for (url,) in crawl.sql("SELECT url FROM urls WHERE releases <> 1")]
    assert len(never_released) == 2 and set(never_released) < set(CAPPED)
    assert crawl.statuses().count(-1) == 4 and crawl.statuses()[passed - 1] == -1


def kill_each_step_of_a_migration(crawl, *steps):
    for step in [*steps, rb"UPDATE \S*recrawl_schema_version"]:
        with Proxy(crawl.server.port) as proxy:
            proxy.trap(lambda: migration.signal(signal.SIGKILL), at=step)  # noqa: B023
            migration = crawl.start("migrate", database_url=proxy.route(crawl.settings["database_url"]))
            assert migration.wait().code == -signal.SIGKILL, step


@every_database
def test_what_the_second_release_stored_opens_whole(crawl, tmp_path):
    """It has attempts, a host that is down, open releases, a notice, and an SQL job that was stopped halfway."""
    old = launcher_of(released.SECOND)
    urls = [f"https://{host}.example/{number}" for host in ("down", "up") for number in range(8)]
    crawl.create([(url, -1) for url in urls])
    create_counters(crawl, 20000)
    # The release ran this statement in batches. Today it would run whole, but the rest must not count a row twice.
    bump = "UPDATE t SET n = n + 1 WHERE id > (SELECT MIN(id) - 1 FROM urls)"
    write_jobs(crawl, tmp_path, RARELY, bump=bump)
    (tmp_path / "crontab").write_text("# name: broken\n@every 1s false")
    crawl.settings |= {"reset_schedule": RARELY, "retry_probe": "1h", "retry_backoff": "1d"}
    if crawl.server:
        grants = DOCUMENTED_GRANTS[crawl.family] + ["SELECT, UPDATE ON t"]
        crawl.settings["database_url"] = crawl.account(*grants)
    crawl.cli("run", "reset", launcher=old)
    crawl.sql("UPDATE urls SET visited = CASE WHEN url LIKE '%down%' THEN -1 ELSE 1 END WHERE visited = 0")
    crawl.cli("run", "reset", launcher=old)
    with WebServer() as hook:
        crawl.cli("pause", "bump", launcher=old)
        hasty = released.SECOND.launcher("from scheduler.notify import rules; rules.GRACE /= 60")
        first = crawl.start("serve", launcher=hasty, crontab=tmp_path / "crontab", notify_url=hook.url)
        wait_for(lambda: hook.messages)
        assert first.stop() == 0
    crawl.sql("UPDATE recrawl_jobs SET scheduled_since = 0, paused_until = NULL WHERE job = 'bump'")
    slowed = crawl.start("serve", launcher=old, throttle_idle="95%")
    wait_for(lambda: 1 in counters(crawl), 120)
    assert slowed.stop() == 0
    before = stored(crawl)
    kept = ("attempts", "hosts", "open_releases", "notices", "host_releases")
    assert all(before[f"recrawl_{name}"] for name in kept) and set(counters(crawl)) == {0, 1}
    commands = [("history", "--limit", 99), ("hosts",), ("urls",)]
    reports = [crawl.report(*command, launcher=old) for command in commands]
    assert [host["state"] for host in reports[1]["hosts"]] == ["down", "up"]

    if crawl.server:
        steps = [rb"CREATE TABLE[^(]*host_states", rb"DELETE FROM \S*run_details", rb"DELETE FROM \S*recrawl_hosts"]
        kill_each_step_of_a_migration(crawl, *steps)
    crawl.cli("migrate")
    assert_kept(reports[0], crawl.report(*commands[0]))
    for report, (name, *_) in zip(reports[1:], commands[1:], strict=True):  # What is to come follows today's rules.
        now = crawl.report(name)[name]
        fields = ("host", "state", "finished", "failed_again") if name == "hosts" else ("url", "attempts")
        assert [[row[field] for field in fields] for row in now] == [
            [row[field] for field in fields] for row in report[name]
        ]
    assert stored(crawl)["recrawl_notices"] == before["recrawl_notices"]
    write_jobs(crawl, tmp_path, RARELY, bump=f"-- catch-up: on\n{bump}")  # Its time was years ago.
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs(job="bump"))
    assert counters(crawl) == {1: 20000}
    assert [(run["status"], run["rows_affected"]) for run in crawl.history() if run["job"] == "bump"] == [
        ("success", 20000)
    ]


@every_database
def test_what_the_third_release_stored_opens_whole(crawl, tmp_path):
    """It has a parked URL, a pause, runs that `@after` owes, and an SQL job that was stopped halfway."""
    old = launcher_of(released.THIRD)
    crawl.create([(PARKED, -1)])
    create_counters(crawl, 20000)
    write_jobs(crawl, tmp_path, RARELY, bump="-- catch-up: on\n-- batches: on\nUPDATE t SET n = n + 1")
    (tmp_path / "crontab").write_text(f"# name: follow\n@after reset echo x >> {tmp_path}/followed")
    crawl.settings |= {"reset_schedule": RARELY, "retry_max_attempts": 1, "crontab": tmp_path / "crontab"}
    if crawl.server:
        crawl.settings["database_url"] = crawl.account(*DOCUMENTED_GRANTS[crawl.family], "SELECT, UPDATE ON t")

    first = crawl.start("serve", launcher=old, throttle_idle="95%")
    first.wait_log("database ready")
    crawl.sql("UPDATE recrawl_jobs SET scheduled_since = 0 WHERE job = 'bump'")
    assert "of an earlier release, is using them" in crawl.cli("migrate", code=75).err
    assert first.stop() == 0
    slowed = crawl.start("serve", launcher=old, throttle_idle="95%")
    wait_for(lambda: 1 in counters(crawl), 120)
    assert slowed.stop() == 0
    for _ in range(2):
        crawl.cli("run", "reset", launcher=old)
        crawl.sql("UPDATE urls SET visited = -1")
    crawl.cli("pause", "reset", launcher=old)
    assert len(stored(crawl)["recrawl_owed_runs"]) == 2
    assert set(counters(crawl)) == {0, 1}

    commands = [("history",), ("urls",), ("report",)]
    reports = [crawl.report(*command, launcher=old) for command in commands]
    if crawl.server:
        kill_each_step_of_a_migration(crawl, rb"INSERT INTO \S*job_states", rb"DELETE FROM \S*owed_runs")
    crawl.cli("migrate")
    for command, report in zip(commands, reports, strict=True):
        assert_kept(report, crawl.report(*command), path=command[0])

    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs(job="bump") and daemon.runs(job="follow"))
    assert counters(crawl) == {1: 20000}
    assert (tmp_path / "followed").read_text() == "x\n"
    assert crawl.report("status")["jobs"]["reset"]["paused"]
    assert crawl.report("run", "reset")["held"]["parked"] == 1


@every_database
def test_what_the_latest_release_stored_opens_whole(crawl, old, tmp_path):
    """It has open releases, failures, unfinished new rows, a paused host, and an SQL job that was stopped halfway."""
    urls = [f"https://{host}.example/{number}" for host in ("down", "up", "slow", "paused") for number in range(20)]
    crawl.create([*((url, -1) for url in urls), *((f"https://up.example/new/{n}", n % 2) for n in range(10))])
    create_counters(crawl, 20000)
    write_jobs(crawl, tmp_path, bump="-- batches: on\nUPDATE t SET n = n + 1")
    crawl.settings |= {"retry": "auto", "reset_schedule": RARELY}
    if crawl.server:
        crawl.settings["database_url"] = crawl.account(*DOCUMENTED_GRANTS[crawl.family], "SELECT, UPDATE ON t")
    crawl.cli("pause", "--host", "paused.example", launcher=old)
    crawl.cli("run", "reset", launcher=old)
    crawl.sql("UPDATE urls SET visited = -1 WHERE visited = 0 AND url LIKE '%down%'")
    crawl.cli("run", "reset", launcher=old)
    crawl.sql("UPDATE urls SET visited = 1 WHERE url LIKE '%new%'")
    slowed = crawl.start("run", "bump", launcher=old, throttle_idle="95%")
    wait_for(lambda: 1 in counters(crawl), 120)
    slowed.stop()

    commands = [("history",), ("hosts",), ("run", "reset", "--dry-run")]
    reports = [crawl.report(*command, launcher=old) for command in commands]
    assert reports[2]["top_hosts"]["released"]["up.example"] >= 5
    crawl.cli("migrate")
    for command, report in zip(commands, reports, strict=True):
        assert_kept(report, crawl.report(*command), VARYING, path=command[0])
    crawl.cli("run", "bump")
    assert counters(crawl) == {2: 20000}


@pytest.mark.parametrize("way", [[released.THIRD], [released.THIRD, released.LATEST]], ids=["at once", "in two steps"])
def test_an_open_release_of_the_third_release_counts_as_one_attempt(crawl, way):
    crawl.sql("CREATE TABLE urls (url VARCHAR(99) PRIMARY KEY, visited INT)")
    crawl.insert("urls", "url visited", [(f"https://a.example/{number}", -1) for number in range(3)])
    crawl.settings["retry_max_attempts"] = 5
    for release in way:
        crawl.cli("run", "reset", launcher=launcher_of(release))
        crawl.sql("UPDATE urls SET visited = 1 WHERE url LIKE '%0'")
    crawl.cli("migrate")
    crawl.sql(
        "UPDATE recrawl_schema_version SET version_num = '0006'", "UPDATE urls SET visited = -1 WHERE visited = 0"
    )
    crawl.cli("migrate")  # The migration is safe to repeat.
    assert [row["attempts"] for row in crawl.report("urls")["urls"]] == [1, 1]


@only("sqlite")
def test_a_position_that_the_second_release_left_among_newer_tables_opens(crawl, tmp_path):
    old = launcher_of(released.THIRD)
    create_counters(crawl, 20000)
    write_jobs(crawl, tmp_path, bump="UPDATE t SET n = n + 1")
    slowed = crawl.start("run", "bump", launcher=old, throttle_idle="95%")
    wait_for(lambda: 1 in counters(crawl), 120)
    slowed.stop()
    crawl.sql("UPDATE recrawl_runs SET position = '[' || substr(position, 4)")  # It knew no steps.
    crawl.cli("run", "bump")
    assert counters(crawl) == {2: 20000}


# The release's interface

DESCRIBE_THE_INTERFACE = """
import json
from config.settings import Settings
from scheduler.cli.app import recrawl

def commands(command, *path):
    yield path, [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, *path, name)

print(json.dumps({"commands": list(commands(recrawl)), "variables": list(Settings.model_fields)}))
"""
# Nothing here is a default, so a variable that is no longer read shows in the results.
SETTINGS = {
    "database_timeout": "20s",
    "timezone": "Asia/Tokyo",
    "urls_table": "pages",
    "urls_status_column": "state",
    "urls_url_column": "address",
    "urls_host_column": "site",
    "urls_status_pending": "new",
    "urls_status_visited": "done",
    "urls_status_skipped": "later,blocked",
    "urls_where": "id < 100",
    "reset_schedule": RARELY,
    "state_enabled": "yes",
    "state_schema": "ours",
    "lease_duration": "20s",
    "database_max_connections": 5,
    "urls_set": "site = lower(site)",
    "retry_probe": "1h,2h",
    "retry_track": "true",
    "retry_stalled_after": "9d",
    "history_limit": 2,
    "retry_backoff": "1d,2d",
    "retry_max_attempts": 2,
    "retry_max_per_host": 2,
    "cooldown_enabled": "true",
    "cooldown_schedule": "@every 9000d",
    "cooldown_table": "limits",
    "cooldown_host_column": "site",
    "cooldown_time_column": "since",
    "cooldown_flag_column": "active",
    "cooldown_time_format": "datetime",
    "cooldown_timezone": "America/Lima",
    "cooldown_duration": "1h",
    "cooldown_expire": "clear",
    "cooldown_subdomains": "true",
    "cooldown_requeue": "true",
    "throttle_idle": "1%",
    "throttle_max_threads": 500,
    "throttle_max_lag": "3s",
    "crontab_timeout": "5m",
    "stop_timeout": "4s",
    "metrics_address": "127.0.0.1:0",
    "metrics_count_interval": "1s",
    "log_level": "debug",
    "log_format": "json",
}
CRONTAB = "".join(
    f"# name: {name}\n@every 8000d {command}\n" for name, command in {"fine": "true", "broken": "false"}.items()
)
SESSION = (
    (0, "check"),
    (0, "schedule --from 2027-01-01T00:00 --count 2"),
    (0, "migrate --sql"),
    (0, "migrate"),
    (0, "cooldown add new.example --for 2h"),
    (0, "cooldown list"),
    (0, "cooldown remove new.example"),
    (0, "run cooldown"),
    (0, "run reset --dry-run"),
    (0, "run reset"),
    (0, "mark skipped 1"),
    (1, "mark visited 2 999"),
    (0, "explain https://a.example/1"),
    (1, "explain https://nowhere.example/"),
    (0, "run reset --host a.example"),
    (0, "revive --host a.example --since 3d --dry-run"),
    (0, "revive --all"),
    (0, "run reset"),
    (0, "run fine"),
    (1, "run broken"),
    (2, "run nothing"),
    (0, "pause reset --for 2h"),
    (0, "status"),
    (1, "status --check"),
    (0, "hosts"),
    (0, "report"),
    (0, "explain a.example"),
    (0, "urls --limit 3"),
    (0, "run tidy --dry-run"),
    (0, "run tidy"),
    (2, "notify"),
    (0, "resume reset"),
    (0, "history --job reset --limit 5"),
    (2, "history --limit 0"),
)


@pytest.fixture(scope="session")
def interface(old):
    return json.loads(released.LATEST.evaluate(DESCRIBE_THE_INTERFACE))


@pytest.fixture
def copies(tmp_path, old):
    """Two equal crawls: the release works on the first, and today's code on the second."""
    with ExitStack() as stack:
        crawls = [stack.enter_context(Crawl(server_of("postgres"), tmp_path)) for _ in range(2)]
        (tmp_path / "crontab").write_text(CRONTAB)
        (tmp_path / "jobs.sql").write_text("-- name: tidy\n-- schedule: @every 7000d\nDELETE FROM pages WHERE id = 7")
        for crawl in crawls:
            crawl.sql(
                "CREATE TABLE pages (id INT PRIMARY KEY, address TEXT, site TEXT, state TEXT)",
                "CREATE TABLE limits (site TEXT PRIMARY KEY, since TIMESTAMP, active BOOLEAN)",
                "INSERT INTO limits VALUES ('hot.example', NOW() AT TIME ZONE 'America/Lima', TRUE), "
                "('cold.example', NOW() AT TIME ZONE 'America/Lima' - INTERVAL '2 hours', TRUE)",
            )
            sites = ["a.example"] * 3 + ["www.hot.example", "cold.example"] + ["b.example"] * 3
            states = ["later"] * 4 + ["blocked", "new", "done", "busy"]
            rows = [
                (key, f"https://a.example/{key}", site, state)
                for key, (site, state) in enumerate(zip(sites, states, strict=True), 1)
            ]
            crawl.insert("pages", "id address site state", [*rows, (100, "https://c.example/", "c.example", "later")])
            crawl.settings |= SETTINGS | {"crontab": tmp_path / "crontab", "sql_jobs": tmp_path / "jobs.sql"}
        crawls[0].settings["launcher"] = old
        yield crawls


def test_every_command_and_flag_is_still_there(interface):
    assert len(interface["commands"]) == 24
    for path, flags in interface["commands"]:
        process = Process(*path, "-h").wait()
        assert process.code == 0 and set(flags) <= set(re.findall(r"--?[a-z-]+", process.out)), path
        process.close()


def test_the_same_commands_give_the_same_json_and_exit_status(copies):
    """Without probing, whose slots depend on the second in which a command runs."""
    for code, command in SESSION:
        was, now = (crawl.report(*command.split(), code=code, retry_probe=None) for crawl in copies)
        assert_kept(was, now, VARYING | VARYING_BETWEEN_COPIES, command)
    for query in ("SELECT * FROM pages ORDER BY id", "SELECT site, since IS NULL, active FROM limits ORDER BY site"):
        assert copies[0].sql(query) == copies[1].sql(query)


def test_the_same_troubles_give_the_same_json_and_exit_status(copies):
    troubles = (
        (1, "run reset", {"database_url": f"postgres://nobody@127.0.0.1:{free_port()}/crawl"}),
        (2, "run reset", {"urls_table": "absent"}),
        (2, "check", {"retry_backoff": "soon"}),
        (2, "history", {"database_url": copies[0].url.replace("//postgres@", "//nobody:wrong@")}),
    )
    for code, command, variables in troubles:
        was, now = (crawl.report(*command.split(), code=code, **variables) for crawl in copies)
        assert_kept(was, now, VARYING, command)

    reports = []
    for crawl in copies:
        waiting = crawl.start("run", "reset", "--json", throttle_replica_url=crawl.url)  # its lag is never known
        waiting.wait_log("run throttled")
        refusal = crawl.report("run", "reset", code=75)
        assert waiting.stop() == 128 + signal.SIGTERM
        reports.append([refusal, waiting.json])
    assert_kept(*reports, VARYING)


@only("postgres")
def test_a_run_of_the_release_keeps_todays_code_out(crawl, old):
    """The two versions share the lease, in case a daemon of the release is left running."""
    crawl.create([-1]).start("run", "reset", launcher=old, throttle_replica_url=crawl.url).wait_log("run throttled")
    crawl.cli("run", "reset", code=75)
    assert crawl.statuses() == [-1]


def test_every_variable_is_still_read(copies, interface, tmp_path):
    today, password = copies[1], "s3cret-Pw"
    url = today.account(
        "SELECT, UPDATE, DELETE ON pages, limits",
        "pg_read_all_stats",
        f"CREATE ON DATABASE {today.name}",
        password=password,
    )
    bare_url = url.replace(f":{password}", "")
    (tmp_path / "url").write_text(bare_url)
    (tmp_path / "password").write_text(password)
    receivers = {"notify_url": "json://127.0.0.1:9/", "heartbeat_url": "http://127.0.0.1:9/"}
    for name, text in (receivers | {"env": ""}).items():
        (tmp_path / name).write_text(text)
    ways = (
        {"database_url": bare_url, "database_password": password, "throttle_replica_url": url, **receivers}
        | {"retry": "auto", "retry_rules": tmp_path / "env", "report_schedule": "@weekly"}
        | {"urls_error_column": "state", "urls_url_sql": "address", "urls_url_column": None},
        {"database_url": None, "database_url_file": tmp_path / "url", "database_password_file": tmp_path / "password"}
        | {f"{name}_file": tmp_path / name for name in (*receivers, "env")},
    )
    assert {*today.settings, *ways[0], *ways[1]} == set(interface["variables"])
    for variables in ways:
        report = today.report("check", no_such_thing="1", **variables)
        ignored = [finding["message"] for finding in report["findings"] if "no such setting" in finding["message"]]
        assert [message.partition(":")[0] for message in ignored] == ["RECRAWL_NO_SUCH_THING"]

    nonsense = {
        name: "?" for name in interface["variables"] if name not in ("database_url_file", "crontab", "env_file")
    }
    was, now = (set(re.findall(r"RECRAWL_\w+", crawl.cli("serve", code=2, **nonsense).err)) for crawl in copies)
    assert len(was) > 20 and was <= now


def test_every_route_and_metric_series_is_still_there(copies):
    def series(daemon):
        return {
            (family.type, sample.name, *sorted(sample.labels.items()))
            if not sample.name.endswith("_info")
            else (family.type, sample.name, *sorted(sample.labels))
            for family in text_string_to_metric_families(daemon.get("/metrics")[1])
            for sample in family.samples
        }

    for crawl in copies:
        for job in ("reset", "cooldown", "fine"):
            crawl.cli("run", job)
    was, now = (crawl.start("serve") for crawl in copies)
    for gauge in ("recrawl_urls", "recrawl_urls_held", "recrawl_cooldowns_active"):
        wait_for(lambda gauge=gauge: was.metric(gauge) is not None)
    expected = series(was)
    assert len({name for _, name, *_ in expected if name.startswith("recrawl_")}) >= 23
    try:
        wait_for(lambda: expected <= series(now), 20)  # the gauges are read in the background
    finally:
        assert expected - series(now) == set()
    for path, status in {"/metrics": 200, "/healthz": 200, "/readyz": 200, "/": 404}.items():
        assert was.get(path)[0] == now.get(path)[0] == status
    assert was.stop() == now.stop() == 0
