"""Reading a file of SQL jobs, and judging each statement by its text."""

import subprocess
import sys
from datetime import UTC, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import SettingsError
from config.jobfiles.options import Options
from config.jobfiles.sql_file import read_sql_jobs
from jobs.statements.text import Unbatched, judge
from tests.support.processes import ROOT

FAMILIES = ("mysql", "postgresql", "sqlite")
HEAD = "-- name: job\n-- schedule: @daily\n"
RESCUE = "UPDATE queue SET note = 'a; -- b'\nWHERE state = 2"
PRUNE = "DELETE FROM log WHERE age > 90"
CLEAN = f"-- name: rescue\n-- schedule: */5 * * * *\n{RESCUE};\n\n-- name: prune\n-- schedule: @daily\n{PRUNE};\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "jobs.sql"

    def read(content, family="mysql"):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sql_jobs(path, UTC, family, ["reset", "cooldown"])

    return read


def summary(file):
    return [(script.name, script.schedule.text, *(each.text for each in script.statements)) for script in file.scripts]


def form_of(script, family):
    return judge(script.statements[0], family or "mysql")


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last semicolon": CLEAN.rstrip(";\n"),
    "no semicolons": CLEAN.replace(";\n", "\n"),
    "two semicolons": CLEAN.replace(";\n", ";;\n"),
    "tight headers": CLEAN.replace("-- name: ", "--name:").replace("-- schedule: ", "--schedule:"),
    "capitals": CLEAN.replace("-- name:", "  -- Name :").replace("-- schedule:", "--\tSCHEDULE:"),
    "schedule first": CLEAN.replace("-- name: prune\n-- schedule: @daily", "-- schedule: @daily\n-- name: prune"),
    "quoted schedule": CLEAN.replace("*/5 * * * *", '"*/5 * * * *"'),
    "remark on a header": CLEAN.replace("@daily", "@daily  -- at midnight"),
    "comments": "------\n/* it's; old */\n" + CLEAN.replace(";\n", " -- don't; stop\n; --name: no\n"),
    "latin-1 comment": b"-- caf\xe9\n" + CLEAN.encode(),
    "no-break spaces": CLEAN.replace("FROM log ", "FROM\xa0log\u3000").replace("name: ", "name:\xa0"),
    "job in a block comment": f"/*\n{HEAD}DELETE FROM queue;\n*/\n{CLEAN}",
    "job commented out": f"{CLEAN}-- -- name: job\n-- -- schedule: @daily\n-- DELETE FROM queue;\n",
}


@pytest.mark.parametrize("family", [*FAMILIES, None])
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_is_saved(read, way, family):
    file = read(SAVED_AS[way], family)
    assert summary(file) == [("rescue", "*/5 * * * *", RESCUE), ("prune", "@daily", PRUNE)]
    assert [form_of(script, family).condition for script in file.scripts] == ["state = 2", "age > 90"]
    assert file.warnings == ()


def test_the_digest_follows_the_statement_alone(read):
    def digest(text):
        return read(text).scripts[1].digest

    assert digest(CLEAN) == digest(SAVED_AS["comments"]) == digest(CLEAN.replace("@daily", "off"))
    assert digest(CLEAN) != digest(CLEAN.replace("90", "91"))


