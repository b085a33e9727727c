"""The reset, which is the cron line's job: it puts skipped URLs back to pending. `reset` is the whole of it."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

import structlog

from config.times import format_duration, to_ms
from config.wording import counted
from jobs.db.database import retry_on_lock
from jobs.db.dialect import commit
from jobs.db.footprint import Footprint
from jobs.db.key import load_keys
from jobs.queue.backlog import Backlog
from jobs.queue.crawl_queue import CrawlQueue, HostHolds
from jobs.queue.judge import Judge
from jobs.queue.ledger.ledger import Ledger, Noted
from jobs.queue.policy.rules import held_text
from jobs.queue.selection import RetrySelection, UntilAHostIsPaused
from jobs.queue.survey import Survey
from jobs.queue.tables.hosts import HostList, host_of_entry
from jobs.queue.tables.urls import UrlTable
from jobs.result import START, Counts, Position, Run, TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.state.checkpoint import Progress
from jobs.state.snapshot import RESET
from jobs.sweep.loop import cursor_on, sweep
from jobs.sweep.selection import EveryRow
from jobs.sweep.throttle import Throttle

log = structlog.get_logger()
_TOP_HOSTS = 10  # that a dry run names


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that differs from one reset to another."""

    now: datetime  # by which every URL is judged, and from which their next waits count
    hosts: HostList | None = None  # None for every host
    is_requeue: bool = False  # The cooldown job asks, because these hosts' cooldowns have ended.
    is_resumed: bool = False  # An earlier try has committed some batches, so this one gives no turns.
    is_forced: bool = False  # by `run reset --force`, which ignores backoff and slots
    is_preview: bool = False  # A listing asks, and `hosts` only says whose URLs it shows.

    @property
    def ends_silence(self) -> bool:
        """With `run reset --host`, the operator says that those hosts answer. Their due URLs then go at once."""
        return self.hosts is not None and not (self.is_requeue or self.is_preview or self.is_forced)

    @classmethod
    def of(
        cls, ctx: RunContext, hosts: HostList | None, *, is_requeue: bool = False, is_forced: bool = False
    ) -> "Request":
        is_resumed = ctx.checkpoint.position != START
        return cls(now=ctx.as_of, hosts=hosts, is_requeue=is_requeue, is_resumed=is_resumed, is_forced=is_forced)


class ResetJob(Job):
    name = RESET
    is_built_in = True
    has_own_lease = False

    def __init__(self, queue: CrawlQueue, *, is_forced: bool = False) -> None:
        self._queue, self._is_forced = queue, is_forced
        self.schedule, self.is_in_use = queue.settings.reset_schedule, queue.settings.has_queue_jobs

    def run(self, ctx: RunContext) -> TryResult:
        names = ctx.checkpoint.run.only_host
        hosts = self._queue.host_list(map(host_of_entry, names.split())) if names else None
        return reset(ctx, self._queue, self._queue.open_urls(), Request.of(ctx, hosts, is_forced=self._is_forced))

    def footprint(self) -> Footprint:
        return self._queue.reset_footprint()

    def preflight(self) -> None:
        for warning in self._queue.verified_urls().warnings():
            log.warning("check the settings", detail=warning)
        self._queue.verify_cooldowns()

    def preflight_for_host(self) -> None:
        self._queue.open_urls().reader()

    def verify_grants(self) -> None:
        self._queue.open_urls().verify_grants()

    def rows_to_do(self) -> int:
        return self._queue.open_urls().count_matching()

    def summary(self, run: Run) -> list[str]:
        return release_summary(run)


def reset(ctx: RunContext, queue: CrawlQueue, urls: UrlTable, request: Request) -> TryResult:
    """Put the skipped URLs back to pending, but for those that something holds."""
    settings, holds = queue.settings, queue.host_holds(ctx.clock)
    is_plain = not (settings.tracks_retries or settings.cooldown_enabled or holds.paused or request.hosts is not None)
    ledger = _open_ledger(ctx, queue, urls, request) if settings.tracks_retries else None

    # 1. Note what became of earlier releases. A run that has only locked rows left has done so already.
    cursor = ctx.checkpoint.position.cursor
    noted = ledger.note_outcomes() if ledger and not (cursor and cursor.is_finished) else Noted()

    # 2. Choose the URLs. The survey reads them only when it is asked for pages, which a plain reset never does.
    survey = prepare_survey(queue, urls, request, holds, ledger, noted)
    by_the_rules = RetrySelection(survey, ctx.checkpoint)

    # 3. Sweep: change their rows in batches.
    if not is_plain:
        result = sweep(ctx, queue.throttles, urls.release, by_the_rules)
    elif urls.usable_key:
        every_row = UntilAHostIsPaused(EveryRow(urls.release), holds, then=by_the_rules)
        result = sweep(ctx, queue.throttles, urls.release, every_row)
    else:
        result = _release_in_one_statement(ctx, queue, urls)

    # 4. Store what the next reset needs to know. A dry run counts the URLs by host instead.
    if ctx.is_dry_run:
        return _with_top_hosts(result, survey) if urls.has_hosts and not request.is_requeue else result
    if ledger is None:
        return result
    _store(ctx, request, ledger, survey, result)
    stall = _why_stalled(noted, settings.retry_stalled_after) if request.hosts is None else None
    return replace(result, outcomes_noted=noted.outcomes, stall=stall)


