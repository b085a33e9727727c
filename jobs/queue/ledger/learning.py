"""What a look at the URL table changes in the hosts' states. A reset stores that, and a preview keeps it in memory."""

from jobs.queue.ledger.days import Outage
from jobs.queue.ledger.host_states import HostStates
from jobs.queue.ledger.outcomes import Observation
from jobs.queue.policy.host_control import NEWEST_ROWS, HostController
from jobs.queue.policy.host_state import HostState
from jobs.queue.tables.urls import UrlTable


class Learner:
    def __init__(self, urls: UrlTable, controller: HostController, stored: HostStates, now: int) -> None:
        self._urls, self._controller, self._stored, self._now = urls, controller, stored, now
        self._newest_key: int | None = urls.last_key() if controller.probe and urls.key.is_integer else None
        self._outages: list[Outage] = []

    def from_outcomes(self, observation: Observation) -> dict[str, HostState]:
        """The hosts that have changed."""
        changed = {}
        for name, before in self._stored.each(observation.hosts.keys() - {""}):
            after = self._controller.observe(before, observation.hosts[name], self._now, self._newest_key)
            if after != before:
                changed[name] = after
            if after.is_down and not before.is_down:
                self._outages.append(Outage(name, after.down_since, ended_at=0))
            elif before.is_down and not after.is_down:
                self._outages.append(Outage(name, before.down_since, ended_at=self._now))
        return changed

    def from_new_rows(self) -> dict[str, HostState]:
        """The hosts that the crawler has found to be back, without a release of ours."""
        if self._newest_key is None or self._newest_key <= 0:
            return {}
        last_finished = {}
        for page in self._urls.finished_rows(max(self._newest_key - NEWEST_ROWS, 0), self._newest_key):
            last_finished.update({host.name: key for key, host in zip(page.keys, page.hosts, strict=True) if host})
        down = self._stored.those_down(last_finished)
        after = {
            name: self._controller.observe_finished_row(down[name], last_finished[name], self._now) for name in down
        }
        back = {name: host for name, host in after.items() if not host.is_down}
        self._outages += (Outage(name, host.down_since, self._now) for name, host in back.items())
        return back

    def take_outages(self) -> list[Outage]:
        """Those that have been found to begin or end since the last call."""
        outages, self._outages = self._outages, []
        return outages
