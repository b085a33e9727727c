"""The Prometheus gauges, and the counters that our tables keep. They are worked out at each scrape, from memory."""

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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
from jobs.state.leases import instance_name
from jobs.state.snapshot import Snapshot
from scheduler.observe import logs
from scheduler.observe.own_runs import OwnRuns
from scheduler.observe.queue_counter import QueueCounts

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


@dataclass(frozen=True, kw_only=True)
class Readings:
    """What the daemon knows at this moment. The defaults are for one without a database."""

    jobs: Sequence[Job]
    snapshot: Snapshot
    has_stored_state: bool = False  # our tables have been read
    queue: QueueCounts = field(default_factory=QueueCounts)
    database_is_up: bool | None = None
    has_settings_conflict: bool | None = None


class Gauges(Collector):
    def __init__(self, read: Callable[[], Readings], own_runs: OwnRuns, *, queue: str) -> None:
        self._read, self._own_runs, self._queue = read, own_runs, queue
        self._version = version("recrawl")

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
        readings = self._read()
        health = health_of_jobs(readings.snapshot, now)
        for job in readings.jobs:
            if job.name in health:
                yield from self._job_samples(
                    job, health[job.name], now, is_known=readings.has_stored_state or job.is_local
                )
        for name, stored in readings.snapshot.ours.items():
            if readings.has_stored_state and stored.has_daemon:
                yield from (("history_runs_total", stored.tries[status], name, status) for status in ENDINGS)
                yield "history_rows_affected_total", stored.rows, name
                yield "job_last_run_rows_affected", stored.last_rows, name
        yield "database_up", readings.database_is_up
        if readings.has_stored_state:
            yield "crawler_stalled", any(each.job.stall for each in health.values())
        yield "settings_conflict", readings.has_settings_conflict
        yield "cooldowns_active", readings.queue.cooldowns
        yield "hosts_down", readings.queue.hosts_down
        yield from (("urls", count, state) for state, count in readings.queue.urls.items())
        if readings.queue.held is not None:
            yield from (("urls_held", count, why) for why, count in by_reason(readings.queue.held).items())

    def _job_samples(self, job: Job, health: JobHealth, now: datetime, *, is_known: bool) -> Iterator[Sample]:
        name, running = job.name, self._own_runs.running
        yield "job_failing", health.trouble == "failing", name
        yield "job_next_run_timestamp_seconds", job.schedule.next_after(now), name
        yield "job_running", name in running or health.job.running_on not in (None, instance_name()), name
        if not job.is_local:
            yield from (("job_throttled", running.get(name) == why, name, why) for why in get_args(Throttled))
        if is_known:
            yield "job_last_success_timestamp_seconds", health.job.last_success_at, name
            yield "job_paused", health.job.is_paused(now), name
            yield "job_overdue_seconds", health.overdue.total_seconds(), name
