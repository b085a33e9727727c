"""Cutting judged URLs into batches for the sweep, and remembering each release along with its batch."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import not_
from typing import NamedTuple

import sqlalchemy as sa

from jobs.crawl.hosts import Host
from jobs.crawl.urls import UrlTable
from jobs.db.key import Key
from jobs.result import Counts, Reason
from jobs.retry.judge import Judge, JudgedPage
from jobs.retry.seen_keys import SeenKeys
from jobs.state.attempts import Attempt, Attempts
from jobs.state.host_releases import add_host_releases
from jobs.state.open_releases import Release, add_release
from jobs.state.tables import State
from jobs.sweep.selection import Batch

_MOST_EXAMINED = 100_000  # URLs that one batch may pass over, so that the cursor moves on even if all are held
_MOST_TALLIED = 40_000  # hosts


class Chosen(NamedTuple):
    """A URL that is to be released."""

    key: Key
    host_name: str
    port: int | None
    url_crc: int
    attempts: int  # once it is released
    was_released_before: bool


@dataclass(frozen=True)
class HostTally:
    """For a dry run's list of the largest hosts. Among very many hosts, it forgets the smallest as it goes."""

    released: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)

    def add(self, page: JudgedPage) -> None:
        self.held.update(filter(None, compress(page.host_names, page.reasons)))
        self.released.update(filter(None, compress(page.host_names, map(not_, page.reasons))))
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

    def record(self, chosen: list[Chosen], turns: Counter[str], conn: sa.Connection, keys: Sequence[Key]) -> None:
        add_host_releases(self.state, conn, turns)
        written = set(keys)
        if released := [url for url in chosen if url.key in written]:
            attempts = [Attempt(url.key, url.url_crc, url.attempts, url.was_released_before) for url in released]
            self.attempts.write(conn, attempts, self.released_at)
            keys, hosts = [url.key for url in released], [url.host_name for url in released]
            add_release(self.state, conn, Release(self.run_id, self.released_at, keys, hosts))


@dataclass
class _Draft:
    """A batch that is still being filled."""

    chosen: list[Chosen] = field(default_factory=list)
    reasons: Counter[Reason | None] = field(default_factory=Counter)  # of every URL examined
    unparsed: int = 0
    last: Key | None = None

    def examine(self, page: JudgedPage, start: int, stop: int) -> None:
        if start < stop:
            self.reasons.update(page.reasons[start:stop])
            self.unparsed += page.host_names[start:stop].count("")
            self.last = page.keys[stop - 1]


class RetrySelection:
    def __init__(self, urls: UrlTable, judge: Judge, recorder: Recorder | None, tally: HostTally | None) -> None:
        """`recorder` is None while retries are not tracked."""
        self._urls, self._judge, self._recorder, self._tally = urls, judge, recorder, tally
        self.urls_with_attempts = 0  # among those examined, once the chosen ones are released
        self.seen = SeenKeys()

    def batches(self, after: Key | None, upto: Key, size: Callable[[], int]) -> Generator[Batch | None, None, None]:
        draft = _Draft()
        for page in self._judge.pages(after, upto):
            self._count(page)
            rows, start = [row for row, reason in enumerate(page.reasons) if not reason], 0
            while rows:
                room = max(1, size() - len(draft.chosen))
                taken, rows = rows[:room], rows[room:]
                draft.chosen += self._chosen(page, taken)
                if len(taken) == room:
                    draft.examine(page, start, start := taken[-1] + 1)
                    yield self._batch(draft)
                    draft = _Draft()
            draft.examine(page, start, len(page.keys))
            if draft.reasons.total() < _MOST_EXAMINED:  # Less than a batch waits for the next page.
                yield None
            else:
                yield self._batch(draft)
                draft = _Draft()
        if draft.reasons:
            yield self._batch(draft)

    def batch_again(self, keys: Sequence[Key]) -> Batch:
        """These URLs have used their hosts' turns already, but a cooldown may have begun since."""
        page = self._judge.without_host_limits(self._urls.reread(keys))
        chosen = self._chosen(page, [row for row, reason in enumerate(page.reasons) if not reason])
        return Batch(
            keys=[url.key for url in chosen],
            counts=_held_counts(Counter(page.reasons)),
            remember=self._remember(chosen, turns=Counter()),
        )

    def _chosen(self, page: JudgedPage, rows: list[int]) -> list[Chosen]:
        after, names, probed = self._judge.policy.attempts_after, page.host_names, page.probed_hosts
        return [
            Chosen(
                page.keys[row],
                names[row],
                page.ports[row],
                page.url_crcs[row],
                after(page.attempts[row], is_probe=names[row] in probed),
                page.released_at[row] != 0,
            )
            for row in rows
        ]

    def _batch(self, draft: _Draft) -> Batch:
        chosen = self._not_cooling(draft.chosen)
        # A chosen URL uses up its turn even if it is locked, so that coming back to it cannot exceed the limit.
        turns = Counter([url.host_name for url in chosen] if self._judge.policy.limits_hosts else ())
        newly_cooling = len(draft.chosen) - len(chosen)
        return Batch(
            keys=[url.key for url in chosen],
            examined=draft.reasons.total(),
            last=draft.last,
            counts=_held_counts(draft.reasons) + Counts(held_cooldown=newly_cooling, urls_unparsed=draft.unparsed),
            remember=self._remember(chosen, turns),
        )

    def _not_cooling(self, chosen: list[Chosen]) -> list[Chosen]:
        """A cooldown may have begun since these URLs were judged."""
        cooling = self._judge.cooling.hosts() if chosen else None
        if not cooling or not (names := cooling.covered_names(url.host_name for url in chosen)):
            return chosen
        return [url for url in chosen if url.host_name not in names or Host(url.host_name, url.port) not in cooling]

    def _remember(
        self, chosen: list[Chosen], turns: Counter[str]
    ) -> Callable[[sa.Connection, Sequence[Key]], None] | None:
        return partial(self._recorder.record, chosen, turns) if self._recorder and chosen else None

    def _count(self, page: JudgedPage) -> None:
        never_released = compress(page.reasons, map(not_, page.released_at))
        self.urls_with_attempts += len(page.keys) - sum(map(bool, never_released))
        self.seen.add(page.keys)
        if self._tally:
            self._tally.add(page)


def _held_counts(reasons: Counter[Reason | None]) -> Counts:
    return Counts(**{f"held_{reason}": count for reason, count in reasons.items() if reason})
