"""The reset: the cron line's job. It puts skipped URLs back to pending."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import structlog

from config.schedule import Schedule
from config.times import format_duration
from jobs.db.footprint import Footprint
from jobs.errors import MappingError
from jobs.position import START
from jobs.queue.findings import policy_findings
from jobs.queue.ledger.crawlers import read_pace
from jobs.queue.releaser import Releaser, release_summary
from jobs.queue.selection import HostTally
from jobs.queue.tables.hosts import HostList, host_of_entry
from jobs.queue.tables.urls import UrlTable
from jobs.result import Finding, Report, Run
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.state.tables import State

log = structlog.get_logger()


class ResetJob(Job):
    name = "reset"
    is_built_in = True
    has_own_lease = False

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
        return policy_findings(self._releaser.retry_settings, self._releaser.policy.rules, self.schedule, now)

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

    def summary(self, result: Run) -> list[str]:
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
        # Those that are pending are no news.
        return replace(report, outcomes_noted=replace(noted, pending=0), stall=self._stall(ctx.checkpoint.state))

    def _stall(self, state: State) -> str | None:
        if not (longest := self._releaser.retry_settings.retry_stalled_after):
            return None
        with state.database.connect() as conn:
            untouched = timedelta(milliseconds=read_pace(state, conn).untouched_for)
        if untouched < longest:
            return None
        return (
            f"The crawler has touched no released URL for {format_duration(untouched)}. Check that it is running, and "
            "that it fetches rows which were put back to pending. If such a pause is normal, raise "
            "RECRAWL_RETRY_STALLED_AFTER."
        )

    def _scope(self, ctx: RunContext) -> HostList | None:
        if not (only_host := ctx.checkpoint.run.only_host):
            return None
        return HostList([(host_of_entry(only_host), ctx.as_of)], subdomains=self._releaser.covers_subdomains)
