"""recrawl leaves a database as it found it."""

from contextlib import closing

import pytest

from jobs.state.schema import TABLES, UNUSED_TABLES
from tests.conftest import every_database, first_install, on_servers, only
from tests.project.test_compatibility import launcher_of
from tests.support import released
from tests.support.crawl import RARELY
from tests.support.screen import Screen

pytestmark = first_install

OBJECTS = {
    "mysql": "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()",
    "postgres": "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace UNION ALL "
    "SELECT typname FROM pg_type WHERE typnamespace = 'public'::regnamespace",
    "sqlite": "SELECT name FROM sqlite_master WHERE name <> 'sqlite_sequence'",
}


def objects(crawl):
    return sorted(crawl.sql(OBJECTS[crawl.family]))


@every_database
@pytest.mark.parametrize("release", [None, *released.RELEASES], ids=lambda each: each.version if each else "new")
@pytest.mark.slow
def test_the_database_is_as_it_was_before(crawl, release):
    before = objects(crawl.create([-1, -1]))
    crawl.cli("run", "reset", launcher=release and launcher_of(release), retry_max_attempts=3)
    crawl.cli("migrate")
    assert set(crawl.tables()) == {*TABLES.tables, "recrawl_schema_version", "urls"}
    assert crawl.report("uninstall", "--yes")["dropped"]
    assert objects(crawl) == before and not crawl.report("uninstall")["dropped"]


@every_database
@pytest.mark.slow
def test_the_statements_for_a_dba_drop_the_tables_of_a_release_that_was_never_upgraded(crawl):
    before = objects(crawl.create([-1]))
    crawl.cli("run", "reset", launcher=launcher_of(released.FIRST))
    crawl.sql(*crawl.cli("uninstall", "--sql").out.split(";\n")[:-1])
    assert objects(crawl) == before


@only("sqlite")
def test_it_says_what_is_lost_and_waits_for_the_daemon_and_for_a_yes(crawl):
    crawl.create([-1, -1]).create([-1], table="others").settings["retry_max_attempts"] = 1
    crawl.run(urls_table="others")
    for _ in range(2):
        crawl.run()
        crawl.sql("UPDATE urls SET visited = -1")
    crawl.cli("pause", "--host", "shop.example")
    daemon = crawl.start("serve", urls_table="others", reset_schedule=RARELY)
    daemon.wait_log("database ready")
    assert "Stop it" in crawl.cli("uninstall", "--yes", code=75).err
    daemon.stop()

    said = crawl.cli("uninstall", code=2).err
    assert all(each in said for each in ("2 queues", "others", "shop.example", "2 parked URLs", "--yes"))
    with closing(Screen("uninstall", **crawl.settings)) as screen:
        assert screen.read_until("16 tables?").type("y\n").read_until().process.returncode == 0
    assert crawl.tables() == ["others", "urls"]


@on_servers
def test_migrate_leaves_an_unused_table_that_has_rows_or_that_it_may_not_drop(crawl):
    crawl.create([]).cli("migrate")
    full, empty = UNUSED_TABLES[:2]
    crawl.sql(f"CREATE TABLE {full} (n INT)", f"INSERT INTO {full} VALUES (1)", f"CREATE TABLE {empty} (n INT)")
    everything = "ALL TABLES IN SCHEMA public" if crawl.kind == "postgres" else "*"
    modest = crawl.account(f"SELECT, INSERT, UPDATE, DELETE ON {everything}")
    assert f"{empty};" in crawl.cli("migrate", database_url=modest).out
    assert "uninstall --sql" in crawl.cli("uninstall", "--yes", database_url=modest, code=2).err
    done = crawl.report("migrate")
    assert done["dropped"] == [empty] and full in done["left_to_drop"] and full in crawl.tables()
