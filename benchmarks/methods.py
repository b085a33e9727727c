"""The ways to reset that are compared. Each returns its seconds, its rows, and its peak memory in MB."""

import re
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from tests.support import released
from tests.support.processes import EXECUTABLE

CRON_LINE = "UPDATE urls SET visited = 0 WHERE visited = -1"


def peak_megabytes(process):
    """Wait for a process to end, and give the most memory that it had."""
    peak = 0
    while process.code is None:
        with suppress(OSError, TypeError):  # it has just exited
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
        time.sleep(0.05)
    return peak


def recrawl(crawl, job="reset", launcher=(EXECUTABLE,), **variables):
    run = crawl.start("run", job, "--json", launcher=launcher, **variables)
    peak = peak_megabytes(run)
    assert run.code == 0, run.err
    return run.json["duration_seconds"], run.json["rows_affected"], peak


def sql_job(crawl):
    """The cron line's statement, pasted into a file of SQL jobs."""
    with tempfile.NamedTemporaryFile("w", suffix=".sql") as file:
        file.write(f"-- name: pasted\n-- schedule: @daily\n{CRON_LINE};\n")
        file.flush()
        return recrawl(crawl, "pasted", sql_jobs=file.name)


def last_release(crawl):
    """It refuses newer tables of ours, so it gets a schema of its own for them."""
    return recrawl(crawl, launcher=released.LATEST.command(), state_schema=f"{crawl.name}_released")


def single_update(crawl, isolation=None):
    with crawl.engine.connect() as conn:
        if isolation:
            conn.execution_options(isolation_level=isolation)
        began = time.monotonic()
        rows = conn.exec_driver_sql(CRON_LINE).rowcount
        conn.commit()
        return time.monotonic() - began, rows, None


def django_mysql(crawl):
    """`iter_smart_chunks` with its defaults."""
    model = _django_model()
    from django.db import connection

    connection.close()
    connection.settings_dict.update(NAME=crawl.name, PORT=crawl.server.port)
    connection.ensure_connection()
    began = time.monotonic()
    rows = sum(chunk.update(visited=0) for chunk in model.objects.filter(visited=-1).iter_smart_chunks())
    seconds = time.monotonic() - began
    connection.close()
    return seconds, rows, None


@cache
def _django_model():
    import django
    import pymysql
    from django.conf import settings

    pymysql.install_as_MySQLdb()
    database = {
        "ENGINE": "django.db.backends.mysql",
        "HOST": "127.0.0.1",
        "USER": "root",
        "OPTIONS": {"ssl_disabled": True},
    }
    settings.configure(DATABASES={"default": database})
    django.setup()
    from django.db import models
    from django_mysql.models import Model

    class Url(Model):
        id = models.BigAutoField(primary_key=True)
        visited = models.SmallIntegerField()

        class Meta:
            app_label, db_table = "bench", "urls"

    return Url
