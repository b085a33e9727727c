"""What `recrawl explain HOST` tells."""

from dataclasses import dataclass
from datetime import date

from config.times import to_ms
from jobs.queue.backlog import Backlog
from jobs.queue.forecast import Forecast, HostRow
from jobs.queue.ledger.days import HostDay
from jobs.queue.policy.rules import by_reason
from jobs.report.making import outage_rows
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
    row: HostRow
    held: dict[str, int]  # by reason
    rules: list[int]  # the lines of those that apply to any of its skipped URLs
    errors: list[ErrorRow]
    days: list[HostDayRow]  # those that have outcomes
    outages: list[OutageRow]


def host_story(forecast: Forecast, name: str) -> HostStory:
    pages = (page.only([each == name for each in page.rows.names]) for page in forecast.survey.all_pages())
    backlog = Backlog(pages, details_by=forecast.policy)
    backlog.include([(name, 0, 0, 0)])
    [row] = forecast.host_rows(backlog.hosts("skipped", None))
    days, outages = _past(forecast, name) if forecast.survey.ledger else ([], [])
    errors = backlog.errors.most_common(_ERRORS_SHOWN) if forecast.queue.settings.has_errors else []
    return HostStory(
        row=row,
        held=by_reason(backlog.held),
        rules=sorted(backlog.rules),
        errors=[ErrorRow(kind=kind, skipped=count) for kind, count in errors],
        days=days,
        outages=outages,
    )


def _past(forecast: Forecast, name: str) -> tuple[list[HostDayRow], list[OutageRow]]:
    state, today = forecast.queue.store.for_reading(), day_number(to_ms(forecast.now))
    days = range(today + 1 - DAYS_TOLD, today + 1)
    totals = Totals(state, days)
    rows = [
        HostDayRow(day=date_of(day), finished=host.finished, failed_again=host.failed_again)
        for day in days
        if (host := totals.host_on(name, day)) != HostDay()
    ]
    return rows, list(outage_rows(state, (outage for outage in totals.outages(days) if outage.host == name)))
