"""What an SQL job says, how it is ended, and when it is tried again."""

import time

import pytest

from benchmarks.retries import measured
from tests.conftest import every_database, on_servers, only
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, execute, mode_of, owe_one_run, write_jobs

BUMP = "UPDATE t SET n = n + 1"


@every_database
def test_the_first_rows_and_the_warnings_are_the_output(crawl, tmp_path):
    create_counters(crawl, 50)
    warning, words = {
        "postgres": ("DO $$ BEGIN RAISE WARNING 'mind s3cret-Word'; END $$", "WARNING: mind ***"),
        "mysql": ("DO 1 + 's3cret-Word'", "WARNING: Truncated incorrect DOUBLE value: '***'"),
        "sqlite": ("PRAGMA integrity_check", "ok"),
    }[crawl.family]
    write_jobs(crawl, tmp_path, job=f"SELECT id, note FROM t ORDER BY id; {warning}")
    run = crawl.cli("run", "job", "--json", heartbeat_url="http://me:s3cret-Word@127.0.0.1:9/")
    assert run.json["output"].splitlines() == [*(f"{key} | NULL" for key in range(1, 11)), words]
    assert (words in run.err) == bool(crawl.server)
    assert crawl.history()[0]["output"] == run.json["output"]
    assert f"| {words}" in crawl.cli("history").out


@only("postgres")
@pytest.mark.slow
def test_a_million_rows_or_notices_leave_memory_flat(crawl, tmp_path):
    notices = "DO $$ BEGIN FOR n IN 1..1000000 LOOP RAISE WARNING 'line %', n; END LOOP; END $$"
    rows = "SELECT repeat('x', 400) FROM generate_series(1, 1000000)"
    write_jobs(crawl, tmp_path, one="SELECT 1", rows=rows, notices=f"SET log_min_messages = error; {notices}")
    _, usual = measured(crawl, "run", "one")
    for job in ("rows", "notices"):
        process, peak = measured(crawl, "run", job, "--json")
        assert peak - usual < 10
        assert len(process.json["output"]) + len(process.err) < 10_000
    assert process.json["output"].endswith("line 1000000")


def create_a_loop(crawl):
    """It counts for half a minute, and shrugs off a cancel."""
    create_counters(crawl, 1)
    body = {
        "postgres": f"AS $$ BEGIN FOR i IN 1..600 LOOP {BUMP}; COMMIT; BEGIN PERFORM pg_sleep(0.05); "
        "EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END $$ LANGUAGE plpgsql",
        "mysql": f"WHILE (SELECT n FROM t) < 600 DO {BUMP}; DO SLEEP(0.05); END WHILE",
    }[crawl.family]
    execute(crawl, f"CREATE PROCEDURE p() {body}")


@on_servers
@every_database
@pytest.mark.parametrize("ending", ["timeout", "pause", "stop"])
def test_a_procedure_that_loops_has_stopped_before_history_says_so(crawl, tmp_path, ending):
    create_a_loop(crawl)
    owe_one_run(crawl, tmp_path, job="-- timeout: 2s\n" * (ending == "timeout") + "CALL p()")
    daemon = crawl.start("serve", stop_timeout="1s")
    wait_for(lambda: crawl.value("SELECT n FROM t"))
    if ending == "pause":
        crawl.cli("pause", "job")
    elif ending == "stop":
        daemon.signal(15)
    wait_for(lambda: crawl.value("SELECT status FROM recrawl_runs") != "running")
    count = crawl.value("SELECT n FROM t")
    time.sleep(0.3)
    assert crawl.value("SELECT n FROM t") == count < 600
    assert crawl.history()[0]["error"]["code"] == ("timeout" if ending == "timeout" else "interrupted")


@only("postgres")
def test_a_proxy_that_drops_cancel_requests(crawl, tmp_path):
    create_counters(crawl, 3)
    execute(crawl, "CREATE PROCEDURE p() AS $$ SELECT pg_sleep(20); DELETE FROM t $$ LANGUAGE sql")
    write_jobs(crawl, tmp_path, job="-- timeout: 1s\nCALL p()")
    with Proxy(crawl.server.port) as proxy:
        proxy.drops = b"\x04\xd2\x16\x2e"  # the code of a cancel request
        run = crawl.run("job", database_url=proxy.route(crawl.url))
    assert run.error.code == "timeout"
    assert run.duration_seconds < 15
    assert not crawl.sql("SELECT 1 FROM pg_stat_activity WHERE query = 'CALL p()' AND datname = current_database()")
    assert counters(crawl) == {0: 3}


