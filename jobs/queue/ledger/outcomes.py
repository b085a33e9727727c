"""Finding out what the crawler made of released URLs. Nothing is written here."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from jobs.db.key import Key, dump_keys, load_keys
from jobs.queue.ledger.bulk import LARGEST_ID, temporary_database
from jobs.queue.ledger.urls import Corrections, FailedUrls, Release, Stored, read_releases
from jobs.queue.policy.records import CLOCK_SKEW, DAY, NO_PAST, HostNews
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.urls import KeysByState, UrlTable
from jobs.state.tables import State
from jobs.sweep.pages import read_ahead

LONGEST_WATCH = 30 * DAY  # A URL that the crawler leaves pending would otherwise be looked up for ever.
_MOST_KEYS = 40_000  # One transaction stores an observation, and it must fit in memory.


class Ended(NamedTuple):
    """A released URL that is no longer pending."""

    key: Key
    host: str
    release: Release
    before: Stored  # its earlier failures, if it has had any
    is_revived: bool = False


@dataclass
class Observation:
    """What became of the URLs of some open releases."""

    hosts: defaultdict[str, HostNews] = field(default_factory=lambda: defaultdict(HostNews))
    failed: list[Ended] = field(default_factory=list)
    finished_keys: list[Key] = field(default_factory=list)
    open_keys: list[Key] = field(default_factory=list)  # pending, or in a status that the settings do not name
    forgotten_keys: list[Key] = field(default_factory=list)  # whose stored failures are of no more use
    finished_by_run: Counter[int] = field(default_factory=Counter)
    failed_by_run: Counter[int] = field(default_factory=Counter)
    taken_back_by_run: Counter[int] = field(default_factory=Counter)
    finished_by_first_release: Counter[int] = field(default_factory=Counter)
    oldest_pending: int = 0  # the time of its release
    still_open: dict[int, Release] = field(default_factory=dict)  # by the id of each row that has changed

    def add_finished(self, key: Key, host: str, release: Release, before: Stored | None) -> None:
        self.hosts[host].finished += 1
        self.finished_keys.append(key)
        self.finished_by_run[release.run_id] += 1
        self.finished_by_first_release[before.first_released_at if before else release.released_at] += 1

    def add_failed(self, url: Ended) -> None:
        self.hosts[url.host].add_failure(url.release.released_at)
        self.failed.append(url)
        self.failed_by_run[url.release.run_id] += 1


class _LookedUp(NamedTuple):
    releases: list[tuple[int, Release]]  # each with the id of its row
    names: set[str]  # of their hosts that are in scope
    states: KeysByState
    stored: dict[Key, Stored]


class Observer:
    def __init__(
        self,
        urls: UrlTable,
        state: State,
        now: int,
        corrections: Corrections,
        *,
        scope: HostList | None,
        pause: Callable[[], None],
    ) -> None:
        """Only the releases of the hosts in `scope` are looked at. `pause` is called between reads."""
        self._urls, self._state, self._now, self._scope, self._pause = urls, state, now, scope, pause
        self._failed_urls, self._corrections = FailedUrls(state, urls.key), corrections
        self._skipped_urls = _SkippedUrls(urls, pause)

    def observations(self) -> Iterator[Observation]:
        """Look up every open release."""
        observation, keys, gone = Observation(), 0, list[Ended]()
        for looked_up in read_ahead(map(self._look_up, self._groups())):
            self._pause()
            for row_id, release in looked_up.releases:
                self._add(observation, row_id, release, looked_up, gone)
                keys += len(release.keys)
            if keys >= _MOST_KEYS:
                yield self._with_gone(observation, gone)
                observation, keys, gone = Observation(), 0, []
        yield self._with_gone(observation, gone)

    def _groups(self) -> Iterator[list[tuple[int, Release]]]:
        """Group the releases, so that one statement can look up each group."""
        group: list[tuple[int, Release]] = []
        size = 0
        for row_id, release in read_releases(self._state):
            if group and size + len(release.keys) > self._urls.key.longest_list:
                yield group
                group, size = [], 0
            # Under another key its rows cannot be found, and under a wrong clock they have no place in time.
            is_usable = self._urls.key.fits(release.keys[0]) and release.released_at <= self._now + CLOCK_SKEW
            group.append((row_id, release if is_usable else release.only([])))
            size += len(release.keys)
        if group:
            yield group

    def _look_up(self, group: list[tuple[int, Release]]) -> _LookedUp:
        urls = {key: host for _, release in group for key, host in zip(release.keys, release.hosts, strict=True)}
        names = set(urls.values()) if self._scope is None else self._scope.covered_names(urls.values())
        keys = [key for key, host in urls.items() if host in names]
        states = self._urls.states_of(keys)
        self._corrections.read_new()  # after the statuses, so that a URL which is being taken back has its correction
        ended = [key for key in keys if key not in states.pending]
        return _LookedUp(group, names, states, self._failed_urls.stored_under(ended))

    def _add(
        self, observation: Observation, row_id: int, release: Release, found: _LookedUp, gone: list[Ended]
    ) -> None:
        """Sort one release's URLs by what has become of them."""
        (_, names, states, stored), corrections = found, self._corrections
        left, released_at, header = [], release.released_at, release.only([])
        for place, (key, host, crc) in enumerate(zip(release.keys, release.hosts, release.crcs, strict=True)):
            if host not in names:
                left.append(place)
                continue
            correction = corrections.of(key, row_id) if corrections.by_key else None
            if correction == "taken back":
                observation.taken_back_by_run[release.run_id] += 1
                continue
            news, before = observation.hosts[host], stored.get(key)
            if released_at > news.released_at:
                news.released_at = released_at
            if key in states.pending or key in states.other:  # A status that the settings do not name is no evidence.
                left.append(place)
                observation.open_keys.append(key)
                if key in states.pending:
                    news.pending += 1
                    observation.oldest_pending = observation.oldest_pending or released_at
            elif key in states.skipped or key in states.gone:
                if before is None or crc != before.crc:
                    before = Stored(crc, NO_PAST, released_at)
                url = Ended(key, host, header, before, correction == "revived")
                if key in states.skipped:
                    observation.add_failed(url)
                else:
                    gone.append(url)
            else:
                observation.add_finished(key, host, header, before)
                if before:
                    observation.forgotten_keys.append(key)
        if self._now - released_at >= LONGEST_WATCH:
            left = []
        if not left or len(left) < len(release.keys):
            observation.still_open[row_id] = release.only(left)

    def _with_gone(self, observation: Observation, gone: list[Ended]) -> Observation:
        """Add the URLs whose rows are gone. Such a URL is finished, as some crawlers delete what they have fetched.

        But `REPLACE INTO` gives a URL that is skipped again a new key, so it is first looked for among those.
        """
        new_keys = self._skipped_urls.find([url.before.crc for url in gone]) if gone else {}
        for url in gone:
            observation.forgotten_keys.append(url.key)
            if (url.host, url.before.crc) in new_keys:
                observation.add_failed(url._replace(key=new_keys.pop((url.host, url.before.crc))))
            else:
                observation.add_finished(url.key, url.host, url.release, url.before)
        return observation


