"""Generated scripts leave the same tables under recrawl as under the real mysql, psql and sqlite3 clients."""

import random
import subprocess
import threading
import time
from functools import partial

import pytest
import sqlalchemy as sa

from tests.conftest import every_database, program
from tests.support.crawl import Crawl
from tests.support.servers import wait_for
from tests.support.sql_jobs import execute, trigger, write_jobs

pytestmark = every_database

ROWS = 700
TABLES = ("links", "pages", "archive", "audit")


def run_in_client(crawl, script):
    """Returns whether it succeeded. As under cron, the first error ends the script."""
    if crawl.kind == "sqlite":
        command = [program("sqlite3"), "-bail", "-cmd", ".timeout 20000", crawl.engine.url.database]
    elif crawl.kind == "postgres":
        command = [program("psql", "postgresql"), "-X", "-v", "ON_ERROR_STOP=1", crawl.url]
        command += [] if "VACUUM" in script or "BEGIN" in script else ["-c", script]
    else:
        address = ["-h127.0.0.1", f"-P{crawl.server.port}", "-uroot", "--skip-ssl", crawl.name]
        command = [program("mysql", "mariadb-client"), "--no-defaults", "--default-character-set=utf8mb4", *address]
    return subprocess.run(command, input=f"{script};", text=True, capture_output=True, timeout=60).returncode == 0


def schema(crawl, feature):
    statements = [
        "CREATE TABLE pages (id INTEGER PRIMARY KEY, state INT, n INT, place INT, score DOUBLE PRECISION, "
        "note VARCHAR(20), twice INT GENERATED ALWAYS AS (place * 2) STORED)",
        "CREATE TABLE links (id INTEGER PRIMARY KEY, page INT, "
        "FOREIGN KEY (page) REFERENCES pages (id) ON DELETE CASCADE)",
        "CREATE TABLE archive (id INT, n INT)",
        "CREATE TABLE audit (id INT, seen INT)",
    ]
    count = "INSERT INTO audit SELECT OLD.id, COUNT(*) FROM pages WHERE state = 0 HAVING OLD.id % 50 = 0"
    mark = "UPDATE pages SET state = 9 WHERE id = OLD.id + 600 OR id = OLD.id + 9"
    if feature == "triggers" and crawl.family == "mysql":  # there a trigger may read its table, but not change it
        statements += trigger(crawl, "count_them", "AFTER UPDATE ON pages", count)
    elif feature == "triggers":
        statements += trigger(crawl, "mark_others", "AFTER DELETE ON pages", mark)
    elif feature == "indexes" and crawl.family == "mysql":  # it has no partial index
        statements.append("CREATE UNIQUE INDEX once ON pages (twice)")
    elif feature == "indexes":
        statements.append("CREATE UNIQUE INDEX once ON pages (twice) WHERE id > 550")
    return statements


class Scripts:
    def __init__(self, family, seed):
        self.family, self.chance = family, random.Random(seed)

    def pick(self, *choices):
        return self.chance.choice(choices)

    def test(self):
        number = self.chance.randint(0, 3)
        return self.pick(
            f"state = {number}",
            f"state <> {number}",
            f"n BETWEEN {number} AND 6",
            f"note LIKE '{self.pick('50%', ':n', 'a; -- b')}'",
            f"twice % 3 = {number % 3}",
            "score IS NULL",
            f"floor(score) = {number}",
        )

    def condition(self):
        gap = self.pick(" ", "\n", " -- and; 'so'\n", " /* WHERE */ ")
        return self.pick(
            self.test(),
            self.test(),
            f"{self.test()}{gap}OR {self.test()}",
            f"NOT ({self.test()}){gap}and {self.test()}",
            "NOT EXISTS (SELECT 1 FROM links WHERE page = pages.id)",
            "n < (SELECT m FROM (SELECT AVG(n) AS m FROM pages) AS x)",
        )

    def statement(self):
        values = ["n = n + 1", "state = 0", "place = place + 1", "score = floor(score) / 2", "note = 'it''s 5%'"]
        changes = ", ".join(self.chance.sample(values, self.chance.randint(1, 2)))
        return self.pick(
            f"UPDATE pages SET {changes} WHERE {self.condition()}",
            f"UPDATE pages SET {changes} WHERE {self.condition()}",
            f"DELETE FROM pages WHERE {self.condition()}",
            f"INSERT INTO archive SELECT id, n FROM pages WHERE {self.condition()}",
        )

    def script(self):
        one, two, three = self.statement(), self.statement(), self.statement()
        setting = {
            "mysql": "SET foreign_key_checks = 0",
            "postgres": "SET session_replication_role = replica",
            "sqlite": "PRAGMA foreign_keys = ON",
        }[self.family]
        emptying = "DELETE FROM archive" if self.family == "sqlite" else "TRUNCATE archive"
        tidying = "ANALYZE TABLE pages" if self.family == "mysql" else self.pick("VACUUM", "ANALYZE pages")
        chosen = f"CREATE TEMPORARY TABLE chosen AS SELECT id FROM pages WHERE {self.condition()}"
        steps = self.pick(
            [one, two],
            ["BEGIN", one, two, self.pick("COMMIT", "COMMIT", "ROLLBACK"), three],
            ["BEGIN", one, "SAVEPOINT s", two, "ROLLBACK TO SAVEPOINT s", "COMMIT"],
            [setting, f"DELETE FROM pages WHERE {self.condition()}"],
            [chosen, one, "DELETE FROM pages WHERE id IN (SELECT id FROM chosen)"],
            [one, "INSERT INTO links VALUES (3, NULL), (3, NULL)", two],
            [one, emptying, tidying, "SELECT * FROM pages", two],
        )
        return ";\n".join(steps)


