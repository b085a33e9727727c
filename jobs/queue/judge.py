"""Reads pages of skipped URLs, and asks the policy about each. A run, `explain` and the listings all come here."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

from config.times import to_ms
from jobs.db.key import Key
from jobs.queue.ledger.attempts import Attempts, Pasts, no_pasts, url_at
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.policy.crawler_pace import CrawlerPace
from jobs.queue.policy.decision import WAITING_FOR_A_TURN, Policy, Terms, Url
from jobs.queue.policy.turns import Turns
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.queue.verdicts import NO_ROWS, JudgedPage, Ruling
from jobs.sweep.pages import read_ahead

KEPT_BYTES = 20_000_000  # of pages from the first pass, which the second then need not read again
_CACHED_HOSTS, _CACHED_RULINGS = 15_000, 40_000
_BYTES_PER_ROW, _BYTES_PER_SHARED = 16, 200  # roughly, beside what is pickled
_NO_CRC = -1
_FREE_READING = 0.25  # seconds


@dataclass(frozen=True, kw_only=True)
class RetryRecords:
    """What we remember of earlier releases."""

    attempts: Attempts
    hosts: HostStates
    used_turns: Counter[str]  # URLs that each host has had since the last reset began
    pace: CrawlerPace
    is_vouched_for: bool = False  # the operator says that the hosts in scope answer


class Cooling:
    """The cooling hosts. They are read for each use, as long as that takes no more than a tenth of the time."""

    def __init__(self, table: CooldownTable | None, clock: Callable[[], datetime]) -> None:
        self._table, self._clock = table, clock
        self._hosts, self._began, self._spent = HostList((), subdomains=False), time.monotonic(), 0.0
        self.hosts()  # A list that cannot be read fails the run, even one with nothing to release.

    def hosts(self) -> HostList:
        started = time.monotonic()
        if self._table and self._spent < _FREE_READING + (started - self._began) / 10:
            self._hosts = self._table.active(self._clock())
            self._spent += time.monotonic() - started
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
        self._terms: dict[tuple[str, str], Terms] = {}  # by the host's name and the error, without any cooldown
        self._rulings: dict[tuple[str, str, tuple[int, int]], Ruling] = {}  # by those two, and the past
        self._blamed_crcs: set[int] = set()  # that those terms name

    def pages(self, after: Key | None, upto: Key) -> Iterator[JudgedPage]:
        """The skipped URLs in (after, upto]. A page may be empty, so that the caller is never kept waiting long.

        Whose turn it is on a host is only known once all of its URLs have been seen. So from the first URL that applies
        for a turn, the pages are gone through twice.
        """
        read_pages, turns, kept = self._urls.skipped_pages(self._scope), Turns(self.policy.rank), _KeptPages()
        for page in self._judged(read_pages(after, upto)):
            for url, _, terms in map(page.verdict, page.applicants()):
                turns.apply(url, terms)
            if page and (not turns or kept.add(page)):
                after = page.rows.keys[-1]
            yield NO_ROWS if turns else page
        for page in kept.take_all():
            yield _with_turns_taken(page, turns)
        if kept.has_overflowed:
            for page in self._judged(read_pages(after, upto)):
                yield _with_turns_taken(page, turns)

    def without_host_limits(self, rows: UrlPage) -> JudgedPage:
        """For URLs that have had their turn already, or of which only the past matters."""
        page = self._judge(*self._with_pasts(rows))
        for place, ruling in enumerate(page.rulings):
            if ruling.reason in WAITING_FOR_A_TURN:
                page.lift_hold(place)
        return page

    def _judged(self, pages: Iterator[UrlPage]) -> Generator[JudgedPage, None, None]:
        """The server finds the next URLs, and their attempts, while we judge these."""
        with (
            closing(read_ahead(map(self._in_scope, pages))) as found,
            closing(read_ahead(map(self._with_pasts, found))) as with_pasts,
        ):
            for rows, pasts in with_pasts:
                yield self._judge(rows, pasts) if pasts else NO_ROWS

    def _in_scope(self, page: UrlPage) -> UrlPage:
        if (scope := self._scope) is None:
            return page
        names = scope.covered_names(host.name for host in page.hosts if host)
        wanted = [host is not None and host.name in names and host in scope for host in page.hosts]
        return UrlPage._make(list(compress(column, wanted)) for column in page)

    def _with_pasts(self, page: UrlPage) -> tuple[UrlPage, Pasts]:
        return page, self._records.attempts.pasts_of(page) if self._records and page.keys else no_pasts(page)

    def _judge(self, rows: UrlPage, pasts: Pasts) -> JudgedPage:
        if len(self._terms) > _CACHED_HOSTS or len(self._rulings) > _CACHED_RULINGS:
            self._terms.clear()
            self._rulings.clear()
            self._blamed_crcs.clear()
        names = [host.name if host else "" for host in rows.hosts]
        errors = rows.errors if self.policy.needs_errors else [""] * len(names)
        cases = list(zip(names, errors, pasts, strict=True))
        known = list(map(self._rulings.get, cases))
        new = {case for case, ruling in zip(cases, known, strict=True) if ruling is None}
        self._look_up_terms({(name, error) for name, error, _ in new})
        for name, error, past in new:
            any_such_url = Url(None, name, None, _NO_CRC, *past)
            self._rulings[name, error, past] = Ruling.on(any_such_url, self._terms[name, error], self.now)
        rulings = [self._rulings[case] if ruling is None else ruling for case, ruling in zip(cases, known, strict=True)]
        page = JudgedPage(rows, pasts, rulings, self.now)
        self._rule_on_single_urls(page, names)
        return page

    def _rule_on_single_urls(self, page: JudgedPage, names: list[str]) -> None:
        """A cooldown may be for one port, and may begin in mid-run. And a URL's blame or wait may go by its CRC."""
        cooling, rows = self.cooling.hosts(), page.rows
        may_be_cooling = cooling.covered_names(names) if cooling else set()
        has_spread_waits = self._records is not None and self._records.pace.is_slow
        for place, (name, crc) in enumerate(zip(names, rows.url_crcs, strict=True)):
            if name in may_be_cooling or crc in self._blamed_crcs or (has_spread_waits and page.pasts[place][0]):
                url, terms = url_at(rows, page.pasts, place), page.rulings[place].terms
                if name in may_be_cooling and (end := cooling.end_for(Host(name, url.port))):
                    terms = Terms(terms.limits, terms.allowance, terms.used, cooling_until=to_ms(end))
                page.rulings[place] = Ruling.on(url, terms, self.now)

    def _look_up_terms(self, cases: set[tuple[str, str]]) -> None:
        """Each case is a host's name and an error. Equal terms are one object, which keeps the kept pages small."""
        new, policy, records = cases.difference(self._terms), self.policy, self._records
        states = records.hosts.read({name for name, _ in new if name}) if records and policy.hosts.probe else {}
        distinct: dict[Terms, Terms] = {}
        for name, error in new:
            terms = Terms(policy.limits_for(name, error), used=records.used_turns[name] if records else 0)
            if records and name in states:
                allowance = policy.hosts.allowance(
                    states[name],
                    self.now,
                    used=terms.used,
                    crawler_is_slow=records.pace.is_slow,
                    is_vouched_for=records.is_vouched_for,
                )
                terms = Terms(terms.limits, allowance, terms.used)
                self._blamed_crcs.update(stamp.crc for stamp in allowance.not_excused)
            self._terms[name, error] = distinct.setdefault(terms, terms)


