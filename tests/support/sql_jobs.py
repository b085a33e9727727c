"""A file of SQL jobs for a test's database, and a table for them to work on."""

from config.times import EPOCH
from tests.support.crawl import RARELY


def write_jobs(crawl, folder, schedule="off", **statements):
    """Each keyword names a job. The reset is turned off, so the database needs no URL table."""
    path = folder / "jobs.sql"
    path.write_text(
        "".join(f"-- name: {name}\n-- schedule: {schedule}\n{sql}\n;\n" for name, sql in statements.items())
    )
    crawl.settings |= {"sql_jobs": path, "reset_schedule": "off"}


def owe_one_run(crawl, folder, **statements):
    """As if a daemon had been installed long ago, and was down at each job's last scheduled time."""
    write_jobs(crawl, folder, RARELY, **{name: f"-- catch-up: on\n{sql}" for name, sql in statements.items()})
    with crawl.queue() as queue:
        queue.install_at(EPOCH, *statements)


def create_counters(crawl, rows, table="t"):
    """Ids count from 1, and every `n` is 0."""
    crawl.sql(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, n INT DEFAULT 0, note VARCHAR(40))")
    if rows:
        crawl.sql(f"INSERT INTO {table} (id) VALUES " + ",".join(f"({key})" for key in range(1, rows + 1)))


def counters(crawl, table="t"):
    """How many rows have each value of `n`."""
    return dict(crawl.sql(f"SELECT n, COUNT(*) FROM {table} GROUP BY n"))


def mode_of(queue, name="job"):
    """What `check` says about how the job runs."""
    return next(queue.job(name).findings(EPOCH)).message


def execute(crawl, *statements):
    """The text as it stands, with no meaning for `%` or `:name`."""
    with crawl.engine.begin() as conn:
        return [conn.exec_driver_sql(sql, execution_options={"no_parameters": True}).rowcount for sql in statements]


def trigger(crawl, name, when, body):
    """SQL for a row trigger. `when` reads `AFTER DELETE ON t`."""
    if crawl.kind == "postgres":
        function = f"CREATE FUNCTION {name}() RETURNS trigger AS $$ BEGIN {body}; RETURN NULL; END $$ LANGUAGE plpgsql"
        return [function, f"CREATE TRIGGER {name} {when} FOR EACH ROW EXECUTE FUNCTION {name}()"]
    return [f"CREATE TRIGGER {name} {when} FOR EACH ROW BEGIN {body}; END"]


def slow_query(crawl, seconds):
    """A query that takes about that long, and returns one row."""
    if crawl.kind == "sqlite":
        numbers = f"WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c WHERE x < {int(seconds * 5e6)})"
        return f"{numbers} SELECT COUNT(*) AS x FROM c"
    return f"SELECT 1 AS x FROM pg_sleep({seconds})" if crawl.kind == "postgres" else f"SELECT SLEEP({seconds}) AS x"
