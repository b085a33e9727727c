"""What a reset would do with skipped URLs if it ran now, and when it can release those that it would hold."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from config.retry_rules import Rule
from config.schedule import Schedule
from config.times import from_ms, to_ms
from jobs.assembly import Assembly
from jobs.queue.judge import Judge
from jobs.queue.policy.host_state import UNKNOWN_HOST, HostState
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.verdicts import Verdict


class Wait(NamedTuple):
    until: datetime | None = None  # when no cooldown, backoff or wait for a probe holds the URL any longer
    next_release_at: datetime | None = None  # the first run that can release it, if that can be known


class Forecast:
    """It writes nothing, and works before our tables exist."""

    def __init__(self, assembly: Assembly, rules: Sequence[Rule], now: datetime) -> None:
        self.assembly, self.now, self._settings = assembly, now, assembly.settings
        releaser = assembly.releaser(rules)
        self.policy, self.urls = releaser.policy, releaser.verified_urls(with_errors=True)
        self.urls.reader()
        releaser.verify_cooldowns()
        self.records = releaser.previewed_records(self.urls, now)
        self.crawler_is_slow = self.records is not None and self.records.pace.is_slow
        self._cooling = releaser.cooling(lambda: now)
        self._cooling_hosts = self._cooling.hosts()
        self._first_run = lru_cache(maxsize=4096)(self._first_run_from)

    def judge(self, only: Host | None = None, *, subdomains: bool = False) -> Judge:
        """A host's URLs share its turns whatever their ports, so the port of `only` is ignored."""
        scope = HostList([(Host(only.name), self.now)], subdomains=subdomains) if only else None
        return Judge(self.urls, self.policy, self._cooling, self.records, as_of=self.now, scope=scope)

    def host_states(self, names: set[str]) -> dict[str, HostState]:
        return self.records.hosts.read(names) if self.records else dict.fromkeys(names, UNKNOWN_HOST)

    def wait(self, verdict: Verdict) -> Wait:
        url, hold = verdict.url, verdict.hold
        if hold is None:
            return Wait(None, self._first_run(self.now, False))
        if hold.until is None:
            return Wait()
        cooldown_end = self._cooling_hosts.end_for(Host(url.host, url.port))
        is_requeued = self._settings.cooldown_requeue and cooldown_end is not None and to_ms(cooldown_end) == hold.until
        return Wait(from_ms(hold.until), self._first_run(from_ms(hold.until), is_requeued))

    def next_probe_at(self, state: HostState) -> datetime | None:
        """The first reset that may probe a host which is down, or whose last probe has no verdict."""
        if not (moment := self.policy.hosts.next_probe(state, to_ms(self.now), crawler_is_slow=self.crawler_is_slow)):
            return None
        return self._first_run(max(self.now, from_ms(moment)), False)

    def _first_run_from(self, moment: datetime, is_requeue: bool) -> datetime | None:
        schedule: Schedule = self._settings.cooldown_schedule if is_requeue else self._settings.reset_schedule
        return schedule.next_after(moment - timedelta(milliseconds=1))