@pytest.mark.parametrize(
    ("family", "statement"),
    [
        ("mysql", r"UPDATE t SET a = 'it\'s; so', `b;` = 1--1 # why; not" + '\n, c = "x;"'),
        ("mysql", "REPLACE INTO t VALUES (1)"),
        ("mysql", "DELETE FROM t /*!50000 WHERE a = 1 */"),
        ("mysql", "UPDATE t SET a = 'x\n--y\n-- name: z\n'"),
        ("mysql", r"DELETE FROM t WHERE url LIKE '%\%20%'"),
        ("postgresql", r"UPDATE t SET a = 'c:\', b = E'\';', c = $x$;'$x$ /* a /* b; */ c; */, d = 1 # 2"),
        ("sqlite", r"UPDATE t SET [a;] = 'c:\' /* a /* b */, b = '“quoted”'"),
    ],
)
def test_each_dialect_s_own_quotes_and_comments(read, family, statement):
    file = read(f"{HEAD}{statement}\n{CLEAN}", family)
    assert [text for _, _, text in summary(file)] == [statement, RESCUE, PRUNE]


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        (f"\n{PRUNE}", 2, "has no name"),
        (f"-- schedule: @daily\n{PRUNE}", 2, "has no name"),
        (f"-- name: job\n-- shedule: @daily\n{PRUNE}", 1, "has no schedule"),
        (f"-- name: two words\n-- schedule: off\n{PRUNE}", 1, "one word"),
        (f"-- name: {'x' * 65}\n-- schedule: off\n{PRUNE}", 1, "one word"),
        (f"-- name: Reset\n-- schedule: off\n{PRUNE}", 1, "belongs to a built-in"),
        (f"{HEAD}{PRUNE};\n{HEAD}{PRUNE}", 4, "belongs to line 1"),
        (f"-- name: job\n-- schedule: 61 * * * *\n{PRUNE}", 2, "minute"),
        (f"-- name: job\n-- schedule:\n{PRUNE}", 2, "schedule is not valid"),
        (f"{HEAD}{CLEAN}", 1, "no statement follows"),
        (f"{HEAD}{PRUNE};\n-- -- name: old\n-- -- schedule: @daily\n{PRUNE};", 4, "name is commented out"),
        (f"{HEAD}{PRUNE};\nDELEET FROM log;", 4, "no SQL statement starts with DELEET"),
        (f"{HEAD}-- timeout: 1h\n-- timeout: 2h\n{PRUNE}", 4, "has this option already"),
        ("-- name: job\n-- schedule: 30 seconds\nSELECT 1", 2, "`@every 30s`"),
        pytest.param(HEAD + "SELECT 1;\n" * 1001, 1003, "at most 1000 statements", id="too many"),
        (f"{HEAD}{PRUNE}\n{PRUNE}", 4, "second statement"),
        (f"{HEAD}DELETE FROM log;\nWHERE age > 90;", 4, "semicolon"),
        (f"{HEAD}DELETE FROM log\n-- schedule: @hourly\nWHERE age > 90;", 5, "semicolon"),
        (f"{HEAD}UPDATE t SET a = 'x;\n{CLEAN.replace(' -- b', '')}", 3, "never closed"),
        (f"{HEAD}DELETE FROM t\n/* WHERE a = 1;\n", 4, "never closed"),
        (f"{HEAD}DELETE FROM t WHERE a) OR (b", 3, "never opened"),
        (f"{HEAD}DELETE FROM t\nWHERE (a", 4, "never closed"),
        (f"{HEAD}DELETE FROM t\nWHERE a = \u2018x\u2019", 4, "U+2018"),
        (f"{HEAD}DELETE FROM t\u200b", 3, "zero width space"),
        (f"{HEAD}DELETE FROM t WHERE a = 'caf".encode() + b"\xe9'", 3, "UTF-8"),
        (HEAD + r"DELETE FROM t WHERE url NOT LIKE 'https:\%'", 3, "crontab"),
        (HEAD + r"DELETE FROM t WHERE id \% 2 = 0", 3, "backslash"),
        (f'{HEAD}mysql crawl -psecret -e "{PRUNE}"', 3, "shell command"),
        (f'{HEAD}0 5 * * * /usr/bin/psql -c "{PRUNE}"', 3, "shell command"),
        (f"{HEAD}{PRUNE};\nBEGIN;\n{PRUNE};", 4, "left open"),
        (f"{HEAD}BEGIN;\nSAVEPOINT s;\n{PRUNE};\nROLLBACK TO s;", 3, "left open"),
        (f"{HEAD}{PRUNE};\nSELECT 1 \\G", 4, "command of the client"),
        *[
            (f"{HEAD}{PRUNE};\n{command}\n{PRUNE};", 4, "command of the client")
            for command in ("\\c crawl", ".backup copy.db", "DELIMITER //", "source tidy.sql")
        ],
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_problem_names_its_line_and_its_cause(read, family, text, line, says):
    with pytest.raises(SettingsError) as caught:
        read(text, family)
    problems = str(caught.value).splitlines()
    assert all(problem.startswith("RECRAWL_SQL_JOBS: ") for problem in problems)
    assert any(f"jobs.sql, line {line}: " in problem and says in problem for problem in problems), problems
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("DELETE FROM t WHERE a = 1\n--1\nAND b", "needs a space"),
        (f"SET autocommit = 0;\n{PRUNE};\nCOMMIT;\n{PRUNE}", "line 6: the transaction that starts here is left open"),
        (f"BEGIN\n{PRUNE};\nCOMMIT;", "line 3: this BEGIN has no END"),
        (f"CREATE EVENT e ON SCHEDULE EVERY 1 DAY DO BEGIN {PRUNE}; END", "Keep only what follows its DO"),
    ],
)
def test_what_only_mysql_would_misread(read, statement, says):
    with pytest.raises(SettingsError, match=says):
        read(HEAD + statement)


