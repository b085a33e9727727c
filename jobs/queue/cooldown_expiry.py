"""The cooldown job: it removes the cooldowns that have ended, and may first release their hosts' URLs."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import sqlalchemy as sa
import structlog

from config.wording import counted
from jobs.db.footprint import Footprint
from jobs.db.key import load_keys
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.reset import Request, release_summary, reset
from jobs.queue.tables.cooldowns import CooldownTable, Entry
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.urls import UrlTable
from jobs.result import START, Counts, Finding, Run, TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.state.checkpoint import Progress
from jobs.state.schema import RUNS
from jobs.sweep.throttle import Throttle

log = structlog.get_logger()

_EXPIRY_BATCH = 300
_REST_PER_REQUEUE = 9  # times as long as it took, so that requeueing takes at most a tenth of the time


class CooldownJob(Job):
    name = "cooldown"
    is_built_in = True
    has_own_lease = False

    def __init__(self, queue: CrawlQueue) -> None:
        self._queue = queue
        self.schedule, self._requeues = queue.settings.cooldown_schedule, queue.settings.cooldown_requeue

    def footprint(self) -> Footprint:
        return self._queue.cooldown_footprint()

    def preflight(self) -> None:
        cooldowns = self._queue.open_cooldowns()
        cooldowns.verify()
        cooldowns.verify_requeue()
        for warning in cooldowns.warnings():
            log.warning("check the settings", detail=warning)

    def findings(self, now: datetime) -> Iterator[Finding]:
        if self._requeues:
            yield _requeue_finding(self._queue.open_urls())

    def run(self, ctx: RunContext) -> TryResult:
        """Release the URLs first, and only then remove the cooldowns, so that a crash in between loses none."""
        cooldowns, result = self._queue.open_cooldowns(), TryResult()
        # A resumed sweep has passed over the hosts that expired since the run began, so they are left to the next run.
        expired = cooldowns.expired(ctx.checkpoint.run.started_at)
        if self._requeues:
            cooldowns.verify_requeue()
            cooling = cooldowns.active(ctx.clock())
            ended = ((entry.host, entry.end) for entry in expired if entry.host and entry.host not in cooling)
            scope = HostList(ended, subdomains=cooldowns.subdomains)
            if scope or ctx.checkpoint.postponed:
                if _is_resting(ctx):
                    return result  # The cooldowns stay, and one later requeue serves them all.
                # A status that matches nothing would expire the cooldowns and release no URL.
                urls = self._queue.verified_urls()
                result = reset(ctx, self._queue, urls, Request.of(ctx, scope, is_requeue=True))
                if result.rows_locked:
                    expired = _with_no_url_waiting(ctx, urls, expired, subdomains=cooldowns.subdomains)
        if expired and cooldowns.hazard:
            log.warning("no usable key", job=ctx.job, detail=cooldowns.hazard)
        throttle = Throttle(ctx, self._queue.throttles)
        for start in range(0, len(expired), _EXPIRY_BATCH):
            throttle.wait()
            _expire(ctx, cooldowns, expired[start : start + _EXPIRY_BATCH])
        return result

    def summary(self, run: Run) -> list[str]:
        expired = f"{counted(run.counts.cooldowns_expired, 'cooldown')} {'would be ' if run.dry_run else ''}expired."
        return [expired, *release_summary(run)]


def _is_resting(ctx: RunContext) -> bool:
    """Whether the last requeue was too recent for the time that it took. A manual or resumed run never rests."""
    if not ctx.checkpoint.run.scheduled_at or ctx.checkpoint.position != START:
        return False
    state = ctx.checkpoint.state
    runs = state.table(RUNS)
    # Only a run that went through the URLs has a position. Further tries mostly wait for locks, which is no work.
    requeues = state.ours(runs, ctx.job) & runs.c.position.is_not(None) & (runs.c.status == "success")
    query = sa.select(runs.c.finished_at, runs.c.duration_seconds).where(requeues, runs.c.tries == 1)
    with state.database.connect() as conn:
        last = conn.execute(query.order_by(runs.c.id.desc()).limit(1)).first()
    if last is None:
        return False
    since: timedelta = ctx.clock() - last.finished_at
    return timedelta(0) <= since < timedelta(seconds=_REST_PER_REQUEUE * last.duration_seconds)


def _with_no_url_waiting(ctx: RunContext, urls: UrlTable, expired: list[Entry], *, subdomains: bool) -> list[Entry]:
    """A cooldown stays while one of its URLs is locked, because only its expiry brings a run back to that URL."""
    waiting = {host for keys in ctx.checkpoint.postponed.values() for host in urls.read(load_keys(keys)).hosts if host}

    def is_done(entry: Entry) -> bool:
        covered = HostList([(entry.host, entry.end)], subdomains=subdomains)
        return not any(host in covered for host in waiting)

    return list(filter(is_done, expired))


def _expire(ctx: RunContext, cooldowns: CooldownTable, entries: list[Entry]) -> None:
    if ctx.is_dry_run:
        ctx.checkpoint.record(Progress(counts=Counts(cooldowns_expired=len(entries))))
    else:
        ctx.write(lambda conn: Progress(counts=Counts(cooldowns_expired=cooldowns.expire(conn, entries))))


def _requeue_finding(urls: UrlTable) -> Finding:
    if index := urls.host_index:
        return Finding("ok", "requeue", f"A host's URLs are found through the index `{index.name}`.")
    table = urls.table.name
    cost = f"Each requeue goes through `{table}`, so ended cooldowns are gathered to take at most a tenth of the time."
    if (host := urls.host_column) is None:
        advice = "If the table has a host column, set RECRAWL_URLS_HOST_COLUMN to it and give it an index."
    else:
        advice = f"This index would help: CREATE INDEX {table}_by_host ON {table} ({host.name})"
    return Finding("ok", "requeue", f"{cost} {advice}")
