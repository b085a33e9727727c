"""How many URLs a host may get, judged by what became of those that it got before."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jobs.queue.policy.blame import blaming_the_first_url, blaming_the_urls, excusing_the_urls, last_judged
from jobs.queue.policy.host_state import DAY, HOUR, HostReport, HostState, Round, Span, Stamp

PROBES = 1  # URLs for a host that has not just answered
GROWTH = 5  # URLs that the next round may have for each one that finished
NEWEST_ROWS = 5000  # among which a reset looks for a sign that a host is back
_LARGE_ROUNDS = (100, 4, PROBES)  # URLs at a time under a slow crawler, after none, one, and more failed rounds
_BOUNCE_SHARE, _BOUNCE_URLS = 1 / 5, 2  # A round has bounced if more than both of these failed.
_SURE_GROWTH, _UNSURE_GROWTH = 1.15, 1.5  # of a limit, after a round that reached it
_MOST_SLACK = HOUR + HOUR // 12
_PATIENCE_GROWTH, _LONGEST_PATIENCE = 4, 20 * DAY

# These hold where no list of waits is set.
_SHORTEST_WAIT, _LONGEST_WAIT = 2 * HOUR, DAY  # before a probe; in between, the wait is the age of the outage
_SAME_URL_WAITS = (6 * HOUR, DAY)  # before a URL is tried again in an outage, after one and after more failed rounds
_ANSWER_LASTS = 4 * HOUR


def with_slack(wait: int) -> int:
    """It makes `1d` mean tomorrow's run, also on a day of 23 hours and after a run that began a little late."""
    return wait - min(_MOST_SLACK, wait // 10)


class Allowance(NamedTuple):
    """What a host may get from now until the next reset."""

    turns: int | None = None  # how many URLs; None for any number
    limited_by: Literal["probing", "host_limit"] = "host_limit"
    is_probe: bool = False  # it has not just answered
    next_probe: int = 0  # while a host that is down waits for its next probe
    excused: tuple[Span, ...] = ()
    not_excused: frozenset[Stamp] = frozenset()
    down_since: int = 0  # A URL that has been released since then waits for `same_url_wait`.
    same_url_wait: int = 0
    has_large_rounds: bool = False


NO_LIMIT = Allowance()


@dataclass(frozen=True)
class HostController:
    # The waits between the probes of a host that is down, of which the last repeats. None turns probing off.
    probe: tuple[int, ...] | Literal["auto"] | None = None

    def observe(self, host: HostState, report: HostReport, now: int, newest_key: int | None = None) -> HostState:
        """The host's state once a reset has seen `report`. Among very many hosts, a reset may bring several."""
        before = host.trusted(now)
        host = before._replace(
            finished=before.finished + report.finished,
            failed_again=before.failed_again + report.failed,
            released_at=max(before.released_at, report.released_at),
            awaited=report.awaited,
            round=before.round.plus(report.round),
            newest_key=newest_key if before.newest_key is None else before.newest_key,
        )
        if report.finished:
            host = self.answered(host, now)
        if _is_ripe(host.round, host.awaited):
            host = self._with_verdict(host._replace(round=Round(), pending_rounds=0), host.round, now)
            return host if host.is_down else host._replace(newest_key=None)
        if report.last_pending > before.released_at and not report.finished:
            return host._replace(pending_rounds=host.pending_rounds + 1)
        return host

    def observe_finished_row(self, host: HostState, key: int, now: int) -> HostState:
        """A row that was added after the outage's first release, and is finished, shows that the host is back."""
        is_news = host.is_down and host.newest_key is not None and key > host.newest_key
        return self.answered(host, now) if is_news else host

    def answered(self, host: HostState, now: int) -> HostState:
        """The host's state once it is known to be up."""
        back_at = now if host.is_down else host.back_at
        return host._replace(answered_at=now, failed_rounds=0, pending_rounds=0, newest_key=None, back_at=back_at)

    def allowance(
        self, host: HostState, now: int, *, used: int = 0, crawler_is_slow: bool = False, is_vouched_for: bool = False
    ) -> Allowance:
        """`used` URLs have gone since the last reset began. `is_vouched_for` is the operator's word that it answers."""
        if not self.probe:
            return NO_LIMIT
        host = host.trusted(now)
        if is_vouched_for:
            return Allowance(excused=host.excused, not_excused=frozenset(host.not_excused))
        # An answer vouches for a host only briefly. URLs that are skipped later may be the sign of a new outage.
        earned = host.earned if self._has_just_answered(host, now) else 0
        if has_large_rounds := self._has_large_rounds(crawler_is_slow):
            size, awaited = max(earned, _nth(_LARGE_ROUNDS, host.failed_rounds + 1)), host.awaited
        else:
            size, awaited = (earned, host.awaited) if earned else (PROBES, 0)
        # Growing back from a wrong limit would take a slow crawler many days.
        limit = host.limit if host.limit_is_sure or not has_large_rounds else 0
        is_at_its_limit = 0 < limit <= size and not host.is_down and (has_large_rounds or earned > 0)
        next_probe = self.next_probe(host, now, crawler_is_slow=crawler_is_slow)
        is_waiting, spares_urls = not earned and now < next_probe, host.is_down and self.probe == "auto"
        return Allowance(
            turns=0 if is_waiting else max(0, min(size, limit or size) - awaited - used),
            limited_by="host_limit" if is_at_its_limit else "probing",
            is_probe=not earned,
            # A pending URL may finish at any moment, and the host then has no probe to wait for.
            next_probe=next_probe if is_waiting and not host.pending_rounds else 0,
            excused=host.excused,
            not_excused=frozenset(host.not_excused),
            down_since=host.down_since if spares_urls else 0,
            same_url_wait=with_slack(_nth(_SAME_URL_WAITS, host.failed_rounds)) if spares_urls else 0,
            has_large_rounds=has_large_rounds,
        )

    def next_probe(self, host: HostState, now: int, *, crawler_is_slow: bool = False) -> int:
        """The time from which the host may be probed. It is 0 for a host that has nothing to wait for."""
        host = host.trusted(now)
        if not self.probe:
            return 0
        if host.pending_rounds and not self._has_large_rounds(crawler_is_slow):
            # The crawler may have lost the probe, so another follows. Or it has stopped, so they grow ever rarer.
            patience: int = self.longest_wait * _PATIENCE_GROWTH ** (host.pending_rounds - 1)
            return host.released_at + max(self.longest_wait, min(patience, _LONGEST_PATIENCE))
        if not host.is_down:
            return 0
        if self.probe != "auto":
            return host.released_at + with_slack(_nth(self.probe, host.failed_rounds))
        age = host.released_at - host.down_since
        return host.released_at + with_slack(min(max(_SHORTEST_WAIT, age), _LONGEST_WAIT))

    @property
    def longest_wait(self) -> int:
        return with_slack(_LONGEST_WAIT if self.probe == "auto" else self.probe[-1] if self.probe else 0)

    def _has_large_rounds(self, crawler_is_slow: bool) -> bool:
        """Each round costs as long as the crawler takes to reach a URL, so under a slow one they start large."""
        return crawler_is_slow and self.probe == "auto"

    def _has_just_answered(self, host: HostState, moment: int) -> bool:
        lasts = self.probe[0] if isinstance(self.probe, tuple) else _ANSWER_LASTS
        return not host.is_down and host.answered_at > 0 and moment < host.answered_at + with_slack(lasts)

    def _with_verdict(self, host: HostState, ended: Round, now: int) -> HostState:
        if not self.probe:  # Outcomes are only counted, and every failure is the URL's.
            return blaming_the_urls(host if ended.finished else _down(host, ended, now), ended)
        is_due_to_a_dead_url = ended.broke_off and ended.first_is_suspect and ended.suspects < ended.failed
        if is_due_to_a_dead_url and not host.is_down:
            earned = max(host.earned, GROWTH * ended.finished)
            return blaming_the_first_url(host, ended)._replace(earned=earned)
        if ended.finished:
            return _after_an_answer(host, ended)
        is_explained = ended.suspects == ended.failed and not host.is_down
        if is_explained or (ended.failed == 1 and self._has_just_answered(host, ended.last_failed)):
            return blaming_the_urls(host, ended)._replace(earned=host.earned if host.answered_at == now else 0)
        has_happened_before = host.last_bounce > 0 or host.back_at > 0
        suspects_the_first = ended.broke_off and has_happened_before and not host.is_down
        share_out_blame = blaming_the_first_url if suspects_the_first else excusing_the_urls
        return share_out_blame(_down(host, ended, now), ended)


def _after_an_answer(host: HostState, ended: Round) -> HostState:
    """A suspect's failure says nothing of the host."""
    took = ended.finished
    if ended.failed - ended.suspects > max(_BOUNCE_URLS, _BOUNCE_SHARE * ended.ended):
        # One bounce may come from a dead URL or a short outage. Two that stop at one number come from a rate limit.
        is_sure = took > _BOUNCE_URLS and abs(took - host.last_bounce) <= took / 4
        suspects_the_first = ended.broke_off and host.last_bounce > 0 and not is_sure
        host = host._replace(earned=took, limit=took, last_bounce=took, limit_is_sure=is_sure)
        return blaming_the_first_url(host, ended) if suspects_the_first else excusing_the_urls(host, ended)
    if 0 < host.limit <= ended.ended:
        host = host._replace(limit=int(host.limit * (_SURE_GROWTH if host.limit_is_sure else _UNSURE_GROWTH)) + 1)
    host = host._replace(earned=GROWTH * took)
    return blaming_the_first_url(host, ended) if ended.broke_off else blaming_the_urls(host, ended)


def _down(host: HostState, ended: Round, now: int) -> HostState:
    if host.answered_at == now:  # as an earlier report of this reset has shown
        return host
    if not host.is_down:
        return host._replace(failed_rounds=1, earned=0, down_since=ended.first_failed)
    return host._replace(failed_rounds=host.failed_rounds + (ended.last_failed > last_judged(host)))


def _is_ripe(ended: Round, awaited: int) -> bool:
    """A round gets its verdict once half of it has ended, or once a few have failed and none has finished."""
    return ended.ended >= max(1, awaited) or (ended.failed > _BOUNCE_URLS and not ended.finished)


def _nth(values: tuple[int, ...], number: int) -> int:
    """Counting from 1. The last repeats."""
    return values[min(number, len(values)) - 1]
