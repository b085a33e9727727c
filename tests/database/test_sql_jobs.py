"""SQL jobs as an operator meets them: the commands, the daemon, and the example files."""

import signal
from datetime import timedelta

import pytest

from tests.conftest import first_install, on_servers, only
from tests.support.crawl import run_on
from tests.support.processes import ROOT
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, mode_of, owe_one_run, write_jobs

BATCHED = "UPDATE t SET n = n + 1 WHERE id <= 3"
WHOLE = "INSERT INTO t (id) SELECT MAX(id) + 1 FROM t"


@only("mariadb", "sqlite")
@first_install
def test_the_commands_cover_sql_jobs_without_a_url_table(crawl, tmp_path):
    create_counters(crawl, 5)
    write_jobs(crawl, tmp_path, "0 5 * * *", bump=BATCHED, grow=WHOLE)

    findings = {finding["topic"]: finding["message"] for finding in crawl.report("check")["findings"]}
    assert "in batches, in the order of (id)" in findings["bump"]
    assert "whole, because it is an INSERT" in findings["grow"] and "under cron" in findings["grow"]
    dry_runs = [crawl.report("run", name, "--dry-run") for name in ("bump", "grow")]
    assert [(run["status"], run["dry_run"], run["rows_affected"]) for run in dry_runs] == [
        ("success", True, 3),
        ("success", True, 0),
    ]
    assert crawl.tables() == ["t"] and counters(crawl) == {0: 5}

    assert [crawl.report("run", name)["rows_affected"] for name in ("bump", "grow")] == [3, 1]
    assert counters(crawl) == {0: 3, 1: 3}
    assert [(run["job"], run["rows_affected"]) for run in crawl.history()] == [("grow", 1), ("bump", 3)]
    assert crawl.report("schedule", "--from", "2027-01-01T00:00Z")["jobs"]["bump"][0].startswith("2027-01-01T05:00")
    crawl.cli("pause", "grow")
    jobs = crawl.report("status")["jobs"]
    assert (jobs["bump"]["last_run"]["rows_affected"], jobs["bump"]["paused"], jobs["grow"]["paused"]) == (
        3,
        False,
        True,
    )


@only("sqlite")
def test_the_daemon_runs_pauses_and_reloads_them(crawl, tmp_path):
    create_counters(crawl, 5)
    owe_one_run(crawl, tmp_path, bump=BATCHED, grow=WHOLE)
    crawl.cli("pause", "grow")
    daemon = crawl.start("serve")
    wait_for(lambda: daemon.runs(job="bump"))
    assert daemon.metric("recrawl_job_rows_affected_total", job_name="bump") == 3
    assert daemon.runs(job="grow") == 0 and counters(crawl) == {0: 2, 1: 3}

    write_jobs(crawl, tmp_path, "@every 1s", wrong="DELETE FROM t WHERE nope = 1")
    daemon.signal(signal.SIGHUP)
    daemon.wait_log("not reloaded.*line 3.*nope")
    write_jobs(crawl, tmp_path, "@every 1s", clear="DELETE FROM t")
    daemon.signal(signal.SIGHUP)
    wait_for(lambda: daemon.runs(job="clear"))
    assert counters(crawl) == {} and daemon.stop() == 0


@first_install
def test_a_wrong_name_shows_before_anything_is_changed(crawl, tmp_path):
    create_counters(crawl, 5)
    write_jobs(crawl, tmp_path, good=BATCHED, column="UPDATE t SET nope = 1", table="INSERT INTO nope VALUES (1)")
    errors = [finding for finding in crawl.report("check", code=2)["findings"] if finding["level"] == "error"]
    assert [error["topic"] for error in errors] == ["column", "table"]
    assert "jobs.sql, line 7" in errors[0]["message"] and all("nope" in error["message"] for error in errors)
    assert crawl.report("run", "table", "--dry-run", code=2)["error"]["code"] == "mapping"
    assert "line 7" in crawl.cli("serve", code=2).err
    assert crawl.tables() == ["t"]


