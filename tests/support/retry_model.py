"""The retry rules written a second time, as plainly as they can be, and generated cases to compare them on."""

import math
import random
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

START = datetime(2027, 1, 1, 5, tzinfo=UTC)


@dataclass
class ModelHost:
    failures: int = 0
    silences: int = 0
    earned: int = 0
    answered: int = -1
    released: int = -1
    down_since: int = 0
    back: int = 0


def less_slack(wait):
    return wait - min(1, wait / 10)


def nth(waits, number):
    return less_slack(waits[min(number, len(waits)) - 1])


class Model:
    """The rules, as plainly as they can be written. Times are hours."""

    def __init__(self, hosts, backoff, limit, cap, probe):
        self.hosts, self.backoff, self.limit, self.cap, self.probe = hosts, backoff, limit, cap, probe
        self.status = dict.fromkeys(hosts, -1)
        self.past, self.used, self.cooldowns = {}, Counter(), []
        self.watched, self.known, self.outcomes = [], defaultdict(ModelHost), defaultdict(Counter)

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
        for name in {self.hosts[key] for key, *_ in seen}:
            host, news = self.known[name], [item[1:] for item in seen if self.hosts[item[0]] == name]
            latest, finished = max(news)[0], sum(outcome == "finished" for _, outcome in news)
            if finished:
                host.back = now if host.failures else host.back
                host.failures, host.silences, host.answered = 0, 0, now
            elif latest >= max(host.released, host.answered):
                if (latest, "pending") in news:
                    host.silences += latest > host.released
                elif latest > host.released or host.silences:
                    host.down_since = host.down_since if host.failures else latest
                    host.failures, host.silences = host.failures + 1, 0
            host.earned, host.released = 5 * finished, max(host.released, latest)

    def allowance(self, host, now):
        """How many URLs the host may get, and whether they are probes."""
        if host.earned and now < host.answered + nth(self.probe, 1):
            return host.earned, False
        if host.silences:
            return now >= host.released + less_slack(self.probe[-1]) * 4 ** (host.silences - 1), True
        return not host.failures or now >= host.released + nth(self.probe, host.failures), True

    def turn(self, key):
        shuffled = zlib.crc32(self.url(key).encode()) % 256 if self.probe else 0
        return self.past.get(key, (0, -1))[1], shuffled, key

    def run(self, job, now):
        cooling = {host for host, end in self.cooldowns if end > now}
        scope = {host for host, end in self.cooldowns if end <= now} - cooling
        if job == "reset":
            self.note_outcomes(now)
            self.used, scope = Counter(), set(self.hosts.values())
            self.past = {key: past for key, past in self.past.items() if self.status[key] != 1}
        else:
            self.cooldowns = [(host, end) for host, end in self.cooldowns if end > now]
        counts = Counter()
        for key in sorted(self.hosts, key=self.turn):
            name, (attempts, last) = self.hosts[key], self.past.get(key, (0, 0))
            if self.status[key] != -1 or name not in scope:
                continue
            host, cap = self.known[name], self.cap if name and self.cap else math.inf
            allowance, is_probe = self.allowance(host, now) if name and self.probe else (math.inf, False)
            is_excused = name and self.probe and host.down_since <= last < host.back and attempts < len(self.backoff)
            if self.limit and attempts >= self.limit:
                counts["parked"] += 1
            elif name in cooling:
                counts["cooldown"] += 1
            elif self.backoff and attempts and now < last + nth(self.backoff, attempts) and not is_excused:
                counts["backoff"] += 1
            elif self.used[name] >= min(allowance, cap):
                counts["probing" if allowance <= cap else "host_limit"] += 1
            else:
                counts["released"] += 1
                self.used[name] += 1
                is_spared = is_probe and attempts + 1 == self.limit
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