@pytest.mark.parametrize(
    "header",
    [
        f"{HEAD}-- timeout: 2h\n-- catch-up: on\n-- batches: off\n-- tables: a, crawl.B\n",
        f'-- Timeout: 2 hours\n--catch_up = yes\n{HEAD}\n-- batches : OFF  -- it is small\n-- tables: `a`,"b"\n',
    ],
)
def test_options_belong_to_the_name_beside_them(read, header):
    file = read(f"{CLEAN}{header}{PRUNE}")
    expected = Options(timeout=timedelta(hours=2), catch_up=True, batches=False, tables=("a", "b"))
    assert [script.options for script in file.scripts] == [Options(), Options(), expected] and not file.warnings


@pytest.mark.parametrize(
    ("family", "script", "sizes"),
    [
        ("postgresql", "SET a = 1; BEGIN; LOCK t; DELETE FROM t; END; DO $$ BEGIN a; b; END $$", [1, 4, 1]),
        ("mysql", "/*!40101 SET NAMES utf8 */; USE crawl; START TRANSACTION; DELETE FROM t; COMMIT", [1, 1, 3]),
        ("mysql", "SET autocommit = 0; LOCK TABLES t WRITE; DELETE FROM t; COMMIT; UNLOCK TABLES", [1, 1, 2, 1]),
        ("mysql", "BEGIN DELETE FROM t; START TRANSACTION; DELETE FROM u; COMMIT; END; SELECT 1", [1, 3, 1]),
        ("sqlite", "CREATE TEMP TRIGGER a AFTER DELETE ON t BEGIN SELECT CASE WHEN 1 THEN 2 END; END; VACUUM", [1, 1]),
        ("sqlite", "SAVEPOINT a; SAVEPOINT b; RELEASE b; RELEASE a; BEGIN IMMEDIATE; COMMIT", [4, 2]),
    ],
)
def test_statements_are_grouped_by_transaction(read, family, script, sizes):
    assert list(map(len, read(HEAD + script, family).scripts[0].blocks)) == sizes


def test_every_problem_is_reported_at_once(read):
    with pytest.raises(SettingsError, match=r"line 2: .*\n.*line 8: .*TRUNKATE"):
        read(CLEAN.replace("*/5", "x").replace(PRUNE, "TRUNKATE log"))


def test_a_file_over_1_mb_is_refused(read):
    with pytest.raises(SettingsError, match="larger than 1 MB"):
        read(CLEAN + "\n" * 1_000_000)


@pytest.mark.parametrize(
    ("text", "names", "says"),
    [
        (f"{HEAD}-- {PRUNE};\n\n{CLEAN}", ["rescue", "prune"], "line 1: this job's statement is commented out"),
        (f"{HEAD}-- timezone: Asia/Tokyo\n{PRUNE}", ["job"], "line 3: `timezone` is only a comment"),
        (f"{HEAD}DELETE FROM t WHERE day < '$(date -I)'", ["job"], "line 3: this string looks as if a shell"),
        (f"{HEAD}-- timeout: soon\n{PRUNE}", ["job"], "line 3: this is only a comment"),
        (f"{HEAD}-- tables: the ones that grow\n{PRUNE}", ["job"], "line 3: this is only a comment"),
        (
            f"{HEAD}{PRUNE};\n-- batches: off\n\n{CLEAN}",
            ["job", "rescue", "prune"],
            "line 4: this is only a comment here",
        ),
        ("-- nothing yet\n", [], "holds no job"),
    ],
)
def test_warnings(read, text, names, says):
    file = read(text)
    [warning] = file.warnings
    assert says in warning
    assert [script.name for script in file.scripts] == names


@pytest.mark.parametrize(
    ("family", "statement", "parts"),
    [
        ("sqlite", "delete from Log", (None, "Log", None, None, (), None)),
        (
            "mysql",
            "UPDATE `my db`.`a``b` q SET q.n = IF(a = 1, 2, 3), -- why\n `Set` = ':x%' WHERE u REGEXP 'a' OR b -- end",
            ("my db", "a`b", "q", "q.n = IF(a = 1, 2, 3), -- why\n `Set` = ':x%'", ("n", "Set"), "u REGEXP 'a' OR b"),
        ),
        (
            "postgresql",
            'UPDATE Crawl."Job" AS J SET (A, "B") = (1, 2), c[1] = ARRAY[1, 2], d.e = a IS DISTINCT FROM b '
            "WHERE host IN (SELECT host FROM Other.Dead WHERE x)",
            (
                "crawl",
                "Job",
                "j",
                '(A, "B") = (1, 2), c[1] = ARRAY[1, 2], d.e = a IS DISTINCT FROM b',
                ("a", "B", "c", "d"),
                "host IN (SELECT host FROM Other.Dead WHERE x)",
            ),
        ),
    ],
)
def test_the_parts_are_the_user_s_own_text(read, family, statement, parts):
    form = form_of(read(HEAD + statement, family).scripts[0], family)
    assert (form.schema, form.table, form.alias, form.assignments, form.assigned_columns, form.condition) == parts


