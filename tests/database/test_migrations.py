"""Our own tables: who may create them, where, and at which version."""

import re
from contextlib import closing

import pytest
import sqlalchemy as sa

from jobs.state import migrate
from jobs.state.schema import TABLES, UNUSED_TABLES
from tests.conftest import every_database, first_install, on_servers
from tests.support.servers import wait_for

pytestmark = [every_database, first_install]


def test_many_processes_migrate_at_once_beside_the_crawlers_own_alembic(crawl):
    crawl.create([-1]).sql(
        "CREATE TABLE alembic_version (version_num VARCHAR(32))", "INSERT INTO alembic_version VALUES ('a1')"
    )
    processes = [crawl.start("migrate") for _ in range(6)]
    assert [process.wait().code for process in processes] == [0] * 6, [process.err for process in processes]
    assert crawl.sql("SELECT * FROM alembic_version") == [("a1",)]
    assert crawl.sql("SELECT * FROM recrawl_schema_version") == [(migrate.REVISIONS[-1],)]
    assert [name for name in crawl.tables() if not name.startswith("recrawl_")] == ["alembic_version", "urls"]


def described(crawl):
    """Each of our tables as the server has it."""
    inspector, tables = sa.inspect(crawl.engine), {}
    for name in (name for name in crawl.tables() if name.startswith("recrawl_") and name not in UNUSED_TABLES):
        columns = [column | {"type": repr(column["type"])} for column in inspector.get_columns(name)]
        keys = inspector.get_pk_constraint(name), inspector.get_unique_constraints(name), inspector.get_indexes(name)
        tables[name] = columns, keys, inspector.get_table_options(name) if crawl.family == "mysql" else None
    return tables


def test_a_first_install_has_16_tables_that_equal_the_migrated_ones(crawl):
    crawl.create([]).cli("migrate")
    installed = described(crawl)
    assert len(installed) == len(crawl.tables()) - 1 == 16
    crawl.sql(*(f"DROP TABLE {name}" for name in installed))
    with crawl.engine.begin() as conn:
        migrate._upgrade(None, "head", connection=conn)
    assert described(crawl) == installed
    assert set(crawl.tables()) == {"urls", *installed, *UNUSED_TABLES}


def test_a_migration_that_was_cut_short_is_finished(crawl):
    crawl.create([-1]).cli("migrate")
    crawl.sql("DROP TABLE recrawl_failed_urls", "DELETE FROM recrawl_schema_version")
    assert crawl.report("run", "reset", retry_backoff="1d")["rows_affected"] == 1


def test_state_from_a_later_release_is_refused(crawl):
    crawl.create([-1]).cli("migrate")
    crawl.sql("UPDATE recrawl_schema_version SET version_num = '9999'")
    for command in (["serve"], ["run", "reset"], ["history"], ["migrate"]):
        assert "Upgrade recrawl" in crawl.cli(*command, code=2).err
    assert crawl.statuses() == [-1]


@on_servers
def test_an_account_with_only_select_and_update_gets_two_remedies_that_work(crawl):
    crawl.settings["database_url"] = crawl.create([-1]).account("SELECT, UPDATE ON urls")

    def assert_remedies():
        for command in (["serve"], ["run", "reset"], ["check"]):
            done = crawl.cli(*command, code=2)
            assert "migrate --sql" in done.out + done.err and "RECRAWL_STATE_ENABLED=false" in done.out + done.err

    assert_remedies()
    daemon = crawl.start("serve", state_enabled="false", reset_schedule="@every 1s")
    wait_for(lambda: daemon.metric("recrawl_job_last_success_timestamp_seconds"))
    assert (daemon.stop(), crawl.statuses(), crawl.tables()) == (0, [0], ["urls"])

    script = crawl.cli("migrate", "--sql").out
    with closing(crawl.engine.raw_connection()) as dba:
        for statement in filter(str.strip, re.sub(r"(?m)^--.*", "", script).split(";")):
            dba.cursor().execute(statement)
        dba.commit()
    assert_remedies()
    crawl.grant(*re.findall(r"-- GRANT (.*) TO <account>;", script))
    crawl.sql("UPDATE urls SET visited = -1")
    assert crawl.report("check")["ok"] and crawl.report("run", "reset", retry_max_per_host=5)["rows_affected"] == 1
    assert len(crawl.history()) == 1 and "CREATE TABLE" not in crawl.cli("migrate", "--sql").out


@on_servers
def test_the_state_can_live_in_another_schema(crawl):
    crawl.settings["state_schema"] = schema = f"{crawl.name}_state"
    assert crawl.create([-1]).report("check")["ok"] and crawl.history() == []
    assert crawl.report("run", "reset", retry_backoff="1d")["rows_affected"] == 1
    assert crawl.tables() == ["urls"] and len(crawl.history()) == 1
    assert crawl.value(f"SELECT queue FROM {schema}.recrawl_releases").endswith(".urls")


@every_database
def test_a_second_version_row_from_a_lost_race_does_no_harm(crawl):
    crawl.create([-1]).cli("migrate")
    crawl.sql("INSERT INTO recrawl_schema_version VALUES ('0003')")
    assert crawl.history() == []
    crawl.sql(f"UPDATE recrawl_schema_version SET version_num = '0006' WHERE version_num = '{migrate.REVISIONS[-1]}'")
    assert crawl.report("run", "reset")["rows_affected"] == 1
    assert crawl.sql("SELECT * FROM recrawl_schema_version") == [(migrate.REVISIONS[-1],)]


@pytest.mark.parametrize("table", [*TABLES.tables, "recrawl_schema_version"])
def test_migrate_repairs_any_one_of_our_tables(crawl, table):
    crawl.create([(f"https://a.example/{n}", -1) for n in range(2)]).settings["retry_max_per_host"] = 1
    crawl.run()
    crawl.sql(f"DROP TABLE {table}")
    assert crawl.report("migrate")["changed"]
    assert crawl.report("run", "reset")["rows_affected"] == 1


@on_servers
def test_a_migration_has_the_time_limit_of_other_long_statements(crawl):
    limit = {"postgres": "SHOW statement_timeout", "mysql": "SELECT @@max_execution_time"}
    with crawl.create([]).queue() as queue, queue.database.migrating() as conn:
        found = conn.exec_driver_sql(limit.get(crawl.kind, "SELECT @@max_statement_time")).scalar()
    assert found in ("6h", 6 * 3600 * 1000, 6 * 3600)
