"""Reads pages of skipped URLs, and asks the policy about each. A run, `explain` and the listings all come here."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from typing import NamedTuple

from jobs.db.key import Key
from jobs.queue.ledger.attempts import Attempts, never_released
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.policy.decision import WAITING_FOR_A_TURN, Hold, HostTerms, Policy, Reason, Url
from jobs.queue.policy.host_control import UNKNOWN_HOST
from jobs.queue.policy.turns import Turns
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.state.tables import to_ms
from jobs.sweep.pages import read_ahead

KEPT_BYTES = 12_000_000  # of pages from the first pass, which the second then need not read again
_CACHED_HOSTS = 15_000
_SHORT_LIST = 200  # cooling hosts
_NO_TERMS = HostTerms()


class Verdict(NamedTuple):
    url: Url
    hold: Hold | None  # None if it is to be released
    is_probe: bool

    @property
    def reason(self) -> Reason | None:
        return self.hold.reason if self.hold else None

    @property
    def waits_for_a_turn(self) -> bool:
        return self.hold is not None and self.hold.reason in WAITING_FOR_A_TURN


Page = list[Verdict]  # in key order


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
        self._terms: dict[str, HostTerms] = {}  # by the host's name, without any cooldown

    def pages(self, after: Key | None, upto: Key) -> Iterator[Page]:
        """The skipped URLs in (after, upto]. A page may be empty, so that the caller is never kept waiting long.

        Whose turn it is on a host is only known once all of its URLs have been seen. So from the first URL that applies
        for a turn, the pages are gone through twice.
        """
        read_pages, turns, kept = self._urls.skipped_pages(self._scope), Turns(self.policy.rank), _KeptPages()
        for page in self._judged(read_pages(after, upto)):
            self._apply_for_turns(page, turns)
            if page and (not turns or kept.add(page)):
                after = page[-1].url.key
            yield [] if turns else page
        for page in kept.take_all():
            yield _with_turns_taken(page, turns)
        if kept.has_overflowed:
            for page in self._judged(read_pages(after, upto)):
                yield _with_turns_taken(page, turns)

    def without_host_limits(self, page: UrlPage) -> Page:
        """For URLs that have had their turn already, or of which only the past matters."""
        verdicts = self._judge(self._with_pasts(page))
        return [verdict._replace(hold=None) if verdict.waits_for_a_turn else verdict for verdict in verdicts]

    def _judged(self, pages: Iterator[UrlPage]) -> Generator[Page, None, None]:
        """The server finds the next URLs, and their attempts, while we judge these."""
        with (
            closing(read_ahead(map(self._in_scope, pages))) as found,
            closing(read_ahead(map(self._with_pasts, found))) as with_pasts,
        ):
            for urls in with_pasts:
                yield self._judge(urls) if urls else []

    def _in_scope(self, page: UrlPage) -> UrlPage:
        if (scope := self._scope) is None:
            return page
        names = scope.covered_names(host.name for host in page.hosts if host)
        wanted = [host is not None and host.name in names and host in scope for host in page.hosts]
        return UrlPage._make(list(compress(column, wanted)) for column in page)

    def _with_pasts(self, page: UrlPage) -> list[Url]:
        return self._records.attempts.read(page) if self._records and page.keys else never_released(page)

    def _judge(self, urls: list[Url]) -> Page:
        names, cooling = {url.host for url in urls}, self.cooling.hosts()
        self._look_up_terms(names)
        may_be_cooling, page = cooling.covered_names(names), []
        for url in urls:
            terms = self._terms.get(url.host, _NO_TERMS)
            if url.host in may_be_cooling and (end := cooling.end_for(Host(url.host, url.port))):
                terms = HostTerms(terms.allowance, to_ms(end))
            page.append(Verdict(url, self.policy.decide(url, terms, self.now), terms.allowance.is_probe))
        return page

    def _look_up_terms(self, names: set[str]) -> None:
        records, controller = self._records, self.policy.hosts
        if records is None or not controller.limits_hosts:
            return
        if len(self._terms) > _CACHED_HOSTS:
            self._terms.clear()
        new = names.difference(self._terms, [""])
        states = records.hosts.read(new) if controller.probe_waits else dict.fromkeys(new, UNKNOWN_HOST)
        for name, state in states.items():
            used = records.used_turns[name]
            allowance = controller.allowance(state, self.now, used=used, is_vouched_for=records.is_vouched_for)
            self._terms[name] = HostTerms(allowance)

    def _apply_for_turns(self, page: Page, turns: Turns) -> None:
        for verdict in page:
            if verdict.waits_for_a_turn and (count := self._terms[verdict.url.host].allowance.turns):
                turns.apply(verdict.url, count)


def _with_turns_taken(page: Page, turns: Turns) -> Page:
    return [
        Verdict(verdict.url, None, verdict.is_probe)
        if verdict.waits_for_a_turn and turns.take(verdict.url)
        else verdict
        for verdict in page
    ]


class _KeptPages:
    """A queue of pages, up to `KEPT_BYTES`. They are pickled by column, which takes a fifth of the memory."""

    def __init__(self) -> None:
        self._packed: deque[bytes] = deque()
        self._room = KEPT_BYTES
        self.has_overflowed = False

    def add(self, page: Page) -> bool:
        """Whether there was room."""
        if self._room <= 0:
            self.has_overflowed = True
            return False
        urls, holds, probes = zip(*page, strict=True)
        self._packed.append(pickle.dumps((list(zip(*urls, strict=True)), holds, probes)))
        self._room -= len(self._packed[-1])
        return True

    def take_all(self) -> Iterator[Page]:
        while self._packed:
            url_columns, holds, probes = pickle.loads(self._packed.popleft())
            yield list(map(Verdict, map(Url, *url_columns), holds, probes))
