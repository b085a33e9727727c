"""What a host may get: its slots, what its successes have earned, and its probe. Times are milliseconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

HOUR = 3_600_000
DAY = 24 * HOUR
CLOCK_SKEW = HOUR  # A stored time that lies further ahead was written under a wrong clock.
NEWEST_ROWS = 5000  # among which a first-time fetch counts as a success
_FIRST_STRETCH, _MOST_DOUBLINGS = 6 * HOUR, 4  # The slots are 2, 4, 8 and 16 days apart after 6, 18, 42 and 90 hours.
_SHORTEST_PROBE_WAIT, _LONGEST_PROBE_WAIT = 4 * HOUR, DAY
_MOST_SLACK = HOUR + HOUR // 12

UpOrDown = Literal["up", "down", "unknown"]
Probing = tuple[int, ...] | Literal["auto"]  # or the user's own waits between probes, of which the last repeats


@dataclass(slots=True)
class HostNews:
    """What one look at the URL table has shown of a host."""

    finished: int = 0  # of its released URLs, as are the next two
    failed: int = 0
    pending: int = 0
    first_fetches: int = 0  # rows that have finished without a release
    first_failed: int = 0  # the earliest release that failed
    released_at: int = 0  # the latest release

    def add_failure(self, released_at: int) -> None:
        self.failed += 1
        self.first_failed = min(self.first_failed or released_at, released_at)


class HostState(NamedTuple):
    finished: int = 0  # released URLs, in all, as in the next
    failed_again: int = 0
    released_at: int = 0  # the latest release that a run has looked at
    silent_since: int = 0  # its first failed release since any of its rows finished
    missed_slots_since: int = 0  # from when on a cooldown or a cap has kept URLs from their slots

    @property
    def up_or_down(self) -> UpOrDown:
        return "down" if self.silent_since else "up" if self.finished else "unknown"

    def trusted(self, now: int) -> "HostState":
        """If one of its times lies in the future, only the counts are kept."""
        is_from_the_future = max(self.released_at, self.missed_slots_since) > now + CLOCK_SKEW
        return HostState(self.finished, self.failed_again) if is_from_the_future else self

    def after(self, news: HostNews) -> "HostState":
        return HostState(
            self.finished + news.finished,
            self.failed_again + news.failed,
            max(self.released_at, news.released_at),
            0 if news.finished or news.first_fetches else self.silent_since or news.first_failed,
            self.missed_slots_since,
        )


UNKNOWN_HOST = HostState()


class Allowance(NamedTuple):
    """Which of a host's due URLs one run releases."""

    turns: int  # how many go beside those whose slot has come
    period: int  # from one of a URL's slots to the next
    slots_since: int  # A slot after this time has come.


def allowance(
    probing: Probing, host: HostState, *, successes: int, has_pending: bool, last_reset: int, now: int
) -> Allowance:
    """Rules 2 to 4: the floor, one more URL for each success, and else a probe."""
    host = host.trusted(now)
    silence = max(0, now - host.silent_since) if host.silent_since else 0
    doublings = min((1 + silence // _FIRST_STRETCH).bit_length() - 1, _MOST_DOUBLINGS)
    gets_a_probe = not has_pending and now >= next_probe(probing, host)
    return Allowance(
        successes or int(gets_a_probe), DAY << doublings, min(host.missed_slots_since or now, last_reset or now)
    )


def next_probe(probing: Probing, host: HostState) -> int:
    """The time from which the host may be probed. It is 0 unless the host is silent."""
    if not host.silent_since:
        return 0
    silence = host.released_at - host.silent_since
    if probing == "auto":
        return host.released_at + with_slack(min(max(_SHORTEST_PROBE_WAIT, silence), _LONGEST_PROBE_WAIT))
    for wait in map(with_slack, probing):
        if (silence := silence - wait) < 0:
            break
    return host.released_at + wait


def with_slack(wait: int) -> int:
    """It makes `1d` mean tomorrow's run, also on a day of 23 hours and after a run that began a little late."""
    return wait - min(_MOST_SLACK, wait // 10)
