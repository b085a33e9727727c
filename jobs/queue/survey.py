"""One pass over the skipped URLs, which reads them and their pasts and has them judged."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import compress, repeat
from operator import is_not, not_
from typing import NamedTuple

from jobs.db.key import Key
from jobs.queue.crawl_queue import HostHolds
from jobs.queue.judge import Judge
from jobs.queue.ledger.bulk import IdSet
from jobs.queue.ledger.ledger import Ledger, Noted
from jobs.queue.policy.records import NO_PAST, Past
from jobs.queue.policy.rules import Reason
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.sweep.pages import read_ahead

_SPOOLED_IN_MEMORY = 16_000_000  # bytes


class JudgedPage(NamedTuple):
    rows: UrlPage
    reasons: list[Reason | None]  # None for a URL that is to be released

    @property
    def are_free(self) -> list[bool]:
        return list(map(not_, self.reasons))

    def only(self, wanted: Sequence[bool]) -> "JudgedPage":
        return JudgedPage(self.rows.only(wanted), list(compress(self.reasons, wanted)))

    def part(self, start: int, end: int) -> "JudgedPage":
        return JudgedPage(UrlPage._make(column[start:end] for column in self.rows), self.reasons[start:end])


class _Spool:
    """Keeps pages in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        self._starts: list[int] = []
        weakref.finalize(self, self._file.close)

    def add(self, page: JudgedPage) -> None:
        self._starts.append(self._file.tell())
        pickle.dump(page, self._file)

    def __iter__(self) -> Iterator[JudgedPage]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


class Survey:
    def __init__(
        self,
        urls: UrlTable,
        judge: Judge,
        holds: HostHolds,
        scope: HostList | None,
        ledger: Ledger | None,
        noted: Noted,
    ) -> None:
        """`scope` leaves out the URLs of all other hosts. `ledger` is None while retries are not tracked."""
        self.urls, self.judge, self.holds, self._scope = urls, judge, holds, scope
        self.ledger, self.noted = ledger, noted
        self.seen = IdSet()  # of the URLs that have a past
        self._spool: _Spool | None = None

    def pages(self, after: Key | None, upto: Key) -> Iterator[JudgedPage]:
        """Judge the skipped URLs in (after, upto]. A page may be empty, so that the caller is never kept waiting long.

        Under probing or a cap, a URL's fate depends on its host's other URLs. Then all are read before any is given.
        """
        if not self.judge.policy.urls_compete:
            yield from self._read_and_judge(after, upto)
            return
        if self._spool is None:
            self._spool = _Spool()
            for page in self._read_and_judge(after, upto):
                self._spool.add(page)
                yield JudgedPage(UrlPage.empty(), [])
        first = 0
        for page in self._spool:
            self.judge.free_the_winners(page.reasons, first)
            first += len(page.reasons)
            yield page

    def all_pages(self) -> Iterator[JudgedPage]:
        return self.pages(None, self.urls.last_key())

    def judged_alone(self, rows: UrlPage) -> JudgedPage:
        """Judge some rows as if none of them could win a turn."""
        holds = self.holds
        return JudgedPage(rows, self.judge.own_reasons(rows, self.pasts_of(rows), holds.cooling, holds.paused))

    def pasts_of(self, rows: UrlPage) -> list[Past]:
        return self.ledger.failed_urls.pasts_of(rows) if self.ledger else [NO_PAST] * len(rows.keys)

    def _read_and_judge(self, after: Key | None, upto: Key) -> Iterator[JudgedPage]:
        # The server finds the next URLs, and their pasts, while we judge these.
        with (
            closing(read_ahead(map(self._in_scope, self.urls.skipped_pages(self._scope)(after, upto)))) as found,
            closing(read_ahead((rows, self.pasts_of(rows)) for rows in found)) as with_pasts,
        ):
            for rows, pasts in with_pasts:
                yield self._judged(rows, pasts)

    def _in_scope(self, page: UrlPage) -> UrlPage:
        return page if self._scope is None else page.of_hosts(self._scope)

    def _judged(self, rows: UrlPage, pasts: list[Past]) -> JudgedPage:
        if self.ledger:
            ids = self.ledger.failed_urls.ids(rows.keys)
            self.seen.add(compress(ids, map(is_not, pasts, repeat(NO_PAST))))
            # These have failed since the outcomes were noted. The next run notes that, and until then they wait.
            unnoted = self.noted.open_ids.among(ids) if self.noted.open_ids else set()
            if unnoted:
                is_noted = [each not in unnoted for each in ids]
                rows, pasts = rows.only(is_noted), list(compress(pasts, is_noted))
        reasons = self.judge.reasons(rows, pasts, cooling=self.holds.cooling, paused=self.holds.paused)
        return JudgedPage(rows, reasons)
