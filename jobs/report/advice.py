"""What the operator could change. Each piece needs its evidence, and comes with the lines to paste."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from config.settings import Settings
from config.wording import counted
from jobs.queue.forecast import HostRow
from jobs.queue.policy.limits import Policy
from jobs.report.rows import Advice
from jobs.report.totals import Period

_DEAD_AFTER = timedelta(weeks=2)
_WORTH_A_PAUSE = 10  # skipped URLs. Fewer may be the dead pages of a healthy host.
_ENOUGH_URLS = 100  # to draw a conclusion from
_TOO_MANY_RESETS = 24  # for a host's skipped URLs to get through its limit
_MOST_HOSTS_NAMED = 5  # in one piece of advice


def about_hosts(hosts: Sequence[HostRow], policy: Policy, settings: Settings, now: datetime) -> Iterator[Advice]:
    pauses, rules = [], []
    for host in (host for host in hosts if re.fullmatch(r"[^.*][^*]*", host.host)):  # A junk link must be no pattern.
        limits, skipped = policy.limits_for(host.host, ""), counted(host.skipped, "skipped URL")
        cap = limits.max_per_host
        silence = now - (host.silent_since or now)
        if limits.release and silence >= _DEAD_AFTER and host.skipped >= _WORTH_A_PAUSE:
            evidence = f"silent for {silence.days} days, {skipped}"
            pauses.append(f"recrawl pause --host={shlex.quote(host.host)}  # {evidence}")
        elif limits.release and cap and host.skipped > _TOO_MANY_RESETS * cap and _takes_all_it_gets(host, cap):
            evidence = f"limited to {cap} at a time, {skipped}"
            rules.append(f"[[rule]]  # {evidence}\nhost = {json.dumps(host.host)}\nmax_per_host = {4 * cap}")
    if pauses:
        yield Advice(
            message="No row of these hosts has finished for weeks. Check whether they are gone, or are blocking the "
            "crawler. To stop trying one:",
            paste="\n".join(pauses[:_MOST_HOSTS_NAMED]),
        )
    if rules:
        where = f"at the top of {settings.retry_rules or 'a TOML file that RECRAWL_RETRY_RULES names'}"
        yield Advice(
            message="These hosts finish what they get, but your limit keeps their URLs waiting. If one can take more, "
            f"put its lines {where}, and restart the daemon.",
            paste="\n".join(rules[:_MOST_HOSTS_NAMED]),
        )


def _takes_all_it_gets(host: HostRow, cap: int) -> bool:
    return host.finished >= 3 * cap and host.failed_again <= host.finished / 10


def about_the_crawler(period: Period, waiting_by_host: Counter[str]) -> Iterator[Advice]:
    """`waiting_by_host` counts the released URLs that were still pending after a day."""
    days = (period.last_day - period.first_day).days + 1
    waiting, ended_a_day = waiting_by_host.total(), (period.finished + period.failed_again) // days
    if waiting < max(_ENOUGH_URLS, ended_a_day):
        return
    evidence = f"{waiting:,} released URLs have been pending for over a day"
    if ended_a_day:
        yield Advice(
            message=f"The crawler cannot keep up: {evidence}, and it gets to {ended_a_day:,} a day. "
            "Give it more workers, or release fewer at a time with this setting.",
            paste=f"RECRAWL_RETRY_MAX_PER_HOST={max(1, ended_a_day // len(waiting_by_host))}",
        )
    else:
        yield Advice(
            message=f"The crawler seems to have stopped: {evidence}. Check that it runs. "
            "With this setting, you are notified of such a stop.",
            paste="RECRAWL_RETRY_STALLED_AFTER=2d",
        )


def about_the_settings(period: Period, policy: Policy) -> Iterator[Advice]:
    if not policy.probing and period.failed_again > max(_ENOUGH_URLS, period.finished):
        yield Advice(
            message="Most releases fail again, and hosts are not probed. This setting spares dead URLs and hosts.",
            paste="RECRAWL_RETRY=auto",
        )
