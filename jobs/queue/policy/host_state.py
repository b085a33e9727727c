"""What we know of a host, and what one look at the URL table adds to it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

HOUR = 3_600_000
DAY = 24 * HOUR
CLOCK_SKEW = HOUR  # A stored time that lies further ahead was written under a wrong clock.
AWAITED_FOR = 2 * DAY  # A URL that is pending for longer may be lost, so its host's round goes on without it.

UpOrDown = Literal["up", "down", "unknown"]


class Stamp(NamedTuple):
    """One release of one URL."""

    released_at: int
    crc: int


class Round(NamedTuple):
    """A host's released URLs that have ended since its last verdict."""

    finished: int = 0
    failed: int = 0
    suspects: int = 0  # those of the failed that were blamed for an earlier failure too
    first_failed: int = 0  # the earliest and the latest release of a URL that failed
    last_failed: int = 0
    first_crc: int = 0  # of the URL that failed first, in the order of releases and keys
    first_is_suspect: bool = False
    went_on: bool = False  # in that order, a URL finished after one had failed

    @property
    def broke_off(self) -> bool:
        """Then the crawler may have skipped all that came after the first failure."""
        return self.failed > 1 and not self.went_on

    @property
    def ended(self) -> int:
        return self.finished + self.failed

    def plus(self, other: "Round") -> "Round":
        earlier = min((self, other), key=lambda each: (not each.failed, each.first_failed))
        return earlier._replace(
            finished=self.finished + other.finished,
            failed=self.failed + other.failed,
            suspects=self.suspects + other.suspects,
            last_failed=max(self.last_failed, other.last_failed),
            went_on=self.went_on or other.went_on or bool(self.failed and other.finished),
        )


class Span(NamedTuple):
    """Release times, with both ends included."""

    first: int
    last: int


class HostState(NamedTuple):
    """It is stored as JSON, so a new field needs only a default."""

    finished: int = 0  # released URLs that the crawler finished, in all
    failed_again: int = 0  # released URLs that it skipped again, in all
    released_at: int = 0  # the latest release that a reset has looked at
    answered_at: int = 0  # when a reset last found one of the host's URLs finished
    earned: int = 0  # how many URLs that answer allows the host
    limit: int = 0  # how many URLs it has been found to take in one round; 0 until a round has bounced
    last_bounce: int = 0  # how many URLs finished in the latest round that bounced
    limit_is_sure: bool = False  # the bounce before that one stopped at about the same number
    awaited: int = 0  # URLs of recent releases that are still pending
    round: Round = Round()
    failed_rounds: int = 0  # rounds in a row in which nothing finished
    pending_rounds: int = 0  # releases in a row that have no verdict yet
    down_since: int = 0  # the first failed release of the latest outage
    newest_key: int | None = None  # the URL table's last key soon after that release, if it is an integer
    back_at: int = 0  # when a reset last found an outage to be over
    excused: tuple[Span, ...] = ()  # A failure of these releases is the host's, and not the URL's.
    not_excused: tuple[Stamp, ...] = ()  # but for these, each of which was the first of several failures in a row
    blamed_at: int = 0  # the latest release whose failures were the URLs' own

    @property
    def is_down(self) -> bool:
        return self.failed_rounds > 0

    @property
    def up_or_down(self) -> UpOrDown:
        return "down" if self.is_down else "up" if self.answered_at else "unknown"

    def trusted(self, now: int) -> "HostState":
        """If one of its times lies in the future, only the counts are kept."""
        if max(self.released_at, self.answered_at) <= now + CLOCK_SKEW:
            return self
        return HostState(self.finished, self.failed_again, limit=self.limit)


UNKNOWN_HOST = HostState()


@dataclass(slots=True)
class HostReport:
    """What one look at the URL table showed of a host's open releases."""

    finished: int = 0
    failed: int = 0
    suspects: int = 0
    first_failed: int = 0
    last_failed: int = 0
    first_crc: int = 0
    first_is_suspect: bool = False
    went_on: bool = False
    pending: int = 0
    awaited: int = 0
    released_at: int = 0  # the latest of those releases
    last_pending: int = 0  # the latest of them of which a URL is pending

    @property
    def ended(self) -> int:
        return self.finished + self.failed

    @property
    def round(self) -> Round:
        return Round._make(getattr(self, name) for name in Round._fields)

    def add_finished(self, released_at: int) -> None:
        self.finished += 1
        self.went_on |= self.failed > 0
        self.released_at = max(self.released_at, released_at)

    def add_failed(self, released_at: int, crc: int, attempts: int) -> None:
        """`attempts` are those that are stored for the URL, this release included."""
        if not self.failed or released_at < self.first_failed:
            self.first_failed, self.first_crc, self.first_is_suspect = released_at, crc, attempts > 1
        self.failed += 1
        self.suspects += attempts > 1
        self.last_failed = max(self.last_failed, released_at)
        self.released_at = max(self.released_at, released_at)

    def add_pending(self, released_at: int, now: int) -> None:
        self.pending += 1
        self.awaited += now - released_at < AWAITED_FOR
        self.last_pending = max(self.last_pending, released_at)
        self.released_at = max(self.released_at, released_at)
