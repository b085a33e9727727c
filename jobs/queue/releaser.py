"""Putting skipped URLs back to pending, under whatever rules are in force. Both built-in jobs do it through here."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

import structlog

from config.retry_rules import Rule
from config.settings import RetrySettings, Settings
from config.times import to_ms
from config.wording import counted
from jobs.db.database import retry_on_lock
from jobs.db.footprint import Footprint
from jobs.db.table import split_name
from jobs.position import START, Position
from jobs.queue.judge import Cooling, Judge, RetryRecords
from jobs.queue.ledger.attempts import Attempts
from jobs.queue.ledger.bookkeeping import Bookkeeper
from jobs.queue.ledger.crawlers import read_pace
from jobs.queue.ledger.host_releases import read_host_releases
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.learning import Learner
from jobs.queue.ledger.outcomes import Observer
from jobs.queue.policy.crawler_pace import CrawlerPace
from jobs.queue.policy.decision import Policy, held_text
from jobs.queue.selection import HostTally, Recorder, RetrySelection
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.urls import UrlTable
from jobs.result import Counts, Report, Run
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.sweep.change import Change
from jobs.sweep.loop import cursor_on, sweep
from jobs.sweep.throttle import Throttle, Throttles

log = structlog.get_logger()


class Releaser:
    def __init__(
        self,
        settings: Settings,
        *,
        rules: Sequence[Rule],
        open_urls: Callable[[bool], UrlTable],
        open_cooldowns: Callable[[], CooldownTable] | None,
        store: StateStore,
        throttles: Throttles,
    ) -> None:
        """`open_urls` is told whether errors are to be read. `open_cooldowns` is None while cooldowns are off."""
        self._open_urls, self._open_cooldowns = open_urls, open_cooldowns
        self._store, self._throttles = store, throttles
        self.retry_settings: RetrySettings = settings
        self.policy, self.covers_subdomains = Policy.of(settings, rules), settings.cooldown_subdomains
        self.tracks_retries = settings.tracks_retries
        self._url_table = Footprint(frozenset([split_name(settings.urls_table, None)[1].casefold()]))

    def open_urls(self, *, with_errors: bool = False) -> UrlTable:
        return self._open_urls(with_errors or self.policy.needs_errors)

    def held_urls_in(self, footprint: Footprint) -> Change | None:
        """The skipped URLs, if `footprint` has their table and a rule or a cooldown can hold some of them back."""
        can_hold = self.retry_settings.has_retry_policy or self._open_cooldowns is not None
        return self.open_urls().release if can_hold and footprint.overlaps(self._url_table) else None

    def verify_cooldowns(self) -> None:
        if self._open_cooldowns:
            self._open_cooldowns().verify()

    def verified_urls(self, *, with_errors: bool = False) -> UrlTable:
        """Refuse a mapping that does not fit the URL table, or that lacks what the rules in force need."""
        urls = self.open_urls(with_errors=with_errors)
        if self._open_cooldowns or self.tracks_retries:
            urls.reader()
        if self.tracks_retries:
            urls.statuses.require_visited()
        urls.verify()
        return urls

    def cooling(self, clock: Callable[[], datetime]) -> Cooling:
        return Cooling(self._open_cooldowns() if self._open_cooldowns else None, clock)

    def bookkeeper(self, ctx: RunContext, urls: UrlTable) -> Bookkeeper:
        return Bookkeeper(ctx, self._throttles, urls, self.policy)

    def stored_records(
        self, urls: UrlTable, scope: HostList | None, *, is_vouched_for: bool = False
    ) -> RetryRecords | None:
        """None while retries are not tracked."""
        if not self.tracks_retries:
            return None
        state = self._store.for_reading()
        return RetryRecords(
            attempts=Attempts(state, urls.key),
            hosts=HostStates(state),
            used_turns=read_host_releases(state, set if scope is None else scope.covered_names),
            pace=_stored_pace(state),
            is_vouched_for=is_vouched_for,
        )

    def previewed_records(
        self, urls: UrlTable, now: datetime, pause: Callable[[], None] = lambda: None
    ) -> RetryRecords | None:
        """The records as a reset would find them now, once it had noted the outcomes. Nothing is stored."""
        if not self.tracks_retries:
            return None
        state, scratch = self._store.for_reading(), self._store.scratch()
        hosts = HostStates(scratch, over=HostStates(state))
        learner, stored_pace = Learner(urls, self.policy.hosts, hosts, to_ms(now)), _stored_pace(state)
        for observation in Observer(urls, state, to_ms(now), pause=pause).observations():
            scratch.database.write(partial(hosts.write, hosts=learner.from_outcomes(observation)))
            learner.take_outages()  # so that they do not pile up
            pace = stored_pace.after(observation.pace, to_ms(now))
        scratch.database.write(partial(hosts.write, hosts=learner.from_new_rows()))
        return RetryRecords(attempts=Attempts(state, urls.key), hosts=hosts, used_turns=Counter(), pace=pace)

    def selection(
        self,
        ctx: RunContext,
        urls: UrlTable,
        records: RetryRecords | None,
        *,
        scope: HostList | None,
        tally: HostTally | None = None,
    ) -> RetrySelection | None:
        """None if every skipped URL is to be released, as by the cron line. `scope` limits it to some hosts."""
        if not (self._open_cooldowns or records or scope is not None or tally):
            return None
        judge = Judge(urls, self.policy, self.cooling(ctx.clock), records, as_of=ctx.as_of, scope=scope)
        state, run_id = ctx.checkpoint.state, ctx.checkpoint.run.id
        recorder = Recorder(state, records.attempts, run_id, judge.now) if records else None
        return RetrySelection(urls, judge, recorder, tally)

    def release(self, ctx: RunContext, urls: UrlTable, selection: RetrySelection | None) -> Report:
        if selection is None and not urls.usable_key:
            detail = f"One UPDATE locks all skipped rows at once. {urls.table.key_remedy}"
            log.warning("no usable key", job=ctx.job, detail=detail)
            return self._release_in_one_statement(ctx, urls)
        report = sweep(ctx, self._throttles, urls.release, selection)
        if self.tracks_retries:
            self.bookkeeper(ctx, urls).note_own_releases()
        if self.policy.limits_hosts and report.rows_failed:
            self.bookkeeper(ctx, urls).pass_over_refused()
        return report

    def _release_in_one_statement(self, ctx: RunContext, urls: UrlTable) -> Report:
        def done(rows: int) -> Progress:
            return Progress(counts=Counts(rows), position=Position(step=1))

        def commit() -> None:
            ctx.writer.commit_whole(
                lambda conn: done(urls.release_all(conn)),
                would=lambda: done(urls.count_matching()),
                while_waiting=ctx.check_in,
            )

        if cursor_on(ctx, key=None) is None and ctx.checkpoint.position == START:
            Throttle(ctx, self._throttles).wait()
            ctx.checkpoint.note_whole_since(ctx.clock())
            retry_on_lock(commit, urls.database.timeout)
        return Report()


def _stored_pace(state: State) -> CrawlerPace:
    with state.database.connect() as conn:
        return read_pace(state, conn)


def release_summary(result: Run) -> list[str]:
    counts, noted = result.counts, result.report.outcomes_noted
    sentences = [f"{counted(counts.rows_affected, 'URL')} {'would be ' if result.dry_run else ''}put back to pending."]
    if held := held_text(counts.held):
        sentences.append(f"Held: {held}.")
    if noted.finished or noted.failed_again:
        sentences.append(f"Of earlier releases, {noted.finished} finished and {noted.failed_again} failed again.")
    if counts.urls_unparsed:
        sentences.append(f"No host rule holds {counted(counts.urls_unparsed, 'URL')} with no readable host.")
    return sentences
