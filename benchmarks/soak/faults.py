"""The faults. Each strikes a `Site`, and undoes what an operator would undo. Any may raise `Failed`."""

import signal
import time

import sqlalchemy as sa

from benchmarks.soak.audit import TABLE_OF
from benchmarks.soak.site import CONNECTIONS, LEASE, TIMEOUT, Failed

SLOW_LINK = 0.2  # seconds added to each request


def kill(site):
    site.replace(*site.in_mid_run(lambda replica: replica.daemon.signal(signal.SIGKILL)))


def kill_at_random(site):
    """Several times, wherever the replica happens to be. That is often inside a command, or just before one."""
    site.end_calm()
    for _ in range(4):
        time.sleep(site.chance.uniform(0.5, 3))
        site.replace(site.chance.choice(site.replicas))


def terminate(site):
    stopped = site.in_mid_run(lambda replica: replica.daemon.signal(signal.SIGTERM))
    _await_clean_exit(site, stopped)
    site.replace(*stopped)


def freeze(site):
    frozen = site.in_mid_run(lambda replica: replica.daemon.signal(signal.SIGSTOP))
    time.sleep(LEASE + 1 + site.chance.random())
    for replica in frozen:
        replica.daemon.signal(signal.SIGCONT)


def kill_connections(site):
    site.in_mid_run(lambda _: site.server.kill_connections(site.crawl.name))


def restart_server(site):
    site.in_mid_run(lambda _: site.server.crash())
    site.server.start()


def lose_commit_reply(site):
    site.in_mid_run("lose commit reply")


def read_only_spell(site):
    site.in_mid_run()
    site.server.set_read_only(True)
    time.sleep(1 + site.chance.random())
    site.server.set_read_only(False)


def silence_a_batch(site):
    try:
        site.in_mid_run("go silent")
        site.await_recovery()
    finally:
        _drop_silent_connections(site)


def silence_idle_connections(site):
    """Between two runs, a firewall forgets every open connection of every replica."""
    site.end_calm()
    for replica in site.replicas:
        replica.proxy.silence_open_connections()
    try:
        site.await_new_runs()
    finally:
        _drop_silent_connections(site)


def fail_over(site):
    """The server turns read-only and keeps its connections. New ones reach a writable copy of it."""
    site.in_mid_run()
    old = site.server
    old.set_read_only(True)
    site.crawler.stop()  # its account may write to a read-only MySQL
    site.move_to(old.writable_copy())
    site.crawler.start()
    try:
        site.await_recovery()
        site.await_new_runs()
    finally:
        old.__exit__()


def lock_table(site):
    """In mid-run or between runs. The lock outlasts the time-out, and stays until a daemon complains."""
    table = site.chance.choice(list(TABLE_OF.values()))
    if site.chance.random() < 0.5:
        site.in_mid_run()
    site.end_calm()
    complaints = site.complaints()
    with site.crawl.engine.connect() as conn:
        conn.exec_driver_sql(f"LOCK TABLE {table}" + (" WRITE" if site.crawl.family == "mysql" else ""))
        time.sleep(TIMEOUT + LEASE)
        site.await_complaint(complaints)


def slow_link(site):
    """Each replica's requests are so slow that a run outlasts many leases. The run has to end all the same."""
    site.in_mid_run(lambda _: _set_delay(site, SLOW_LINK))
    site.longest_recovery *= 2  # Under retry rules, the two jobs send about 300 requests.
    try:
        site.await_recovery()
    finally:
        site.longest_recovery //= 2
        _set_delay(site, 0)


def block_logs(site):
    """No log is read any more. Two daemons have to obey SIGTERM like that, and the third to go on alone."""
    site.end_calm()
    closed, *unread = site.chance.sample(site.replicas, len(site.replicas))
    closed.daemon.log_pipe.close()
    for replica in unread:
        replica.daemon.log_pipe.stop_reading()
    survivor, *stopped = site.chance.sample(site.replicas, len(site.replicas))
    for replica in stopped:
        replica.daemon.signal(signal.SIGTERM)
    try:
        site.replicas = [survivor]
        _await_clean_exit(site, stopped)
        site.await_new_runs(2)  # a run is stored before it is logged, so the first proves nothing
    finally:
        site.replicas = [survivor, *stopped]
    site.replace(*site.replicas)


def use_up_connections(site):
    """The daemons lose their connections while another program holds the last one that their account may have."""
    other_database = "postgres" if site.crawl.kind == "postgres" else "information_schema"
    account = sa.make_url(site.url)
    url = site.server.engine(other_database).url.set(username=account.username, password=account.password)

    def strike(_):
        site.limit_connections(1)
        site.server.kill_connections(site.crawl.name)

    with sa.create_engine(url, poolclass=sa.NullPool).connect():
        complaints = site.complaints()
        try:
            site.in_mid_run(strike)
            time.sleep(LEASE)
            site.await_complaint(complaints)
        finally:
            site.limit_connections(CONNECTIONS)


def _await_clean_exit(site, replicas):
    site.watch(lambda: all(replica.daemon.code is not None for replica in replicas), "an exit on SIGTERM", every=0.05)
    if any(codes := [replica.daemon.code for replica in replicas]):
        raise Failed(f"After SIGTERM, the exit statuses were {codes}.")


def _set_delay(site, seconds):
    for replica in site.replicas:
        replica.proxy.delay = seconds


def _drop_silent_connections(site):
    for replica in site.replicas:
        replica.proxy.drop_silent_connections()


FAULTS = {
    "kill -9": kill,
    "SIGTERM": terminate,
    "SIGSTOP": freeze,
    "kill -9 at random": kill_at_random,
    "killed connection": kill_connections,
    "restart": restart_server,
    "lost commit reply": lose_commit_reply,
    "read-only": read_only_spell,
    "silent batch": silence_a_batch,
    "silent idle connections": silence_idle_connections,
    "failover": fail_over,
    "table lock": lock_table,
    "slow link": slow_link,
    "blocked log": block_logs,
    "connection limit": use_up_connections,
}
