"""The rules for URLs written a second time, as plainly as they can be, and generated cases to compare them on.

What a host may get comes from the product's own controller, which has tests of its own.
"""

import math
import random
import zlib
from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from jobs.queue.policy.host_control import NO_LIMIT, HostController
from jobs.queue.policy.host_state import HOUR, HostReport, HostState

START = datetime(2027, 1, 1, 5, tzinfo=UTC)
EPOCH = 500_000  # hours, so that no time is 0


def ms(hours):
    return (EPOCH + hours) * HOUR


def less_slack(wait):
    return wait - min(65 / 60, wait / 10)


def nth(waits, number):
    return less_slack(waits[min(number, len(waits)) - 1])


class Model:
    """The rules, as plainly as they can be written. Times are hours."""

    def __init__(self, hosts, backoff, limit, cap, probe):
        self.hosts, self.backoff, self.limit, self.cap, self.probe = hosts, backoff, limit, cap, probe
        self.controller = HostController(tuple(hours * HOUR for hours in probe) or None)
        self.status = dict.fromkeys(hosts, -1)
        self.past, self.used, self.cooldowns = {}, Counter(), []
        self.watched, self.known, self.outcomes = [], defaultdict(HostState), defaultdict(Counter)

    def url(self, key):
        return f"https://{self.hosts[key]}/{key}" if self.hosts[key] else "not a url"

    @property
    def settings(self):
        return {
            "retry_backoff": ",".join(f"{hours}h" for hours in self.backoff) or None,
            "retry_probe": ",".join(f"{hours}h" for hours in self.probe) or None,
            "retry_max_attempts": self.limit,
            "retry_max_per_host": self.cap,
        }

    def crawl(self, turn, now):
        """What the crawler does before a job runs."""
        self.cooldowns += [(host, now + span) for host, span in turn.cooldowns]
        self.status = {key: turn.marks.get(key, status or turn.fate) for key, status in self.status.items()}

    def outcome(self, key, released):
        if self.status[key] == -1 or self.past[key][1] > released:
            return "failed_again"
        return "finished" if self.status[key] == 1 else "pending"

    def note_outcomes(self, now):
        seen = [(key, released, self.outcome(key, released)) for key, released in self.watched]
        self.watched = [(key, released) for key, released, outcome in seen if outcome == "pending"]
        for _, released, outcome in seen:
            self.outcomes[released]["pending"] -= 1
            self.outcomes[released][outcome] += 1
        reports = defaultdict(HostReport)
        for key, released, outcome in sorted(seen, key=lambda item: (item[1], item[0])):
            report = reports[self.hosts[key]]
            if outcome == "failed_again":
                report.add_failed(ms(released), self.crc(key), self.past[key][0])
            elif outcome == "finished":
                report.add_finished(ms(released))
            else:
                report.add_pending(ms(released), ms(now))
        for name, report in reports.items():
            self.known[name] = self.controller.observe(self.known[name], report, ms(now))

    def crc(self, key):
        return zlib.crc32(self.url(key).encode())

    def blame(self, key):
        """The attempts that count against a URL, its last release, and whether that one is excused."""
        (attempts, last), host = self.past.get(key, (0, -EPOCH)), self.known[self.hosts[key]]
        is_excused = self.hosts[key] and any(span.first <= ms(last) <= span.last for span in host.excused)
        if (ms(last), self.crc(key)) in host.not_excused and attempts != self.limit:
            is_excused = False
        return max(0, attempts - bool(is_excused)), last, is_excused

    def turn(self, key):
        attempts, last, _ = self.blame(key)
        return (last + 7 * 24 * attempts, self.crc(key) % 256, key) if self.probe else (last, key)

    def run(self, job, now):
        cooling = {host for host, end in self.cooldowns if end > now}
        scope = {host for host, end in self.cooldowns if end <= now} - cooling
        if job == "reset":
            self.note_outcomes(now)
            self.used, scope, watched = Counter(), set(self.hosts.values()), {when for _, when in self.watched}
            self.past = {
                key: past
                for key, past in self.past.items()
                if self.status[key] == -1 or (self.status[key] == 0 and past[1] in watched)
            }
        else:
            self.cooldowns = [(host, end) for host, end in self.cooldowns if end > now]
        counts = Counter()
        for key in sorted(self.hosts, key=self.turn):
            name, (attempts, last, is_excused) = self.hosts[key], self.blame(key)
            if self.status[key] != -1 or name not in scope:
                continue
            cap = self.cap if name and self.cap else math.inf
            allowance = self.controller.allowance(self.known[name], ms(now)) if name else NO_LIMIT
            turns = math.inf if allowance.turns is None else allowance.turns
            if self.limit and attempts >= self.limit:
                counts["parked"] += 1
            elif name in cooling:
                counts["cooldown"] += 1
            elif self.backoff and attempts and now < last + nth(self.backoff, attempts) and not is_excused:
                counts["backoff"] += 1
            elif self.used[name] >= min(turns, cap):
                counts[allowance.limited_by if turns <= cap else "host_limit"] += 1
            else:
                counts["released"] += 1
                self.used[name] += 1
                is_spared = allowance.is_probe and attempts + 1 == self.limit
                self.status[key], self.past[key] = 0, (attempts + (not is_spared), now)
                self.watched.append((key, now))
                self.outcomes[now]["pending"] += 1
        return counts


class Round(NamedTuple):
    hours: int  # since the round before
    job: str
    cooldowns: list  # of (host, hours)
    fate: int  # what the crawler makes of pending URLs
    marks: dict  # and its exceptions


def generated_case(seed, rounds):
    """A model with 16 skipped URLs, and what happens to it."""
    chance = random.Random(seed)
    pick, names = chance.choice, ["a.example", "a.example", "b.example", "c.example"]
    model = Model(
        hosts={key: pick([*names, *names, None]) for key in range(1, 17)},
        backoff=[pick([10, 24, 48]) for _ in range(pick([0, 1, 2]))],
        limit=pick([None, 2, 3]),
        cap=pick([None, 1, 2, 6]),
        probe=pick([(2, 10), (1,), ()]),
    )
    return model, [
        Round(
            hours=pick([1, 1, 2, 9, 23, 24, 50]),
            job=pick(["reset", "reset", "reset", "cooldown"]),
            cooldowns=[(pick(names), pick([0, 5, 30])) for _ in range(pick([0, 0, 1, 2]))],
            fate=pick([-1, -1, 1, 1, 0]),
            marks={chance.randint(1, 16): pick([0, 1, -1]) for _ in range(pick([0, 1, 3]))},
        )
        for _ in range(rounds)
    ]
