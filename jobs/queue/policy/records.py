"""What we remember of a URL and of a host, for the rules to go by. Times are milliseconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

HOUR = 3_600_000
DAY = 24 * HOUR
CLOCK_SKEW = HOUR  # A stored time that lies further ahead was written under a wrong clock.

UpOrDown = Literal["up", "down", "unknown"]


class Past(NamedTuple):
    """A URL's failed retries."""

    failures: int = 0
    attempts: int = 0  # those of them that count towards parking
    released_at: int = 0  # of the last


NO_PAST = Past()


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
    """What is stored of a host."""

    finished: int = 0  # released URLs, in all, as in the next
    failed_again: int = 0
    released_at: int = 0  # the latest release that a run has looked at
    silent_since: int = 0  # its first failed release since any of its rows finished
    missed_slots_since: int = 0  # from when on a cooldown or a cap has kept URLs from their slots

    @property
    def up_or_down(self) -> UpOrDown:
        return "down" if self.silent_since else "up" if self.finished else "unknown"

    def trusted(self, now: int) -> "HostState":
        """Give the state without its times, if one of them lies in the future."""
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
