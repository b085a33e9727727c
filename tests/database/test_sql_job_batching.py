"""Batches leave the table that the statement would leave. Where they would not, the statement runs whole."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from tests.conftest import KINDS, every_database, on_servers, only, own_server
from tests.support.crawl import run_on
from tests.support.servers import wait_for
from tests.support.sql_jobs import counters, create_counters, execute, mode_of, write_jobs

pytestmark = every_database

MYSQL = ("mysql", "mariadb")


def case(reason, statement, *, setup=(), kinds=KINDS, table="(id INTEGER PRIMARY KEY, n INT)"):
    """The table `t` has the rows (1, 1) to (6, 6). `{rows}` marks where a batch's range of keys would go."""
    name = f"{reason}: {statement[:40]}"
    return [pytest.param(kind, reason, statement, [table, *setup], id=f"{kind}-{name}") for kind in kinds]


def pg_trigger(when, body):
    function = f"CREATE OR REPLACE FUNCTION f() RETURNS trigger AS $$ BEGIN {body}; RETURN NEW; END $$ LANGUAGE plpgsql"
    return [function, f"CREATE TRIGGER f {when} EXECUTE FUNCTION f()"]


U = ["CREATE TABLE u (id INT, n INT)", "INSERT INTO u VALUES (1, 1), (6, 6)"]
CHILD = [
    "CREATE TABLE u (id INT, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)",
    "INSERT INTO u VALUES (1), (4)",
]
SMALLEST = "(SELECT m FROM (SELECT MIN(n) AS m FROM t) AS x)"
PG = ("postgres",)
WRONG_IN_BATCHES = [
    *case("LIMIT", "DELETE FROM t WHERE {rows} LIMIT 1", kinds=MYSQL),
    *case(
        "ORDER BY",
        "UPDATE t SET n = n + 1 WHERE {rows} ORDER BY n DESC",
        table="(id INT PRIMARY KEY, n INT UNIQUE)",
        kinds=MYSQL,
    ),
    *case("subquery", f"DELETE FROM t WHERE n < {SMALLEST} + 3 AND {{rows}}"),
    *case("joins", "DELETE t FROM t JOIN t AS b ON b.id = t.id - 1 WHERE {rows}", kinds=MYSQL),
    *case("joins", "UPDATE t SET n = b.n FROM t AS b WHERE b.id = 7 - t.id AND {rows}", kinds=("postgres", "sqlite")),
    *case(
        "WITH",
        "WITH x AS (SELECT SUM(n) AS s FROM t) UPDATE t SET n = (SELECT s FROM x) WHERE {rows}",
        kinds=("postgres", "sqlite"),
    ),
    *case("an INSERT", "INSERT INTO t SELECT id + 10, n FROM t WHERE id < 20 AND {rows}"),
    *case("variable", "UPDATE t SET n = IF(id = 1, @n := 10, @n := @n + 10) WHERE {rows}", kinds=MYSQL),
    *case(
        "calls total()",
        "UPDATE t SET n = total() WHERE {rows}",
        setup=["CREATE OR REPLACE FUNCTION total() RETURNS BIGINT STABLE AS 'SELECT SUM(n) FROM t' LANGUAGE sql"],
        kinds=PG,
    ),
    *case("subquery", "DELETE FROM t WHERE (id - 1, n - 1) IN (TABLE t) AND {rows}", kinds=PG),
    *case("subquery", "DELETE FROM t WHERE (id - 1, n - 1) IN t AND {rows}", kinds=("sqlite",)),
    *case(
        "RETURNING",
        "UPDATE t SET n = 0 WHERE {rows} RETURNING copy(id)",
        setup=["CREATE OR REPLACE FUNCTION copy(INT) RETURNS void AS 'INSERT INTO t VALUES ($1 + 10, 1)' LANGUAGE sql"],
        kinds=PG,
    ),
    *case("nested", f"DELETE FROM t WHERE {'(' * 13}{{rows}}{')' * 13} LIMIT 1", kinds=MYSQL),
    *case(
        "index hint",
        "UPDATE t FORCE INDEX (downwards) SET n = n + 1 WHERE n > 0 AND {rows}",
        table="(id INT PRIMARY KEY, n INT, UNIQUE INDEX downwards (n DESC))",
        kinds=("mysql",),
    ),
    *case("/*!", "DELETE FROM t WHERE {rows} /*!50000 LIMIT 1 */", kinds=MYSQL),
    *case("key column `id`", "UPDATE t SET id = id + 10 WHERE id < 20 AND {rows}"),
    *case("key column `id`", "UPDATE t SET rowid = rowid + 10 WHERE id < 20 AND {rows}", kinds=("sqlite",)),
    *case(
        "key column `id`",
        "UPDATE t SET n = n + 10 WHERE n < 20 AND {rows}",
        table="(id INT GENERATED ALWAYS AS (n + 0) STORED UNIQUE, n INT)",
    ),
    *case(
        "a trigger",
        "UPDATE t SET n = n + 1 WHERE id < 20 AND {rows}",
        setup=pg_trigger("BEFORE UPDATE ON t FOR EACH ROW", "NEW.id := NEW.id + 10"),
        kinds=PG,
    ),
    *case(
        "a trigger",
        "UPDATE t SET n = n + 2 WHERE id < 20 AND {rows}",
        setup=["CREATE TRIGGER f BEFORE UPDATE ON t FOR EACH ROW SET NEW.id = NEW.id + 10"],
        kinds=MYSQL,
    ),
    *case(
        "covers `n`",
        "UPDATE t SET n = n + 1 WHERE {rows}",
        table="(id INT PRIMARY KEY, n INT UNIQUE DEFERRABLE)",
        kinds=PG,
    ),
    *case(
        "no usable key",
        "UPDATE t SET n = 0 WHERE {rows}",
        table="(id INT UNIQUE, n INT)",
        setup=["INSERT INTO t VALUES (NULL, 7)"],
    ),
    *case(
        "subquery",
        "DELETE FROM t WHERE n < (SELECT m + 3 FROM v) AND {rows}",
        setup=["CREATE VIEW v AS SELECT MIN(n) AS m FROM t"],
        kinds=("mariadb", "postgres", "sqlite"),
    ),
    *case(
        "`v` is a view",
        "UPDATE v AS t SET n = 0 WHERE {rows}",
        setup=["CREATE VIEW v AS SELECT * FROM t WHERE n < (SELECT AVG(n) FROM t) + 2"],
        kinds=PG,
    ),
    *case(
        "a foreign key ties",
        "DELETE FROM t WHERE {rows}",
        setup=["UPDATE t SET n = 1", "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t (id)"],
        kinds=PG,
    ),
    *case(
        "a foreign key ties",
        "DELETE FROM t WHERE (id = 1 OR n IS NULL) AND {rows}",
        setup=["UPDATE t SET n = 1", "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t (id) ON DELETE SET NULL"],
        kinds=PG,
    ),
    *case("subquery", "DELETE FROM t WHERE id <= (SELECT MIN(id) FROM u) AND {rows}", setup=CHILD, kinds=PG),
    *case(
        "subquery",
        "UPDATE t SET n = (SELECT COUNT(*) FROM u) WHERE {rows}",
        setup=[*U, *pg_trigger("AFTER UPDATE ON t FOR EACH ROW", "INSERT INTO u VALUES (0, 0)")],
        kinds=PG,
    ),
    *case(
        "subquery",
        "UPDATE t SET n = (SELECT SUM(n) FROM u) WHERE {rows}",
        table="(id INT PRIMARY KEY, n INT) PARTITION BY RANGE (id); CREATE TABLE u PARTITION OF t DEFAULT",
        kinds=PG,
    ),
    *case(
        "a trigger",
        "UPDATE t SET n = 0 WHERE {rows}",
        setup=pg_trigger("AFTER UPDATE ON t", "INSERT INTO t SELECT MIN(id) - 10, 0 FROM t"),
        kinds=PG,
    ),
    *case(
        "a rule",
        "DELETE FROM t WHERE {rows}",
        setup=["CREATE RULE r AS ON DELETE TO t DO INSTEAD UPDATE t SET n = n + 1 WHERE id = 1"],
        kinds=PG,
    ),
]


