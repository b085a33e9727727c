"""Replicas of the daemon on a Galera cluster, and behind PgBouncer. Run by `make test-cluster`."""

import glob
import re
import subprocess
from contextlib import ExitStack, suppress

import pytest
import sqlalchemy as sa

from tests.conftest import first_install, missing, only, program, server_class
from tests.support.crawl import Crawl, fail_again
from tests.support.proxy import Proxy
from tests.support.servers import UNPRIVILEGED, free_port, wait_for

pytestmark = [pytest.mark.cluster, first_install]
ROWS = 6000


@pytest.fixture
def galera():
    provider = glob.glob("/usr/lib/galera/libgalera_smm.so") or missing("Galera", "apt-get install galera-4 rsync")
    ports = [free_port() for _ in range(3)]
    with ExitStack() as stack:
        nodes = []
        for port in ports:
            peers = ",".join(f"127.0.0.1:{peer}" for peer in ports[: len(nodes)])
            addresses = f"gmcast.listen_addr=tcp://127.0.0.1:{port};ist.recv_addr=127.0.0.1:{free_port()}"
            node = server_class("mariadb")(
                "--wsrep-on=ON",
                "--binlog-format=ROW",
                "--innodb-autoinc-lock-mode=2",
                f"--wsrep-provider={provider[0]}",
                f"--wsrep-cluster-address=gcomm://{peers}",
                f"--wsrep-node-address=127.0.0.1:{port}",
                f"--wsrep-provider-options={addresses};gcache.size=64M",
                f"--wsrep-sst-receive-address=127.0.0.1:{free_port()}",
                run_as=UNPRIVILEGED,  # rsync's daemon would drop root, and then could not write
            )
            nodes.append(stack.enter_context(node))
            wait_for(lambda: nodes[-1].sql("SHOW STATUS LIKE 'wsrep_local_state_comment'")[0][1] == "Synced")
        yield nodes


def assert_one_run_per_time(crawl, daemons):
    wait_for(lambda: sum(daemon.runs() for daemon in daemons) >= 5, 60)
    assert [daemon.stop() for daemon in daemons] == [0] * len(daemons)
    runs = wait_for(lambda: (runs := crawl.history())[0]["status"] != "running" and runs)
    assert len({run["scheduled_at"] for run in runs}) == len(runs) == sum(d.err.count("run finished") for d in daemons)
    assert sum(run["rows_affected"] for run in runs) == crawl.value("SELECT SUM(releases) FROM urls") > 500


def test_replicas_on_three_nodes_start_at_once_and_give_one_run_per_time(galera):
    with Crawl(galera[0], None) as crawl:
        assert "Galera" in crawl.create([-1] * 500, audited=True).cli("check").out
        with crawl.writing(fail_again, pause=0.05, through_faults=True):
            daemons = [crawl.start("serve", database_url=n.url(crawl.name), reset_schedule="@every 2s") for n in galera]
            assert_one_run_per_time(crawl, daemons)


def test_a_node_is_lost_in_mid_run(galera):
    with Crawl(galera[0], None) as crawl, Proxy(galera[2].port) as proxy:
        crawl.create([-1] * ROWS, audited=True).owe_one_run()
        crawl.settings |= {"lease_duration": "3s", "retry_max_attempts": 9}
        proxy.trap(galera[2].crash, skip=3)
        with crawl.writing(fail_again, pause=0.05, through_faults=True):
            doomed = crawl.start("serve", database_url=proxy.route(crawl.url))
            assert proxy.sprung.wait(40), doomed.err
            others = [crawl.start("serve", database_url=node.url(crawl.name)) for node in galera[:2]]
            wait_for(lambda: sum(daemon.runs() for daemon in others), 90)
        assert doomed.runs("failure") and doomed.get("/readyz")[0] == 503
        assert [(run["status"], run["rows_affected"]) for run in crawl.history()] == [("success", ROWS)]
        assert crawl.sql("SELECT releases, COUNT(*) FROM urls GROUP BY releases") == [(1, ROWS)]


@only("postgres")
def test_replicas_behind_pgbouncer_in_transaction_mode(crawl):
    port, folder = free_port(), crawl.server.folder
    (folder / "users").write_text('"postgres" ""\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={crawl.server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = {folder}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    crawl.settings["database_url"] = url = re.sub(r":\d+/", f":{port}/", crawl.url)
    pooled = sa.create_engine(url.replace("://", "+psycopg://"), poolclass=sa.NullPool)

    def answers():
        with suppress(sa.exc.DBAPIError), pooled.connect():
            return True

    with (
        subprocess.Popen([program("pgbouncer"), folder / "pgbouncer.ini"], **UNPRIVILEGED) as bouncer,
        ExitStack() as stack,
    ):
        stack.callback(bouncer.kill)
        wait_for(answers)
        with crawl.create([-1] * 2000, audited=True).writing(fail_again, pause=0.02):
            daemons = [crawl.start("serve", reset_schedule="@every 2s", retry_max_attempts=99) for _ in range(3)]
            assert_one_run_per_time(crawl, daemons)
        left_behind = "SELECT current_setting('lock_timeout'), (SELECT COUNT(*) FROM pg_prepared_statements)"
        every_server_connection = [stack.enter_context(pooled.connect()) for _ in range(3)]
        assert [conn.exec_driver_sql(left_behind).one() for conn in every_server_connection] == [("0", 0)] * 3
