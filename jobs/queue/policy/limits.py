"""The limits that the settings and the file of rules put on each URL. Times are milliseconds."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Literal, NamedTuple

from config.retry_rules import Rules
from config.settings import RetrySettings
from jobs.queue.policy.records import HOUR, HostNews, Past

Probing = tuple[int, ...] | Literal["auto"]  # or the user's own waits between probes, of which the last repeats
_JITTER = 0.375  # Under `auto` a backoff ends up to this share early, so that URLs which failed together come apart.
_MOST_SLACK = HOUR + HOUR // 12


class RetryLimits(NamedTuple):
    """What the settings and the file of rules say of a URL."""

    backoff: tuple[int, ...] = ()
    jitter: float = 0
    max_attempts: int = 0  # 0 for no limit, as in the next two
    max_failures: int = 0  # A rule's `max_attempts` counts every failure, because the user has named the URLs.
    max_per_host: int = 0
    release: bool = True
    rules: tuple[int, ...] = ()  # the lines of the rules that have a say
    cap_rule: int = 0  # the line of a rule whose cap is for only those URLs of a host that have some error


class Policy:
    """The retry settings and the file of rules, together."""

    def __init__(self, settings: RetrySettings, rules: Rules) -> None:
        self.rules, probe = rules, settings.retry_probe
        self.probing: Probing | None = _in_ms(probe) if isinstance(probe, tuple) else probe
        self.limits = RetryLimits(
            backoff=_backoff(settings.retry_backoff or ()),
            jitter=_JITTER if probe == "auto" else 0,
            max_attempts=settings.retry_max_attempts or 0,
            max_per_host=settings.retry_max_per_host or 0,
        )
        self.has_caps = bool(self.limits.max_per_host or any(rule.max_per_host for rule in rules))
        self.urls_compete = bool(self.probing or self.has_caps)  # so that a host's URLs compete
        self.needs_errors = any(rule.error for rule in rules)
        self._limits_by_rules: dict[tuple[int, ...], RetryLimits] = {(): self.limits}

    @property
    def longest_wait(self) -> int:
        waits = (wait for rule in self.rules for wait in _backoff(rule.backoff or ()))
        return max([0, *self.limits.backoff, *waits, *(self.probing if isinstance(self.probing, tuple) else ())])

    def limits_for(self, host: str, error: str) -> RetryLimits:
        if not self.rules:
            return self.limits
        places = self.rules.matching(host, error)
        if places not in self._limits_by_rules:
            self._limits_by_rules[places] = self._under_rules(places)
        return self._limits_by_rules[places]

    def limits_for_each(self, hosts: Sequence[str], errors: Sequence[str]) -> list[RetryLimits]:
        return list(map(self.limits_for, hosts, errors)) if self.rules else [self.limits] * len(hosts)

    def after_failure(self, past: Past, host: str, news: HostNews, released_at: int) -> Past:
        """Count a failure. With probing, an outage or a skip without a fetch uses up no attempt."""
        is_an_attempt = not (self.probing and host) or news.finished >= news.failed
        return Past(past.failures + 1, past.attempts + is_an_attempt, released_at)

    def _under_rules(self, places: Sequence[int]) -> RetryLimits:
        """Apply these rules to the limits. For each limit, the first rule that sets it wins."""
        limits, lines = self.limits, {}
        for rule in (self.rules[place] for place in reversed(places)):
            if rule.backoff is not None:
                limits, lines["backoff"] = limits._replace(backoff=_backoff(rule.backoff)), rule.line
            if rule.max_attempts is not None:
                limits = limits._replace(max_attempts=0, max_failures=rule.max_attempts)
                lines["max_attempts"] = rule.line
            if rule.max_per_host is not None:
                limits = limits._replace(max_per_host=rule.max_per_host, cap_rule=rule.line if rule.error else 0)
                lines["max_per_host"] = rule.line
            if rule.release is not None:
                limits, lines["release"] = limits._replace(release=rule.release), rule.line
        return limits._replace(rules=tuple(sorted(set(lines.values()))))


def with_slack(wait: int) -> int:
    """Shorten a wait a little, so that `1d` means tomorrow's run, also on a day of 23 hours or after a late start."""
    return wait - min(_MOST_SLACK, wait // 10)


def _in_ms(waits: Iterable[timedelta]) -> tuple[int, ...]:
    return tuple(round(wait.total_seconds() * 1000) for wait in waits)


def _backoff(waits: Iterable[timedelta]) -> tuple[int, ...]:
    return tuple(map(with_slack, _in_ms(waits)))
