"""Cutting judged URLs into batches for the sweep, and remembering each release along with its batch."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import sqlalchemy as sa

from jobs.db.key import Key
from jobs.queue.crawl_queue import HostHolds
from jobs.queue.ledger.hosts import add_host_releases, cap_group
from jobs.queue.ledger.urls import Release, add_release
from jobs.queue.policy.rules import Reason
from jobs.queue.survey import JudgedPage, Survey
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.result import Counts
from jobs.state.checkpoint import Checkpoint
from jobs.sweep.pace import Pace
from jobs.sweep.selection import Batch, Batches, Selection

_MOST_EXAMINED = 100_000  # URLs that one batch may pass over, so that the cursor moves on even if all are held


@dataclass
class _Draft:
    """A batch that is still being filled."""

    free: UrlPage = field(default_factory=UrlPage.empty)
    held: Counter[str] = field(default_factory=Counter)  # by reason
    examined: int = 0
    unparsed: int = 0
    last: Key | None = None

    def add(self, page: JudgedPage) -> None:
        if page.reasons:
            self.free.extend(page.rows.only(page.are_free))
            self.held.update(filter(None, page.reasons))
            self.examined += len(page.reasons)
            self.unparsed += page.rows.names.count("")
            self.last = page.rows.keys[-1]


class RetrySelection:
    """Chooses the URLs that nothing holds, in key order. So a resumed run finds all the rest after its cursor."""

    def __init__(self, survey: Survey, checkpoint: Checkpoint) -> None:
        self._survey, self._checkpoint = survey, checkpoint

    def batches(self, after: Key | None, upto: Key, pace: Pace) -> Batches:
        draft = _Draft()
        for page in self._survey.pages(after, upto):
            free_places, start = list(compress(range(len(page.reasons)), page.are_free)), 0
            while len(free_places) >= (room := max(1, pace.size - len(draft.free.keys))):
                end, free_places = free_places[room - 1] + 1, free_places[room:]
                draft.add(page.part(start, end))
                yield self._batch(draft)
                draft, start = _Draft(), end
            draft.add(page.part(start, len(page.reasons)))
            if draft.examined >= _MOST_EXAMINED:
                yield self._batch(draft)
                draft = _Draft()
            yield None
        if draft.examined:
            yield self._batch(draft)

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """Judge URLs that were put off. They count against their caps already, but a hold may have begun since."""
        return self._batch(_Draft(self._survey.urls.reread(keys)), uses_caps=False)

    def _batch(self, draft: _Draft, *, uses_caps: bool = True) -> Batch:
        urls, held = draft.free, draft.held
        holds = self._survey.holds.refresh() if urls.keys else self._survey.holds
        lists: dict[Reason, HostList] = {"paused": holds.paused, "cooldown": holds.cooling}
        for reason, hosts in lists.items():  # Either may have begun since these URLs were judged.
            if hosts and any(covered := urls.are_of(hosts)):
                held[reason] += sum(covered)
                urls = urls.only([not is_covered for is_covered in covered])
        return Batch(
            keys=urls.keys,
            examined=draft.examined,
            last=draft.last,
            counts=Counts(held=held, urls_unparsed=draft.unparsed),
            remember=partial(self._remember, urls, uses_caps) if self._survey.ledger and urls.keys else None,
        )

    def _remember(self, urls: UrlPage, uses_caps: bool, conn: sa.Connection, keys: Sequence[Key]) -> None:
        """It is called in the batch's own transaction, with the `keys` that could be written."""
        state, judge = self._checkpoint.state, self._survey.judge
        if uses_caps and judge.policy.has_caps:  # also by a URL that is locked, so that coming back exceeds no cap
            limits = zip(urls.names, judge.policy.limits_for_each(urls.names, urls.errors), strict=True)
            add_host_releases(state, conn, Counter(cap_group(name, each.cap_rule) for name, each in limits if name))
        if keys:
            written = set(keys)
            urls = urls.only([key in written for key in urls.keys])
            add_release(state, conn, Release(self._checkpoint.run.id, judge.now, urls.keys, urls.names, urls.url_crcs))


class UntilAHostIsPaused:
    """Chooses every skipped URL without reading any. Once a host is paused, the selection `then` takes over."""

    def __init__(self, every_row: Selection, holds: HostHolds, *, then: Selection) -> None:
        self._every_row, self._holds, self._then = every_row, holds, then

    def batches(self, after: Key | None, upto: Key, pace: Pace) -> Batches:
        with closing(self._every_row.batches(after, upto, pace)) as batches:
            for batch in batches:
                if batch and self._holds.refresh().paused:
                    break
                yield batch
                after = batch.last if batch else after
            else:
                return
        yield from self._then.batches(after, upto, pace)

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        return (self._then if self._holds.refresh().paused else self._every_row).batch_again(keys)
