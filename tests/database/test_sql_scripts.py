"""Scripts as people paste them: procedures, transactions, session state, time limits and crashes."""

import signal
import time
import tracemalloc

import pytest

from jobs.errors import MappingError
from tests.conftest import every_database, first_install, on_servers, only
from tests.support.crawl import RARELY, run_on
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.sql_jobs import (
    counters,
    create_counters,
    execute,
    mode_of,
    owe_one_run,
    slow_query,
    trigger,
    write_jobs,
)

MYSQL = ("mysql", "mariadb")
BUMP = "UPDATE t SET n = n + 1"


def steps_of(run):
    return [(step["status"], step["rows"]) for step in run["steps"]]


def look(queue, job="job"):
    """What a daemon does when the job is woken."""
    return queue.run_due(job)


def test_history_shows_each_step_and_which_one_failed(crawl, tmp_path):
    create_counters(crawl, 5)
    failing = f"BEGIN;\n{BUMP};\nINSERT INTO t (id) VALUES (1);\nCOMMIT"
    script = f"{BUMP} WHERE id < 3;\nSELECT * FROM t;\n{failing};\nDELETE FROM t"
    write_jobs(crawl, tmp_path, job=script)
    run = crawl.report("run", "job", code=1)
    assert steps_of(run) == [("success", 2), ("success", 5), ("rolled_back", 0), ("rolled_back", 5), ("failure", 0)]
    assert run["rows_affected"] == 2 and run["error"]["message"].startswith("Step 5 (line 7): ")
    assert crawl.history()[0]["steps"] == run["steps"] and counters(crawl) == {0: 3, 1: 2}
    shown = crawl.cli("history").out
    assert "Step 2 (line 4): 5 rows in 0." in shown and "Step 5 (line 7): failed after" in shown


def test_a_whole_statement_that_breaks_a_constraint_is_tried_once(crawl, tmp_path):
    create_counters(crawl, 1)
    owe_one_run(crawl, tmp_path, job="INSERT INTO t (id) VALUES (1)")
    with crawl.queue() as queue:
        look(queue)
        crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
        assert look(queue) is None
    assert crawl.sql("SELECT status, tries FROM recrawl_runs") == [("failure", 1)]


@every_database
@pytest.mark.slow
def test_kill_9_in_any_step_repeats_none(crawl, tmp_path):
    """Each job is killed in another of its steps, and a last daemon then deals with them all."""

    def script(name, *, has_session):
        def note(step):
            return f"INSERT INTO {name} SELECT {step} FROM ({slow_query(crawl, 0.7)}) AS slow"

        if has_session:
            return ["CREATE TEMPORARY TABLE scratch (n INT)", note(1), note(2), "BEGIN", "COMMIT"]
        return [note(0), "BEGIN", note(2), "COMMIT", f"CREATE TABLE {name}_copy AS {slow_query(crawl, 0.7)}", note(5)]

    kills = [(False, 0), (False, 1), (False, 4), (False, 5), (True, 1), (True, 2)]
    jobs = {f"j{number}": script(f"j{number}", has_session=kill[0]) for number, kill in enumerate(kills)}
    crawl.settings["lease_duration"] = "2s"
    for (name, statements), (_, step) in zip(jobs.items(), kills, strict=True):
        crawl.sql(f"CREATE TABLE {name} (step INT)")
        owe_one_run(crawl, tmp_path, **{name: ";\n".join(statements)})
        daemon = crawl.start("serve")
        query = f"SELECT COALESCE(position, '[0]') FROM recrawl_runs WHERE job = '{name}'"
        wait_for(lambda query=query, step=step: crawl.sql(query) == [(f"[{step}]",)], what=f"step {step}")
        time.sleep(0.15)
        daemon.kill()

    write_jobs(crawl, tmp_path, RARELY, **{name: "-- catch-up: on\n" + ";\n".join(sql) for name, sql in jobs.items()})
    daemon = crawl.start("serve")
    wait_for(lambda: crawl.value("SELECT COUNT(*) FROM recrawl_runs WHERE status IN ('success', 'failure')") == 6, 90)
    runs = {run["job"]: run for run in crawl.history()}
    for name, (has_session, step) in zip(jobs, kills, strict=True):
        done, error = [step for (step,) in crawl.sql(f"SELECT step FROM {name} ORDER BY step")], runs[name]["error"]
        if has_session or step == 4:
            assert error["code"] == "in_doubt" and f"Step {step + 1} (line {step + 4}) is in doubt" in error["message"]
            assert len(done) == len(set(done)) and max(done, default=0) <= step
        elif step:
            assert (error["code"], done) == ("not_resumed", [each for each in (0, 2) if each < step])
        else:
            assert (error, done) == (None, [0, 2, 5])


