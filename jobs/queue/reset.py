"""The reset: the cron line's job. It puts skipped URLs back to pending."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise

import structlog

from config.schedule import Schedule
from config.settings import RetrySettings
from config.times import format_duration
from config.wording import counted
from jobs.db.footprint import Footprint
from jobs.errors import MappingError
from jobs.queue.releaser import Releaser, release_summary
from jobs.queue.selection import HostTally
from jobs.queue.tables.hosts import HostList, host_of_entry
from jobs.queue.tables.urls import UrlTable
from jobs.result import Finding, Report, RunResult
from jobs.run.context import RunContext
from jobs.run.job import DatabaseJob
from jobs.state.position import START

log = structlog.get_logger()
_RUNS_SAMPLED = 25


class ResetJob(DatabaseJob):
    name = "reset"
    has_own_lease = False
    counts_held_urls = True

    def __init__(
        self, schedule: Schedule, releaser: Releaser, trace: Callable[[], Footprint], *, is_in_use: bool
    ) -> None:
        self.schedule, self._releaser, self.is_in_use = schedule, releaser, is_in_use
        self._trace = trace

    def footprint(self) -> Footprint:
        return self._trace()

    def preflight(self) -> None:
        for doubt in self._releaser.verified_urls().doubts():
            log.warning("check the settings", detail=doubt)
        self._releaser.verify_cooldowns()

    def preflight_for_host(self) -> None:
        self._releaser.open_urls().reader()

    def verify_grants(self) -> None:
        self._releaser.open_urls().verify_grants()

    def findings(self, now: datetime) -> Iterator[Finding]:
        return _policy_findings(self._releaser.retry_settings, self.schedule, now)

    def rows_to_do(self) -> int:
        return self._releaser.open_urls().count_matching()

    def run(self, ctx: RunContext) -> Report:
        releaser, urls, scope = self._releaser, self._releaser.open_urls(), self._scope(ctx)
        if releaser.tracks_retries and ctx.checkpoint.position == START:
            if scope is None:
                return self._run_with_bookkeeping(ctx, urls)
            releaser.bookkeeper(ctx, urls).vouch_for(scope)
        records = releaser.stored_records(urls, scope, is_vouched_for=scope is not None)
        return releaser.release(ctx, urls, releaser.selection(ctx, urls, records, scope=scope))

    def dry_run(self, ctx: RunContext) -> Report:
        """It also tallies the URLs by host, where the table lets us read their hosts."""
        releaser, urls, scope, tally = self._releaser, self._releaser.open_urls(), self._scope(ctx), None
        with suppress(MappingError):
            urls.reader()
            tally = HostTally()
        if scope is None:
            records = releaser.previewed_records(urls, ctx.as_of, pause=ctx.check_in)
        elif records := releaser.stored_records(urls, scope, is_vouched_for=True):
            records = replace(records, used_turns=Counter())
        report = releaser.release(ctx, urls, releaser.selection(ctx, urls, records, scope=scope, tally=tally))
        return replace(report, released_by_host=tally.released, held_by_host=tally.held) if tally else report

    def summary(self, result: RunResult) -> list[str]:
        return release_summary(result)

    def _run_with_bookkeeping(self, ctx: RunContext, urls: UrlTable) -> Report:
        """A reset of every host, from its beginning. A resumed one has noted the outcomes already."""
        releaser, books = self._releaser, self._releaser.bookkeeper(ctx, urls)
        noted = books.note_outcomes()
        books.forget_idle_hosts()
        books.renew_limits()
        selection = releaser.selection(ctx, urls, releaser.stored_records(urls, None), scope=None)
        assert selection is not None
        report = releaser.release(ctx, urls, selection)
        books.forget_finished(selection.seen, accounted_for=selection.urls_with_attempts + noted.pending)
        return replace(report, outcomes_noted=replace(noted, pending=0))  # Those that are pending are no news.

    def _scope(self, ctx: RunContext) -> HostList | None:
        if not (only_host := ctx.checkpoint.run.only_host):
            return None
        return HostList([(host_of_entry(only_host), ctx.as_of)], subdomains=self._releaser.covers_subdomains)


def _policy_findings(settings: RetrySettings, schedule: Schedule, now: datetime) -> Iterator[Finding]:
    if probe := settings.retry_probe:
        yield Finding("ok", "retries", f"A host that seems down is probed after {_waits(probe)}.")
        if (interval := _usual_interval(schedule, now)) and interval > probe[0]:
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
        yield Finding("ok", "retries", f"A URL is parked after {counted(attempts, 'release')}.")
    if cap := settings.retry_max_per_host:
        yield Finding("ok", "retries", f"A host gets at most {counted(cap, 'URL')} from one reset to the next.")
    if settings.retry_track and not settings.has_retry_policy:
        yield Finding("ok", "retries", "Outcomes are recorded. No retry rule holds any URL.")


def _waits(waits: Sequence[timedelta]) -> str:
    *first, last = map(format_duration, waits)
    return f"{', '.join(first)}, and from then on {last}" if first else f"{last} each time"


def _usual_interval(schedule: Schedule, now: datetime) -> timedelta | None:
    times: list[datetime] = []
    while len(times) < _RUNS_SAMPLED and (following := schedule.next_after(times[-1] if times else now)):
        times.append(following)
    seconds = [later.timestamp() - earlier.timestamp() for earlier, later in pairwise(times)]
    return timedelta(seconds=statistics.median_low(seconds)) if seconds else None
