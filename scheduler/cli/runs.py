"""A run, as JSON and as text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from config.crontab import BUILT_IN_JOBS
from jobs.result import RunResult
from scheduler.cli.session import table

_TOP_HOSTS = 10


def run_json(result: RunResult) -> dict[str, Any]:
    duration, error = result.duration_seconds, result.error
    data = {
        "job": result.job,
        "status": result.status,
        "dry_run": result.dry_run,
        "rows_affected": result.counts.rows_affected,
        "rows_locked": result.outcome.rows_locked,
        "held": result.counts.held,
        "urls_unparsed": result.counts.urls_unparsed,
        "cooldowns_expired": result.counts.cooldowns_expired,
        "scheduled_at": result.scheduled_at,
        "started_at": result.started_at,
        "finished_at": result.finished_at,
        "duration_seconds": None if duration is None else round(duration, 3),
        "instance": result.instance,
        "error": error and {"code": error.code, "message": error.message},
    }
    if result.dry_run:
        data["top_hosts"] = {
            "released": dict(Counter(result.outcome.released_by_host).most_common(_TOP_HOSTS)),
            "held": dict(Counter(result.outcome.held_by_host).most_common(_TOP_HOSTS)),
        }
    return data


def run_lines(result: RunResult) -> Iterator[str]:
    counts, would = result.counts, "would be " if result.dry_run else ""
    facts = [f"{result.job}: {'dry run, ' if result.dry_run else ''}{result.status} in {result.duration_seconds:.1f}s."]
    if result.job in BUILT_IN_JOBS:
        facts.append(f"{counts.rows_affected} URLs {would}put back to pending.")
    if result.job == "cooldown":
        facts.append(f"{counts.cooldowns_expired} cooldowns {would}expired.")
    if held := [f"{count} {reason}" for reason, count in counts.held.items() if count]:
        facts.append(f"Held: {', '.join(held)}.")
    if counts.urls_unparsed:
        facts.append(f"{counts.urls_unparsed} URLs have no readable host, so no host rule holds them.")
    yield " ".join(facts)
    for name, hosts in run_json(result).get("top_hosts", {}).items():
        if hosts:
            yield ""
            yield from table(["HOST", name.upper()], hosts.items())
