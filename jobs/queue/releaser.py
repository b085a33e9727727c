"""Putting skipped URLs back to pending, under whatever rules are in force. Both built-in jobs do it through here."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import sqlalchemy as sa
import structlog

from config.retry_rules import Rules
from config.settings import RetrySettings, Settings
from config.times import EPOCH, format_duration, to_ms, utc_now
from config.wording import counted
from jobs.db.database import retry_on_lock
from jobs.db.footprint import Footprint
from jobs.db.key import load_keys
from jobs.db.table import split_name
from jobs.errors import MigrationDue
from jobs.position import START, Position
from jobs.queue.judge import Judge
from jobs.queue.ledger.bookkeeping import Bookkeeper
from jobs.queue.ledger.paused_hosts import read_paused_hosts
from jobs.queue.policy.decision import Policy, held_text
from jobs.queue.selection import HostTally, RetrySelection, UntilAHostIsPaused
from jobs.queue.survey import HostHolds, Survey
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.urls import UrlTable
from jobs.result import Counts, Report, Run
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.state.runs import last_complete_run
from jobs.state.snapshot import RESET
from jobs.state.store import StateStore
from jobs.state.tables import State
from jobs.sweep.change import Change
from jobs.sweep.loop import cursor_on, sweep
from jobs.sweep.selection import EveryRow
from jobs.sweep.throttle import Throttle, Throttles

log = structlog.get_logger()


class Releaser:
    def __init__(
        self,
        settings: Settings,
        *,
        rules: Rules,
        open_urls: Callable[[bool], UrlTable],
        open_cooldowns: Callable[[], CooldownTable] | None,
        store: StateStore,
        throttles: Throttles,
    ) -> None:
        """`open_urls` is told whether errors are to be read. `open_cooldowns` is None while cooldowns are off."""
        self._open_urls, self._open_cooldowns = open_urls, open_cooldowns
        self._store, self._throttles = store, throttles
        self.retry_settings: RetrySettings = settings
        self.policy, self.covers_subdomains = Policy(settings, rules), settings.cooldown_subdomains
        self.tracks_retries, self._has_no_reset = settings.tracks_retries, settings.reset_schedule.is_off
        self._url_table = Footprint(frozenset([split_name(settings.urls_table, None)[1].casefold()]))

    def open_urls(self, *, with_errors: bool = False) -> UrlTable:
        return self._open_urls(with_errors or self.policy.needs_errors)

    def held_urls_in(self, footprint: Footprint) -> Change | None:
        """The skipped URLs, if `footprint` has their table and some can be held, or were at the last reset."""
        if not footprint.overlaps(self._url_table):
            return None
        can_hold = self.retry_settings.has_retry_policy or self._open_cooldowns or self._holds(utc_now).paused
        return self.open_urls().release if can_hold or self._last_reset_held_any() else None

    def _last_reset_held_any(self) -> bool:
        with suppress(MigrationDue):
            state = self._store.for_reading()
            with state.database.connect() as conn:
                last = last_complete_run(state, conn, RESET)
            return last is not None and last.counts.held.total() > 0
        return False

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

    def host_list(self, hosts: Iterable[Host | None]) -> HostList:
        """The hosts that `--host` names."""
        return HostList(((host, EPOCH) for host in hosts), subdomains=self.covers_subdomains)

    def preview(self, urls: UrlTable, now: datetime, scope: HostList | None) -> Survey:
        """The skipped URLs as a reset would judge them now, once it had noted the outcomes. Nothing is stored."""
        books = self._books(urls, now, scope, scratch=self._store.scratch())
        return self._survey(urls, books, self._holds(lambda: now), now, scope, renews_caps=True)

    def release(
        self, ctx: RunContext, urls: UrlTable, scope: HostList | None = None, *, is_requeue: bool = False
    ) -> Report:
        """`scope` limits it to some hosts. Unless that is for a requeue, the operator vouches that they answer."""
        checkpoint, holds = ctx.checkpoint, self._holds(ctx.clock)
        needs_tally = ctx.is_dry_run and not is_requeue and urls.has_hosts
        if not (self._open_cooldowns or self.tracks_retries or holds.paused or scope is not None):
            survey = Survey(urls, Judge(self.policy, to_ms(ctx.as_of)), holds, None, None)
            report = self._release_all(ctx, survey)
            return _with_tally(report, survey) if needs_tally else report

        # With no reset, nothing else would look at the other hosts' releases.
        watched = None if is_requeue and self._has_no_reset else scope
        books = self._books(urls, ctx.as_of, watched, scratch=checkpoint.state if ctx.is_dry_run else None)
        if books:
            books.pause = Throttle(ctx, self._throttles).wait
            books.write = books.write if ctx.is_dry_run else partial(_write, ctx, books.pause)
        is_fresh, cursor = checkpoint.position == START, checkpoint.position.cursor
        if cursor and cursor.is_finished:  # Only rows that were locked or refused are left.
            survey = Survey(urls, Judge(self.policy, to_ms(ctx.as_of)), holds, books, scope)
        else:
            is_vouched_for = scope is not None and not is_requeue
            survey = self._survey(
                urls,
                books,
                holds,
                ctx.as_of,
                scope,
                renews_caps=is_fresh and not is_requeue,
                is_vouched_for=is_vouched_for,
                may_probe=is_fresh,
            )
        report = sweep(ctx, self._throttles, urls.release, RetrySelection(survey, checkpoint))
        if needs_tally:
            return _with_tally(report, survey)
        if not books or ctx.is_dry_run:
            return report

        if checkpoint.counts.rows_affected:
            books.note_own_releases(checkpoint.run.id)
        if report.rows_failed:
            books.pass_over([keys[0] for keys in map(load_keys, checkpoint.postponed.values()) if len(keys) == 1])
        if self.policy.probing and is_fresh:  # After a run that was cut in two, the next serves the same slots again.
            served = survey.judge.were_owed if scope is None else scope.covered_names(survey.judge.were_owed)
            books.note_slots(survey.judge.owed(), served, survey.judge.now)
        if watched is None and is_fresh:
            books.forget_what_is_over(survey.seen)
        return replace(report, outcomes_noted=books.noted, stall=self._stall(books) if scope is None else None)

    def _holds(self, clock: Callable[[], datetime]) -> HostHolds:
        table, state = self._open_cooldowns() if self._open_cooldowns else None, None
        with suppress(MigrationDue):  # No earlier release could pause a host.
            state = self._store.for_reading()
        return HostHolds(
            lambda: table.active(clock()) if table else self.host_list(()),
            lambda: (
                read_paused_hosts(state, clock(), subdomains=self.covers_subdomains) if state else self.host_list(())
            ),
        )

    def _books(
        self, urls: UrlTable, now: datetime, scope: HostList | None, *, scratch: State | None
    ) -> Bookkeeper | None:
        if not self.tracks_retries:
            return None
        return Bookkeeper(urls, self.policy, self._store.for_reading(), to_ms(now), scope, scratch=scratch)

    def _survey(
        self,
        urls: UrlTable,
        books: Bookkeeper | None,
        holds: HostHolds,
        now: datetime,
        scope: HostList | None,
        *,
        renews_caps: bool,
        is_vouched_for: bool = False,
        may_probe: bool = True,
    ) -> Survey:
        """Note the outcomes of earlier releases, and work out what each host may get."""
        if books is None:
            return Survey(urls, Judge(self.policy, to_ms(now)), holds, None, scope)
        books.note_outcomes(holds.paused)
        judge = Judge(self.policy, to_ms(now), books.used_of_caps(is_renewed=renews_caps))
        if is_vouched_for and scope is not None:
            books.end_silence(scope)
        elif self.policy.probing:
            judge.begin_probing(
                books.known_hosts(), books.successes, books.pending, books.last.began_at, may_probe=may_probe
            )
        return Survey(urls, judge, holds, books, scope)

    def _stall(self, books: Bookkeeper) -> str | None:
        untouched, longest = timedelta(milliseconds=books.untouched_for), self.retry_settings.retry_stalled_after
        if not longest or untouched < longest:
            return None
        return (
            f"The crawler has touched no released URL for {format_duration(untouched)}. Check that it is running, and "
            "that it fetches rows which were put back to pending. If such a pause is normal, raise "
            "RECRAWL_RETRY_STALLED_AFTER."
        )

    def _release_all(self, ctx: RunContext, survey: Survey) -> Report:
        """Release every skipped URL. A table with no usable key gets the cron line's very statement."""
        urls = survey.urls
        if urls.usable_key:
            by_host = partial(RetrySelection, survey, ctx.checkpoint)
            selection = UntilAHostIsPaused(EveryRow(urls.release), survey.holds, by_host)
            return sweep(ctx, self._throttles, urls.release, selection)
        log.warning(
            "no usable key", job=ctx.job, detail=f"One UPDATE locks all skipped rows at once. {urls.table.key_remedy}"
        )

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
            ctx.checkpoint.note_unbatched_since(ctx.clock())
            retry_on_lock(commit, urls.database.timeout)
        return Report()


def _with_tally(report: Report, survey: Survey) -> Report:
    tally = HostTally()
    for page in survey.all_pages():
        tally.add(page)
    return replace(report, released_by_host=tally.released, held_by_host=tally.held)


def _write(ctx: RunContext, wait: Callable[[], None], change: Callable[[sa.Connection], object]) -> None:
    """Change our tables under the run's lease."""

    def write(conn: sa.Connection) -> Progress:
        change(conn)
        return Progress()

    wait()
    retry_on_lock(lambda: ctx.writer.commit(write))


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
