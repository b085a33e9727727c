"""Cutting judged URLs into batches for the sweep, and remembering each release along with its batch."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial

import sqlalchemy as sa

from jobs.db.key import Key
from jobs.queue.judge import Judge
from jobs.queue.ledger.attempts import Attempt, Attempts
from jobs.queue.ledger.bookkeeping import SeenKeys
from jobs.queue.ledger.host_releases import add_host_releases
from jobs.queue.ledger.open_releases import Release, add_release
from jobs.queue.policy.decision import attempts_after
from jobs.queue.tables.hosts import Host
from jobs.queue.tables.urls import UrlTable
from jobs.queue.verdicts import JudgedPage, Verdict
from jobs.result import Counts
from jobs.state.tables import State
from jobs.sweep.selection import Batch

_MOST_EXAMINED = 100_000  # URLs that one batch may pass over, so that the cursor moves on even if all are held
_MOST_TALLIED = 40_000  # hosts


@dataclass(frozen=True)
class HostTally:
    """For a dry run's list of the largest hosts. Among very many hosts, it forgets the smallest as it goes."""

    released: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)

    def add(self, page: JudgedPage) -> None:
        rows = [(host.name, ruling.hold) for host, ruling in zip(page.rows.hosts, page.rulings, strict=True) if host]
        self.held.update(name for name, hold in rows if hold)
        self.released.update(name for name, hold in rows if not hold)
        for counts in (self.released, self.held):
            if len(counts) > _MOST_TALLIED:
                for name, _ in counts.most_common()[_MOST_TALLIED // 2 :]:
                    counts.pop(name)


@dataclass(frozen=True)
class Recorder:
    """Writes what the rules and the outcomes need to know of a batch, in the batch's own transaction."""

    state: State
    attempts: Attempts
    run_id: int
    released_at: int

    def record(self, chosen: list[Verdict], turns: Counter[str], conn: sa.Connection, keys: Sequence[Key]) -> None:
        """`keys` are those of the chosen URLs that could be written."""
        add_host_releases(self.state, conn, turns)
        written = set(keys)
        attempts = [Attempt(url, attempts_after(url, terms)) for url, _, terms in chosen if url.key in written]
        if attempts:
            self.attempts.write(conn, attempts, self.released_at)
            keys, hosts = [each.url.key for each in attempts], [each.url.host for each in attempts]
            add_release(self.state, conn, Release(self.run_id, self.released_at, keys, hosts))


@dataclass
class _Draft:
    """A batch that is still being filled."""

    chosen: list[Verdict] = field(default_factory=list)
    held: Counter[str] = field(default_factory=Counter)  # by reason
    examined: int = 0
    unparsed: int = 0
    last: Key | None = None

    def examine(self, page: JudgedPage, start: int, end: int) -> None:
        """Count the page's rows in that range."""
        if start < end:
            self.held.update(ruling.reason for ruling in page.rulings[start:end] if ruling.reason)
            self.examined += end - start
            self.unparsed += page.rows.hosts[start:end].count(None)
            self.last = page.rows.keys[end - 1]


class RetrySelection:
    def __init__(self, urls: UrlTable, judge: Judge, recorder: Recorder | None, tally: HostTally | None) -> None:
        """`recorder` is None while retries are not tracked."""
        self._urls, self._judge, self._recorder, self._tally = urls, judge, recorder, tally
        self.urls_with_attempts = 0  # among those examined, once the chosen ones are released
        self.seen = SeenKeys()

    def batches(self, after: Key | None, upto: Key, size: Callable[[], int]) -> Generator[Batch | None, None, None]:
        draft, most = _Draft(), size()
        for page in self._judge.pages(after, upto):
            self._count(page)
            start = 0
            for place in page.free_places():
                draft.chosen.append(page.verdict(place))
                if len(draft.chosen) >= most:
                    draft.examine(page, start, place + 1)
                    yield self._batch(draft)
                    draft, most, start = _Draft(), size(), place + 1
            draft.examine(page, start, len(page))
            if draft.examined >= _MOST_EXAMINED:
                yield self._batch(draft)
                draft, most = _Draft(), size()
            yield None
        if draft.examined:
            yield self._batch(draft)

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """These URLs have used their hosts' turns already, but a cooldown may have begun since."""
        page = self._judge.without_host_limits(self._urls.reread(keys))
        draft = _Draft(chosen=list(map(page.verdict, page.free_places())))
        draft.examine(page, 0, len(page))
        return Batch(
            keys=[verdict.url.key for verdict in draft.chosen],
            counts=Counts(held=draft.held),
            remember=self._remember(draft.chosen, turns=Counter()),
        )

    def _batch(self, draft: _Draft) -> Batch:
        chosen = self._not_cooling(draft.chosen)
        # A chosen URL uses up its turn even if it is locked, so that coming back to it cannot exceed the limit.
        turns = Counter([verdict.url.host for verdict in chosen] if self._judge.policy.limits_hosts else ())
        held = draft.held + Counter(cooldown=len(draft.chosen) - len(chosen))
        return Batch(
            keys=[verdict.url.key for verdict in chosen],
            examined=draft.examined,
            last=draft.last,
            counts=Counts(held=held, urls_unparsed=draft.unparsed),
            remember=self._remember(chosen, turns),
        )

    def _not_cooling(self, chosen: list[Verdict]) -> list[Verdict]:
        """A cooldown may have begun since these URLs were judged."""
        cooling = self._judge.cooling.hosts() if chosen else None
        if not cooling or not (names := cooling.covered_names(verdict.url.host for verdict in chosen)):
            return chosen
        return [
            each for each in chosen if each.url.host not in names or Host(each.url.host, each.url.port) not in cooling
        ]

    def _remember(
        self, chosen: list[Verdict], turns: Counter[str]
    ) -> Callable[[sa.Connection, Sequence[Key]], None] | None:
        return partial(self._recorder.record, chosen, turns) if self._recorder and chosen else None

    def _count(self, page: JudgedPage) -> None:
        rows = zip(page.pasts, page.rulings, strict=True)
        self.urls_with_attempts += sum(1 for (_, released_at), ruling in rows if released_at or not ruling.hold)
        self.seen.add(page.rows.keys)
        if self._tally:
            self._tally.add(page)