@pytest.mark.parametrize(("crawl", "reason", "statement", "setup"), WRONG_IN_BATCHES, indirect=["crawl"])
def test_it_runs_whole_where_batches_would_leave_another_table(crawl, tmp_path, reason, statement, setup):
    def table_after(work):
        cascade = " CASCADE" if crawl.kind == "postgres" else ""
        drops = ["DROP VIEW IF EXISTS v", f"DROP TABLE IF EXISTS u{cascade}", f"DROP TABLE IF EXISTS t{cascade}"]
        columns, row = ("n", "({0})") if "GENERATED" in setup[0] else ("id, n", "({0}, {0})")
        fill = f"INSERT INTO t ({columns}) VALUES {', '.join(row.format(n) for n in range(1, 7))}"
        execute(crawl, *drops, f"CREATE TABLE t {setup[0]}", fill, *setup[1:])
        work()
        return crawl.sql("SELECT id, n FROM t ORDER BY id, n")

    def in_two_batches():
        for rows in ("t.id <= 3", "t.id > 3"):
            with suppress(sa.exc.IntegrityError):
                execute(crawl, statement.format(rows=rows))

    def as_a_job():
        with crawl.queue() as queue:
            assert "whole" in mode_of(queue) and reason in mode_of(queue)
            assert run_on(queue, "job").error is None

    whole = statement.format(rows="1 = 1")
    write_jobs(crawl, tmp_path, job=whole)
    assert table_after(as_a_job) == table_after(lambda: execute(crawl, whole)) != table_after(in_two_batches)


