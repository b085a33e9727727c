"""How many URLs a host may get, judged by what became of those that it got before."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PROBES = 1  # URLs for a host that has not just answered
GROWTH = 5  # URLs that the next run may release for each one that finished
_PATIENCE_GROWTH = 4
_LONGEST_PATIENCE = 20 * 86_400_000

UpOrDown = Literal["up", "down", "unknown"]


class HostState(NamedTuple):
    """What we know of a host. It is stored as JSON, so a new field needs only a default."""

    finished: int = 0  # released URLs that the crawler finished, in all
    failed_again: int = 0  # released URLs that it skipped again, in all
    released_at: int = 0  # the latest release that a reset has looked at
    answered_at: int = 0  # when a reset last found one of the host's URLs finished
    earned: int = 0  # how many URLs that answer allows the host
    failed_rounds: int = 0  # releases in a row of which every URL failed
    pending_rounds: int = 0  # releases in a row that have no verdict yet
    down_since: int = 0  # the first failed release of the latest outage
    back_at: int = 0  # when a reset last found an outage to be over

    @property
    def is_down(self) -> bool:
        return self.failed_rounds > 0

    @property
    def up_or_down(self) -> UpOrDown:
        return "down" if self.is_down else "up" if self.answered_at else "unknown"

    @property
    def past_outage(self) -> range:
        """The release times at which the host was down. It is empty until the host is back."""
        return range(self.down_since, self.back_at)


UNKNOWN_HOST = HostState()


@dataclass(slots=True)
class HostReport:
    """What one look at the URL table showed of a host's open releases."""

    finished: int = 0
    failed_again: int = 0
    pending: int = 0
    released_at: int = 0  # the latest of those releases
    latest_is_pending: bool = False  # the crawler has yet to mark one of that release's URLs

    def add(self, released_at: int, outcome: Literal["finished", "failed_again", "pending"]) -> None:
        if released_at > self.released_at:
            self.released_at, self.latest_is_pending = released_at, False
        if outcome == "finished":
            self.finished += 1
        elif outcome == "failed_again":
            self.failed_again += 1
        else:
            self.pending += 1
            self.latest_is_pending |= released_at == self.released_at


class Allowance(NamedTuple):
    """What a host may get from now until the next reset."""

    turns: int | None = None  # how many URLs; None for any number
    limited_by: Literal["probing", "host_limit"] = "host_limit"
    is_probe: bool = False  # it has not just answered, so a failure may be the host's and not the URL's
    next_probe: int = 0  # while a host that is down waits for its next probe
    past_outage: range = range(0)


NO_LIMIT = Allowance()


@dataclass(frozen=True)
class HostController:
    probe_waits: tuple[int, ...] = ()  # between the probes of a host that is down; the last repeats
    max_per_host: int | None = None

    @property
    def limits_hosts(self) -> bool:
        return bool(self.max_per_host or self.probe_waits)

    def observe(self, host: HostState, report: HostReport, now: int) -> HostState:
        """The host's state once a reset has seen `report`. One reset may bring a host's news in several reports."""
        earned = host.earned if host.answered_at == now else 0
        state = (self.answered(host, now) if report.finished else host)._replace(
            finished=host.finished + report.finished,
            failed_again=host.failed_again + report.failed_again,
            released_at=max(host.released_at, report.released_at),
            earned=earned + GROWTH * report.finished,
        )
        if report.finished or report.released_at < max(host.released_at, host.answered_at):
            return state  # A failure says nothing if the host has answered, or has been tried again, since then.
        is_new_release = report.released_at > host.released_at
        if report.latest_is_pending:
            return state._replace(pending_rounds=host.pending_rounds + is_new_release)
        if is_new_release or host.pending_rounds:
            down_since = host.down_since if host.is_down else report.released_at
            return state._replace(failed_rounds=host.failed_rounds + 1, pending_rounds=0, down_since=down_since)
        return state

    def answered(self, host: HostState, now: int) -> HostState:
        """The host's state once it is known to be up."""
        back_at = now if host.is_down else host.back_at
        return host._replace(answered_at=now, earned=0, failed_rounds=0, pending_rounds=0, back_at=back_at)

    def allowance(self, host: HostState, now: int, *, used: int = 0, is_vouched_for: bool = False) -> Allowance:
        """`used` URLs have gone since the last reset began. `is_vouched_for` is the operator's word that it answers."""
        cap = self.max_per_host
        under_cap = None if cap is None else max(0, cap - used)
        if not self.probe_waits:
            return Allowance(under_cap)
        if is_vouched_for:
            return Allowance(under_cap, past_outage=self.answered(host, now).past_outage)
        # An answer vouches for a host only briefly. URLs that are skipped later may be the sign of a new outage.
        earned = host.earned if now < host.answered_at + self.probe_waits[0] else 0
        next_probe = self.next_probe(host)
        turns = earned or (PROBES if now >= next_probe else 0)
        if cap is not None and cap < turns:
            return Allowance(under_cap, past_outage=host.past_outage)
        return Allowance(
            max(0, turns - used),
            limited_by="probing",
            is_probe=not earned,
            # A pending URL may finish at any moment, and the host then has no probe to wait for.
            next_probe=0 if host.pending_rounds or now >= next_probe else next_probe,
            past_outage=host.past_outage,
        )

    def next_probe(self, host: HostState) -> int:
        """The time from which the host may be probed. It is 0 for a host that has nothing to wait for."""
        waits = self.probe_waits
        if waits and host.pending_rounds:
            # The crawler may have lost the probe, so another follows. Or it has stopped, so they grow ever rarer.
            patience: int = waits[-1] * _PATIENCE_GROWTH ** (host.pending_rounds - 1)
            return host.released_at + max(waits[-1], min(patience, _LONGEST_PATIENCE))
        if waits and host.is_down:
            return host.released_at + waits[min(host.failed_rounds, len(waits)) - 1]
        return 0
