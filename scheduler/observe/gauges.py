"""The Prometheus gauges, and the counters that our tables keep. They are worked out at each scrape, from memory."""

import platform
from collections.abc import Callable, Iterator
from datetime import datetime
from importlib.metadata import version
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from config.times import utc_now
from jobs.queue.policy.rules import by_reason
from jobs.result import ENDINGS, Throttled
from jobs.run.health import JobHealth, health_of_jobs
from jobs.run.job import Job
from jobs.state.snapshot import Snapshot
from scheduler.observe import logs
from scheduler.observe.view import DaemonView, DatabaseView

_JOB = ("job_name",)
_METRICS = {
    "history_runs_total": ("Tries at a run, as our tables count them.", (*_JOB, "status")),
    "history_rows_affected_total": ("Rows that runs have changed, as our tables count them.", _JOB),
    "log_lines_dropped_total": ("Log lines that were dropped because nothing read them.", ()),
    "job_last_run_rows_affected": ("Rows that the job's last run changed.", _JOB),
    "job_last_success_timestamp_seconds": ("When the job last succeeded.", _JOB),
    "job_next_run_timestamp_seconds": ("The job's next scheduled time.", _JOB),
    "job_overdue_seconds": ("Time since the first scheduled time that no success has followed.", _JOB),
    "job_failing": ("Whether the job has failed, and has not succeeded since.", _JOB),
    "job_running": ("Whether the job is running.", _JOB),
    "job_paused": ("Whether the job is paused.", _JOB),
    "job_throttled": ("Whether this process's run is waiting for this reason.", (*_JOB, "reason")),
    "urls": ("Rows of the URL table.", ("state",)),
    "urls_held": ("Skipped URLs that the last reset held back.", ("reason",)),
    "cooldowns_active": ("Hosts that are cooling.", ()),
    "hosts_down": ("Hosts whose last probes all failed.", ()),
    "crawler_stalled": ("Whether the crawler has left released URLs untouched for too long.", ()),
    "database_up": ("Whether the database answers.", ()),
    "settings_conflict": ("Whether another daemon maps the same table differently.", ()),
    "queue_info": ("The queue that this daemon serves, in a label.", ("queue",)),
    "build_info": ("The version, in labels.", ("version", "python")),
}

Sample = tuple[str, float | datetime | None, *tuple[str, ...]]  # the name, the value if it is known, and the labels


class Gauges(Collector):
    def __init__(self, view: Callable[[], DaemonView], *, queue: str) -> None:
        self._view, self._queue, self._version = view, queue, version("recrawl")

    def collect(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"recrawl_{name}", text, labels=labels
            )
            for name, (text, labels) in _METRICS.items()
        }
        for name, value, *labels in self._samples(utc_now()):
            if value is not None:
                families[name].add_metric(labels, value.timestamp() if isinstance(value, datetime) else float(value))
        yield from (family for family in families.values() if family.samples)

    def _samples(self, now: datetime) -> Iterator[Sample]:
        yield "build_info", 1, self._version, platform.python_version()
        yield "queue_info", 1, self._queue
        yield "log_lines_dropped_total", logs.dropped_lines()
        view = self._view()
        health = health_of_jobs(view.snapshot, now)
        for job in view.jobs:
            if job.name in health:
                yield from self._job_samples(view, job, health[job.name], now)
        if view.database:
            yield from self._database_samples(view.database, view.snapshot)

    def _database_samples(self, database: DatabaseView, snapshot: Snapshot) -> Iterator[Sample]:
        yield "database_up", database.is_up
        yield "settings_conflict", database.has_settings_conflict
        yield "cooldowns_active", database.queue.cooldowns
        yield "hosts_down", database.queue.hosts_down
        yield from (("urls", count, state) for state, count in database.queue.urls.items())
        if database.queue.held is not None:
            yield from (("urls_held", count, why) for why, count in by_reason(database.queue.held).items())
        if not database.has_been_read:
            return
        yield "crawler_stalled", any(job.stall for job in snapshot.ours.values())
        for name, stored in snapshot.ours.items():
            if stored.has_daemon:
                yield from (("history_runs_total", stored.tries[status], name, status) for status in ENDINGS)
                yield "history_rows_affected_total", stored.rows, name
                yield "job_last_run_rows_affected", stored.last_rows, name

    def _job_samples(self, view: DaemonView, job: Job, health: JobHealth, now: datetime) -> Iterator[Sample]:
        name, running = job.name, view.running
        yield "job_failing", health.trouble == "failing", name
        yield "job_next_run_timestamp_seconds", job.schedule.next_after(now), name
        yield "job_running", name in running or health.job.running_on not in (None, view.instance), name
        if not job.is_local:
            yield from (("job_throttled", running.get(name) == why, name, why) for why in get_args(Throttled))
        if job.is_local or (view.database and view.database.has_been_read):
            yield "job_last_success_timestamp_seconds", health.job.last_success_at, name
            yield "job_paused", health.job.is_paused(now), name
            yield "job_overdue_seconds", health.overdue.total_seconds(), name
