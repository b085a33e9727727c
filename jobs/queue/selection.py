"""Cutting judged URLs into batches for the sweep, and remembering each release along with its batch."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial

import sqlalchemy as sa

from jobs.db.key import Key
from jobs.queue.judge import Judge, Page, Verdict
from jobs.queue.ledger.attempts import Attempt, Attempts
from jobs.queue.ledger.bookkeeping import SeenKeys
from jobs.queue.ledger.host_releases import add_host_releases
from jobs.queue.ledger.open_releases import Release, add_release
from jobs.queue.policy.decision import Policy
from jobs.queue.tables.hosts import Host
from jobs.queue.tables.urls import UrlTable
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

    def add(self, page: Page) -> None:
        self.held.update(url.host for url, hold, _ in page if url.host and hold)
        self.released.update(url.host for url, hold, _ in page if url.host and not hold)
        for counts in (self.released, self.held):
            if len(counts) > _MOST_TALLIED:
                for name, _ in counts.most_common()[_MOST_TALLIED // 2 :]:
                    counts.pop(name)


@dataclass(frozen=True)
class Recorder:
    """Writes what the rules and the outcomes need to know of a batch, in the batch's own transaction."""

    state: State
    attempts: Attempts
    policy: Policy
    run_id: int
    released_at: int

    def record(self, chosen: Page, turns: Counter[str], conn: sa.Connection, keys: Sequence[Key]) -> None:
        """`keys` are those of the chosen URLs that could be written."""
        add_host_releases(self.state, conn, turns)
        written = set(keys)
        attempts = [
            Attempt(url, self.policy.attempts_after(url, is_probe=is_probe))
            for url, _, is_probe in chosen
            if url.key in written
        ]
        if attempts:
            self.attempts.write(conn, attempts, self.released_at)
            keys, hosts = [url.key for url, _ in attempts], [url.host for url, _ in attempts]
            add_release(self.state, conn, Release(self.run_id, self.released_at, keys, hosts))


@dataclass
class _Draft:
    """A batch that is still being filled."""

    chosen: Page = field(default_factory=list)
    held: Counter[str] = field(default_factory=Counter)  # by reason
    examined: int = 0
    unparsed: int = 0
    last: Key | None = None

    def add(self, verdict: Verdict) -> None:
        if verdict.hold:
            self.held[verdict.hold.reason] += 1
        else:
            self.chosen.append(verdict)
        self.examined += 1
        self.unparsed += not verdict.url.host
        self.last = verdict.url.key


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
            for verdict in page:
                draft.add(verdict)
                if len(draft.chosen) >= most or draft.examined >= _MOST_EXAMINED:
                    yield self._batch(draft)
                    draft, most = _Draft(), size()
            yield None
        if draft.examined:
            yield self._batch(draft)

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """These URLs have used their hosts' turns already, but a cooldown may have begun since."""
        draft = _Draft()
        for verdict in self._judge.without_host_limits(self._urls.reread(keys)):
            draft.add(verdict)
        return Batch(
            keys=[verdict.url.key for verdict in draft.chosen],
            counts=Counts(held=draft.held),
            remember=self._remember(draft.chosen, turns=Counter()),
        )

    def _batch(self, draft: _Draft) -> Batch:
        chosen = self._not_cooling(draft.chosen)
        # A chosen URL uses up its turn even if it is locked, so that coming back to it cannot exceed the limit.
        turns = Counter([verdict.url.host for verdict in chosen] if self._judge.policy.hosts.limits_hosts else ())
        held = draft.held + Counter(cooldown=len(draft.chosen) - len(chosen))
        return Batch(
            keys=[verdict.url.key for verdict in chosen],
            examined=draft.examined,
            last=draft.last,
            counts=Counts(held=held, urls_unparsed=draft.unparsed),
            remember=self._remember(chosen, turns),
        )

    def _not_cooling(self, chosen: Page) -> Page:
        """A cooldown may have begun since these URLs were judged."""
        cooling = self._judge.cooling.hosts() if chosen else None
        if not cooling or not (names := cooling.covered_names(verdict.url.host for verdict in chosen)):
            return chosen
        return [
            each for each in chosen if each.url.host not in names or Host(each.url.host, each.url.port) not in cooling
        ]

    def _remember(self, chosen: Page, turns: Counter[str]) -> Callable[[sa.Connection, Sequence[Key]], None] | None:
        return partial(self._recorder.record, chosen, turns) if self._recorder and chosen else None

    def _count(self, page: Page) -> None:
        self.urls_with_attempts += sum(1 for url, hold, _ in page if url.released_at or not hold)
        self.seen.add([verdict.url.key for verdict in page])
        if self._tally:
            self._tally.add(page)
