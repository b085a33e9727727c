"""A crawler's tables and our ledger in dictionaries, under the product's own rules. Times are milliseconds."""

import zlib
from collections import Counter, defaultdict
from functools import cache

from config.loading import load
from config.settings import variable
from jobs.queue.policy.crawler_pace import CrawlerPace, PaceReport
from jobs.queue.policy.decision import (
    WAITING_FOR_A_TURN,
    Policy,
    Terms,
    Url,
    attempts_after,
    decide,
    forgiven,
)
from jobs.queue.policy.host_control import NEWEST_ROWS, NO_LIMIT
from jobs.queue.policy.host_state import CLOCK_SKEW, UNKNOWN_HOST, HostReport
from jobs.queue.policy.turns import Turns

SKIPPED, PENDING, VISITED = -1, 0, 1


@cache
def _policy(**settings):
    variables = {variable(name): str(value) for name, value in settings.items() if value}
    config = load(variables | {"TZ": "UTC"}, needs_database=False)
    return Policy.of(config.settings, config.retry_rules)


class MemoryQueue:
    """It leaves out that the real ledger forgets a release or an idle host after 30 days."""

    def __init__(self, **settings):
        self._policy = _policy(**settings)
        self.status, self.cooldowns = {}, {}  # by key, and each cooling host's end by its name
        self.hosts, self.pace = {}, CrawlerPace()
        self._keys_with, self._urls, self._with_attempts = defaultdict(set), {}, set()
        self._used_turns, self._open_releases = Counter(), []
        self._last_key, self._finished_keys = 0, defaultdict(set)  # the second by host

    def add(self, key, url, host, status=PENDING):
        self._urls[key] = Url(key, host or "", 443, zlib.crc32(url.encode()))
        self._last_key = max(key, self._last_key)
        self.mark(key, status)

    def mark(self, key, status):
        self._keys_with[self.status.get(key)].discard(key)
        self._keys_with[status].add(key)
        self.status[key], finished = status, self._finished_keys[self._urls[key].host]
        (finished.add if status == VISITED else finished.discard)(key)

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
        watched = {released_at for _, released_at in self._open_releases}
        put_back = {
            key for key in self._with_attempts & self._keys_with[PENDING] if self._urls[key].released_at not in watched
        }
        for key in put_back | self._with_attempts & self._keys_with[VISITED]:
            self._urls[key] = self._urls[key]._replace(attempts=0, released_at=0)
            self._with_attempts.remove(key)
        return self._release(self._keys_with[SKIPPED], now)

    def expire_cooldowns(self, now):
        ended = {host for host, end in self.cooldowns.items() if end <= now}
        self.cooldowns = {host: end for host, end in self.cooldowns.items() if end > now}
        return self._release([key for key in self._keys_with[SKIPPED] if self._urls[key].host in ended], now)

    def _note_outcomes(self, now):
        reports, pace, controller = defaultdict(HostReport), PaceReport(), self._policy.hosts
        watched, self._open_releases = self._open_releases, []
        for key, released_at in watched:
            url, is_pending = self._urls[key], False
            if released_at > now + CLOCK_SKEW:
                continue
            if self.status[key] == SKIPPED or url.released_at > released_at:
                reports[url.host].add_failed(released_at, url.crc, url.attempts)
            elif self.status[key] == VISITED:
                reports[url.host].add_finished(released_at)
            else:
                reports[url.host].add_pending(released_at, now)
                self._open_releases.append((key, released_at))
                is_pending = True
            pace.add(released_at, now, ended=not is_pending, pending=is_pending)
        self.pace = self.pace.after(pace, now)
        for name, report in reports.items():
            self.hosts[name] = controller.observe(self.hosts.get(name, UNKNOWN_HOST), report, now, self._last_key)
        for name in [name for name, host in self.hosts.items() if host.failed_rounds and controller.probe]:
            finished = self._finished_keys[name]
            if finished and max(finished) > self._last_key - NEWEST_ROWS:
                self.hosts[name] = controller.observe_finished_row(self.hosts[name], max(finished), now)

    def _terms(self, name, now):
        state, end, used = self.hosts.get(name, UNKNOWN_HOST), self.cooldowns.get(name, now), self._used_turns[name]
        allowance = self._policy.hosts.allowance(state, now, used=used, crawler_is_slow=self.pace.is_slow)
        return Terms(
            self._policy.limits_for(name, ""), allowance if name else NO_LIMIT, used, end if end > now else None
        )

    def _release(self, keys, now):
        urls = [self._urls[key] for key in sorted(keys)]
        terms_of = {name: self._terms(name, now) for name in {url.host for url in urls}}
        verdicts, turns, counts = [], Turns(self._policy.rank), Counter()
        for stored in urls:
            terms = terms_of[stored.host]
            url = forgiven(stored, terms, now)
            verdicts.append((url, hold := decide(url, terms, now), terms))
            if hold and hold.reason in WAITING_FOR_A_TURN:
                turns.apply(url, terms)
        for url, hold, terms in verdicts:
            if hold and not (hold.reason in WAITING_FOR_A_TURN and terms.turns and turns.take(url, terms)):
                counts[hold.reason] += 1
                continue
            self._urls[url.key] = url._replace(attempts=attempts_after(url, terms), released_at=now, is_excused=False)
            self.mark(url.key, PENDING)
            self._with_attempts.add(url.key)
            self._open_releases.append((url.key, now))
            self._used_turns[url.host] += 1
            counts["released"] += 1
        return counts