@pytest.mark.parametrize(
    ("crawl", "statement", "setup", "reason", "expected"),
    [
        # A batch is built from the table, the SET list and the condition, so it would drop each of these clauses.
        *[
            (kind, "UPDATE IGNORE t SET note = 'x'", ["CREATE UNIQUE INDEX i ON t (note)"], "IGNORE", 4)
            for kind in MYSQL
        ],
        ("sqlite", "UPDATE OR REPLACE t SET note = 'x'", ["CREATE UNIQUE INDEX i ON t (note)"], "OR REPLACE", 1),
        (
            "mysql",
            "DELETE /*+ SET_VAR(foreign_key_checks = 0) */ FROM t",
            ["CREATE TABLE u (id INT, FOREIGN KEY (id) REFERENCES t (id))", "INSERT INTO u VALUES (1)"],
            "optimizer hint",
            0,
        ),
        ("postgres", "DELETE FROM ONLY t", ["CREATE TABLE u () INHERITS (t)", "INSERT INTO u VALUES (9)"], "ONLY", 1),
        (
            "mariadb",
            "DELETE FROM t PARTITION (p0)",
            ["ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 2"],
            "partition",
            2,
        ),
    ],
    indirect=["crawl"],
)
def test_a_clause_that_a_batch_would_lose_is_obeyed(crawl, tmp_path, statement, setup, reason, expected):
    create_counters(crawl, 4)
    execute(crawl, *setup)
    write_jobs(crawl, tmp_path, job=statement)
    with crawl.queue() as queue:
        assert reason in mode_of(queue) and run_on(queue, "job").error is None
    assert crawl.value("SELECT COUNT(*) FROM t") == expected


def test_a_random_condition_is_evaluated_once_for_a_row(crawl, tmp_path):
    """Evaluated twice, it would match a quarter of the rows. The bounds are 15 standard deviations from a half."""
    create_counters(crawl, 6000)
    coin = {"mysql": "RAND() < 0.5", "postgres": "random() < 0.5", "sqlite": "random() < id - id"}[crawl.family]
    write_jobs(crawl, tmp_path, job=f"DELETE FROM t WHERE {coin}")
    assert 2400 < crawl.run("job").counts.rows_affected < 3600