@on_servers
def test_a_script_is_not_resumed_at_a_step_that_removes_rows(crawl, tmp_path):
    """A row that is finished in the gap would be deleted without being archived."""
    create_counters(crawl, 3)
    create_counters(crawl, 0, "archive")
    script = "-- transaction: off\nINSERT INTO archive SELECT * FROM t WHERE n = 1; DELETE FROM t WHERE n = 1"
    owe_one_run(crawl, tmp_path, job=script)
    with Proxy(crawl.server.port) as proxy:
        proxy.trap("lose commit reply", at=rb"^.{0,9}INSERT INTO archive")
        with crawl.queue(database_url=proxy.route(crawl.url)) as queue:
            look(queue)
            crawl.sql(BUMP, "UPDATE recrawl_runs SET retry_at = 0")
            look(queue)
    assert counters(crawl) == {1: 3} and crawl.history()[0]["error"]["code"] == "not_resumed"


def create_routines(crawl):
    create_counters(crawl, 3)
    if crawl.kind == "postgres":
        execute(
            crawl,
            f"CREATE FUNCTION g() RETURNS INT AS $$ {BUMP}; SELECT 1 $$ LANGUAGE sql",
            "CREATE FUNCTION f() RETURNS INT IMMUTABLE AS $$ BEGIN RETURN g(); END $$ LANGUAGE plpgsql",
            f"CREATE PROCEDURE p() AS $$ BEGIN {BUMP}; COMMIT; {BUMP}; END $$ LANGUAGE plpgsql",
        )
    else:
        execute(
            crawl,
            "ALTER TABLE t ENGINE = MyISAM",  # so that no rollback can hide a write
            f"CREATE FUNCTION f() RETURNS INT DETERMINISTIC BEGIN {BUMP}; RETURN 1; END",
            f"CREATE PROCEDURE p() BEGIN {BUMP}; SELECT * FROM t; COMMIT; SELECT 1; {BUMP}; END",
        )
    create_counters(crawl, 1, "u")
    crawl.sql("CREATE VIEW v AS SELECT f() AS id")


@every_database
@first_install
def test_check_and_a_dry_run_change_nothing(crawl, tmp_path):
    if crawl.server:
        create_routines(crawl)
        jobs = {
            "function": "SELECT f()",
            "procedure": "CALL p()",
            "condition": "-- batches: on\nDELETE FROM u WHERE id = f()",
            "view": "-- batches: on\nDELETE FROM u WHERE id IN (SELECT id FROM v)",
            "script": "TRUNCATE t; DROP TABLE u",
        }
    else:
        create_counters(crawl, 3)
        create_counters(crawl, 1, "u")
        jobs = {"pragma": "PRAGMA user_version = 7", "script": "DELETE FROM t; DROP TABLE u"}
    write_jobs(crawl, tmp_path, **jobs)
    findings = crawl.report("check")["findings"]
    assert {each["topic"] for each in findings if "could not plan" in each["message"]} == set(jobs)
    for name in jobs:
        assert "could not plan" in crawl.cli("run", name, "--dry-run").out
    assert (counters(crawl), counters(crawl, "u"), crawl.tables()) == ({0: 3}, {0: 1}, ["t", "u"])
    assert crawl.server or crawl.value("PRAGMA user_version") == 0