def test_a_job_whose_table_has_gone_fails_alone_after_a_restart(crawl, tmp_path):
    create_counters(crawl, 5)
    create_counters(crawl, 5, table="old_log")
    write_jobs(crawl, tmp_path, "@every 1s", prune="DELETE FROM old_log", clear="DELETE FROM t")
    crawl.cli("run", "prune")
    crawl.sql("DROP TABLE old_log")

    daemon = crawl.start("serve")
    daemon.wait_log("job cannot run.*job=prune.*old_log")
    wait_for(lambda: daemon.runs(job="clear") and daemon.runs("failure", job="prune"))
    assert counters(crawl) == {} and daemon.stop() == 0

    write_jobs(crawl, tmp_path, prune="DELETE FROM new_log")
    assert "new_log" in crawl.cli("serve", code=2).err


@on_servers
def test_a_missing_grant_shows_at_once(crawl, tmp_path):
    create_counters(crawl, 5)
    write_jobs(crawl, tmp_path, bump=BATCHED, grow=WHOLE, prune="DELETE FROM t WHERE id = 1")
    crawl.settings |= {"database_url": crawl.account("SELECT, DELETE ON t"), "state_enabled": "false"}
    report = crawl.report("check", code=2)
    assert [finding["topic"] for finding in report["findings"] if finding["level"] == "error"] == ["bump", "grow"]
    assert report["error"]["code"] == "database_denied"
    # What sufficed under cron still does, although PostgreSQL lets only an account that may UPDATE lock rows.
    [prune] = [finding["message"] for finding in report["findings"] if finding["topic"] == "prune"]
    assert ("may not lock" in prune) == (crawl.kind == "postgres")
    assert crawl.report("run", "prune")["rows_affected"] == 1


@only("postgres")
@pytest.mark.parametrize("statement", [BATCHED, "WITH gone AS (DELETE FROM t RETURNING id) SELECT * FROM gone"])
def test_row_security_without_a_policy_is_no_success(crawl, tmp_path, statement):
    create_counters(crawl, 5)
    crawl.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    write_jobs(crawl, tmp_path, job=statement)
    report = crawl.report("run", "job", code=2, database_url=crawl.account("ALL ON t"), state_enabled="false")
    assert "row-level security" in report["error"]["message"]


@only("mysql", "mariadb")
def test_a_view_needs_no_grant_on_the_table_behind_it(crawl, tmp_path):
    create_counters(crawl, 5)
    crawl.sql("CREATE VIEW v AS SELECT * FROM t")
    write_jobs(crawl, tmp_path, job="UPDATE v SET n = n + 1")
    crawl.cli("run", "job", database_url=crawl.account("SELECT, UPDATE ON v"), state_enabled="false")
    assert counters(crawl) == {1: 5}


def test_the_user_s_text_is_only_text(crawl, tmp_path):
    note = "5% :id %s %(x)s ? {0} $1; -- é"
    create_counters(crawl, 4)
    change = f"SET note = '{note}' -- it's 100%\n, n = n + 1 -- :n\nWHERE id % 2 = 1 OR note LIKE '%:id %%' -- or ?"
    whole = f"UPDATE t {change}\nOR id > (SELECT top FROM (SELECT MAX(id) AS top FROM t) AS x)"
    write_jobs(crawl, tmp_path, job=f"UPDATE t {change}", whole=whole)
    with crawl.queue() as queue:
        assert "It runs in batches" in mode_of(queue) and "whole" in mode_of(queue, "whole")
        assert [run_on(queue, name).counts.rows_affected for name in ("job", "whole")] == [2, 2]
    assert crawl.sql("SELECT n, note FROM t ORDER BY id") == [(2, note), (0, None)] * 2


