"""What `recrawl explain HOST` tells."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime

from config.times import to_ms
from jobs.admin.forecast import Forecast, silent_since
from jobs.queue.ledger.days import HostDay
from jobs.queue.policy.records import UpOrDown
from jobs.queue.policy.rules import by_reason
from jobs.report.backlog import kind_of
from jobs.report.review import outage_rows
from jobs.report.rows import ErrorRow, OutageRow
from jobs.report.totals import Totals
from jobs.state.job_days import date_of, day_number

DAYS_TOLD = 30
_ERRORS_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class HostDayRow:
    day: date
    finished: int
    failed_again: int


@dataclass(frozen=True, kw_only=True)
class HostStory:
    host: str
    state: UpOrDown
    down_since: datetime | None
    next_probe_at: datetime | None
    silent_since: datetime | None
    finished: int  # in all, as in the next
    failed_again: int
    skipped: int
    held: dict[str, int]
    rules: list[int]  # the lines of those that apply to any of its skipped URLs
    errors: list[ErrorRow]
    days: list[HostDayRow]  # those that have outcomes
    outages: list[OutageRow]


def host_story(forecast: Forecast, name: str) -> HostStory:
    reasons: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    rules: set[int] = set()
    for page in forecast.survey.all_pages():
        for url in (url for url in forecast.judged_urls(page) if url.name == name):
            reasons[url.reason or ""] += 1
            errors[kind_of(url.error)] += 1
            rules.update(forecast.limits(url).rules)
    host = forecast.host_states({name})[name]
    days, outages = _past(forecast, name) if forecast.survey.ledger else ([], [])
    shown_errors = errors.most_common(_ERRORS_SHOWN) if forecast.assembly.settings.has_errors else []
    return HostStory(
        host=name,
        state=host.up_or_down,
        down_since=silent_since(host),
        next_probe_at=forecast.next_probe_at(host),
        silent_since=silent_since(host),
        finished=host.finished,
        failed_again=host.failed_again,
        skipped=reasons.total(),
        held=by_reason(reasons),
        rules=sorted(rules),
        errors=[ErrorRow(kind=kind, skipped=count) for kind, count in shown_errors],
        days=days,
        outages=outages,
    )


def _past(forecast: Forecast, name: str) -> tuple[list[HostDayRow], list[OutageRow]]:
    state, today = forecast.assembly.store.for_reading(), day_number(to_ms(forecast.now))
    days = range(today + 1 - DAYS_TOLD, today + 1)
    totals = Totals(state, days)
    rows = [
        HostDayRow(day=date_of(day), finished=host.finished, failed_again=host.failed_again)
        for day in days
        if (host := totals.host_on(name, day)) != HostDay()
    ]
    return rows, list(outage_rows(state, (outage for outage in totals.outages(days) if outage.host == name)))