def _with_turns_taken(page: JudgedPage, turns: Turns) -> JudgedPage:
    for place in page.applicants():
        url, _, terms = page.verdict(place)
        if turns.take(url, terms):
            page.lift_hold(place)
    return page


class _KeptPages:
    """A queue of pages, up to `KEPT_BYTES`.

    What is a row's own is pickled, which takes a fifth of the memory. Hosts and rulings are shared, and are not.
    """

    def __init__(self) -> None:
        self._pages: deque[tuple[bytes, list[Host | None], list[Ruling]]] = deque()
        self._room, self._shared = KEPT_BYTES, set[int]()
        self.has_overflowed = False

    def add(self, page: JudgedPage) -> bool:
        """Whether there was room."""
        if self._room <= 0:
            self.has_overflowed = True
            return False
        (keys, hosts, crcs, errors), shared_before = page.rows, len(self._shared)
        packed = pickle.dumps((keys, crcs, errors, page.pasts, page.now))
        self._pages.append((packed, hosts, page.rulings))
        self._shared.update(map(id, hosts), map(id, page.rulings))
        self._room -= len(packed) + _BYTES_PER_ROW * len(page) + _BYTES_PER_SHARED * (len(self._shared) - shared_before)
        return True

    def take_all(self) -> Iterator[JudgedPage]:
        while self._pages:
            packed, hosts, rulings = self._pages.popleft()
            keys, crcs, errors, pasts, now = pickle.loads(packed)
            yield JudgedPage(UrlPage(keys, hosts, crcs, errors), pasts, rulings, now)
