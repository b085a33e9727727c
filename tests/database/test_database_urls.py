"""URL options and libpq's variables that choose a server, a database, a schema or TLS."""

import subprocess

import pytest

from config.database.url import DatabaseUrl
from config.loading import load
from tests.conftest import first_install, only, program, server_class, server_of
from tests.support.crawl import Crawl
from tests.support.servers import UNPRIVILEGED, free_port

pytestmark = first_install


@pytest.mark.parametrize(
    ("rest", "host", "port"),
    [
        ("u:p@a,b/crawl", "a,b", None),
        ("u:p@a:5432,[::1]:5433,c/crawl", "a,::1,c", "5432,5433,"),
        ("a:6432,b:6432/crawl", "a,b", 6432),
        ("/crawl?host=a,b&port=1,2", "a,b", "1,2"),
        ("u@/crawl?host=a:1&host=b:2", "a,b", "1,2"),
        (":5433/crawl?host=/run/postgresql", "/run/postgresql", 5433),
        ("/crawl?host=::1", "::1", None),
        ("a?dbname=crawl", "a", None),
    ],
)
def test_hosts_and_ports(rest, host, port):
    url = DatabaseUrl.parse(f"postgresql://{rest}")
    assert (url.host, url.port, url.database) == (host, port, "crawl")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgres://db/crawl?dbname=other", "two different databases"),
        ("mysql://db/crawl?database=other", "two different databases"),
        ("mysql://db/crawl?schema=other", "names a schema"),
        ("mysql://db/crawl?init_command=USE%20other", "`init_command`"),
        ("mysql://db/crawl?read_default_file=my.cnf", "`read_default_file`"),
        ("postgres://db/crawl?service=other", "`service`"),
        ('postgres://db/crawl?server_settings={"search_path":"a"}', "`server_settings`"),
        ("postgres://db/crawl?search_path=a&currentSchema=b", "twice"),
        ("postgres://db/crawl?host=a,b,c&port=1,2", "numbers of hosts"),
        ("mysql://a,b/crawl", "several hosts"),
    ],
)
def test_a_choice_that_cannot_be_obeyed_is_refused(url, cause):
    with pytest.raises(ValueError, match=cause):
        DatabaseUrl.parse(url)


@pytest.mark.parametrize("query", ["schema=public", "schema=crawl", "database=crawl"])
def test_an_option_that_chooses_nothing_else_is_fine(query):
    assert DatabaseUrl.parse(f"mysql://db/crawl?{query}") == DatabaseUrl.parse("mysql://db/crawl")


def two_schemas(crawl):
    crawl.create([-1]).sql("CREATE SCHEMA crawl", "CREATE TABLE crawl.urls (LIKE urls INCLUDING ALL)")
    crawl.sql("INSERT INTO crawl.urls SELECT * FROM urls")
    return crawl


@only("postgres")
@pytest.mark.parametrize(
    "query", ["search_path=crawl,%20public", "currentSchema=crawl", "options=-csearch_path%3Dcrawl"]
)
def test_the_search_path_chooses_the_table(crawl, query):
    two_schemas(crawl).cli("run", "reset", database_url=f"{crawl.url}?{query}")
    assert (crawl.statuses("crawl.urls"), crawl.statuses("public.urls")) == ([0], [-1])


def test_sql_jobs_get_the_schema_on_their_search_path(tmp_path):
    (tmp_path / "jobs.sql").write_text("-- name: a\n-- schedule: @daily\nDELETE FROM t;")
    environ = {"RECRAWL_DATABASE_URL": "postgres://db/crawl?schema=My%20Crawl"}
    assert load(environ).settings.connection().libpq_options == ()  # PgBouncer would refuse it
    url = load(environ | {"RECRAWL_SQL_JOBS": str(tmp_path / "jobs.sql")}).settings.connection()
    assert url.libpq_options == (("options", r'-csearch_path="My\ Crawl"'),)


@only("postgres")
def test_a_dead_first_host_is_passed_over(crawl):
    url = crawl.create([-1]).url.replace("@", f"@127.0.0.1:{free_port()},")
    crawl.cli("run", "reset", database_url=url)
    assert crawl.statuses() == [0]


@only("postgres")
def test_tls_is_required_by_the_url_or_else_by_libpqs_variable(crawl):
    asyncpg = crawl.create([-1]).url.replace("://", "+asyncpg://")
    assert "SSL" in crawl.cli("run", "reset", code=2, database_url=f"{asyncpg}?ssl=require").err
    assert "SSL" in crawl.cli("run", "reset", code=2, PGSSLMODE="verify-full").err
    assert crawl.statuses() == [-1]
    crawl.cli("run", "reset", database_url=f"{asyncpg}?ssl=disable", PGSSLMODE="verify-full")
    assert crawl.statuses() == [0]


def test_libpqs_variables_name_the_ca_and_a_standby_is_passed_over(tmp_path):
    server = server_class("postgres")()
    for name in ("right", "wrong"):
        subject = ["-subj", "/CN=127.0.0.1", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
        subprocess.run(request, cwd=server.folder, check=True, capture_output=True, **UNPRIVILEGED)
    right, wrong, key = (server.folder / name for name in ("right.pem", "wrong.pem", "right.key"))
    server.options = ["-l", f"--ssl_cert_file={right}", f"--ssl_key_file={key}"]
    with server, Crawl(server, tmp_path) as crawl:
        crawl.create([-1])
        assert "certificate" in crawl.cli("run", "reset", code=2, PGSSLMODE="verify-full", PGSSLROOTCERT=wrong).err

        read_only = server_of("postgres")
        read_only.sql(
            f"CREATE DATABASE {crawl.name}", f"ALTER DATABASE {crawl.name} SET default_transaction_read_only = on"
        )
        crawl.cli("run", "reset", database_url=crawl.url.replace("@", f"@127.0.0.1:{read_only.port},"))
        assert crawl.statuses() == [0]

        crawl.sql("UPDATE urls SET visited = -1")
        assert crawl.report("run", "reset", PGSSLMODE="verify-full", PGSSLROOTCERT=right)["rows_affected"] == 1


@pytest.mark.parametrize(
    ("url", "variables", "mode"),
    [
        ("postgres://db/crawl", {"PGSSLMODE": "disable", "PGSSLROOTCERT": "/no/such.pem"}, "disable"),
        ("postgres://db/crawl", {"PGSSLROOTCERT": "system"}, "verify-full"),
        ("postgres://db/crawl", {"PGREQUIRESSL": "1"}, "require"),
        ("postgres://db/crawl?sslmode=prefer", {"PGSSLMODE": "require"}, "prefer"),
        ("mysql://db/crawl", {"PGSSLMODE": "require"}, "prefer"),
    ],
)
def test_libpqs_variables_apply_only_where_the_url_is_silent(monkeypatch, url, variables, mode):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert DatabaseUrl.parse(url).tls.mode == mode