class _SkippedUrls:
    """An index of the skipped URLs by their checksums, in a temporary SQLite file. The URL column may have none."""

    def __init__(self, urls: UrlTable, pause: Callable[[], None]) -> None:
        self._urls, self._pause = urls, pause
        self._read_until: Key | None = None

    def find(self, crcs: Sequence[int]) -> dict[tuple[str, int], Key]:
        """Find the keys of the skipped URLs with these checksums, by their hosts and checksums."""
        self._read_new_rows()
        query = "SELECT host, crc, key FROM urls WHERE crc IN (SELECT value FROM json_each(?))"
        rows = self._index.execute(query, [json.dumps(crcs)])
        return {(host, crc): key if isinstance(key, int) else load_keys(key)[0] for host, crc, key in rows}

    def _read_new_rows(self) -> None:
        """The first call goes through the table. Later ones read only the rows that have come since."""
        last_key = self._urls.last_key()
        for page in self._urls.skipped_pages()(self._read_until, last_key) if last_key is not None else ():
            self._pause()
            are_integers = self._urls.key.is_integer and max(page.keys, default=0) <= LARGEST_ID
            keys = page.keys if are_integers else [dump_keys([key]) for key in page.keys]
            rows = zip(page.url_crcs, page.names, keys, strict=True)
            self._index.executemany("INSERT INTO urls VALUES (?, ?, ?)", rows)
        self._index.execute("CREATE INDEX IF NOT EXISTS by_crc ON urls (crc)")
        self._read_until = last_key

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = temporary_database(self)
        index.execute("CREATE TABLE urls (crc, host, key)")
        return index