@on_servers
def test_functions_and_procedures_run_and_count_as_using_every_table(crawl, tmp_path):
    create_routines(crawl)
    write_jobs(
        crawl,
        tmp_path,
        any="-- transaction: off\nSELECT f(); CALL p()",
        named="-- tables: t\nCALL p()",
        slip="-- tables: tt\nCALL p()",
    )
    with crawl.queue() as queue:
        assert run_on(queue, "any").error is None and counters(crawl) == {3: 3}
        assert [queue.job(name).footprint().tables for name in ("any", "named", "slip")] == [{"*"}, {"t"}, {"*"}]


@only("postgres")
def test_dollar_quotes_and_maintenance(crawl, tmp_path):
    create_counters(crawl, 2)
    crawl.sql("CREATE MATERIALIZED VIEW total AS SELECT SUM(n) AS n FROM t")
    body = f"DO $body$ BEGIN {BUMP}; COMMIT; -- name: no\n {BUMP} WHERE note IS DISTINCT FROM $$;$$; END $body$"
    write_jobs(
        crawl, tmp_path, job=f"{body}; VACUUM (ANALYZE) t; REFRESH MATERIALIZED VIEW total; SELECT 'infinity'::date"
    )
    assert crawl.run("job").error is None and crawl.value("SELECT n FROM total") == 4


@only(*MYSQL)
def test_the_body_of_an_event(crawl, tmp_path):
    create_counters(crawl, 5)
    loop = "REPEAT UPDATE t SET n = 9 LIMIT 99; UNTIL ROW_COUNT() = 0 END REPEAT"  # it counts changed rows, not matched
    write_jobs(
        crawl,
        tmp_path,
        plain=f"BEGIN\n  UPDATE t SET n = CASE WHEN id > 0 THEN 1 END;\n  {BUMP};\nEND",
        program=f"-- timeout: 20s\ntidy: BEGIN DECLARE most INT DEFAULT 9; IF most > 1 THEN {loop}; END IF; END tidy",
    )
    assert crawl.run("plain").counts.rows_affected == 10 and counters(crawl) == {2: 5}
    if crawl.kind == "mariadb":
        assert crawl.run("program").error is None and counters(crawl) == {9: 5}
    else:
        assert "line 11 (program): MySQL runs variables" in crawl.cli("run", "program", code=2).err


@only(*MYSQL)
def test_a_transaction_that_a_procedure_leaves_open_and_an_error_in_a_row_are_no_success(crawl, tmp_path):
    create_counters(crawl, 1)
    execute(crawl, f"CREATE PROCEDURE p() BEGIN START TRANSACTION; {BUMP}; END")
    write_jobs(crawl, tmp_path, open="CALL p()", row="OPTIMIZE TABLE absent")
    assert "left a transaction open" in crawl.run("open").error.message and counters(crawl) == {0: 1}
    assert "absent' doesn't exist" in crawl.run("row").error.message


def test_the_rows_of_a_large_select_are_not_kept(crawl, tmp_path):
    create_counters(crawl, 150)
    crawl.sql(f"UPDATE t SET note = '{'x' * 40}'")
    write_jobs(crawl, tmp_path, job="SELECT * FROM t a, t b")
    crawl.run("job")
    tracemalloc.start()
    result = crawl.run("job")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.steps[0].rows, result.counts.rows_affected) == (22500, 0) and peak < 2_000_000


