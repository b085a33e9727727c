"""One pass over the skipped URLs, which reads them and their pasts and has them judged."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import compress
from typing import NamedTuple

from jobs.db.key import Key
from jobs.queue.judge import Judge
from jobs.queue.ledger.bookkeeping import Bookkeeper
from jobs.queue.ledger.bulk import IdSet
from jobs.queue.policy.decision import NO_PAST, Past, Reason
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.sweep.pages import read_ahead

_FREE_READING = 0.25  # seconds


class HostHolds:
    """The hosts that are cooling or paused. They are read for each batch, if that takes at most 5% of the time."""

    def __init__(self, read_cooling: Callable[[], HostList], read_paused: Callable[[], HostList]) -> None:
        self._read_cooling, self._read_paused = read_cooling, read_paused
        self._began, self._spent = time.monotonic(), 0.0
        self.refresh()  # A list that cannot be read fails the run, even one with nothing to release.

    def refresh(self) -> "HostHolds":
        started = time.monotonic()
        if self._spent < _FREE_READING + (started - self._began) / 20:
            self.cooling, self.paused = self._read_cooling(), self._read_paused()
            self._spent += time.monotonic() - started
        return self


class JudgedPage(NamedTuple):
    rows: UrlPage
    pasts: list[Past]
    reasons: list[Reason | None]  # None for a URL that is to be released


class Survey:
    def __init__(
        self, urls: UrlTable, judge: Judge, holds: HostHolds, books: Bookkeeper | None, scope: HostList | None
    ) -> None:
        """`books` is None while retries are not tracked. `scope` leaves out the URLs of all other hosts."""
        self.urls, self.judge, self.holds, self.books, self._scope = urls, judge, holds, books, scope
        self.seen = IdSet()  # of the URLs that have a past

    def pages(self, after: Key | None, upto: Key) -> Generator[JudgedPage, None, None]:
        """The skipped URLs in (after, upto]. A page may be empty, so that the caller is never kept waiting long."""
        # The server finds the next URLs, and their pasts, while we judge these.
        with (
            closing(read_ahead(map(self._in_scope, self.urls.skipped_pages(self._scope)(after, upto)))) as found,
            closing(read_ahead(map(self._with_pasts, found))) as with_pasts,
        ):
            for rows, pasts in with_pasts:
                yield self._judged(rows, pasts)

    def settled_pages(self) -> Iterator[JudgedPage]:
        """All of them, with no hold on those that get a turn. Finding these may take a pass of its own."""
        upto, policy, winners = self.urls.last_key(), self.judge.policy, set()
        if policy.probing or policy.has_caps:
            for _ in self.pages(None, upto):
                pass
            winners = {each.key for each in self.judge.turns.winners()}
        for rows, pasts, reasons in self.pages(None, upto):
            lifted = [None if key in winners else reason for key, reason in zip(rows.keys, reasons, strict=True)]
            yield JudgedPage(rows, pasts, lifted)

    def _in_scope(self, page: UrlPage) -> UrlPage:
        return page if self._scope is None else page.of_hosts(self._scope)

    def _with_pasts(self, page: UrlPage) -> tuple[UrlPage, list[Past]]:
        return page, self.books.failed_urls.pasts_of(page) if self.books else [NO_PAST] * len(page.keys)

    def _judged(self, rows: UrlPage, pasts: list[Past]) -> JudgedPage:
        if self.books:
            ids = self.books.failed_urls.ids(rows.keys)
            self.seen.add(compress(ids, (past is not NO_PAST for past in pasts)))
            # These have failed since the outcomes were noted. The next run notes that, and until then they wait.
            if unnoted := self.books.open_ids and self.books.open_ids.among(ids):
                is_noted = [each not in unnoted for each in ids]
                rows, pasts = rows.only(is_noted), list(compress(pasts, is_noted))
        reasons = self.judge.reasons(rows, pasts, cooling=self.holds.cooling, paused=self.holds.paused)
        return JudgedPage(rows, pasts, reasons)