@pytest.fixture
def twin(crawl, tmp_path):
    """A second database, for the client."""
    (tmp_path / "twin").mkdir()
    with Crawl(crawl.server, tmp_path / "twin") as twin:
        yield twin


def refill(crawl):
    def row(key):
        chance = random.Random(key)
        score, note = chance.choice(["NULL", "0.5", "1.5", "3.25", "7.5"]), chance.choice(["50%", ":n", "x"])
        return f"({key}, {chance.randint(0, 3)}, {chance.randint(0, 9)}, {key}, {score}, '{note}')"

    pages = ", ".join(map(row, range(1, ROWS + 1)))
    links = ", ".join(f"({key}, {key})" for key in range(3, ROWS, 3))
    execute(
        crawl,
        *(f"DELETE FROM {table}" for table in TABLES),
        f"INSERT INTO pages (id, state, n, place, score, note) VALUES {pages}",
        f"INSERT INTO links VALUES {links}",
    )


def contents(crawl):
    return {table: sorted(crawl.sql(f"SELECT * FROM {table}"), key=repr) for table in TABLES}


@pytest.mark.parametrize("feature", ["plain", "triggers", "indexes"])
@pytest.mark.slow
def test_generated_scripts(crawl, twin, tmp_path, feature):
    source = Scripts(crawl.family, seed=f"{feature} 1")
    scripts = [source.statement() for _ in range(8)] + [source.script() for _ in range(7)]
    scripts += ["DELETE FROM pages WHERE state < 2", "UPDATE pages SET place = place + 1, state = 0"]
    for each in (crawl, twin):
        execute(each, *schema(each, feature))
    differing, changed = [], 0
    for script in scripts:
        refill(crawl)
        refill(twin)
        before = contents(twin)
        write_jobs(crawl, tmp_path, job=script)
        outcomes = crawl.run("job").status == "success", run_in_client(twin, script)
        if outcomes[0] != outcomes[1] or contents(crawl) != (after := contents(twin)):
            differing.append(script)
        else:
            changed += after != before
    assert differing == [] and changed >= 8


def scripts_on_awkward_values(crawl):
    failing = "INSERT INTO odd (id) VALUES (1)"
    yield from (
        "UPDATE odd SET n = n + 1 WHERE day IS NULL",
        "DELETE FROM odd WHERE day IS NULL OR n > 5",
        "DELETE FROM odd WHERE NOT (word <> 'café')",
        "UPDATE odd SET word = UPPER(word) WHERE word LIKE 'CAF%' OR word = 'straße'",
        "DELETE FROM odd WHERE n NOT IN (1, NULL)",
        f"DELETE FROM kept; UPDATE odd SET n = 0; {failing}; DELETE FROM odd",
        "CREATE TABLE event (id INT, begin_at INT); INSERT INTO kept (id) SELECT 7; DROP TABLE event",
    )
    if crawl.family == "postgres":
        yield f"TRUNCATE kept; {failing}"
        yield "INSERT INTO kept SELECT 2, now(); SELECT pg_sleep(0.01); DELETE FROM kept WHERE at = now()"
        yield "SET LOCAL search_path = other; DELETE FROM odd"
        yield "SELECT set_config('search_path', 'other', false); DELETE FROM only_there"
        yield "LOCK TABLE odd; CREATE TEMP TABLE x ON COMMIT DROP AS SELECT 1 AS id; DELETE FROM odd USING x"
    elif crawl.family == "mysql":
        yield "SET autocommit = 0; DELETE FROM odd WHERE id = 1; COMMIT; OPTIMIZE TABLE odd"
        yield "BEGIN; DELETE FROM odd WHERE id = 1; TRUNCATE kept; ROLLBACK"
        yield "UPDATE IGNORE odd SET n = 'x' WHERE id < 3; UPDATE kept SET id = ROW_COUNT()"
        yield "-- batches: on\nCREATE TABLE Odd (id INT KEY); DELETE FROM Odd; DROP TABLE Odd; DELETE FROM kept"