def prepare_survey(
    queue: CrawlQueue, urls: UrlTable, request: Request, holds: HostHolds, ledger: Ledger | None, noted: Noted
) -> Survey:
    """Renew the caps, and work out what each host may get. The survey then says of each URL whether it is released."""
    used_of_caps: Counter[str] = Counter()
    if ledger and (request.is_resumed or request.is_requeue):
        used_of_caps = ledger.used_of_caps()
    elif ledger:
        ledger.renew_caps()
    judge = Judge(queue.policy, to_ms(request.now), used_of_caps, ignores_backoff=request.is_forced)
    if ledger and request.ends_silence:
        ledger.end_silence()
    elif ledger and queue.policy.probing and not request.is_forced:
        judge.begin_probing(
            ledger.known_hosts(),
            noted.earned_turns,
            noted.pending,
            ledger.last.began_at,
            may_probe=not request.is_resumed,
        )
    return Survey(urls, judge, holds, request.hosts, ledger, noted)


def _open_ledger(ctx: RunContext, queue: CrawlQueue, urls: UrlTable, request: Request) -> Ledger:
    # With no reset, nothing but a requeue would ever look at the other hosts' releases.
    hosts = None if request.is_requeue and queue.settings.reset_schedule.is_off else request.hosts
    ledger = partial(Ledger, urls, queue.policy, queue.store.for_reading(), to_ms(request.now), hosts)
    wait = Throttle(ctx, queue.throttles).wait
    return ledger(wait=wait, scratch=ctx.checkpoint.state) if ctx.is_dry_run else ledger(wait=wait, ctx=ctx)


def _store(ctx: RunContext, request: Request, ledger: Ledger, survey: Survey, result: TryResult) -> None:
    checkpoint, judge = ctx.checkpoint, survey.judge
    if checkpoint.counts.rows_affected:
        ledger.note_own_releases(checkpoint.run.id)
    if result.rows_failed:
        lists = map(load_keys, checkpoint.postponed.values())
        ledger.pass_over([keys[0] for keys in lists if len(keys) == 1])
    if request.is_resumed:  # This try has not seen every URL, so the next reset serves the same slots again.
        return
    if judge.policy.probing and not request.is_forced:
        served = judge.had_missed_slots
        served = served if request.hosts is None else request.hosts.covered_names(served)
        ledger.note_slots(judge.missed_slots(), served)
    if ledger.has_every_host:
        ledger.forget_what_is_over(survey.seen, survey.noted.open_ids)


def _release_in_one_statement(ctx: RunContext, queue: CrawlQueue, urls: UrlTable) -> TryResult:
    """Send the cron line's very statement, because a table with no usable key cannot be cut into batches."""
    log.warning(
        "no usable key", job=ctx.job, detail=f"One UPDATE locks all skipped rows at once. {urls.table.key_remedy}"
    )

    def done(rows: int) -> Progress:
        return Progress(counts=Counts(rows), position=Position(step=1))

    def send() -> None:
        with urls.database.long_transaction(while_waiting=ctx.check_in) as conn:
            saved = ctx.checkpoint.save(conn, done(urls.release_all(conn)))
            commit(conn)
        ctx.checkpoint.confirm(saved)

    if ctx.is_dry_run:
        ctx.checkpoint.record(done(urls.count_matching()))
    elif cursor_on(ctx, key=None) is None and ctx.checkpoint.position == START:
        Throttle(ctx, queue.throttles).wait()
        ctx.checkpoint.note_unbatched_since(ctx.clock())
        retry_on_lock(send, urls.database.timeout)
    return TryResult()


def _with_top_hosts(result: TryResult, survey: Survey) -> TryResult:
    backlog = Backlog(survey.all_pages())
    released = {host.name: host.skipped - host.held for host in backlog.hosts("skipped - held", _TOP_HOSTS)}
    held = {host.name: host.held for host in backlog.hosts("held", _TOP_HOSTS)}
    return replace(result, released_by_host=+Counter(released), held_by_host=+Counter(held))


def _why_stalled(noted: Noted, longest: timedelta | None) -> str | None:
    untouched = timedelta(milliseconds=noted.untouched_for)
    if not longest or untouched < longest:
        return None
    return (
        f"The crawler has touched no released URL for {format_duration(untouched)}. Check that it is running, and "
        "that it fetches rows which were put back to pending. If such a pause is normal, raise "
        "RECRAWL_RETRY_STALLED_AFTER."
    )


def release_summary(run: Run) -> list[str]:
    """Say in sentences what a run has released and held."""
    counts, noted = run.counts, run.last_try.outcomes_noted
    sentences = [f"{counted(counts.rows_affected, 'URL')} {'would be ' if run.dry_run else ''}put back to pending."]
    if held := held_text(counts.held):
        sentences.append(f"Held: {held}.")
    if noted.finished or noted.failed_again:
        sentences.append(f"Of earlier releases, {noted.finished:,} finished and {noted.failed_again:,} failed again.")
    if counts.urls_unparsed:
        sentences.append(f"No host rule holds {counted(counts.urls_unparsed, 'URL')} with no readable host.")
    return sentences
