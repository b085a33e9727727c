"""What a reset would do with skipped URLs if it ran now, and when it can release those that it would hold."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from config.times import EPOCH, from_ms, to_ms
from jobs.db.key import Key
from jobs.queue.backlog import Backlog, HostCounts
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.ledger.ledger import Ledger, Noted
from jobs.queue.policy.limits import RetryLimits
from jobs.queue.policy.records import UNKNOWN_HOST, HostState, Past, UpOrDown
from jobs.queue.policy.rules import Allowance, Reason, backoff_end, next_probe, next_slot, why_held
from jobs.queue.release_times import NEVER, RunTimes, run_of_its_slot
from jobs.queue.reset import Request, prepare_survey
from jobs.queue.survey import JudgedPage
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.hosts import Host

_HOSTS_PER_READ = 1000


class JudgedUrl(NamedTuple):
    """A skipped URL, as the rules see it."""

    key: Key
    name: str  # of its host, or empty
    port: int | None
    crc: int
    error: str
    past: Past
    reason: Reason | None  # None if a reset would release it now


class HostOutlook(NamedTuple):
    """What the release times of a host's URLs depend on."""

    state: HostState
    if_it_fails: HostState  # with the earliest time from which it may count as silent
    allowance: Allowance | None
    urls: int  # skipped or released, which may compete under its cap
    silent_since: datetime | None


class HostRow(NamedTuple):
    """All that is shown of a host. The names of the fields are the keys in the JSON of `recrawl hosts`."""

    host: str
    skipped: int
    held: int  # skipped URLs that a reset would not release now
    finished: int  # this and the next two count released URLs, and are 0 unless retries are tracked
    failed_again: int
    pending: int
    state: UpOrDown
    next_probe_at: datetime | None
    silent_since: datetime | None
    error: str | None  # of its last skipped row
    rules: tuple[int, ...]  # the lines of those that apply to that row
    paused: bool


