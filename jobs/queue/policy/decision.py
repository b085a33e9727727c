"""Whether a skipped URL is held, why, and until when."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from jobs.queue.policy.host_control import NO_LIMIT, Allowance, HostController, with_slack
from jobs.queue.policy.host_state import CLOCK_SKEW, DAY

if TYPE_CHECKING:  # `recrawl --help` lists the reasons, and should not wait for pydantic
    from config.retry_rules import Rule
    from config.settings import RetrySettings

Reason = Literal["rule", "parked", "cooldown", "backoff", "probing", "host_limit"]
REASONS: tuple[Reason, ...] = get_args(Reason)
WAITING_FOR_A_TURN: tuple[Reason, ...] = ("probing", "host_limit")

_SHUFFLE = 256  # how many places the URLs of one release are shuffled over
_SETBACK = 7 * DAY  # in its host's line, for each of a URL's attempts


class Url(NamedTuple):
    key: Any  # of its row
    host: str  # empty if it has no readable host; no host rule holds such a URL
    port: int | None
    crc: int  # of its text
    attempts: int = 0
    released_at: int = 0  # its last release, if it has had one
    error: str = ""  # read only where something depends on it
    is_excused: bool = False  # its last failure does not count against it


class Limits(NamedTuple):
    """What the settings and the file of rules say of a URL."""

    backoff: tuple[int, ...] = ()
    max_attempts: int = 0  # 0 for no limit, as in the next
    max_per_host: int = 0
    release: bool = True
    rules: tuple[int, ...] = ()  # the lines of the rules that have a say
    pool: int = 0  # the line of a rule whose cap is for only those URLs of a host that have some error


class Terms(NamedTuple):
    """All that bears on a URL, apart from its own past."""

    limits: Limits = Limits()
    allowance: Allowance = NO_LIMIT
    used: int = 0  # URLs that the host has had since the last reset began
    cooling_until: int | None = None

    @property
    def turns(self) -> int | None:
        """How many URLs with these terms may go. None for any number."""
        if not self.limits.max_per_host:
            return self.allowance.turns
        under_cap = max(0, self.limits.max_per_host - self.used)
        return under_cap if self.allowance.turns is None else min(under_cap, self.allowance.turns)


class Hold(NamedTuple):
    reason: Reason
    until: int | None = None  # when no wait holds the URL any longer, if that is a matter of time


@dataclass(frozen=True)
class Policy:
    limits: Limits = field(default_factory=Limits)
    hosts: HostController = field(default_factory=HostController)
    rules: Sequence["Rule"] = ()

    @classmethod
    def of(cls, settings: "RetrySettings", rules: Sequence["Rule"] = ()) -> "Policy":
        backoff, probe = _backoff(settings.retry_backoff or ()), settings.retry_probe
        limits = Limits(backoff, settings.retry_max_attempts or 0, settings.retry_max_per_host or 0)
        return cls(limits, HostController(_in_ms(probe) if isinstance(probe, tuple) else probe), rules)

    @property
    def limits_hosts(self) -> bool:
        return bool(self.hosts.probe or self.limits.max_per_host or any(rule.max_per_host for rule in self.rules))

    @property
    def needs_errors(self) -> bool:
        return any(rule.error for rule in self.rules)

    @property
    def longest_wait(self) -> int:
        of_rules = (wait for rule in self.rules for wait in _backoff(rule.backoff or ()))
        return max([self.hosts.longest_wait, *self.limits.backoff, *of_rules])

    def limits_for(self, host: str, error: str) -> Limits:
        """For each limit, the first matching rule that sets it wins."""
        limits, lines = self.limits, {}
        for rule in reversed([rule for rule in self.rules if rule.matches(host, error)]):
            if rule.backoff is not None:
                limits, lines["backoff"] = limits._replace(backoff=_backoff(rule.backoff)), rule.line
            if rule.max_attempts is not None:
                limits, lines["max_attempts"] = limits._replace(max_attempts=rule.max_attempts), rule.line
            if rule.max_per_host is not None:
                limits = limits._replace(max_per_host=rule.max_per_host, pool=rule.line if rule.error else 0)
                lines["max_per_host"] = rule.line
            if rule.release is not None:
                limits, lines["release"] = limits._replace(release=rule.release), rule.line
        if lines:
            limits = limits._replace(rules=tuple(sorted(set(lines.values()))))
        return limits if host else limits._replace(max_per_host=0)

    def rank(self, url: Url) -> int:
        """A host's turns go to the URLs of lowest rank: those whose last release is longest ago."""
        if not self.hosts.probe:
            return url.released_at
        # Neighbouring rows tend to be dead together, so probes are drawn from all over the host.
        return (url.released_at + url.attempts * _SETBACK) * _SHUFFLE + url.crc % _SHUFFLE


