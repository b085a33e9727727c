"""The job of RECRAWL_REPORT_SCHEDULE. Its lease makes one daemon write the summary, and that daemon sends it."""

from datetime import datetime, timedelta

from jobs.queue.crawl_queue import CrawlQueue
from jobs.report import summary
from jobs.report.making import days_of, make_report
from jobs.result import Run, TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job

_DAY = timedelta(days=1)
_TIMES_SAMPLED = 8


class ReportJob(Job):
    name = "recrawl-report"
    is_built_in = True

    def __init__(self, queue: CrawlQueue) -> None:
        self.schedule, self._queue = queue.settings.report_schedule, queue

    def run(self, ctx: RunContext) -> TryResult:
        """It covers the whole days up to yesterday, so that one report follows on from the last."""
        end = ctx.as_of - _DAY
        found = make_report(self._queue, days_of(end - self._longest_gap(ctx.as_of), end), ctx.as_of)
        advice = (line for each in found.advice for line in ("", each.message, *each.paste.splitlines()))
        return TryResult(remarks=(f"{summary.title(found)}:", *summary.sentences(found), *advice))

    def summary(self, run: Run) -> list[str]:
        return list(run.last_try.remarks)

    def _longest_gap(self, now: datetime) -> timedelta:
        """The longest time between two reports, in whole days, of which a change of the clocks makes no more."""
        longest = max([_DAY, *self.schedule.gaps(now, _TIMES_SAMPLED)])
        return round(longest / _DAY) * _DAY
