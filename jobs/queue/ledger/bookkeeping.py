"""Keeping the retry tables up to date, before and after a run releases anything."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import sqlalchemy as sa
import structlog

from jobs.db.key import Key
from jobs.queue.ledger.bulk import IdSet, chunks
from jobs.queue.ledger.days import Day, Outage, add_to_day
from jobs.queue.ledger.failed_urls import FailedUrls, Stored
from jobs.queue.ledger.host_releases import add_host_releases, clear_host_releases, read_host_releases
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.last_reset import read_last_reset, write_last_reset
from jobs.queue.ledger.open_releases import shorten_releases
from jobs.queue.ledger.outcomes import LONGEST_WATCH, Observation, Observer
from jobs.queue.policy.decision import Policy
from jobs.queue.policy.host import NEWEST_ROWS, HostState
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.result import Outcomes
from jobs.state.run_facts import change_facts
from jobs.state.runs import read_runs
from jobs.state.tables import State

log = structlog.get_logger()

Write = Callable[[Callable[[sa.Connection], object]], object]  # makes a change in one transaction
_HOSTS_NAMED = 5  # in a log line


class Bookkeeper:
    """The retry tables, as one run sees them. `scope` limits it to some hosts."""

    def __init__(
        self, urls: UrlTable, policy: Policy, stored: State, now: int, scope: HostList | None, *, scratch: State | None
    ) -> None:
        """A preview has `scratch` state, which takes every write and lies over what is `stored`."""
        self._urls, self._policy, self._stored, self._now, self._scope = urls, policy, stored, now, scope
        self._state = scratch or stored
        self.failed_urls, self.hosts = FailedUrls(stored, urls.key), HostStates(stored)
        if scratch:
            self.failed_urls = FailedUrls(scratch, urls.key, over=self.failed_urls)
            self.hosts = HostStates(scratch, over=self.hosts)
        self.write: Write = self._state.database.write  # A real run puts its own in the place of these two.
        self.pause: Callable[[], None] = lambda: None
        self.last = read_last_reset(stored)
        # `note_outcomes` fills in the rest.
        self.successes, self.pending = Counter[str](), Counter[str]()  # by host
        self.open_ids, self.noted, self.untouched_for = IdSet(), Outcomes(), 0

    def note_outcomes(self, paused: HostList) -> None:
        """Credit what became of earlier releases to their URLs, hosts and runs. Each counts once, also after a crash.

        A `paused` host's URLs may have been taken back by hand, so their failures count against nobody.
        """
        first_fetches, oldest_pending = self._newly_finished_rows(), 0
        for observation in Observer(
            self._urls, self._stored, self._now, scope=self._scope, pause=self.pause
        ).observations():
            for key in observation.finished_keys if first_fetches else ():
                first_fetches.pop(key, None)
            self._note(observation, paused)
            oldest_pending = oldest_pending or observation.oldest_pending
        unreleased = Observation()
        for name in first_fetches.values():
            unreleased.hosts[name].first_fetches += 1
        self._note(unreleased, paused)

        has_ended = self.noted.finished or self.noted.failed_again
        self.last = replace(self.last, touched_at=self._now if has_ended else min(self.last.touched_at, self._now))
        self.untouched_for = self._now - max(oldest_pending, self.last.touched_at) if oldest_pending else 0
        self.write(partial(write_last_reset, self._state, last=self.last))

    def known_hosts(self) -> Iterator[tuple[str, HostState]]:
        scope = self._scope
        return (
            self.hosts.all()
            if scope is None or scope.covers_other_names
            else iter(self.hosts.read(scope.names).items())
        )

    def used_of_caps(self, *, is_renewed: bool) -> Counter[str]:
        """The URLs that each host has had since the last reset began. A reset renews the caps of the hosts in scope."""
        if is_renewed and self._scope is None:
            self.write(partial(clear_host_releases, self._state))
            return Counter()
        used = read_host_releases(self._stored, set if self._scope is None else self._scope.covered_names)
        if is_renewed:
            self.write(partial(add_host_releases, self._state, counts={name: -count for name, count in used.items()}))
        return Counter() if is_renewed else used

    def end_silence(self, scope: HostList) -> None:
        """Take the operator's word that these hosts answer."""
        observation = Observation()
        for name in scope.covered_names(name for name, host in self.known_hosts() if host.silent_since):
            observation.hosts[name].first_fetches = 1
        self._note(observation, HostList((), subdomains=False))

    def note_slots(self, owed: Mapping[str, int], served: Collection[str], began_at: int) -> None:
        """Store since when each host is `owed` slots, and which hosts no longer are."""
        since = dict.fromkeys(served, 0) | dict(owed)
        for names in chunks(list(since)):
            stored = self.hosts.read(names)
            changed = {
                name: host._replace(missed_slots_since=since[name])
                for name, host in stored.items()
                if host.missed_slots_since != since[name]
            }
            self.write(partial(self.hosts.write, hosts=changed))
        if self._scope is None:
            self.write(partial(write_last_reset, self._state, last=replace(self.last, began_at=began_at)))

    def note_own_releases(self, run_id: int) -> None:
        """Count this run's releases as pending, until a later run looks at them."""
        self.write(partial(_credit, self._state, finished=Counter({run_id: 0}), failed=Counter()))

    def pass_over(self, refused: Sequence[Key]) -> None:
        """Send URLs that the server refused to the back of their hosts' lines, or they would take each run's turns."""
        for page in map(self._urls.read, chunks(refused, self._urls.key.longest_list)):
            rows = zip(page.keys, page.url_crcs, self.failed_urls.pasts_of(page), strict=True)
            urls = {key: Stored(crc, past._replace(released_at=self._now), self._now) for key, crc, past in rows}
            self.write(partial(self.failed_urls.write, urls=urls))

    def forget_what_is_over(self, seen: IdSet) -> None:
        """Keep the tables bounded: forget idle hosts, and URLs that were finished, deleted or queued afresh unwatched.

        `seen` has the URLs with a past that this run has found skipped, which need not be looked up.
        """
        for ids in self.hosts.idle_ids(self._now - LONGEST_WATCH - 2 * self._policy.longest_wait):
            self.write(partial(self.hosts.forget, ids=ids))
        for page in self.failed_urls.pages() if self.failed_urls.count() > len(seen) else ():
            self.pause()
            unseen = page.keys() - seen.among(page) - self.open_ids.among(page)
            skipped = self._urls.states_of([page[each] for each in unseen if page[each] is not None]).skipped
            if over := [each for each in unseen if page[each] not in skipped]:
                self.write(partial(self.failed_urls.forget, ids=over))

    def _newly_finished_rows(self) -> dict[Key, str]:
        """Find which of the newest rows have finished since the last reset, each with its host."""
        if not (self._policy.probing and self._urls.key.is_integer):
            return {}
        newest, before = self._urls.newest_keys(NEWEST_ROWS), self.last
        if not newest:
            return {}
        states = self._urls.states_of(newest)
        unfinished = frozenset().union(*states)
        if self._scope is None:
            self.last = replace(before, newest_key=max(newest), unfinished_keys=unfinished)
        if before.newest_key is None:
            return {}
        were_unfinished = (key for key in newest if key > before.newest_key or key in before.unfinished_keys)
        finished = [key for key in were_unfinished if key not in unfinished]
        rows = self._urls.read(finished) if finished else UrlPage.empty()
        return dict(zip(rows.keys, rows.names, strict=True))

    def _note(self, observation: Observation, paused: HostList) -> None:
        news, excused = observation.hosts, paused.covered_names(observation.hosts)
        failed = {
            key: Stored(crc, self._policy.after_failure(past, host, news[host], release.released_at), first)
            for key, host, release, (crc, past, first) in observation.failed
            if host not in excused
        }
        for name in news.keys() & self.successes.keys():  # An earlier observation of this reset has heard from it.
            news[name].first_failed = 0
        changed, outages = {}, []
        for name, before in self.hosts.read(news.keys() - excused - {""}).items():
            if (after := before.trusted(self._now).after(news[name])) != before:
                changed[name] = after
            if before.silent_since != after.silent_since:
                began_at = after.silent_since or before.silent_since
                outages.append(Outage(name, began_at, ended_at=0 if after.silent_since else self._now))

        def store(conn: sa.Connection) -> None:
            self.failed_urls.forget(conn, self.failed_urls.ids(observation.forgotten_keys))
            self.failed_urls.write(conn, failed)
            self.hosts.write(conn, changed)
            if self._state is self._stored:
                add_to_day(self._state, conn, self._now, Day.of(observation, outages, self._now))
                shorten_releases(self._state, conn, observation.still_open)
                _credit(self._state, conn, observation.finished_by_run, observation.failed_by_run)

        if changed or observation.still_open:
            self.write(store)
        if self._state is self._stored:
            _log_news(outages)
        self.successes.update({name: n for name, each in news.items() if (n := each.finished + each.first_fetches)})
        self.pending.update({name: each.pending for name, each in news.items() if each.pending})
        self.open_ids.add(self.failed_urls.ids(observation.open_keys))
        self.noted = Outcomes(
            self.noted.finished + len(observation.finished_keys), self.noted.failed_again + len(observation.failed)
        )


def _credit(state: State, conn: sa.Connection, finished: Counter[int], failed: Counter[int]) -> None:
    """Add to the outcomes of those runs that history still has."""
    for run in read_runs(state, conn, {*finished, *failed}):
        ended = run.outcomes.finished + finished[run.id], run.outcomes.failed_again + failed[run.id]
        outcomes = Outcomes(*ended, pending=run.counts.rows_affected - sum(ended))
        change_facts(state, conn, run.id, partial(replace, outcomes=outcomes))


def _log_news(outages: Sequence[Outage]) -> None:
    for event, has_ended in (("hosts are silent", False), ("hosts are back", True)):
        if names := sorted(outage.host for outage in outages if bool(outage.ended_at) == has_ended):
            log.info(event, count=len(names), hosts=",".join(names[:_HOSTS_NAMED]))
