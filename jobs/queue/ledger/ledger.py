"""The ledger: our tables of released URLs and their hosts, as one reset reads and updates them."""

import base64
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import sqlalchemy as sa
import structlog
from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from jobs.db.key import Key
from jobs.queue.ledger.bulk import IdSet, chunks
from jobs.queue.ledger.days import Day, Outage, add_to_day
from jobs.queue.ledger.hosts import HostStates, add_host_releases, clear_host_releases, read_host_releases
from jobs.queue.ledger.outcomes import LONGEST_WATCH, Observation, Observer
from jobs.queue.ledger.urls import Corrections, FailedUrls, Stored, shorten_releases
from jobs.queue.policy.limits import Policy
from jobs.queue.policy.records import HostState
from jobs.queue.policy.rules import NEWEST_ROWS, earned_turns
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.url_reader import UrlPage
from jobs.queue.tables.urls import UrlTable
from jobs.result import Outcomes
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.state.runs import change_facts, read_runs
from jobs.state.schema import LAST_RESET
from jobs.state.tables import State

log = structlog.get_logger()

_HOSTS_NAMED = 5  # in a log line


def _packed(numbers: frozenset[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}Q", *sorted(numbers))).decode()


def _unpacked(text: str) -> frozenset[int]:
    return frozenset(number for (number,) in struct.iter_unpack("<Q", base64.b64decode(text)))


# As decimal numbers, 5,000 long keys would not fit in the column.
_Keys = Annotated[frozenset[int], PlainSerializer(_packed), BeforeValidator(_unpacked)]


@dataclass(frozen=True, kw_only=True)
class LastReset:
    """It is stored as JSON, so a new field needs only a default."""

    began_at: int = 0  # of the last one that saw every skipped URL
    touched_at: int = 0  # when a run last found that a released URL had ended
    newest_key: int | None = None
    unfinished_keys: _Keys = frozenset()  # among the newest rows


_JSON = TypeAdapter(LastReset)


def read_last_reset(state: State) -> LastReset:
    table = state.table(LAST_RESET)
    with state.database.connect() as conn:
        return _JSON.validate_json(conn.scalar(sa.select(table.c.facts).where(state.ours(table))) or "{}")


def write_last_reset(state: State, conn: sa.Connection, last: LastReset) -> None:
    """The queue's lease keeps other writers out."""
    table, text = state.table(LAST_RESET), _JSON.dump_json(last).decode()
    if not conn.execute(table.update().where(state.ours(table)).values(facts=text)).rowcount:
        state.insert(conn, table, facts=text)


@dataclass
class Noted:
    """What a reset has learnt from the outcomes of earlier releases."""

    outcomes: Outcomes = field(default_factory=Outcomes)
    earned_turns: Counter[str] = field(default_factory=Counter)  # by host, as is the next
    pending: Counter[str] = field(default_factory=Counter)
    open_ids: IdSet = field(default_factory=IdSet)  # of the released URLs that have no outcome yet
    oldest_pending: int = 0  # the time of its release
    untouched_for: int = 0  # milliseconds in which the crawler has got to none of the released URLs


class Ledger:
    def __init__(
        self,
        urls: UrlTable,
        policy: Policy,
        stored: State,
        now: int,
        scope: HostList | None,
        *,
        ctx: RunContext | None = None,
        scratch: State | None = None,
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        """`scope` limits it to some hosts. `wait` is called between two pieces of work, so that a throttle can act.

        A real run gives its `ctx`, and writes under its lease. A dry run or a listing gives `scratch` tables instead.
        Those take every write, and reads see them on top of what is `stored`.
        """
        self._urls, self._policy, self._stored, self._now, self._scope = urls, policy, stored, now, scope
        self._ctx, self._state, self._wait = ctx, scratch or stored, wait
        self.failed_urls, self.hosts = FailedUrls(stored, urls.key), HostStates(stored)
        if scratch:
            self.failed_urls = FailedUrls(scratch, urls.key, over=self.failed_urls)
            self.hosts = HostStates(scratch, over=self.hosts)
        self.last = read_last_reset(stored)

    @property
    def has_every_host(self) -> bool:
        return self._scope is None

    def note_outcomes(self) -> Noted:
        """Credit what became of earlier releases to their URLs, hosts and runs. Each counts once, despite crashes."""
        noted, first_fetches, oldest_pending = Noted(), self._newly_finished_rows(), 0
        corrections = Corrections(self._stored)
        corrections.read_new()
        applied = corrections.row_ids  # Those that come meanwhile may be too late for this reset, and stay.
        observer = Observer(self._urls, self._stored, self._now, corrections, scope=self._scope, pause=self._wait)
        for observation in observer.observations():
            for key in observation.finished_keys if first_fetches else ():
                first_fetches.pop(key, None)  # It was released, so it counts as an outcome.
            self._note(observation, noted)
            oldest_pending = oldest_pending or observation.oldest_pending
        unreleased = Observation()
        for name in first_fetches.values():
            unreleased.hosts[name].first_fetches += 1
        self._note(unreleased, noted)

        has_ended = noted.outcomes.finished or noted.outcomes.failed_again
        self.last = replace(self.last, touched_at=self._now if has_ended else min(self.last.touched_at, self._now))
        if oldest_pending:
            noted.untouched_for = self._now - max(oldest_pending, self.last.touched_at)
        noted.oldest_pending = oldest_pending

        def store(conn: sa.Connection) -> None:
            write_last_reset(self._state, conn, self.last)
            if self._ctx:
                add_to_day(self._state, conn, self._now, Day())  # so that the report knows the day as tracked
            if self._ctx and self.has_every_host and applied:
                corrections.delete(conn, applied)

        self._write(store)
        return noted

    def known_hosts(self) -> Iterator[tuple[str, HostState]]:
        if self._scope is None or self._scope.covers_other_names:
            return self.hosts.all()
        return iter(self.hosts.read(self._scope.names).items())

    def used_of_caps(self) -> Counter[str]:
        """Count the URLs that each host has had since the last reset began."""
        return read_host_releases(self._stored, set if self._scope is None else self._scope.covered_names)

    def renew_caps(self) -> None:
        """Give each host in scope its whole cap again."""
        if self._scope is None:
            self._write(partial(clear_host_releases, self._state))
            return
        refunds = {name: -count for name, count in self.used_of_caps().items()}
        self._write(partial(add_host_releases, self._state, counts=refunds))

    def end_silence(self) -> None:
        """Take the operator's word that the hosts in scope answer."""
        assert self._scope is not None
        observation = Observation()
        for name in self._scope.covered_names(name for name, host in self.known_hosts() if host.silent_since):
            observation.hosts[name].first_fetches = 1
        self._note(observation, Noted())

    def note_slots(self, missed: Mapping[str, int], served: Collection[str]) -> None:
        """Store since when each host has `missed` slots, and which hosts have now been `served` those."""
        since = dict.fromkeys(served, 0) | dict(missed)
        for names in chunks(list(since)):
            changed = {
                name: host._replace(missed_slots_since=since[name])
                for name, host in self.hosts.read(names).items()
                if host.missed_slots_since != since[name]
            }
            self._write(partial(self.hosts.write, hosts=changed))
        if self._scope is None:
            self._write(partial(write_last_reset, self._state, last=replace(self.last, began_at=self._now)))

    def note_own_releases(self, run_id: int) -> None:
        """Count this run's releases as pending, until a later run looks at them."""

        def store(conn: sa.Connection) -> None:
            for run in read_runs(self._state, conn, [run_id]):
                pending = run.counts.rows_affected - run.outcomes.finished - run.outcomes.failed_again
                change_facts(
                    self._state, conn, run_id, partial(replace, outcomes=replace(run.outcomes, pending=pending))
                )

        self._write(store)

    def pass_over(self, refused: Sequence[Key]) -> None:
        """Send URLs that the server refused to the back of their hosts' lines, or they would take each run's turns."""
        for page in map(self._urls.read, chunks(refused, self._urls.key.longest_list)):
            rows = zip(page.keys, page.url_crcs, self.failed_urls.pasts_of(page), strict=True)
            urls = {key: Stored(crc, past._replace(released_at=self._now), self._now) for key, crc, past in rows}
            self._write(partial(self.failed_urls.write, urls=urls))

    def forget_what_is_over(self, seen: IdSet, open_ids: IdSet) -> None:
        """Keep the tables bounded: forget idle hosts, and URLs that were finished, deleted or queued afresh unwatched.

        `seen` has the URLs with a past that this run has found skipped, which need not be looked up.
        """
        for ids in self.hosts.idle_ids(self._now - LONGEST_WATCH - 2 * self._policy.longest_wait):
            self._write(partial(self.hosts.forget, ids=ids))
        for page in self.failed_urls.pages() if self.failed_urls.count() > len(seen) else ():
            self._wait()
            unseen = page.keys() - seen.among(page) - open_ids.among(page)
            skipped = self._urls.states_of([page[each] for each in unseen if page[each] is not None]).skipped
            if over := [each for each in unseen if page[each] not in skipped]:
                self._write(partial(self.failed_urls.forget, ids=over))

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

    def _note(self, observation: Observation, noted: Noted) -> None:
        """Store one observation in one transaction, and add it to `noted`."""
        news = observation.hosts
        failed = {
            key: Stored(crc, self._policy.after_failure(past, host, news[host], release.released_at), first)
            for key, host, release, (crc, past, first), is_revived in observation.failed
            if not is_revived
        }
        for name in news.keys() & noted.earned_turns.keys():  # An earlier observation of this reset has heard from it.
            news[name].first_failed = 0
        changed, outages = {}, []
        for name, before in self.hosts.read(news.keys() - {""}).items():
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
                _credit(self._state, conn, observation)

        if changed or observation.still_open:
            self._write(store)
        if self._state is self._stored:
            _log_news(outages)
        noted.earned_turns.update({name: earned_turns(each) for name, each in news.items() if earned_turns(each)})
        noted.pending.update({name: each.pending for name, each in news.items() if each.pending})
        noted.open_ids.add(self.failed_urls.ids(observation.open_keys))
        noted.outcomes = Outcomes(
            noted.outcomes.finished + len(observation.finished_keys),
            noted.outcomes.failed_again + len(observation.failed),
        )

    def _write(self, change: Callable[[sa.Connection], object]) -> None:
        """Make a change in one transaction."""
        if self._ctx is None:
            self._state.database.write(change)
            return

        def write(conn: sa.Connection) -> Progress:
            change(conn)
            return Progress()

        self._wait()
        self._ctx.write(write)


def _credit(state: State, conn: sa.Connection, observation: Observation) -> None:
    """Add to the outcomes of those runs that history still has."""
    finished, failed, taken_back = observation.finished_by_run, observation.failed_by_run, observation.taken_back_by_run
    for run in read_runs(state, conn, {*finished, *failed, *taken_back}):
        # A run that was cut off has not counted its own releases.
        before = run.outcomes if run.outcomes != Outcomes() else Outcomes(pending=run.counts.rows_affected)
        outcomes = Outcomes(
            finished=before.finished + finished[run.id],
            failed_again=before.failed_again + failed[run.id],
            pending=max(0, before.pending - finished[run.id] - failed[run.id] - taken_back[run.id]),
        )
        change_facts(state, conn, run.id, partial(replace, outcomes=outcomes))


def _log_news(outages: Sequence[Outage]) -> None:
    for event, has_ended in (("hosts are silent", False), ("hosts are back", True)):
        if names := sorted(outage.host for outage in outages if bool(outage.ended_at) == has_ended):
            log.info(event, count=len(names), hosts=",".join(names[:_HOSTS_NAMED]))
