"""The Prometheus counters. They follow this process's own runs."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from jobs.result import ENDINGS, Counts, Run
from jobs.run.listener import Listener

_FINAL_OUTCOMES = ("finished", "failed_again")
_BUCKETS = (0.05, 0.25, 1, 5, 15, 60, 300, 900, 3600, 14400)
_JOB = "job_name"


class Counters(Listener):
    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"recrawl_{name}_total", text, labels, registry=registry)

        self._runs = counter("job_runs", "Tries at a run, by how they ended.", _JOB, "status")
        self._rows = counter("job_rows_affected", "URLs put back to pending, or rows that an SQL job changed.", _JOB)
        self._skips = counter("job_skipped", "Times a command was not started because it was still running.", _JOB)
        self._expired = counter("cooldowns_expired", "Cooldown rows deleted or cleared.")
        self._outcomes = counter("retry_outcomes", "What the crawler made of released URLs.", "outcome")
        for outcome in _FINAL_OUTCOMES:
            self._outcomes.labels(outcome)
        self._duration = Histogram(
            "recrawl_job_duration_seconds", "How long runs took.", [_JOB], registry=registry, buckets=_BUCKETS
        )

    def start_at_zero(self, jobs: Iterable[str]) -> None:
        """A job's counters exist before its first run, so that a first failure shows as an increase."""
        for job in jobs:
            for status in ENDINGS:
                self._runs.labels(job, status)
            for metric in (self._rows, self._skips, self._duration):
                metric.labels(job)

    def skipped(self, job: str) -> None:
        self._skips.labels(job).inc()

    def finished(self, run: Run, added: Counts) -> None:
        self._rows.labels(run.job).inc(added.rows_affected)
        self._expired.inc(added.cooldowns_expired)
        for outcome in _FINAL_OUTCOMES:
            self._outcomes.labels(outcome).inc(getattr(run.last_try.outcomes_noted, outcome))
        if run.duration_seconds is not None:
            self._duration.labels(run.job).observe(run.duration_seconds)
        self._runs.labels(run.job, run.status).inc()