@pytest.mark.parametrize(
    ("family", "condition"),
    [
        ("mysql", "at < DATE_SUB(NOW(), INTERVAL 30 MINUTE) AND NOT (a IN (1, 2))"),
        ("mysql", "at < UTC_TIMESTAMP() - INTERVAL (POW(2, tries)) HOUR AND mail = 'a@b'"),
        ("postgresql", "at < now() - interval '1 hour' * power(2, tries) AND meta @> '{}' AND meta ? 'k'"),
        ("postgresql", "at < (now() AT TIME ZONE 'utc')::timestamp(0) AND a = ANY('{1}')"),
        ("sqlite", "at < datetime('now', '-30 minutes') AND b < strftime('%s', 'now')"),
    ],
)
def test_everyday_conditions_are_batched(read, family, condition):
    form = form_of(read(f"{HEAD}DELETE FROM t WHERE {condition}", family).scripts[0], family)
    assert (form.condition, form.hazards) == (condition, ())


@pytest.mark.parametrize(
    ("family", "statement", "reason"),
    [
        ("mysql", "UPDATE t JOIN u ON t.a = u.a SET t.b = 1", "joins"),
        ("mysql", "UPDATE t, u SET t.b = 1", "joins"),
        ("mysql", "DELETE t FROM t JOIN u USING (a)", "joins"),
        ("postgresql", "UPDATE t SET a = 1 FROM u WHERE t.b = u.b", "joins"),
        ("postgresql", "DELETE FROM t USING u WHERE t.b = u.b", "joins"),
        ("postgresql", "WITH gone AS (DELETE FROM t RETURNING *) SELECT count(*) FROM gone", "WITH"),
        ("sqlite", "DELETE FROM t WHERE a IN (WITH b AS (SELECT 1) SELECT * FROM b)", "subquery"),
        ("mysql", "UPDATE t SET a = 1 WHERE b ORDER BY c", "ORDER BY"),
        ("mysql", "DELETE FROM t WHERE b LIMIT 5", "LIMIT"),
        ("mysql", "DELETE FROM t LIMIT 5", "LIMIT"),
        ("postgresql", "DELETE FROM t WHERE a IN (SELECT a FROM u LIMIT 5)", "subquery"),
        ("postgresql", "DELETE FROM t WHERE a IN (SELECT a FROM u FOR UPDATE)", "subquery"),
        ("postgresql", "DELETE FROM t WHERE b RETURNING a", "RETURNING"),
        ("postgresql", "UPDATE ONLY t SET a = 1", "ONLY"),
        ("postgresql", "DELETE FROM ONLY t", "ONLY"),
        ("mysql", "UPDATE IGNORE t SET a = 1", "IGNORE"),
        ("mysql", "UPDATE LOW_PRIORITY IGNORE t SET a = 1", "LOW_PRIORITY"),
        ("sqlite", "UPDATE OR REPLACE t SET a = 1", "OR REPLACE"),
        ("mysql", "DELETE FROM t PARTITION (p0) WHERE a", "partition"),
        ("mysql", "UPDATE t FORCE INDEX (i) SET a = 1", "index hint"),
        ("sqlite", "DELETE FROM t NOT INDEXED WHERE a", "index hint"),
        ("mysql", "UPDATE /*+ NO_MERGE() */ t SET a = 1", "hint"),
        ("sqlite", "DELETE FROM t WHERE a < (SELECT avg(a) FROM main.T)", "subquery"),
        ("postgresql", 'UPDATE t SET a = (SELECT max(a) FROM u, "t" x)', "subquery"),
        ("postgresql", "DELETE FROM t WHERE a IN (TABLE t)", "subquery"),
        ("sqlite", "DELETE FROM t WHERE a IN t", "subquery"),
        ("mysql", "UPDATE t SET a = (@n := @n + 1)", "variable"),
        ("mysql", "DELETE FROM t WHERE RAND() < 0.1", "RAND()"),
        ("mysql", "DELETE FROM t WHERE MATCH (a) AGAINST ('x')", "MATCH()"),
        ("postgresql", "UPDATE t SET a = nextval('s')", "nextval()"),
        ("postgresql", "DELETE FROM t WHERE mine.lower(a) = 'x'", "lower()"),
        ("postgresql", 'DELETE FROM t WHERE "Stale"(a)', "Stale"),
        ("mysql", "DELETE FROM t /*!50000 WHERE a = 1 */", "/*!"),
        ("mysql", "DELETE FROM t WHERE a /*M! AND b */ AND c", "/*!"),
        ("sqlite", "INSERT INTO t SELECT * FROM u", "an INSERT"),
        ("mysql", "INSERT INTO t VALUES (1) ON DUPLICATE KEY UPDATE a = 1", "an INSERT"),
        ("postgresql", "MERGE INTO t USING u ON t.a = u.a WHEN MATCHED THEN DELETE", "a MERGE"),
        ("postgresql", "DELETE FROM t WHERE CURRENT OF c", "understand"),
        ("sqlite", "DELETE FROM t WHERE", "understand"),
        pytest.param("sqlite", f"DELETE FROM t WHERE {'(' * 5000}a{')' * 5000}", "nested", id="deep"),
        pytest.param("mysql", f"DELETE FROM t WHERE {'DATE(ARRAY[' * 14}a{'])' * 14}", "nested", id="slow to parse"),
        pytest.param("sqlite", f"DELETE FROM t WHERE {'NOT ' * 5000}a", "understand", id="too deep to parse"),
    ],
)
def test_when_in_doubt_it_runs_whole(read, family, statement, reason):
    [script] = read(HEAD + statement, family).scripts
    form = form_of(script, family)
    assert reason in (form if isinstance(form, Unbatched) else form.hazards[0]).reason, form
    assert script.statements[0].text == statement


