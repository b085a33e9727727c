"""What `recrawl check` says of the retry settings."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from statistics import median_low

from config.loading import Config
from config.times import format_duration
from config.wording import counted
from jobs.result import Finding

_RUNS_SAMPLED = 25
_LONGEST_GAP_FOR_AUTO = timedelta(hours=6)


def findings(config: Config, now: datetime) -> Iterator[Finding]:
    settings, rules, schedule = config.settings, config.retry_rules, config.settings.reset_schedule
    if (probe := settings.retry_probe) == "auto":
        yield Finding("ok", "retries", "Each due URL has a daily slot, and a host gets one more for each success.")
        if (gaps := schedule.gaps(now, _RUNS_SAMPLED)) and (interval := median_low(gaps)) > _LONGEST_GAP_FOR_AUTO:
            yield Finding(
                "warning",
                "retries",
                f"The reset runs every {format_duration(interval)}. Under `auto`, a host that has come back needs "
                "several resets to get all of its URLs. Unset RECRAWL_RESET_SCHEDULE, which is then hourly.",
            )
    elif probe:
        yield Finding("ok", "retries", f"A host that is silent is probed after {_waits(probe)}.")
        gaps = schedule.gaps(now, _RUNS_SAMPLED)
        if gaps and (interval := median_low(gaps)) > probe[0]:
            yield Finding(
                "warning",
                "retries",
                f"The reset runs every {format_duration(interval)}, but the first wait of RECRAWL_RETRY_PROBE is "
                f"{format_duration(probe[0])}. A host needs several resets to get all of its URLs back. "
                "Reset more often, such as with RECRAWL_RESET_SCHEDULE=@hourly.",
            )
    if backoff := settings.retry_backoff:
        yield Finding("ok", "retries", f"A URL that fails again waits {_waits(backoff)}.")
    if attempts := settings.retry_max_attempts:
        yield Finding("ok", "retries", f"A URL is parked after {counted(attempts, 'attempt')}.")
    if cap := settings.retry_max_per_host:
        yield Finding("ok", "retries", f"A host gets at most {counted(cap, 'URL')} from one reset to the next.")
    if settings.retry_rules:
        yield Finding("ok", "retries", f"{settings.retry_rules} has {counted(len(rules), 'rule')}.")
    if settings.retry_track and not settings.has_retry_policy:
        yield Finding("ok", "retries", "Outcomes are recorded. No retry rule holds any URL.")


def _waits(waits: Sequence[timedelta]) -> str:
    *first, last = map(format_duration, waits)
    return f"{', '.join(first)}, and from then on {last}" if first else f"{last} each time"