@pytest.mark.parametrize("way", ["whole", "batched"])
def test_a_time_limit_stops_the_run(crawl, tmp_path, way):
    create_counters(crawl, 40000 if way == "batched" else 1)
    slow = f"UPDATE t SET n = 1 + (SELECT x FROM ({slow_query(crawl, 60)}) AS slow)"
    owe_one_run(crawl, tmp_path, job=f"-- timeout: 1s\n{slow if way == 'whole' else BUMP}")
    with crawl.queue(throttle_idle="99%" if way == "batched" else 0) as queue:
        look(queue)
        crawl.sql("UPDATE recrawl_runs SET retry_at = 0")
        assert look(queue) is None
    [run] = crawl.history()
    assert (run["status"], run["error"]["code"]) == ("failure", "timeout") and run["duration_seconds"] < 30
    assert 0 in counters(crawl)


@on_servers
def test_a_whole_statement_has_the_servers_defaults_and_a_session_of_its_own(crawl, tmp_path):
    """Above READ COMMITTED, its checkpoint must also get along with the renewals of its lease."""
    create_counters(crawl, 1)
    if crawl.kind == "postgres":
        crawl.server.sql(f"ALTER DATABASE {crawl.name} SET default_transaction_isolation = 'repeatable read'")
    isolation = {"mysql": "@@transaction_isolation", "mariadb": "@@tx_isolation"}.get(
        crawl.kind, "current_setting('transaction_isolation')"
    )
    spoil = "SET search_path = nowhere" if crawl.kind == "postgres" else "USE mysql"
    job = f"UPDATE t SET note = {isolation}, n = (SELECT x FROM ({slow_query(crawl, 1)}) AS slow)"
    write_jobs(crawl, tmp_path, spoil=f"{spoil}; SELECT 1", job=job)
    with crawl.queue(database_max_connections=2, lease_duration="1s") as queue:
        assert [run_on(queue, name).error for name in ("spoil", "job")] == [None, None]
    assert crawl.value("SELECT note FROM t").lower().replace("-", " ") == "repeatable read"


def test_batches_on_and_off(crawl, tmp_path):
    create_counters(crawl, 100)
    create_counters(crawl, 0, "log")
    execute(crawl, *trigger(crawl, "note_it", "AFTER DELETE ON t", "INSERT INTO log (id) VALUES (OLD.id)"))
    write_jobs(
        crawl,
        tmp_path,
        judged="DELETE FROM t WHERE id > 90",
        asked="-- batches: on\nDELETE FROM t WHERE id > 50",
        off=f"-- batches: off\n{BUMP}",
        script=f"-- batches: on\n{BUMP}; INSERT INTO log (id) VALUES (0); DELETE FROM t WHERE id > 20",
        join="-- batches: on\nINSERT INTO log SELECT * FROM t",
        session=f"-- batches: on\nCREATE TEMPORARY TABLE x (n INT); {BUMP}",
    )
    with crawl.queue() as queue:
        assert "whole, because `t` has a trigger" in mode_of(queue, "judged") and "assumes" in mode_of(queue, "judged")
        assert "in batches" in mode_of(queue, "asked") and "`batches: off`" in mode_of(queue, "off")
        assert run_on(queue, "asked").counts.rows_affected == 50
        assert [step.rows for step in run_on(queue, "script").steps] == [50, 1, 30]
        for name, reason in {"join": "an INSERT", "session": "its session"}.items():
            with pytest.raises(MappingError, match=f"it has `batches: on`, but .*{reason}"):
                queue.job(name).preflight()
    assert (counters(crawl), counters(crawl, "log")) == ({1: 20}, {0: 81})


@on_servers
def test_a_batched_step_finishes_its_locked_rows_before_the_next_begins(crawl, tmp_path):
    create_counters(crawl, 50)
    write_jobs(crawl, tmp_path, job=f"-- batches: on\n{BUMP}; DELETE FROM t WHERE n = 0")
    with crawl.engine.begin() as crawler:
        crawler.exec_driver_sql("SELECT * FROM t WHERE id = 7 FOR UPDATE")
        run = crawl.start("run", "job")
        wait_for(lambda: counters(crawl) == {0: 1, 1: 49})
    assert run.wait().code == 0 and counters(crawl) == {1: 50}


