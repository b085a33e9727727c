"""Cutting judged URLs into batches for the sweep, and remembering each release along with its batch."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import sqlalchemy as sa

from jobs.db.key import Key
from jobs.queue.ledger.host_releases import add_host_releases
from jobs.queue.ledger.open_releases import Release, add_release
from jobs.queue.policy.decision import Reason
from jobs.queue.survey import JudgedPage, Survey
from jobs.queue.tables.hosts import HostList
from jobs.queue.turns import Chosen
from jobs.result import Counts
from jobs.state.checkpoint import Checkpoint
from jobs.sweep.selection import Batch

_MOST_EXAMINED = 100_000  # URLs that one batch may pass over, so that the cursor moves on even if all are held
_MOST_TALLIED = 40_000  # hosts


@dataclass(frozen=True)
class HostTally:
    """A dry run's counts by host. Among very many hosts, it forgets the smallest as it goes."""

    released: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)

    def add(self, held: Sequence[str], chosen: Sequence[Chosen]) -> None:
        self.held.update(filter(None, held))
        self.held.subtract(url.host.name for url in chosen if url.host and url.lifted)
        self.released.update(url.host.name for url in chosen if url.host)
        for counts in (self.released, self.held):
            if len(counts) > _MOST_TALLIED:
                for name, _ in counts.most_common()[_MOST_TALLIED // 2 :]:
                    del counts[name]


@dataclass
class _Draft:
    """A batch that is still being filled."""

    chosen: list[Chosen] = field(default_factory=list)
    held: Counter[str] = field(default_factory=Counter)  # by reason
    examined: int = 0
    unparsed: int = 0
    last: Key | None = None

    def examine(self, page: JudgedPage, start: int, end: int) -> None:
        """Count the page's rows in that range."""
        if start < end:
            self.held.update(filter(None, page.reasons[start:end]))
            self.examined += end - start
            self.unparsed += page.rows.hosts[start:end].count(None)
            self.last = page.rows.keys[end - 1]


class RetrySelection:
    """First come the URLs that nothing holds, as the pass finds them, and then those that have won a turn."""

    def __init__(self, survey: Survey, checkpoint: Checkpoint, tally: HostTally | None = None) -> None:
        self._survey, self._checkpoint, self._tally = survey, checkpoint, tally

    def batches(self, after: Key | None, upto: Key, size: Callable[[], int]) -> Generator[Batch | None, None, None]:
        draft, most = _Draft(), size()
        for page in self._survey.pages(after, upto):
            start, rows = 0, page.rows
            for place in [place for place, reason in enumerate(page.reasons) if reason is None]:
                draft.chosen.append(Chosen(rows.keys[place], rows.hosts[place], rows.url_crcs[place]))
                if len(draft.chosen) >= most:
                    draft.examine(page, start, place + 1)
                    yield self._batch(draft)
                    draft, most, start = _Draft(), size(), place + 1
            draft.examine(page, start, len(rows.keys))
            if self._tally:
                self._tally.add([name for name, reason in zip(rows.names, page.reasons, strict=True) if reason], ())
            if draft.examined >= _MOST_EXAMINED:
                yield self._batch(draft)
                draft, most = _Draft(), size()
            yield None
        if draft.examined:
            yield self._batch(draft)

        winners = self._survey.judge.turns.winners()
        while chosen := list(islice(winners, size())):
            yield self._batch(_Draft(chosen, last=upto))

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """These URLs have used their hosts' turns already, but a cooldown may have begun since."""
        rows = self._survey.urls.reread(keys)
        return self._batch(_Draft(list(map(Chosen, rows.keys, rows.hosts, rows.url_crcs))), uses_caps=False)

    def _batch(self, draft: _Draft, *, uses_caps: bool = True) -> Batch:
        chosen, held = draft.chosen, draft.held
        held.subtract(url.lifted for url in chosen if url.lifted)
        holds = self._survey.holds.refresh() if chosen else self._survey.holds
        lists: dict[Reason, HostList] = {"paused": holds.paused, "cooldown": holds.cooling}
        for reason, hosts in lists.items():  # Either may have begun since these URLs were judged.
            if hosts and (names := hosts.covered_names(url.host.name for url in chosen if url.host)):
                free = [url for url in chosen if not (url.host and url.host.name in names and url.host in hosts)]
                held[reason] += len(chosen) - len(free)
                chosen = free
        if self._tally:
            self._tally.add((), chosen)
        return Batch(
            keys=[url.key for url in chosen],
            examined=draft.examined,
            last=draft.last,
            counts=Counts(held=held, urls_unparsed=draft.unparsed),
            remember=partial(self._remember, chosen, uses_caps) if self._survey.books and chosen else None,
        )

    def _remember(self, chosen: list[Chosen], uses_caps: bool, conn: sa.Connection, keys: Sequence[Key]) -> None:
        """It is called in the batch's own transaction, with the `keys` that could be written."""
        state, judge = self._checkpoint.state, self._survey.judge
        if uses_caps and judge.policy.has_caps:  # also by a URL that is locked, so that coming back exceeds no cap
            add_host_releases(state, conn, Counter(url.host.name for url in chosen if url.host))
        written = set(keys)
        if urls := [(url.key, url.host.name if url.host else "", url.crc) for url in chosen if url.key in written]:
            add_release(state, conn, Release(self._checkpoint.run.id, judge.now, *zip(*urls, strict=True)))
