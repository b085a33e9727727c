"""Finding out what the crawler made of released URLs. Nothing is written here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jobs.db.key import Key
from jobs.queue.ledger.attempts import Attempts
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.open_releases import Release, latest_release_time, read_releases
from jobs.queue.policy.host_control import HostController, HostReport, HostState
from jobs.queue.tables.urls import UrlTable
from jobs.state.tables import State
from jobs.sweep.pages import read_ahead

# A URL that the crawler leaves in some other status would otherwise be looked up for ever.
LONGEST_WATCH = 30 * 86_400_000
# One transaction stores an observation, so it is kept small.
_MOST_HOSTS, _MOST_LISTS, _MOST_RELEASES = 15_000, 20, 500


@dataclass
class Observation:
    """What became of the URLs of some open releases."""

    hosts: defaultdict[str, HostReport] = field(default_factory=lambda: defaultdict(HostReport))
    finished_by_run: Counter[int] = field(default_factory=Counter)
    failed_by_run: Counter[int] = field(default_factory=Counter)
    finished_keys: list[Key] = field(default_factory=list)
    still_open: dict[int, Release] = field(default_factory=dict)  # by the id of each row that has changed
    urls: int = 0

    @property
    def pending(self) -> int:
        return self.urls - self.finished_by_run.total() - self.failed_by_run.total()

    def changed_hosts(self, controller: HostController, stored: HostStates, now: int) -> dict[str, HostState]:
        before = stored.read(self.hosts.keys() - {""})
        after = ((name, controller.observe(host, self.hosts[name], now)) for name, host in before.items())
        return {name: host for name, host in after if host != before[name]}

    def add(self, row_id: int, release: Release, failed: set[Key], pending: set[Key], now: int) -> None:
        """A key that is in neither set is finished."""
        released_at, left = release.released_at, release._replace(keys=[], hosts=[])
        for key, host in zip(release.keys, release.hosts, strict=True):
            if key in failed:
                self.hosts[host].add(released_at, "failed_again")
            elif key not in pending:
                self.hosts[host].add(released_at, "finished")
                self.finished_keys.append(key)
            else:
                self.hosts[host].add(released_at, "pending")
                if now - released_at < LONGEST_WATCH:
                    left.keys.append(key)
                    left.hosts.append(host)
        self.urls += len(release.keys)
        if len(left.keys) < len(release.keys):
            self.still_open[row_id] = left
            self.failed_by_run[release.run_id] += len(failed)
            self.finished_by_run[release.run_id] += len(release.keys) - len(failed) - len(pending)


def observe(urls: UrlTable, state: State, now: int, pause: Callable[[], None]) -> Iterator[Observation]:
    """Look up every open release. `pause` is called between reads.

    A URL whose row is gone counts as finished, since some crawlers delete what they have fetched.
    """
    attempts, latest = Attempts(state, urls.key), latest_release_time(state)

    def looked_up() -> Iterator[tuple[int, Release, set[Key], set[Key]]]:
        for row_id, release in read_releases(state):
            if not urls.key.fits(release.keys[0]):  # The table's key has changed, so these rows cannot be found.
                yield row_id, release._replace(keys=[], hosts=[]), set(), set()
                continue
            failed, pending = urls.skipped_and_unfinished(release.keys)
            if release.released_at < latest and (others := [key for key in release.keys if key not in failed]):
                # A URL that has been released again since must have been skipped in between.
                failed |= attempts.released_after(others, release.released_at)
            yield row_id, release, failed, pending - failed

    observation = Observation()
    for row_id, release, failed, pending in read_ahead(looked_up()):
        pause()
        if release.keys:
            observation.add(row_id, release, failed, pending, now)
        else:
            observation.still_open[row_id] = release
        # Finished and pending URLs are kept in lists. Those that failed again are only counted, so they take no room.
        is_long = len(observation.finished_keys) + observation.pending >= _MOST_LISTS * urls.key.longest_list
        if is_long or len(observation.hosts) >= _MOST_HOSTS or len(observation.still_open) >= _MOST_RELEASES:
            yield observation
            observation = Observation()
    if observation.urls or observation.still_open:
        yield observation
