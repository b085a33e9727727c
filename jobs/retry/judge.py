"""The retry rules, applied to pages of skipped URLs. A run, `explain` and the listings all ask here."""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

from jobs.crawl.cooldowns import CooldownTable
from jobs.crawl.hosts import Host, HostList
from jobs.crawl.url_reader import UrlPage
from jobs.crawl.urls import UrlTable
from jobs.db.key import Key
from jobs.result import Reason
from jobs.retry.rules import HostTerms, Policy, Turns
from jobs.state.attempts import Attempts, Pasts
from jobs.state.host_states import UNKNOWN_HOST, HostStates
from jobs.state.tables import to_ms
from jobs.sweep.pages import read_ahead

KEPT_BYTES = 12_000_000  # of pages from the first pass, which the second then need not read again
_CACHED_HOSTS = 15_000
_SHORT_LIST = 200  # cooling hosts
_HOST_LIMITS = ("probing", "host_limit")


@dataclass(frozen=True)
class JudgedPage:
    """Skipped URLs in key order. Each list has one item for each URL, which is far quicker than a record for each."""

    keys: list[Key]
    host_names: list[str]  # empty text if the URL has no readable host
    ports: list[int | None]
    url_crcs: list[int]
    attempts: list[int]
    released_at: list[int]
    reasons: list[Reason | None]  # why the URL is held
    probed_hosts: set[str]

    def host(self, row: int) -> Host | None:
        return Host(self.host_names[row], self.ports[row]) if self.host_names[row] else None


_EMPTY_PAGE = JudgedPage([], [], [], [], [], [], [], set())


@dataclass(frozen=True, kw_only=True)
class RetryRecords:
    """What we remember of earlier releases."""

    attempts: Attempts
    hosts: HostStates
    used_turns: Counter[str]  # URLs that each host has had since the last reset began
    is_vouched_for: bool = False  # the operator says that the hosts in scope answer


class Cooling:
    """The cooling hosts. A short list is read for each use, and a long one as often as a tenth of the time allows."""

    def __init__(self, table: CooldownTable | None, clock: Callable[[], datetime]) -> None:
        self._table, self._clock = table, clock
        self._hosts, self._next_read = HostList((), subdomains=False), float("-inf")
        self.hosts()  # A list that cannot be read fails the run, even one with nothing to release.

    def hosts(self) -> HostList:
        if self._table and (started := time.monotonic()) >= self._next_read:
            self._hosts = self._table.active(self._clock())
            took = time.monotonic() - started
            self._next_read = started + 10 * took if len(self._hosts) > _SHORT_LIST else started
        return self._hosts


