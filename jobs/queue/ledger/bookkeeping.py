"""Keeping the retry tables up to date, before and after a reset releases anything."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import sqlalchemy as sa
import structlog

from config.times import to_ms
from jobs.db.database import retry_on_lock
from jobs.db.key import Key, load_keys
from jobs.queue.ledger.attempts import Attempt, Attempts
from jobs.queue.ledger.bulk import LARGEST_ID
from jobs.queue.ledger.crawlers import read_pace, write_pace
from jobs.queue.ledger.days import Day, Outage, add_to_day
from jobs.queue.ledger.host_releases import add_host_releases, clear_host_releases, read_host_releases
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.learning import Learner
from jobs.queue.ledger.open_releases import open_release_times, shorten_releases
from jobs.queue.ledger.outcomes import LONGEST_WATCH, Moved, Observation, Observer
from jobs.queue.policy.crawler_pace import CrawlerPace, PaceReport
from jobs.queue.policy.decision import Policy
from jobs.queue.policy.host_state import AWAITED_FOR, HostState
from jobs.queue.tables.hosts import HostList
from jobs.queue.tables.urls import UrlTable
from jobs.result import Outcomes
from jobs.run.context import RunContext
from jobs.state.checkpoint import Progress
from jobs.state.run_facts import change_facts
from jobs.state.runs import read_runs
from jobs.state.schema import RUNS
from jobs.state.tables import State
from jobs.sweep.throttle import Throttle, Throttles

log = structlog.get_logger()

_HOSTS_NAMED = 5  # in a log line
_MOST_KEYS = 1_000_000  # which take 8 MB


class SeenKeys:
    """The keys of the URLs that a reset has found skipped, which it need not look up to see if they are finished.

    It keeps only integer keys, up to `_MOST_KEYS`.
    """

    def __init__(self) -> None:
        self._keys = array("q")

    def add(self, keys: Sequence[Key]) -> None:
        """`keys` are in order, and come after those added before."""
        if keys and isinstance(keys[-1], int) and keys[-1] <= LARGEST_ID:
            self._keys.extend(keys[: _MOST_KEYS - len(self._keys)])

    def between(self, first: int, last: int) -> set[int]:
        return set(self._keys[bisect_left(self._keys, first) : bisect_right(self._keys, last)])


class Bookkeeper:
    def __init__(self, ctx: RunContext, throttles: Throttles, urls: UrlTable, policy: Policy) -> None:
        self._ctx, self._throttle, self._urls, self._policy = ctx, Throttle(ctx, throttles), urls, policy
        self._state, self._now = ctx.checkpoint.state, to_ms(ctx.as_of)
        self._attempts, self._hosts = Attempts(self._state, urls.key), HostStates(self._state)

    def note_outcomes(self) -> Outcomes:
        """Credit what became of earlier releases to their runs and hosts. Each URL counts once, also after a crash."""
        observer = Observer(
            self._urls, self._state, self._now, pause=self._throttle.wait, on_finished=self._forget_keys
        )
        learner = Learner(self._urls, self._policy.hosts, self._hosts, self._now)
        with self._state.database.connect() as conn:
            pace = read_pace(self._state, conn)
        finished = failed = pending = 0
        for observation in observer.observations():
            changed, new_pace = learner.from_outcomes(observation), pace.after(observation.pace, self._now)
            if changed or observation.still_open or new_pace != pace:
                outages = learner.take_outages()
                self._write(partial(self._store, observation, changed, outages, new_pace))
                self._log_news(outages)
            finished += observation.finished_by_run.total()
            failed += observation.failed_by_run.total()
            pending += observation.pending
        if back := learner.from_new_rows():
            outages = learner.take_outages()
            self._write(partial(self._store_hosts, back, outages))
            self._log_news(outages)
        return Outcomes(finished, failed, pending)

    def note_own_releases(self) -> None:
        """They are pending until a later reset looks at them."""
        if self._ctx.checkpoint.counts.rows_affected:
            self._write(lambda conn: _credit(self._state, conn, self._ctx.checkpoint.run.id, 0, 0))

    def pass_over_refused(self) -> None:
        """Send the URLs that the server refused to the back of their hosts' lines.

        Otherwise the same URL would be chosen as its host's probe in every run, and no other would ever get a turn.
        """
        lists = map(load_keys, self._ctx.checkpoint.postponed.values())
        refused, size = [keys[0] for keys in lists if len(keys) == 1], self._urls.key.longest_list
        for start in range(0, len(refused), size):
            if (page := self._urls.read(refused[start : start + size])).keys:
                rows = [Attempt(url, url.attempts) for url in self._attempts.read(page)]
                self._write(partial(self._attempts.write, rows=rows, released_at=self._now))

    def renew_limits(self) -> None:
        """A host's limit lasts from one reset to the next."""
        self._write(partial(clear_host_releases, self._state))

    def vouch_for(self, scope: HostList) -> None:
        """Take the operator's word that these hosts answer, and renew their limits alone."""
        for names in self._hosts.names():
            if hosts := self._hosts.read(scope.covered_names(names)):
                up = {name: self._policy.hosts.answered(host, self._now) for name, host in hosts.items()}
                ended = [Outage(name, host.down_since, self._now) for name, host in hosts.items() if host.is_down]
                self._write(partial(self._store_hosts, up, ended))
        if used := read_host_releases(self._state, scope.covered_names):
            given_back = {name: -count for name, count in used.items()}
            self._write(partial(add_host_releases, self._state, counts=given_back))

    def forget_idle_hosts(self) -> None:
        """This keeps the table of hosts bounded. A host that is waiting for a probe or a backoff is never so idle."""
        for ids in self._hosts.idle_ids(self._now - LONGEST_WATCH - 2 * self._policy.longest_wait):
            self._write(partial(self._hosts.forget, ids=ids))

    def forget_finished(self, seen: SeenKeys, *, accounted_for: int) -> None:
        """Forget the attempts of URLs that were finished, deleted or queued afresh while we were not watching them.

        That takes a pass over the attempts, and a lookup of each URL that this run has not `seen`.
        It is left out if there are no more attempts than the reset has `accounted_for`.
        """
        if self._attempts.count() <= accounted_for:
            return
        watched = open_release_times(self._state)
        for page in self._attempts.pages():
            self._throttle.wait()
            seen_here = seen.between(min(page), max(page))
            unseen = {key_id: key for key_id, key in page.items() if key not in seen_here}
            kept = self._still_failing([key for key in unseen.values() if key is not None], watched)
            if ids := [key_id for key_id, key in unseen.items() if key not in kept]:
                self._write(partial(self._attempts.forget, ids=ids))

    def _still_failing(self, keys: Sequence[Key], watched: set[int]) -> set[Key]:
        """A URL that is pending after we saw its last release fail has been queued afresh by someone else."""
        states = self._urls.states_of(keys)
        kept = set(states.skipped)
        for key, past in self._attempts.stored_under([*states.pending, *states.other]).items():
            if past.released_at in watched or (key in states.other and self._now - past.released_at < AWAITED_FOR):
                kept.add(key)
        return kept

    def _forget_keys(self, keys: Sequence[Key]) -> None:
        ids, size = self._attempts.ids(keys), self._urls.key.longest_list
        for start in range(0, len(ids), size):
            self._write(partial(self._attempts.forget, ids=ids[start : start + size]))

    def _store(
        self,
        observation: Observation,
        changed: dict[str, HostState],
        outages: Sequence[Outage],
        pace: CrawlerPace,
        conn: sa.Connection,
    ) -> None:
        self._hosts.write(conn, changed)
        add_to_day(self._state, conn, self._now, Day.of(observation, outages, self._now))
        write_pace(self._state, conn, pace)
        shorten_releases(self._state, conn, observation.still_open)
        self._move_attempts(conn, observation.moved)
        runs = self._state.table(RUNS)
        in_history = sa.select(runs.c.id).where(runs.c.id.in_(observation.finished_by_run))
        for run_id in conn.scalars(in_history).all():
            _credit(self._state, conn, run_id, observation.finished_by_run[run_id], observation.failed_by_run[run_id])

    def _store_hosts(self, changed: dict[str, HostState], outages: Sequence[Outage], conn: sa.Connection) -> None:
        self._hosts.write(conn, changed)
        add_to_day(self._state, conn, self._now, Day.of(Observation(PaceReport()), outages, self._now))

    def _move_attempts(self, conn: sa.Connection, moved: Sequence[Moved]) -> None:
        size = self._urls.key.longest_list
        for released_at, group in groupby(moved, lambda each: each.past.released_at):
            while some := list(islice(group, size)):
                self._attempts.forget(conn, self._attempts.ids([each.old_key for each in some]))
                rows = [Attempt(each.url, each.past.attempts, each.first_released_at) for each in some]
                self._attempts.write(conn, rows, released_at)

    def _log_news(self, outages: Sequence[Outage]) -> None:
        went_down = [outage.host for outage in outages if not outage.ended_at]
        came_back = [outage.host for outage in outages if outage.ended_at]
        for event, names in (("hosts seem down", went_down), ("hosts are back", came_back)):
            if names:
                log.info(event, job=self._ctx.job, count=len(names), hosts=",".join(sorted(names)[:_HOSTS_NAMED]))

    def _write(self, change: Callable[[sa.Connection], object]) -> None:
        def write(conn: sa.Connection) -> Progress:
            change(conn)
            return Progress()

        self._throttle.wait()
        retry_on_lock(lambda: self._ctx.writer.commit(write))


def _credit(state: State, conn: sa.Connection, run_id: int, finished: int, failed_again: int) -> None:
    [run] = read_runs(state, conn, [run_id])
    finished, failed_again = run.outcomes.finished + finished, run.outcomes.failed_again + failed_again
    pending = run.counts.rows_affected - finished - failed_again
    change_facts(state, conn, run_id, partial(replace, outcomes=Outcomes(finished, failed_again, pending)))
