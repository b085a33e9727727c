"""Whether a skipped URL is held, why, and until when."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from jobs.queue.policy.host_control import NO_LIMIT, Allowance, HostController

if TYPE_CHECKING:  # `recrawl --help` lists the reasons, and should not wait for pydantic
    from config.settings import RetrySettings

Reason = Literal["parked", "cooldown", "backoff", "probing", "host_limit"]
REASONS: tuple[Reason, ...] = get_args(Reason)
WAITING_FOR_A_TURN: tuple[Reason, ...] = ("probing", "host_limit")

_HOUR = 3_600_000
_SHUFFLE = 256  # how many places the URLs of one release are shuffled over


class Url(NamedTuple):
    key: Any  # of its row
    host: str  # empty if it has no readable host; no host rule holds such a URL
    port: int | None
    crc: int  # of its text
    attempts: int = 0
    released_at: int = 0  # its last release, if it has had one


class HostTerms(NamedTuple):
    """What the URL's host has to say."""

    allowance: Allowance = NO_LIMIT
    cooling_until: int | None = None


class Hold(NamedTuple):
    reason: Reason
    until: int | None = None  # when no wait holds the URL any longer, if that is a matter of time


_hold = lru_cache(maxsize=4096)(Hold)  # most held URLs can share one, which saves time and memory


@dataclass(frozen=True)
class Policy:
    backoff: tuple[int, ...] = ()
    max_attempts: int | None = None
    hosts: HostController = field(default_factory=HostController)

    @classmethod
    def of(cls, settings: "RetrySettings") -> "Policy":
        hosts = HostController(_with_slack(settings.retry_probe or ()), settings.retry_max_per_host)
        return cls(_with_slack(settings.retry_backoff or ()), settings.retry_max_attempts, hosts)

    def decide(self, url: Url, host: HostTerms, now: int) -> Hold | None:
        """None releases the URL. A hold that is `WAITING_FOR_A_TURN` is lifted if the URL wins one: see `Turns`."""
        allowance, cooling_until = host
        if self.max_attempts and url.attempts >= self.max_attempts:
            return _hold("parked")
        backoff_end = self._backoff_end(url, allowance.past_outage)
        if cooling_until is not None:
            return _hold("cooldown", max(cooling_until, backoff_end, allowance.next_probe))
        if now < backoff_end:
            return _hold("backoff", max(backoff_end, allowance.next_probe))
        if allowance.turns is not None:
            return _hold(allowance.limited_by, allowance.next_probe or None)
        return None

    def rank(self, url: Url) -> int:
        """A host's turns go to the URLs of lowest rank: those whose last release is longest ago."""
        # Neighbouring rows tend to be dead together, so probes are drawn from all over the host.
        return url.released_at * _SHUFFLE + url.crc % _SHUFFLE if self.hosts.probe_waits else url.released_at

    def attempts_after(self, url: Url, *, is_probe: bool) -> int:
        """A probe never uses up a URL's last attempt, or a long outage would leave nothing to probe the host with."""
        return min(url.attempts + 1, self.max_attempts - 1) if is_probe and self.max_attempts else url.attempts + 1

    def _backoff_end(self, url: Url, past_outage: range) -> int:
        if not (url.attempts and self.backoff):
            return 0
        # A URL that was tried while its host was down is not to blame, unless it has failed very often.
        if url.released_at in past_outage and url.attempts < len(self.backoff):
            return 0
        return url.released_at + self.backoff[min(url.attempts, len(self.backoff)) - 1]


def by_reason(held: Mapping[str, int]) -> dict[str, int]:
    """Counts of held URLs as they are shown: for every reason, in a fixed order."""
    return {reason: held.get(reason, 0) for reason in REASONS}


def _with_slack(waits: Iterable[timedelta]) -> tuple[int, ...]:
    """The slack makes `1d` mean tomorrow's run, also on a day of 23 hours."""
    lengths = (round(wait.total_seconds() * 1000) for wait in waits)
    return tuple(length - min(_HOUR, length // 10) for length in lengths)
