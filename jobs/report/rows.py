"""What a report holds. The names of the fields are the keys of its JSON."""

from dataclasses import dataclass
from datetime import datetime

from jobs.queue.forecast import HostRow
from jobs.queue.ledger.days import HostDay
from jobs.report.totals import DayRow, JobRow, Period


@dataclass(frozen=True, kw_only=True)
class OutageRow:
    host: str
    began_at: datetime
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class ErrorRow:
    kind: str
    skipped: int  # now


@dataclass(frozen=True, kw_only=True)
class Advice:
    message: str
    paste: str


@dataclass(frozen=True, kw_only=True)
class Report:
    queue: str
    tracks_retries: bool
    period: Period
    previous: Period
    skipped_now: int
    skipped_on_down_hosts: int  # of the first thousand
    advice: list[Advice]
    days: list[DayRow]
    hosts: list[HostRow]  # those with the most skipped URLs first. Their outcomes are those of the period.
    timeline: dict[str, list[HostDay]]  # for each of `hosts`, one for each of `days`
    outages: list[OutageRow]
    errors: list[ErrorRow]
    jobs: list[JobRow]