class Forecast:
    """It takes the first two steps of a reset, on scratch tables. So it writes nothing, and needs none of ours."""

    def __init__(self, queue: CrawlQueue, now: datetime, hosts: Sequence[Host] = ()) -> None:
        """`hosts` limits it to those. A host's URLs share its turns whatever their ports, so ports are ignored."""
        self.queue, self.now = queue, now
        self.policy, self.urls = self.queue.policy, self.queue.verified_urls(with_errors=True)
        self.urls.reader()
        self.queue.verify_cooldowns()
        scope = self.queue.host_list(Host(host.name) for host in hosts) if hosts else None
        holds, ledger = self.queue.host_holds(lambda: now), None
        if queue.settings.tracks_retries:
            store = queue.store
            ledger = Ledger(self.urls, self.policy, store.for_reading(), to_ms(now), scope, scratch=store.scratch())
        noted = ledger.note_outcomes() if ledger else Noted()
        request = Request(now=now, hosts=scope, is_preview=True)
        self.survey = prepare_survey(self.queue, self.urls, request, holds, ledger, noted)
        self._resets = RunTimes(queue.settings.reset_schedule, max(to_ms(now), queue.reset_paused_until()))
        self._requeues = RunTimes(queue.settings.cooldown_schedule, to_ms(now))
        self._now = to_ms(now)

    def all_pages(self) -> Iterator[JudgedPage]:
        """Judge every skipped URL. Under a cap they are counted first, because `outlooks` needs that."""
        if self.policy.has_caps:
            _ = self.backlog
        return self.survey.all_pages()

    def judged_urls(self, page: JudgedPage) -> Iterator[JudgedUrl]:
        return map(JudgedUrl, *page.rows, self.survey.pasts_of(page.rows), page.reasons)

    def host_states(self, names: Collection[str]) -> dict[str, HostState]:
        ledger = self.survey.ledger
        return ledger.hosts.read(names) if ledger else dict.fromkeys(names, UNKNOWN_HOST)

    def host_rows(self, counts: Iterator[HostCounts]) -> Iterator[HostRow]:
        """Add to each host's counts what the ledger knows of it."""
        while some := list(islice(counts, _HOSTS_PER_READ)):
            states = self.host_states({host.name for host in some})
            paused = self.survey.holds.paused.covered_names(states)
            for name, skipped, held, error in some:
                yield HostRow(
                    host=name,
                    skipped=skipped,
                    held=held,
                    finished=states[name].finished,
                    failed_again=states[name].failed_again,
                    pending=self.survey.noted.pending[name],
                    state=states[name].up_or_down,
                    next_probe_at=self.next_probe_at(states[name]),
                    silent_since=silent_since(states[name]),
                    error=error or None,
                    rules=self.policy.limits_for(name, error or "").rules,
                    paused=name in paused,
                )

    def limits(self, url: JudgedUrl) -> RetryLimits:
        return self.policy.limits_for(url.name, url.error)

    def outlooks(self, names: Collection[str]) -> dict[str, HostOutlook]:
        noted, skipped = self.survey.noted, self.backlog.skipped_of(names) if self.policy.has_caps else {}
        outlooks = {}
        for name, state in self.host_states(names).items():
            state = state.trusted(self._now)
            # A silence counts from the release that failed, and an older release may still fail.
            first_failure = min(
                state.silent_since or self._now, noted.oldest_pending if name in noted.pending else self._now
            )
            outlooks[name] = HostOutlook(
                state=state,
                if_it_fails=HostState(silent_since=first_failure),
                allowance=self.survey.judge.allowance_of(name),
                urls=skipped.get(name, 0) + noted.pending[name],
                silent_since=silent_since(state),
            )
        return outlooks

    @cached_property
    def backlog(self) -> Backlog:
        return Backlog(self.survey.all_pages())

    def may_compete(self, url: JudgedUrl) -> bool:
        """Whether the URL's fate or its release time can depend on its host's other URLs."""
        allowance = self.survey.judge.allowance_of(url.name)
        return self.policy.has_caps or (url.reason == "probing" and allowance is not None and allowance.turns > 0)

    def until(self, url: JudgedUrl) -> datetime | None:
        """When the URL's hold ends at the latest, if that is a matter of time."""
        if url.reason == "probing":
            return self.next_slot_at(url)
        return (
            from_ms(max(self._ends_of_holds(url, self.limits(url))))
            if url.reason in ("paused", "cooldown", "backoff")
            else None
        )

    def held_as(self, url: JudgedUrl) -> str | None:
        """Name the pause or the cooldown that holds the URL, as it was entered."""
        if url.reason not in ("paused", "cooldown"):
            return None
        holds = self.survey.holds
        entry = (holds.paused if url.reason == "paused" else holds.cooling).entry_for(Host(url.name, url.port))
        return entry and str(entry)

    def next_release_at(self, url: JudgedUrl, host: HostOutlook) -> datetime | None:
        """Find the run that releases the URL at the latest, if nothing changes. None if no run will."""
        reason = url.reason
        if reason == "paused":  # That may hide that it is parked too.
            reason = why_held(url.crc, url.past, self.limits(url), None, self._now)
        return None if reason in ("rule", "parked") else _time_of_run(self._latest_run(url, host))

    def _latest_run(self, url: JudgedUrl, host: HostOutlook) -> int:
        limits = self.limits(url)
        resets, allowance, cap = self._resets, host.allowance, limits.max_per_host
        # Under a cap, the URL that has waited longest goes first. So each of the others can go ahead of it only once.
        delay = max(0, host.urls - 1) // cap if cap and url.name else 0
        if url.reason is None and allowance is None and not url.past.failures:  # A URL that becomes due ranks after it.
            return resets.first_from(self._now)

        wait_end, pause_end, cooldown_end = self._ends_of_holds(url, limits)
        free_at = max(wait_end, pause_end, cooldown_end)
        if allowance is None:
            is_requeued = self.queue.settings.cooldown_requeue and not cap and free_at == cooldown_end > self._now
            requeue = self._requeues.first_from(free_at) if is_requeued else NEVER
            return min(requeue, resets.later(resets.first_from(free_at), delay))
        # Only its slot is certain, because another URL may take a turn from it.
        # A slot that falls in a cooldown is made up, but not one that falls in a backoff or in a pause.
        due_at = max(wait_end, pause_end)
        after = due_at if due_at > self._now else allowance.slots_since
        return run_of_its_slot(resets, url.crc, host.if_it_fails, after=after, not_before=free_at, delay=delay)

    def _ends_of_holds(self, url: JudgedUrl, limits: RetryLimits) -> tuple[int, int, int]:
        """When its backoff, its host's pause and its host's cooldown end. Each is 0 if there is none."""
        backoff = backoff_end(url.crc, url.past, limits)
        if url.reason not in ("paused", "cooldown"):
            return backoff, 0, 0
        host, holds = Host(url.name, url.port), self.survey.holds
        return backoff, to_ms(holds.paused.end_for(host) or EPOCH), to_ms(holds.cooling.end_for(host) or EPOCH)

    def next_slot_at(self, url: JudgedUrl) -> datetime | None:
        """The URL's next slot in which it is due, as long as its host stays as it is."""
        allowance = self.survey.judge.allowance_of(url.name)
        due = self.now if url.reason in (None, "probing", "host_limit") else self.until(url)
        if allowance is None or due is None or due >= FOR_EVER:
            return None
        return from_ms(next_slot(url.crc, allowance.period, to_ms(due)))

    def next_probe_at(self, state: HostState) -> datetime | None:
        """The first reset that may probe a silent host."""
        if not (self.policy.probing and (moment := next_probe(self.policy.probing, state))):
            return None
        return _time_of_run(self._resets.first_from(moment))


@lru_cache(maxsize=4096)
def _time_of_run(run: int) -> datetime | None:
    return from_ms(run) if run < NEVER else None


def silent_since(state: HostState) -> datetime | None:
    return from_ms(state.silent_since) if state.silent_since else None