class Judge:
    def __init__(
        self,
        urls: UrlTable,
        policy: Policy,
        cooling: Cooling,
        records: RetryRecords | None,
        *,
        as_of: datetime,
        scope: HostList | None = None,
    ) -> None:
        """`records` is None while retries are not tracked. `scope` leaves out the URLs of all other hosts."""
        self.policy, self.cooling, self.now = policy, cooling, to_ms(as_of)
        self._urls, self._records, self._scope = urls, records, scope
        self._terms: dict[str, HostTerms] = {}

    def pages(self, after: Key | None, upto: Key) -> Iterator[JudgedPage]:
        """The skipped URLs in (after, upto]. A page may be empty, so that the caller is never kept waiting long."""
        read_pages = self._urls.skipped_pages(self._scope)
        if not self.policy.limits_hosts:
            yield from self._judged(read_pages(after, upto))
            return
        # Whose turn it is on a host is only known once all of its URLs have been seen.
        turns, kept, room, read_again = Turns(), [], KEPT_BYTES, False
        for page in self._judged(read_pages(after, upto)):
            self._apply_for_turns(page, turns)
            read_again = read_again or room <= 0
            if page.keys and not read_again:
                kept.append(pickle.dumps(page))  # which takes a fifth of the memory
                room, after = room - len(kept[-1]), page.keys[-1]
            yield _EMPTY_PAGE
        kept.reverse()
        while kept:
            yield self._with_turns_taken(pickle.loads(kept.pop()), turns)
        for page in self._judged(read_pages(after, upto)) if read_again else ():
            yield self._with_turns_taken(page, turns)

    def without_host_limits(self, page: UrlPage) -> JudgedPage:
        """For URLs that have had their turn already, or of which only the past matters."""
        judged = self._judge(page, self._pasts(page))
        judged.reasons[:] = [None if reason in _HOST_LIMITS else reason for reason in judged.reasons]
        return judged

    def _judged(self, pages: Iterator[UrlPage]) -> Generator[JudgedPage, None, None]:
        """The server finds the next URLs, and their attempts, while we judge these."""
        with (
            closing(read_ahead(map(self._in_scope, pages))) as found,
            closing(read_ahead((page, self._pasts(page)) for page in found)) as with_pasts,
        ):
            for page, pasts in with_pasts:
                yield self._judge(page, pasts) if page.keys else _EMPTY_PAGE

    def _in_scope(self, page: UrlPage) -> UrlPage:
        if (scope := self._scope) is None:
            return page
        names = scope.covered_names(host.name for host in page.hosts if host)
        wanted = [host is not None and host.name in names and host in scope for host in page.hosts]
        return UrlPage._make(list(compress(column, wanted)) for column in page)

    def _pasts(self, page: UrlPage) -> Pasts:
        if self._records and page.keys:
            return self._records.attempts.read(page.keys, page.url_crcs)
        return Pasts.none(len(page.keys))

    def _judge(self, page: UrlPage, pasts: Pasts) -> JudgedPage:
        """A URL that only its host's limit could hold is given that reason, until it wins a turn."""
        names = [host.name if host else "" for host in page.hosts]
        distinct, cooling = set(names), self.cooling.hosts()
        terms, may_be_cooling = self._terms_of(distinct), cooling.covered_names(distinct)
        hold, now, reasons = self.policy.hold, self.now, []
        for host, name, attempts, released_at in zip(page.hosts, names, *pasts, strict=True):
            is_cooling, host_terms = name in may_be_cooling and host is not None and host in cooling, terms[name]
            reasons.append(hold(attempts, released_at, is_cooling, host_terms.past_outage, now) or host_terms.reason)
        ports = [host.port if host else None for host in page.hosts]
        probed = {name for name in distinct if terms[name].is_probed}
        return JudgedPage(page.keys, names, ports, page.url_crcs, pasts.attempts, pasts.released_at, reasons, probed)

    def _terms_of(self, names: set[str]) -> dict[str, HostTerms]:
        """The terms of at least these hosts. A limit is what is left of it."""
        if len(self._terms) > _CACHED_HOSTS:
            self._terms.clear()
        self._terms[""] = HostTerms()  # No host rule can hold a URL that has no host.
        new, records = names.difference(self._terms), self._records
        if records is None:
            self._terms |= dict.fromkeys(new, HostTerms())
            return self._terms
        states = records.hosts.read(new) if self.policy.probing else dict.fromkeys(new, UNKNOWN_HOST)
        for name, state in states.items():
            terms = self.policy.terms(state, self.now, is_vouched_for=records.is_vouched_for)
            if terms.limit and (used := records.used_turns.get(name)):
                terms = terms._replace(limit=max(0, terms.limit - used))
            self._terms[name] = terms
        return self._terms

    def _apply_for_turns(self, page: JudgedPage, turns: Turns) -> None:
        rank, terms = self.policy.rank, self._terms
        for reason, name, released_at, crc in zip(
            page.reasons, page.host_names, page.released_at, page.url_crcs, strict=True
        ):
            if reason in _HOST_LIMITS and (limit := terms[name].limit):
                turns.apply(name, rank(released_at, crc), limit)

    def _with_turns_taken(self, page: JudgedPage, turns: Turns) -> JudgedPage:
        rank = self.policy.rank
        for row, reason in enumerate(page.reasons if turns else ()):
            if reason in _HOST_LIMITS and turns.take(
                page.host_names[row], rank(page.released_at[row], page.url_crcs[row])
            ):
                page.reasons[row] = None
        return page
