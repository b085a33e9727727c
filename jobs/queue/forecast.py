"""What a reset would do with skipped URLs if it ran now, and when it can release those that it would hold."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from config.times import EPOCH, from_ms, to_ms
from jobs.db.key import Key
from jobs.queue.backlog import HostCounts
from jobs.queue.crawl_queue import CrawlQueue
from jobs.queue.ledger.ledger import Ledger, Noted
from jobs.queue.policy.limits import RetryLimits
from jobs.queue.policy.records import UNKNOWN_HOST, HostState, Past, UpOrDown
from jobs.queue.policy.rules import Reason, backoff_end, next_probe, next_slot
from jobs.queue.reset import Request, prepare_survey
from jobs.queue.survey import JudgedPage
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.hosts import Host

_HOSTS_PER_READ = 1000


class JudgedUrl(NamedTuple):
    """A skipped URL, as the rules see it."""

    key: Key
    host: Host | None
    crc: int
    error: str
    past: Past
    reason: Reason | None  # None if a reset would release it now

    @property
    def name(self) -> str:
        return self.host.name if self.host else ""


@dataclass(frozen=True, kw_only=True)
class HostRow:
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
        noted = ledger.note_outcomes(holds.paused) if ledger else Noted()
        request = Request(now=now, hosts=scope, is_preview=True)
        self.survey = prepare_survey(self.queue, self.urls, request, holds, ledger, noted)
        self._first_run = lru_cache(maxsize=32_768)(self._first_run_from)

    def judged_urls(self, page: JudgedPage) -> Iterator[JudgedUrl]:
        rows = page.rows
        return map(
            JudgedUrl, rows.keys, rows.hosts, rows.url_crcs, rows.errors, self.survey.pasts_of(rows), page.reasons
        )

    def host_states(self, names: Collection[str]) -> dict[str, HostState]:
        ledger = self.survey.ledger
        return ledger.hosts.read(names) if ledger else dict.fromkeys(names, UNKNOWN_HOST)

    def host_rows(self, counts: Iterator[HostCounts]) -> Iterator[HostRow]:
        """Add to each host's counts what the ledger knows of it."""
        while some := list(islice(counts, _HOSTS_PER_READ)):
            states = self.host_states({host.name for host in some})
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
                )

    def limits(self, url: JudgedUrl) -> RetryLimits:
        return self.policy.limits_for(url.name, url.error)

    def until(self, url: JudgedUrl) -> datetime | None:
        """When the URL's hold ends at the latest, if that is a matter of time."""
        if url.reason == "probing":
            return self.next_slot_at(url)
        if url.reason not in ("paused", "cooldown", "backoff"):
            return None
        holds = self.survey.holds
        ends = [hosts.end_for(url.host) for hosts in (holds.paused, holds.cooling) if hosts and url.host]
        return max([from_ms(backoff_end(url.crc, url.past, self.limits(url))), *filter(None, ends)])

    def next_release_at(self, url: JudgedUrl) -> datetime | None:
        until = self.until(url) if url.reason else self.now
        if until is None or until >= FOR_EVER:
            return None
        is_requeued = url.reason == "cooldown" and url.host and until == self.survey.holds.cooling.end_for(url.host)
        if url.reason != "cooldown" and self.queue.settings.reset_schedule.fields:
            # Such a schedule has only whole minutes, and there are few enough of those to remember.
            until += -(until - EPOCH) % timedelta(minutes=1)
        return self._first_run(until, bool(is_requeued) and self.queue.settings.cooldown_requeue)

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
        return self._first_run(max(self.now, from_ms(moment)), False)

    def _first_run_from(self, moment: datetime, is_requeue: bool) -> datetime | None:
        settings = self.queue.settings
        schedule = settings.cooldown_schedule if is_requeue else settings.reset_schedule
        return schedule.next_after(moment - timedelta(milliseconds=1))


def silent_since(state: HostState) -> datetime | None:
    return from_ms(state.silent_since) if state.silent_since else None