@only("mysql")
@pytest.mark.slow
def test_triggers_that_mysql_hides_rule_out_batches(crawl, tmp_path):
    create_counters(crawl, 1)
    write_jobs(crawl, tmp_path, job=BUMP)
    crawl.settings |= {"database_url": crawl.account("SELECT, UPDATE ON t"), "state_enabled": "false"}
    with crawl.queue() as queue:
        assert "whole" in mode_of(queue) and "TRIGGER grant" in mode_of(queue)
        crawl.grant("TRIGGER ON t")
        assert mode_of(queue).startswith("It runs in batches")


@only("postgres")
def test_a_function_that_looks_like_a_column(crawl, tmp_path):
    crawl.sql(
        "CREATE TABLE nodes (id INT PRIMARY KEY, up INT)",
        "INSERT INTO nodes SELECT n, n + 1 FROM generate_series(1, 900) n",
    )
    crawl.sql(
        "CREATE FUNCTION is_leaf(nodes) RETURNS boolean STABLE "
        "AS 'SELECT NOT EXISTS (SELECT FROM nodes WHERE up = $1.id)' LANGUAGE sql"
    )
    write_jobs(crawl, tmp_path, job="DELETE FROM nodes n WHERE n.is_leaf")
    assert crawl.run("job").counts.rows_affected == 1


@only("sqlite")
def test_sqlites_own_floor_and_its_foreign_keys(crawl, tmp_path):
    crawl.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, p REAL, r REAL)", "INSERT INTO t (p) VALUES (7.5), (NULL), (1)")
    crawl.sql("CREATE TABLE u (id INT REFERENCES t ON DELETE CASCADE)", "INSERT INTO u VALUES (3)")
    write_jobs(
        crawl,
        tmp_path,
        halve="UPDATE t SET r = floor(p) / 2",
        prune="PRAGMA foreign_keys = ON; DELETE FROM t WHERE id = 3",
    )
    assert [crawl.run(name).error for name in ("halve", "prune")] == [None, None]
    assert (crawl.sql("SELECT r FROM t"), crawl.sql("SELECT * FROM u")) == ([(3.5,), (None,)], [])


@only("mariadb")
def test_text_that_depends_on_the_clients_character_set(crawl, tmp_path):
    crawl.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, tag VARCHAR(9) CHARSET latin1, ref VARCHAR(9) COLLATE utf8mb4_unicode_ci)",
        "INSERT INTO t VALUES (1, _latin1 X'636166C3A9', '1'), (2, 'tea', '7'), (3, _latin1 X'636166C3A9', '7')",
    )
    jobs = {"tag": "DELETE FROM t WHERE tag <> 'café'", "ref": "DELETE FROM t WHERE ref = CAST(id AS CHAR)"}
    for name, statement in jobs.items():
        write_jobs(crawl, tmp_path, **{name: statement})
        assert "SET NAMES latin1" in crawl.cli("run", name, code=2).err
        write_jobs(crawl, tmp_path, **{name: f"SET NAMES latin1;\n{statement}"})
        assert crawl.run(name).counts.rows_affected == 1
    assert crawl.sql("SELECT id FROM t") == [(3,)]


@only(*MYSQL)
def test_advice_on_a_limit_and_the_word_for_rows_that_only_matched(crawl, tmp_path):
    create_counters(crawl, 5)
    write_jobs(
        crawl,
        tmp_path,
        prune="DELETE FROM t LIMIT 2",
        same="UPDATE t SET n = 0",
        whole="-- batches: off\nUPDATE t SET n = 0",
    )
    assert "drop the LIMIT" in crawl.cli("check").out and "drop the LIMIT" in crawl.cli("run", "prune").out
    assert all("3 rows matched" in crawl.cli("run", name).out for name in ("same", "whole"))