@only("postgres")
def test_a_statement_that_completes_in_spite_of_the_cancel_is_a_success(crawl, tmp_path):
    create_counters(crawl, 1)
    body = f"BEGIN PERFORM pg_sleep(20); EXCEPTION WHEN query_canceled THEN {BUMP}; END"
    # Under another name, its session cannot be terminated.
    write_jobs(crawl, tmp_path, job=f"-- timeout: 1s\n-- transaction: off\nSET application_name = x; DO $$ {body} $$")
    assert crawl.run("job").status == "success"
    assert counters(crawl) == {1: 1}


@only("postgres")
def test_check_says_whether_a_script_is_one_transaction_and_a_refusal_says_what_to_do(crawl, tmp_path):
    create_counters(crawl, 1)
    script = f"{BUMP}; DO $$ BEGIN COMMIT; END $$"
    write_jobs(crawl, tmp_path, job=script, off=f"-- transaction: off\n{script}", vacuum=f"{BUMP}; VACUUM t")
    with crawl.queue() as queue:
        assert "in order, as one transaction" in mode_of(queue)
        assert "not as one transaction, because the VACUUM on line" in mode_of(queue, "vacuum")
    assert "nothing has changed. Give it `-- transaction: off`" in crawl.run("job").error.message
    assert counters(crawl) == {0: 1}
    assert crawl.run("off").error is None


@pytest.mark.parametrize(
    ("script", "tries"), [("", 3), (f"-- transaction: off\n{BUMP};\n", 1)], ids=["whole", "in part"]
)
def test_retries_unless_a_script_has_taken_effect_in_part(crawl, tmp_path, script, tries):
    create_counters(crawl, 1)
    owe_one_run(crawl, tmp_path, job=f"-- retries: 2\n-- retry-wait: 10m, 20m\n{script}INSERT INTO t (id) VALUES (1)")
    waits = []
    with crawl.queue() as queue:
        while run := queue.run_due("job"):
            assert queue.run_due("job") is None
            waits.append(run.seconds_until_retry)
            crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
    assert crawl.sql("SELECT status, tries FROM recrawl_runs") == [("failure", tries)]
    assert waits[:-1] == [600, 1200][: tries - 1]


@only("sqlite")
def test_what_belongs_to_the_sqlite3_program(crawl, tmp_path):
    crawl.sql("PRAGMA auto_vacuum = incremental", "VACUUM")
    create_counters(crawl, 5000)
    crawl.sql("DELETE FROM t")
    write_jobs(crawl, tmp_path, job="PRAGMA incremental_vacuum", series="SELECT * FROM generate_series(1, 3)")
    assert crawl.value("PRAGMA freelist_count") > 1
    assert crawl.run("job").error is None
    assert crawl.value("PRAGMA freelist_count") == 0
    assert "keep this job as a crontab line" in crawl.run("series").error.message


@only("postgres")
def test_a_search_path_that_a_pooler_has_dropped_is_refused(crawl, tmp_path):
    crawl.sql("CREATE SCHEMA crawl")
    write_jobs(crawl, tmp_path, job="SELECT 1")
    with Proxy(crawl.server.port) as proxy:
        proxy.replaces = (b"-csearch_path=", b"-cmy.own_path=")
        refusal = crawl.cli("run", "job", code=2, database_url=f"{proxy.route(crawl.url)}&schema=crawl")
    assert "asks for the schema `crawl`" in refusal.err


@only("sqlite")
@pytest.mark.parametrize("statement", [BUMP, "SELECT abs(-9223372036854775807 - id) FROM t"], ids=["batched", "read"])
def test_retries_bound_a_batched_job_and_serve_one_that_only_reads(crawl, tmp_path, statement):
    crawl.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, n INT CHECK (n < 1))", "INSERT INTO t VALUES (1, 0)")
    owe_one_run(crawl, tmp_path, job=f"-- retries: 2\n{statement}")
    with crawl.queue() as queue:
        for _ in range(5):
            queue.run_due("job")
            crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
    assert crawl.sql("SELECT status, tries FROM recrawl_runs") == [("failure", 3)]