def forgiven(url: Url, terms: Terms, now: int) -> Url:
    """The URL with only what counts against it. Each release is stored as an attempt, and may be taken back here."""
    if url.released_at > now + CLOCK_SKEW:
        return url._replace(released_at=1, is_excused=True)  # We know only that it has been released.
    for first, last in terms.allowance.excused:
        if first <= url.released_at <= last:
            is_blamed = (url.released_at, url.crc) in terms.allowance.not_excused
            if is_blamed and url.attempts != terms.limits.max_attempts:  # a guess parks no URL
                return url
            return url._replace(attempts=max(0, url.attempts - 1), is_excused=True)
    return url


def decide(url: Url, terms: Terms, now: int) -> Hold | None:
    """None releases the URL. A hold that is `WAITING_FOR_A_TURN` is lifted if the URL wins one: see `Turns`."""
    limits, allowance, _, cooling_until = terms
    if not limits.release:
        return Hold("rule")
    if limits.max_attempts and url.attempts >= limits.max_attempts:
        return Hold("parked")
    backoff_end = _backoff_end(url, limits, allowance) if url.released_at else 0
    if cooling_until is not None:
        return Hold("cooldown", max(cooling_until, backoff_end, allowance.next_probe))
    if now < backoff_end:
        return Hold("backoff", max(backoff_end, allowance.next_probe))
    if (turns := terms.turns) is None:
        return None
    return Hold(allowance.limited_by if turns == allowance.turns else "host_limit", allowance.next_probe or None)


def _backoff_end(url: Url, limits: Limits, allowance: Allowance) -> int:
    if url.is_excused:
        return url.released_at + allowance.same_url_wait if url.released_at >= allowance.down_since else 0
    if not (url.attempts and limits.backoff):
        return 0
    wait = limits.backoff[min(url.attempts, len(limits.backoff)) - 1]
    if allowance.has_large_rounds:
        # Up to a quarter more, so that a good URL does not stay behind the same dead one in round after round.
        wait += wait * (url.crc >> url.attempts % 28 & 15) // 60
    return url.released_at + wait


def attempts_after(url: Url, terms: Terms) -> int:
    """A probe never uses up a URL's last attempt, or a long outage would leave nothing to probe the host with."""
    is_spared = terms.allowance.is_probe and url.attempts + 1 == terms.limits.max_attempts
    return url.attempts + (not is_spared)


def by_reason(held: Mapping[str, int]) -> dict[str, int]:
    """Counts of held URLs as they are shown: for every reason, in a fixed order."""
    return {reason: held.get(reason, 0) for reason in REASONS}


def held_text(held: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in by_reason(held).items() if count)


def _in_ms(waits: Iterable[timedelta]) -> tuple[int, ...]:
    return tuple(round(wait.total_seconds() * 1000) for wait in waits)


def _backoff(waits: Iterable[timedelta]) -> tuple[int, ...]:
    return tuple(map(with_slack, _in_ms(waits)))