@only("mariadb")
def test_a_sequence_in_the_condition_is_drawn_from_once_for_a_row(crawl, tmp_path):
    condition = "NEXT VALUE FOR s - id = 0"
    create_counters(crawl, 8)
    crawl.sql("CREATE SEQUENCE s")
    write_jobs(crawl, tmp_path, job=f"UPDATE t SET n = 1 WHERE {condition}")
    with crawl.queue() as queue:
        assert "whole" in mode_of(queue) and run_on(queue, "job").counts.rows_affected == 8
    crawl.sql("ALTER SEQUENCE s RESTART")
    # A batch finds its rows, and tests them again as it writes.
    found = ",".join(str(key) for (key,) in crawl.sql(f"SELECT id FROM t WHERE {condition}"))
    assert crawl.sql(f"UPDATE t SET n = 2 WHERE id IN ({found}) AND {condition}") == 0


@only("postgres")
def test_a_subquery_that_locks_would_make_a_batch_wait_for_the_crawler(crawl, tmp_path):
    condition = "id IN (SELECT id FROM u FOR UPDATE)"
    create_counters(crawl, 2)
    create_counters(crawl, 1, "u")
    with crawl.engine.begin() as crawler, pytest.raises(sa.exc.OperationalError, match="lock timeout"):
        crawler.exec_driver_sql("UPDATE u SET n = 1")
        crawl.sql("SET lock_timeout = 10", f"SELECT id FROM t WHERE {condition} FOR UPDATE SKIP LOCKED")
    write_jobs(crawl, tmp_path, job=f"UPDATE t SET n = 1 WHERE {condition}")
    with crawl.queue() as queue:
        assert "subquery" in mode_of(queue) and run_on(queue, "job").counts.rows_affected == 1


@only("mysql")
def test_a_subquery_changes_the_order_of_assignments(crawl, tmp_path):
    """A batch has no subquery in its write, so it would give `note` the new value of `n`."""
    create_counters(crawl, 2)
    create_counters(crawl, 1, "u")
    statement = "UPDATE t SET n = 5, note = n WHERE EXISTS (SELECT 1 FROM u WHERE u.id = t.id)"
    write_jobs(crawl, tmp_path, job=statement)
    assert crawl.run("job").error is None
    crawl.sql("UPDATE t SET n = 5, note = n WHERE id = 2")
    assert crawl.sql("SELECT note FROM t ORDER BY id") == [("0",), ("5",)]


@only(*MYSQL)
def test_a_variable_does_not_outlive_its_run(crawl, tmp_path):
    create_counters(crawl, 1)
    write_jobs(crawl, tmp_path, job="UPDATE t SET n = (@n := COALESCE(@n, 0) + 1)")
    with crawl.queue(database_max_connections=2) as queue:
        assert [run_on(queue, "job").error for _ in range(3)] == [None] * 3
    assert counters(crawl) == {1: 1}


@only(*MYSQL)
def test_a_key_that_moves_on_update_would_lead_the_cursor_to_a_row_twice(crawl, tmp_path):
    stamp = "at DATETIME NOT NULL DEFAULT '2020-01-01' ON UPDATE CURRENT_TIMESTAMP"
    crawl.sql(f"CREATE TABLE t ({stamp}, id INT, n INT DEFAULT 0, PRIMARY KEY (at, id))")
    crawl.sql("INSERT INTO t (id) VALUES (1), (2)", "INSERT INTO t VALUES ('2999-01-01', 3, 0)")
    write_jobs(crawl, tmp_path, job="UPDATE t SET n = n + 1")
    with crawl.queue() as queue:
        assert "key column `at`" in mode_of(queue) and run_on(queue, "job").error is None
    assert counters(crawl) == {1: 3} and crawl.value("SELECT COUNT(*) FROM t WHERE at > '2020-01-01'") == 3


