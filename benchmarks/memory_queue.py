"""A crawler's tables and our ledger in dictionaries, under the product's own rules. Times are milliseconds."""

import zlib
from collections import Counter, defaultdict

from config.settings import Settings
from jobs.queue.policy.decision import WAITING_FOR_A_TURN, HostTerms, Policy, Url
from jobs.queue.policy.host_control import UNKNOWN_HOST, HostReport
from jobs.queue.policy.turns import Turns

SKIPPED, PENDING, VISITED = -1, 0, 1


class MemoryQueue:
    """It leaves out that the real ledger forgets a release or an idle host after 30 days."""

    def __init__(self, **settings):
        self._policy = Policy.of(Settings(timezone="UTC", **{name: str(v) for name, v in settings.items() if v}))
        self.status, self.cooldowns = {}, {}  # by key, and each cooling host's end by its name
        self._keys_with, self._urls, self._with_attempts = defaultdict(set), {}, set()
        self._hosts, self._used_turns, self._open_releases = {}, Counter(), []

    def add(self, key, url, host, status=PENDING):
        self._urls[key] = Url(key, host or "", 443, zlib.crc32(url.encode()))
        self.mark(key, status)

    def mark(self, key, status):
        self._keys_with[self.status.get(key)].discard(key)
        self._keys_with[status].add(key)
        self.status[key] = status

    def pending(self):
        return sorted(self._keys_with[PENDING])

    def cool(self, host, until):
        self.cooldowns[host] = max(until, self.cooldowns.get(host, until))

    def cron_line(self):
        for key in list(self._keys_with[SKIPPED]):
            self.mark(key, PENDING)

    def reset(self, now):
        """Returns how many URLs were released, and how many were held for each reason."""
        self._note_outcomes(now)
        self._used_turns.clear()
        for key in self._with_attempts & self._keys_with[VISITED]:
            self._urls[key] = self._urls[key]._replace(attempts=0, released_at=0)
            self._with_attempts.remove(key)
        return self._release(self._keys_with[SKIPPED], now)

    def expire_cooldowns(self, now):
        ended = {host for host, end in self.cooldowns.items() if end <= now}
        self.cooldowns = {host: end for host, end in self.cooldowns.items() if end > now}
        return self._release([key for key in self._keys_with[SKIPPED] if self._urls[key].host in ended], now)

    def _note_outcomes(self, now):
        reports, watched, self._open_releases = defaultdict(HostReport), self._open_releases, []
        for key, released_at in watched:
            url = self._urls[key]
            if self.status[key] == SKIPPED or url.released_at > released_at:
                reports[url.host].add(released_at, "failed_again")
            elif self.status[key] == VISITED:
                reports[url.host].add(released_at, "finished")
            else:
                reports[url.host].add(released_at, "pending")
                self._open_releases.append((key, released_at))
        for name, report in reports.items():
            self._hosts[name] = self._policy.hosts.observe(self._hosts.get(name, UNKNOWN_HOST), report, now)

    def _terms(self, name, now):
        if not name:
            return HostTerms()
        state, end = self._hosts.get(name, UNKNOWN_HOST), self.cooldowns.get(name, now)
        return HostTerms(
            self._policy.hosts.allowance(state, now, used=self._used_turns[name]), end if end > now else None
        )

    def _release(self, keys, now):
        policy, urls = self._policy, [self._urls[key] for key in sorted(keys)]
        terms = {name: self._terms(name, now) for name in {url.host for url in urls}}
        holds, turns, counts = [policy.decide(url, terms[url.host], now) for url in urls], Turns(policy.rank), Counter()
        for url, hold in zip(urls, holds, strict=True):
            if hold and hold.reason in WAITING_FOR_A_TURN and (count := terms[url.host].allowance.turns):
                turns.apply(url, count)
        for url, hold in zip(urls, holds, strict=True):
            if hold and not (hold.reason in WAITING_FOR_A_TURN and turns.take(url)):
                counts[hold.reason] += 1
                continue
            attempts = policy.attempts_after(url, is_probe=terms[url.host].allowance.is_probe)
            self._urls[url.key] = url._replace(attempts=attempts, released_at=now)
            self.mark(url.key, PENDING)
            self._with_attempts.add(url.key)
            self._open_releases.append((url.key, now))
            self._used_turns[url.host] += 1
            counts["released"] += 1
        return counts
