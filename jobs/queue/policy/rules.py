"""The four retry rules, and why a skipped URL is held. docs/cooldowns-and-retries.md explains them to users.

1. Backoff: `backoff_end`. A URL is due once that has passed. The other rules choose among the due URLs.
2. Spread over the day: `slot_period` and `next_slot`. A due URL is released at its slot.
3. Success earns more: `earned_turns`. A turn releases a due URL before its slot.
4. A probe: `next_probe`. A host that has earned no turn may get one as a test.

RECRAWL_RETRY_PROBE turns rules 2 to 4 on together, and the code calls them `probing`. Which URLs get a host's turns is
decided by `Turns` in ../judge.py.
"""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from jobs.queue.policy.limits import Probing, RetryLimits, with_slack
from jobs.queue.policy.records import CLOCK_SKEW, DAY, HOUR, HostNews, HostState, Past

Reason = Literal["rule", "paused", "parked", "cooldown", "backoff", "probing", "host_limit"]
REASONS: tuple[Reason, ...] = get_args(Reason)  # Where several apply, the first counts.
HELD_WORDS: Mapping[str, str] = {
    "rule": "by a rule",
    "paused": "on a paused host",
    "parked": "parked",
    "cooldown": "on a cooling host",
    "backoff": "in backoff",
    "probing": "waiting for their slot",
    "host_limit": "over their host's cap",
}

NEWEST_ROWS = 5000  # among which a first fetch counts as a success
# The time from one of a URL's slots to the next. It doubles as its host's silence reaches each of these lengths.
_SLOT_PERIODS = (DAY, 2 * DAY, 4 * DAY, 8 * DAY, 16 * DAY)
_SILENCES = (6 * HOUR, 18 * HOUR, 42 * HOUR, 90 * HOUR)
_SHORTEST_PROBE_WAIT, _LONGEST_PROBE_WAIT = 4 * HOUR, DAY


def backoff_end(crc: int, past: Past, limits: RetryLimits) -> int:
    """Rule 1: each failed retry is followed by a longer wait. Returns when the URL's present wait ends."""
    failures, waits = past.failures, limits.backoff
    if not (failures and waits):
        return 0
    wait = waits[min(failures, len(waits)) - 1]
    return past.released_at + int(wait * (1 - limits.jitter * pseudo_random(crc, failures)))


def slot_period(host: HostState, now: int) -> int:
    """Rule 2: each URL has a slot once a day, and less often the longer its host has been silent."""
    silence = now - host.silent_since if host.silent_since else 0
    return _SLOT_PERIODS[bisect_right(_SILENCES, silence)]


def next_slot(crc: int, period: int, after: int) -> int:
    """Rule 2: find the URL's first slot after a time. Its checksum fixes where in the period that lies.

    A slot of a longer period is also one of each shorter period, so no change of period can make a URL miss all.
    """
    return after + period - (after - crc * 1000) % period


def earned_turns(news: HostNews) -> int:
    """Rule 3: a host gets one turn for each of its rows that has finished since the last reset."""
    return news.finished + news.first_fetches


def next_probe(probing: Probing, host: HostState) -> int:
    """Rule 4: find the time from which the host may get one URL as a test. It is 0 unless the host is silent."""
    if not host.silent_since:
        return 0
    silence = host.released_at - host.silent_since
    if probing == "auto":
        return host.released_at + with_slack(min(max(_SHORTEST_PROBE_WAIT, silence), _LONGEST_PROBE_WAIT))
    for wait in map(with_slack, probing):  # The silence so far tells how many of these waits are over.
        silence -= wait
        if silence < 0:
            break
    return host.released_at + wait


class Allowance(NamedTuple):
    """What rules 2 to 4 give a host in one reset."""

    turns: int  # how many due URLs go beside those whose slot has come
    period: int  # from one of a URL's slots to the next
    slots_since: int  # A slot after this time has come.


def allowance(
    probing: Probing, host: HostState, *, earned: int, may_probe: bool, last_reset: int, now: int
) -> Allowance:
    """Apply rules 2 to 4 to a host. While it has a released URL that is still pending, it may not be probed."""
    host = host.trusted(now)
    gets_a_probe = may_probe and now >= next_probe(probing, host)
    return Allowance(
        turns=earned or int(gets_a_probe),
        period=slot_period(host, now),
        slots_since=min(host.missed_slots_since or now, last_reset or now),
    )


def why_held(crc: int, past: Past, limits: RetryLimits, allowance: Allowance | None, now: int) -> Reason | None:
    """Say why a URL is held, by its own past and its slot. `probing` means that it needs one of its host's turns."""
    if not limits.release:
        return "rule"
    if past.failures:
        if 0 < limits.max_attempts <= past.attempts or 0 < limits.max_failures <= past.failures:
            return "parked"
        if past.released_at - CLOCK_SKEW <= now < backoff_end(crc, past, limits):
            return "backoff"
    if allowance and next_slot(crc, allowance.period, allowance.slots_since) > now:
        return "probing"
    return None


def pseudo_random(crc: int, failures: int) -> float:
    """Give a number from 0 to 1 that is the URL's own, and is new after each failure."""
    return crc * (failures + 1) * 40503 % 65521 / 65521


def by_reason(held: Mapping[str, int]) -> dict[str, int]:
    """Put counts of held URLs as they are shown: for every reason, in a fixed order."""
    return {reason: held.get(reason, 0) for reason in REASONS}


def held_text(held: Mapping[str, int]) -> str:
    """Say in words how many URLs are held for each reason."""
    return ", ".join(f"{count:,} {HELD_WORDS[reason]}" for reason, count in by_reason(held).items() if count)
