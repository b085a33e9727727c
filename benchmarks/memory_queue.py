"""A crawler's tables and our ledger in dictionaries, under the product's own judge. Times are milliseconds."""

import zlib
from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import cache

from config.loading import load
from config.settings import variable
from jobs.queue.judge import Judge
from jobs.queue.policy.limits import Policy
from jobs.queue.policy.records import CLOCK_SKEW, NO_PAST, UNKNOWN_HOST, HostNews
from jobs.queue.policy.rules import NEWEST_ROWS, earned_turns
from jobs.queue.tables.hosts import Host, HostList
from jobs.queue.tables.url_reader import UrlPage

SKIPPED, PENDING, VISITED = -1, 0, 1
_NOBODY = HostList((), subdomains=False)


@cache
def _policy(**settings):
    variables = {variable(name): str(value) for name, value in settings.items() if value}
    config = load(variables | {"TZ": "UTC"}, needs_database=False)
    return Policy(config.settings, config.retry_rules)


class MemoryQueue:
    """It leaves out that the real ledger forgets a release or an idle host after 30 days."""

    def __init__(self, **settings):
        self._policy = _policy(**settings)
        self.status, self.keys_with = {}, defaultdict(set)  # by key, and by status
        self.hosts, self.pasts = {}, {}
        self._host_of, self._crc_of, self._open_releases = {}, {}, {}
        self._last_key, self._last_reset, self._finished_keys = 0, 0, []

    def add(self, key, url, host, status=PENDING):
        self._host_of[key], self._crc_of[key] = Host(host, 443), zlib.crc32(url.encode())
        self._last_key = max(key, self._last_key)
        self.mark(key, status)

    def mark(self, key, status):
        self.keys_with[self.status.get(key)].discard(key)
        self.keys_with[status].add(key)
        self.status[key] = status
        if status == VISITED:
            self._finished_keys.append(key)

    def pending(self):
        return sorted(self.keys_with[PENDING])

    def cron_line(self):
        for key in list(self.keys_with[SKIPPED]):
            self.mark(key, PENDING)

    def reset(self, now, cooling=()):
        """Returns the keys that it has released. `cooling` names the hosts that have a cooldown."""
        news, judge = self._note_outcomes(now), Judge(self._policy, now)
        if self._policy.probing:
            successes = Counter({name: earned_turns(each) for name, each in news.items()})
            pending = Counter({name: each.pending for name, each in news.items()})
            judge.begin_probing(self.hosts.items(), +successes, +pending, self._last_reset)

        keys = sorted(self.keys_with[SKIPPED])
        page = UrlPage.of(keys, list(map(self._host_of.get, keys)), list(map(self._crc_of.get, keys)), [""] * len(keys))
        cooldowns = HostList(((Host(name), datetime.now(UTC)) for name in cooling), subdomains=False)
        reasons = judge.reasons(page, [self.pasts.get(key, NO_PAST) for key in keys], cooling=cooldowns, paused=_NOBODY)
        judge.free_the_winners(reasons, 0)
        released = [key for key, reason in zip(keys, reasons, strict=True) if not reason]
        for key in released:
            self.mark(key, PENDING)
            self._open_releases[key] = now

        for name, since in (dict.fromkeys(judge.had_missed_slots, 0) | judge.missed_slots()).items():
            self.hosts[name] = self.hosts.get(name, UNKNOWN_HOST)._replace(missed_slots_since=since)
        self._last_reset = now
        return released

    def _note_outcomes(self, now):
        news, failed = defaultdict(HostNews), {}
        for key in self._finished_keys if self._last_reset else ():
            if key not in self._open_releases and key > self._last_key - NEWEST_ROWS:
                news[self._host_of[key].name].first_fetches += 1
        self._finished_keys = []

        watched, self._open_releases = self._open_releases, {}
        for key, released_at in watched.items():
            if released_at > now + CLOCK_SKEW:
                continue
            host, status = news[self._host_of[key].name], self.status[key]
            host.released_at = max(host.released_at, released_at)
            if status == SKIPPED:
                host.add_failure(released_at)
                failed[key] = released_at
            elif status == VISITED:
                host.finished += 1
                self.pasts.pop(key, None)
            else:
                host.pending += status == PENDING
                self._open_releases[key] = released_at

        for key, released_at in failed.items():
            name = self._host_of[key].name
            self.pasts[key] = self._policy.after_failure(self.pasts.get(key, NO_PAST), name, news[name], released_at)
        for name, each in news.items():
            self.hosts[name] = self.hosts.get(name, UNKNOWN_HOST).trusted(now).after(each)
        return news