@only(*MYSQL)
def test_a_table_without_transactions_could_not_take_back_half_a_batch(crawl, tmp_path):
    create_counters(crawl, 4)
    crawl.sql("ALTER TABLE t ENGINE = MyISAM", "BEGIN", "UPDATE t SET n = 1", "ROLLBACK")
    assert counters(crawl) == {1: 4}
    write_jobs(crawl, tmp_path, job="UPDATE t SET n = n + 1")
    with crawl.queue() as queue:
        assert "no transactions" in mode_of(queue) and run_on(queue, "job").error is None
    assert counters(crawl) == {2: 4}


@only("postgres")
def test_a_key_that_an_inheriting_table_repeats_would_name_two_rows(crawl, tmp_path):
    create_counters(crawl, 4)
    crawl.sql("CREATE TABLE u () INHERITS (t)", "INSERT INTO u SELECT * FROM t")
    assert crawl.value("SELECT COUNT(*) FROM t WHERE id = 1") == 2
    write_jobs(crawl, tmp_path, job="UPDATE t SET n = n + 1")
    with crawl.queue() as queue:
        assert "inherit" in mode_of(queue) and run_on(queue, "job").error is None
    assert counters(crawl) == {1: 8}


def test_everyday_keys_triggers_and_foreign_keys_do_not_prevent_batches(crawl, tmp_path):
    crawl.create([-1], audited=True).sql(
        "CREATE TABLE hosts (id INTEGER PRIMARY KEY)",
        "CREATE TABLE pages (id INTEGER PRIMARY KEY, url VARCHAR(9) UNIQUE, host INT, n INT, "
        "FOREIGN KEY (host) REFERENCES hosts (id) ON DELETE CASCADE)",
        "CREATE TABLE hashed (url VARCHAR(9), n INT, k VARCHAR(9) GENERATED ALWAYS AS (LOWER(url)) STORED UNIQUE)",
    )
    statements = {
        "other_event": "DELETE FROM urls WHERE visited = -1",
        "child": "UPDATE pages SET n = n + 1, host = NULL",
        "cascade": "DELETE FROM hosts WHERE id > 5",
        "hashed": "UPDATE hashed SET n = n + 1",
    }
    write_jobs(crawl, tmp_path, **statements)
    with crawl.queue() as queue:
        ways = [mode_of(queue, name) for name in statements]
    assert [way for way in ways if not way.startswith("It runs in batches")] == []


@only(*MYSQL)
@pytest.mark.parametrize("more", ["", "AND id IN (SELECT id FROM u)"])
def test_a_comparison_that_the_server_refuses_in_a_write_changes_nothing(crawl, tmp_path, more):
    """In a read, MySQL takes 'done' for the number 0."""
    create_counters(crawl, 3)
    create_counters(crawl, 3, "u")
    crawl.sql("UPDATE t SET note = 'done'")
    statement = f"UPDATE t SET n = 1 WHERE note = 0 {more}"
    with pytest.raises(sa.exc.DBAPIError, match="1292"):
        execute(crawl, statement)
    write_jobs(crawl, tmp_path, job=f"-- batches: on\n{statement}")
    assert "incorrect" in crawl.run("job").error.message and counters(crawl) == {0: 3}


@on_servers
@own_server
def test_a_condition_with_an_index_reads_only_its_own_rows(crawl, tmp_path):
    create_counters(crawl, 20000)
    crawl.sql("UPDATE t SET n = 7 WHERE id % 2000 = 0", "CREATE INDEX by_n ON t (n)")
    crawl.sql("ANALYZE t" if crawl.kind == "postgres" else "ANALYZE TABLE t")
    write_jobs(crawl, tmp_path, job="UPDATE t SET n = 8 WHERE n = 7")

    def rows_read():
        if crawl.kind == "postgres":
            sessions = "SELECT COUNT(*) FROM pg_stat_activity WHERE datname = current_database()"
            wait_for(lambda: crawl.value(sessions) == 1)  # a session reports its counts when it ends
            return crawl.value("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 't'")
        return sum(int(count) for _, count in crawl.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%next'"))

    with crawl.queue():
        pass  # migrates, which reads rows too
    before = rows_read()
    assert crawl.report("run", "job")["rows_affected"] == 10
    assert rows_read() - before < 10000