SCRAPS = [*"UPDATE DELETE FROM SET WHERE t a = 1 ( ) , . ; ' \" ` -- # /* */ /*! /*+ {# $$ \\ [ ] 0x 1e @ WITH".split()]  # noqa: SIM905


@settings(max_examples=300)
@given(
    st.sampled_from(["", "UPDATE t SET a = 1", "DELETE FROM t WHERE a"]),
    st.lists(st.sampled_from([*SCRAPS, "\n", "\n-- name: b\n"]), max_size=8),
    st.sampled_from(FAMILIES),
)
def test_any_text_is_read_or_refused_in_plain_words(read, opening, scraps, family):
    text = f"{HEAD}{opening} {' '.join(scraps)}"
    try:
        file = read(text, family)
    except SettingsError as error:
        assert ", line " in str(error)
    else:
        assert all(
            form_of(script, family) and each.text in text for script in file.scripts for each in script.statements
        )


def test_sqlglot_is_imported_only_when_a_file_is_read():
    code = "import sys, config.loading, jobs.catalog; sys.exit('sqlglot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("family", "text", "statements"),
    [
        ("sqlite", "CREATE TABLE event (begin INT, schedule INT); SELECT 1", 2),
        ("sqlite", "CREATE TRIGGER x AFTER UPDATE OF begin ON t BEGIN UPDATE t SET end = begin; END; SELECT 1", 2),
        ("mysql", "BEGIN UPDATE t SET end = 1; UPDATE t SET begin = CASE WHEN a THEN begin ELSE end END; END", 2),
    ],
)
def test_a_keyword_counts_only_in_its_place(read, family, text, statements):
    assert len(read(HEAD + text, family).scripts[0].statements) == statements


def test_mysqls_implicit_commits_are_known(read):
    [script] = read(
        f"{HEAD}BEGIN; DELETE FROM a; TRUNCATE b; ROLLBACK; SET autocommit=0; DELETE FROM c; ROLLBACK"
    ).scripts
    assert [each.text for each in script.statements if each.is_rolled_back] == ["DELETE FROM c"]


@pytest.mark.parametrize(
    ("family", "text", "words"),
    [
        ("mysql", "LOAD DATA LOCAL INFILE 'a' INTO TABLE t", "keep this job as a crontab line"),
        ("sqlite", "DELETE FROM t WHERE url REGEXP 'a'", "keep this job as a crontab line"),
        ("mysql", "-- transaction: on\nSELECT 1; SELECT 2", "only PostgreSQL"),
        ("postgresql", "-- transaction: on\nSELECT 1; VACUUM", "the VACUUM on line 4"),
    ],
)
def test_what_we_cannot_match_is_refused(read, family, text, words):
    with pytest.raises(SettingsError, match=words):
        read(HEAD + text, family)