def test_names_are_resolved_as_the_server_does(crawl, tmp_path):
    odd, schema = crawl.quote("My :Table").replace(":", "\\:"), {"postgres": "PUBLIC", "sqlite": "main"}
    crawl.sql(f"CREATE TABLE {odd} (id INTEGER PRIMARY KEY, n INT)", f"INSERT INTO {odd} VALUES (1, 0), (2, 0)")
    create_counters(crawl, 3)
    table = f"{schema.get(crawl.kind) or crawl.name}.{'t' if crawl.family == 'mysql' else 'T'}"
    alias = "" if crawl.kind == "mariadb" else "AS Q"  # MariaDB's DELETE takes none
    statements = {
        "quoted": f"UPDATE {crawl.quote('My :Table')} SET N = 1 WHERE ID = 2",
        "aliased": f"UPDATE {table} AS Q SET n = Q.n + 1 WHERE Q.id = 2",
        "deleting": f"DELETE FROM {table} {alias} WHERE {'Q' if alias else 't'}.id = 3",
    }
    write_jobs(crawl, tmp_path, **statements)
    with crawl.queue() as queue:
        for name in statements:
            assert "It runs in batches" in mode_of(queue, name)
            assert run_on(queue, name).counts.rows_affected == 1
    assert crawl.sql("SELECT id, n FROM t ORDER BY id") == crawl.sql(f"SELECT * FROM {odd}") == [(1, 0), (2, 1)]


@only("postgres", "sqlite")
@pytest.mark.parametrize(
    "statement",
    [
        "WITH x AS (SELECT 2 AS id) DELETE FROM t WHERE id > (SELECT id FROM x)",
        "DELETE FROM t WHERE id > 2 RETURNING id",
    ],
)
def test_a_whole_statement_s_rows_are_counted(crawl, tmp_path, statement):
    create_counters(crawl, 5)
    write_jobs(crawl, tmp_path, job=statement)
    assert (crawl.run("job").counts.rows_affected, counters(crawl)) == (3, {0: 2})


@only("postgres")
def test_an_edited_statement_is_not_resumed(crawl, tmp_path):
    create_counters(crawl, 10)
    owe_one_run(crawl, tmp_path, job="UPDATE t SET n = n + 1")
    half_done = {0: 5, 1: 5}
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM t WHERE id > 5 FOR UPDATE")
        daemon = crawl.start("serve")
        wait_for(lambda: counters(crawl) == half_done)
        daemon.stop()

    owe_one_run(crawl, tmp_path, job="UPDATE t SET n = n + 10")
    daemon = crawl.start("serve")
    daemon.wait_log("Its SQL was edited")
    daemon.stop()
    assert counters(crawl) == half_done

    write_jobs(crawl, tmp_path, job="-- back to the text that the run began with\nUPDATE t SET n = n + 1")
    crawl.cli("run", "job")  # It finishes that run, and then makes one of its own.
    assert counters(crawl) == {2: 10}


@on_servers
def test_the_example_file(crawl):
    folder, family = ROOT / "examples" / "sql-jobs", "postgresql" if crawl.kind == "postgres" else "mysql"
    crawl.sql(*(folder / f"{family}-schema.sql").read_text().split(";")[:-1])
    now = crawl.value("SELECT NOW()")
    rows = {
        "stuck": ("processing", 0, timedelta(minutes=31)),
        "being fetched": ("processing", 0, timedelta(minutes=5)),
        "due": ("failed", 2, timedelta(hours=5)),
        "waiting": ("failed", 3, timedelta(hours=5)),
        "given up": ("failed", 5, timedelta(days=100)),
        "old": ("done", 1, timedelta(days=31)),
        "fresh": ("done", 1, timedelta(days=29)),
    }
    queue = [(url, status, attempts, now - age, now - age) for url, (status, attempts, age) in rows.items()]
    crawl.insert("crawl_queue", "url status attempts locked_at fetched_at", queue)
    crawl.insert("fetch_log", "url fetched_at", [(url, fetched_at) for url, *_, fetched_at in queue])
    crawl.settings |= {"sql_jobs": folder / f"{family}.sql", "reset_schedule": "off"}
    with crawl.queue() as queue:
        for name in ("rescue", "retry", "refresh", "prune"):
            assert "It runs in batches" in mode_of(queue, name)
            assert run_on(queue, name).counts.rows_affected == 1
    pending = crawl.sql("SELECT url, attempts FROM crawl_queue WHERE status = 'pending' ORDER BY id")
    assert pending == [("stuck", 0), ("due", 2), ("old", 0)]
    assert {url for (url,) in crawl.sql("SELECT url FROM fetch_log")} == set(rows) - {"given up"}