def test_values_and_scripts_on_which_we_have_differed(crawl, twin, tmp_path):
    is_mysql = crawl.family == "mysql"
    no_day = "'0000-00-00'" if is_mysql else "NULL"
    with_no_day = f"(1, 1, 'café', {no_day}), (2, NULL, 'CAFÉ', {no_day})"
    rows = f"{with_no_day}, (3, 9, NULL, '2027-01-01'), (4, 2, 'Straße', '2027-01-01')"
    time_type = "TIMESTAMPTZ" if crawl.kind == "postgres" else "DATETIME"
    for each in (crawl, twin):
        execute(
            each,
            f"CREATE TABLE odd (id INTEGER PRIMARY KEY, n INT, word VARCHAR(20), day DATE {'NOT NULL' * is_mysql})",
            f"CREATE TABLE kept (id INTEGER PRIMARY KEY, at {time_type})",
        )
        if each.kind == "postgres":
            execute(each, "CREATE SCHEMA other CREATE TABLE odd (id INT) CREATE TABLE only_there (id INT)")

    def after(each, work):
        fill = f"INSERT {'IGNORE' * is_mysql} INTO odd VALUES {rows}"
        execute(each, "DELETE FROM odd", "DELETE FROM kept", fill, "INSERT INTO kept (id) VALUES (1)")
        return work(), each.sql("SELECT id, n, word FROM odd ORDER BY id"), each.sql("SELECT id FROM kept ORDER BY id")

    for script in scripts_on_awkward_values(crawl):
        write_jobs(crawl, tmp_path, job=script)
        ours = after(crawl, lambda: crawl.run("job").status == "success")
        assert ours == after(twin, partial(run_in_client, twin, script)), script


OPEN_TRANSACTIONS = [
    (
        "INSERT INTO links VALUES (1000, 1)",
        "DELETE FROM pages WHERE NOT EXISTS (SELECT 1 FROM links WHERE page = pages.id)",
    ),
    (
        "INSERT INTO archive VALUES (1, 1)",
        "INSERT INTO archive SELECT 1, 2 FROM pages WHERE id = 1 AND NOT EXISTS (SELECT 1 FROM archive)",
    ),
    ("UPDATE pages SET state = 7 WHERE id IN (100, 300, 600)", "DELETE FROM pages WHERE state < 4"),
    ("UPDATE pages SET n = 50 WHERE id = 400", "UPDATE pages SET n = n + 1"),
]


@pytest.mark.parametrize(("write", "script"), OPEN_TRANSACTIONS, ids=["link", "duplicate", "state", "counter"])
def test_beside_a_writer_with_an_open_transaction(crawl, twin, tmp_path, write, script):
    def is_at_the_server(database):
        """The writer commits once the script has met it. On SQLite nothing can begin before that."""
        if database.kind == "sqlite":
            return True
        if database.sql("SELECT COUNT(*), SUM(n) FROM pages") != untouched:  # its first batches are done
            return True
        sessions = "SELECT info FROM information_schema.processlist WHERE db = DATABASE()"
        if database.kind == "postgres":
            sessions = (
                "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            )
        return any((text or "").startswith(script) for (text,) in database.sql(sessions))

    def beside_the_writer(database, work):
        outcome = []
        with database.engine.begin() as writer:
            writer.execute(sa.text(write))
            thread = threading.Thread(target=lambda: outcome.append(work()))
            thread.start()
            wait_for(lambda: outcome or is_at_the_server(database))
            time.sleep(0.2)
        thread.join()
        return outcome, contents(database)

    for each in (crawl, twin):
        execute(each, *schema(each, "plain"))
        refill(each)
    untouched = crawl.sql("SELECT COUNT(*), SUM(n) FROM pages")
    write_jobs(crawl, tmp_path, job=script)
    ours = beside_the_writer(crawl, lambda: crawl.run("job").status == "success")
    assert ours == beside_the_writer(twin, lambda: run_in_client(twin, script)) and ours[0] == [True]
