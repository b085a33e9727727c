"""Finding out what the crawler made of released URLs. Nothing is written here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jobs.db.key import Key
from jobs.queue.ledger.attempts import Attempts, Stored
from jobs.queue.ledger.open_releases import Release, open_release_times, read_releases
from jobs.queue.policy.crawler_pace import PaceReport
from jobs.queue.policy.decision import Url
from jobs.queue.policy.host_state import CLOCK_SKEW, DAY, HOUR, HostReport
from jobs.queue.tables.urls import KeysByState, UrlTable
from jobs.state.tables import State
from jobs.sweep.pages import read_ahead

LONGEST_WATCH = 30 * DAY  # A URL that the crawler leaves pending would otherwise be looked up for ever.
# A status of the crawler's own may mean that it is at work. If it is there at the second hourly reset, it is an answer.
LASTING_AFTER = 3 * HOUR // 2
# One transaction stores an observation, and it must fit in memory. Below these sizes, each host is written once.
_MOST_HOSTS, _MOST_KEYS, _MOST_RELEASES = 50_000, 100_000, 2000
_NO_PAST = Stored()


class _LookedUp(NamedTuple):
    """Some open releases, each with the id of its row."""

    releases: list[tuple[int, Release]]
    states: KeysByState
    pasts: dict[Key, Stored]
    first_releases: dict[Key, int]


class _Gone(NamedTuple):
    """A released URL whose row is not there any longer."""

    key: Key
    host: str
    run_id: int
    released_at: int
    past: Stored
    first_released_at: int


class Moved(NamedTuple):
    """A released URL that the crawler has skipped again under a new key, as REPLACE INTO does."""

    old_key: Key
    url: Url
    past: Stored
    first_released_at: int


@dataclass
class Observation:
    """What became of the URLs of some open releases."""

    pace: PaceReport  # of this observation and those before it
    hosts: defaultdict[str, HostReport] = field(default_factory=lambda: defaultdict(HostReport))
    finished_by_run: Counter[int] = field(default_factory=Counter)
    failed_by_run: Counter[int] = field(default_factory=Counter)
    finished_by_first_release: Counter[int] = field(default_factory=Counter)
    pending: int = 0
    still_open: dict[int, Release] = field(default_factory=dict)  # by the id of each row that has changed
    moved: list[Moved] = field(default_factory=list)


class Observer:
    def __init__(
        self,
        urls: UrlTable,
        state: State,
        now: int,
        *,
        pause: Callable[[], None] = lambda: None,
        on_finished: Callable[[Sequence[Key]], None] = lambda keys: None,
    ) -> None:
        """`pause` is called between reads, and `on_finished` with the URLs whose attempts are of no more use."""
        self._urls, self._state, self._now, self._pause, self._on_finished = urls, state, now, pause, on_finished
        self._attempts, self._latest = Attempts(state, urls.key), max(open_release_times(state), default=0)
        self._finished: list[Key] = []  # not yet passed to `on_finished`

    def observations(self) -> Iterator[Observation]:
        """Look up every open release. There is at least one observation."""
        observation, kept_keys = Observation(PaceReport()), 0
        gone: list[_Gone] = []
        for looked_up in read_ahead(map(self._look_up, self._groups())):
            self._pause()
            kept_keys += sum(self._add(observation, *each, looked_up, gone) for each in looked_up.releases)
            self._on_finished(self._finished)
            self._finished = []
            is_long = kept_keys + len(gone) >= _MOST_KEYS or len(observation.still_open) >= _MOST_RELEASES
            if is_long or len(observation.hosts) >= _MOST_HOSTS:
                self._add_gone(observation, gone)
                yield observation
                observation, kept_keys, gone = Observation(observation.pace), 0, []
        self._add_gone(observation, gone)
        yield observation

    def _groups(self) -> Iterator[list[tuple[int, Release]]]:
        """As many releases as one statement can look up."""
        group: list[tuple[int, Release]] = []
        size = 0
        for row_id, release in read_releases(self._state):
            if group and size + len(release.keys) > self._urls.key.longest_list:
                yield group
                group, size = [], 0
            # Under another key its rows cannot be found, and under a wrong clock they have no place in time.
            is_usable = self._urls.key.fits(release.keys[0]) and release.released_at <= self._now + CLOCK_SKEW
            group.append((row_id, release if is_usable else release._replace(keys=[], hosts=[])))
            size += len(release.keys)
        if group:
            yield group

    def _look_up(self, group: list[tuple[int, Release]]) -> _LookedUp:
        keys = list({key: None for _, release in group for key in release.keys})
        states = self._urls.states_of(keys)
        ended = [key for key in keys if key not in states.skipped and key not in states.pending]
        older = {key for _, release in group if release.released_at < self._latest for key in release.keys}
        pasts = self._attempts.stored_under(list(older | states.skipped | states.gone))
        return _LookedUp(group, states, pasts, self._attempts.first_releases(ended))

    def _add(
        self, observation: Observation, row_id: int, release: Release, looked_up: _LookedUp, gone: list[_Gone]
    ) -> int:
        """Returns how many keys the observation must keep for this release."""
        _, states, pasts, first_releases = looked_up
        released_at, age = release.released_at, self._now - release.released_at
        left, finished, failed, gone_before = release._replace(keys=[], hosts=[]), [], 0, len(gone)
        for key, host in zip(release.keys, release.hosts, strict=True):
            past = pasts.get(key, _NO_PAST)
            # A URL that has been released again since must have been skipped in between.
            if key in states.skipped or past.released_at > released_at:
                observation.hosts[host].add_failed(released_at, past.crc, past.attempts)
                failed += 1
            elif key in states.pending or (key in states.other and age < LASTING_AFTER):
                observation.hosts[host].add_pending(released_at, self._now)
                left.keys.append(key)
                left.hosts.append(host)
            elif key in states.gone:
                gone.append(_Gone(key, host, release.run_id, released_at, past, first_releases.get(key, released_at)))
            else:
                observation.hosts[host].add_finished(released_at)
                finished.append(key)
        observation.finished_by_first_release.update(first_releases.get(key, released_at) for key in finished)
        observation.pending += len(left.keys)
        ended = failed + len(finished) + len(gone) - gone_before
        observation.pace.add(released_at, self._now, ended=ended, pending=len(left.keys))
        if left.keys and not ended and age < LONGEST_WATCH:
            return 0
        observation.still_open[row_id] = left if age < LONGEST_WATCH else release._replace(keys=[], hosts=[])
        observation.failed_by_run[release.run_id] += failed
        observation.finished_by_run[release.run_id] += len(finished)
        # One in a status of the crawler's own may yet come back as skipped, so it keeps its attempts for a while.
        self._finished += (key for key in finished if key not in states.other)
        return len(left.keys)

    def _add_gone(self, observation: Observation, gone: list[_Gone]) -> None:
        """They are finished, since some crawlers delete what they have fetched, unless they have a new key."""
        returned, finished = self._skipped_under_new_keys(gone), []
        for key, host, run_id, released_at, past, first_released_at in gone:
            if url := returned.pop((host, past.crc), None):
                observation.hosts[host].add_failed(released_at, past.crc, past.attempts)
                observation.failed_by_run[run_id] += 1
                observation.moved.append(Moved(key, url, past, first_released_at))
            else:
                observation.hosts[host].add_finished(released_at)
                observation.finished_by_run[run_id] += 1
                observation.finished_by_first_release[first_released_at] += 1
                finished.append(key)
        self._on_finished(finished)

    def _skipped_under_new_keys(self, gone: list[_Gone]) -> dict[tuple[str, int], Url]:
        """By host and CRC. It takes a pass over the skipped rows, since the URL column may have no index."""
        wanted, found = {(each.host, each.past.crc) for each in gone if each.past.released_at}, {}
        crcs = {crc for _, crc in wanted}
        for page in self._urls.skipped_pages()(None, self._urls.last_key()) if wanted else ():
            self._pause()
            if not crcs.isdisjoint(page.url_crcs):
                new = (url for url in self._attempts.read(page) if not url.released_at)
                found.update({(url.host, url.crc): url for url in new if (url.host, url.crc) in wanted})
        return found
