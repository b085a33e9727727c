"""Logins, TLS and sockets against real servers."""

import subprocess

import pytest

from tests.conftest import every_database, first_install, on_servers, only, program, server_class
from tests.support.crawl import Crawl
from tests.support.servers import UNPRIVILEGED, free_port, wait_for

pytestmark = first_install

EVERYTHING = {"mysql": "ALL ON *", "postgres": "postgres"}


@on_servers
@pytest.mark.parametrize("password", ["p@ss/w#rd?", "pä€ ss"])
@every_database
def test_any_password_logs_in_and_shows_nowhere(crawl, password):
    url = crawl.create([-1]).account(EVERYTHING[crawl.family], password=password)
    bare = url.replace(f":{password}@", "@")
    ways = [{"database_url": url + "?sslmode=disable"}, {"database_url": bare, "database_password": password}]
    for way in ways:
        for command in (["run", "reset"], ["check", "--json"], ["status"]):
            done = crawl.cli(*command, log_level="debug", **way)
            assert password not in done.out + done.err
    denied = crawl.cli(
        "run", "reset", "--json", code=2, database_url=url.replace(password, "wr@ng-pw"), log_level="debug"
    )
    assert denied.json["error"]["code"] == "database_login" and "ng-pw" not in denied.out + denied.err
    assert crawl.statuses() == [0]


@on_servers
def test_a_password_file_is_read_again_at_each_connect(crawl, tmp_path):
    url = crawl.create([-1]).account(EVERYTHING[crawl.family], password="first")
    (tmp_path / "url").write_text(url.replace(":first", "") + "\n")
    (tmp_path / "password").write_text("first\n")
    files = {"database_url_file": tmp_path / "url", "database_password_file": tmp_path / "password"}
    daemon = crawl.start("serve", database_url=None, reset_schedule="@every 1s", **files)
    wait_for(daemon.runs)
    user = f"u{crawl.name}"
    crawl.sql(
        f"ALTER USER {user} "
        + ("PASSWORD 'second'" if crawl.kind == "postgres" else "@'127.0.0.1' IDENTIFIED BY 'second'")
    )
    (tmp_path / "password").write_text("second\n")
    crawl.server.kill_connections(crawl.name)
    crawl.sql("UPDATE urls SET visited = -1")
    wait_for(lambda: crawl.statuses() == [0])


@on_servers
def test_a_unix_socket(crawl):
    folder = crawl.server.folder
    query = f"host={folder}" if crawl.kind == "postgres" else f"socket={folder}/socket"
    assert (
        crawl.create([-1]).report("run", "reset", database_url=f"{crawl.url}?{query}".replace("127.0.0.1", ""))[
            "rows_affected"
        ]
        == 1
    )


@on_servers
def test_a_wrong_database_exits_2_and_a_dead_port_1(crawl):
    assert "RECRAWL_DATABASE_URL" in crawl.cli("serve", code=2, database_url=crawl.url + "x").err
    down = crawl.report("run", "reset", code=1, database_url=crawl.server.url(crawl.name, free_port()))
    assert (down["status"], down["error"]["code"]) == ("failure", "database_unreachable")


@only("sqlite")
def test_a_missing_sqlite_file_is_not_created(crawl, tmp_path):
    assert "four slashes" in crawl.cli("run", "reset", code=2).err
    assert not list(tmp_path.iterdir())


@only("mariadb", "postgres")
def test_required_tls_is_refused_by_a_server_without_it(crawl):
    failed = crawl.create([-1]).start("run", "reset", database_url=crawl.url + "?sslmode=require").wait()
    assert failed.code == 2 and "SSL" in failed.err and crawl.statuses() == [-1]


@pytest.mark.parametrize("kind", ["mysql", "postgres"])
@pytest.mark.slow
def test_a_named_ca_is_verified(kind, tmp_path):
    server = server_class(kind)()
    for name in ("right", "wrong"):
        subject = ["-subj", "/CN=db.example", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
        subprocess.run(
            request, cwd=server.folder, check=True, capture_output=True, **UNPRIVILEGED if server.run_as else {}
        )
    right, wrong, key = (server.folder / name for name in ("right.pem", "wrong.pem", "right.key"))
    postgres = ["-l", f"--ssl_cert_file={right}", f"--ssl_key_file={key}"]
    server.options = postgres if kind == "postgres" else [f"--ssl-cert={right}", f"--ssl-key={key}"]
    with server, Crawl(server, tmp_path) as crawl:
        crawl.create([-1])
        for query in (f"ssl_ca={wrong}", f"sslcert={wrong}", f"ssl-ca={right}&ssl-mode=VERIFY_IDENTITY", "ssl=true"):
            assert "certificate" in crawl.cli("run", "reset", code=2, database_url=f"{crawl.url}?{query}").err.lower()
        assert crawl.report("run", "reset", database_url=f"{crawl.url}?ssl_ca={right}")["rows_affected"] == 1