@only("mariadb")
def test_a_whole_statement_outwaits_a_table_lock(crawl, tmp_path, shorten):
    """The lock lasts for longer than a batch would keep coming back."""
    shorten(LOCK_PATIENCE=0.5)
    create_counters(crawl, 1)
    write_jobs(crawl, tmp_path, job="INSERT INTO t (id) VALUES (2)")
    with crawl.engine.connect() as crawler:
        crawler.exec_driver_sql("LOCK TABLES t WRITE")
        run = crawl.start("run", "job")
        time.sleep(4)
    assert run.wait().code == 0 and counters(crawl) == {0: 2}


@only("postgres")
def test_a_reload_waits_for_a_database_that_is_down(crawl, tmp_path):
    create_counters(crawl, 1)
    write_jobs(crawl, tmp_path, old=BUMP)
    with Proxy(crawl.server.port) as proxy:
        daemon = crawl.start("serve", database_url=proxy.route(crawl.url))
        daemon.wait_log("database ready")
        proxy.is_down = True
        write_jobs(crawl, tmp_path, "@every 1s", new=BUMP)
        daemon.signal(signal.SIGHUP)
        daemon.wait_log("reload put off")
        proxy.is_down = False
        wait_for(lambda: daemon.runs(job="new"))


@only("postgres")
@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM t; ROLLBACK",
        "DELETE FROM t; DO $$ BEGIN RAISE 'no'; END $$; COMMIT",
        "DELETE FROM t; BEGIN; DO $$ BEGIN RAISE 'no'; END $$; COMMIT",
    ],
)
def test_a_script_is_refused_if_psql_would_keep_its_delete_from_a_file_and_not_from_a_line(crawl, tmp_path, script):
    create_counters(crawl, 3)
    write_jobs(crawl, tmp_path, job=script)
    assert "transaction: off" in crawl.cli("run", "job", code=2).err
    assert counters(crawl) == {0: 3}
    write_jobs(crawl, tmp_path, job=f"-- transaction: off\n{script}")
    crawl.run("job")
    assert counters(crawl) == {}


def with_a_slow_deferred_check(crawl, rows, seconds):
    create_counters(crawl, rows)
    execute(
        crawl,
        "CREATE TABLE commits (transaction BIGINT)",
        "CREATE FUNCTION slow() RETURNS trigger AS $$ BEGIN "
        f"PERFORM pg_sleep({seconds}); INSERT INTO commits VALUES (txid_current()); "
        "RETURN NULL; END $$ LANGUAGE plpgsql",
        "CREATE CONSTRAINT TRIGGER slow AFTER DELETE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION slow()",
    )


@only("postgres")
def test_deferred_checks_count_as_a_batchs_work(crawl, tmp_path):
    with_a_slow_deferred_check(crawl, 300, 0.005)
    write_jobs(crawl, tmp_path, job="-- batches: on\nDELETE FROM t")
    assert crawl.run("job").counts.rows_affected == 300
    assert crawl.value("SELECT MAX(n) FROM (SELECT COUNT(*) AS n FROM commits GROUP BY transaction) batches") < 64


@only("postgres")
def test_deferred_checks_are_under_a_scripts_timeout(crawl, tmp_path):
    with_a_slow_deferred_check(crawl, 1, 30)
    write_jobs(crawl, tmp_path, job="-- timeout: 1s\nSELECT 1; DELETE FROM t")
    assert crawl.run("job").error.code == "timeout"
    assert counters(crawl) == {0: 1}


@only("postgres")
def test_a_secret_in_the_servers_error_text_is_masked(crawl, tmp_path):
    url = "https://hooks.example/T0123456789abcdefgh"
    write_jobs(crawl, tmp_path, job=f"DO $$ BEGIN RAISE 'cannot reach {url} or https://t0ken@x.example'; END $$")
    run = crawl.cli("run", "job", heartbeat_url=url, code=1)
    shown = run.out + run.err + str(crawl.history())
    assert "cannot reach" in shown and "T0123456789" not in shown and "t0ken" not in shown
