"""The sentences with which a report begins. The terminal, the page and the notification share them."""

from collections.abc import Iterator
from datetime import timedelta

from config.times import format_duration
from config.wording import counted
from jobs.queue.forecast import HostRow
from jobs.report.rows import Report
from jobs.report.totals import Period

TERMS = (
    "A skipped URL is one that the crawler has put aside after a failure, and a release puts it back in the queue. "
    "Finished means that the crawler is done with it, as it also is after a 404. "
    "An outcome counts on the day on which recrawl sees it."
)
SILENCES = (
    "A host is silent from a failed release until one of its rows finishes. It may be down, or have only dead pages."
)


def state_words(host: HostRow) -> str:
    """Say what was seen of a host. One whose URLs fail may be down, or have only dead pages."""
    if host.paused:
        return "paused"
    if host.state == "down":
        return f"{counted(host.skipped + host.pending, 'URL')} failing"
    return "finishing" if host.state == "up" else "-"


def title(report: Report) -> str:
    period = report.period
    return f"{counted(len(report.days), 'day')}, from {period.first_day} to {period.last_day} (UTC)"


def sentences(report: Report) -> Iterator[str]:
    period, previous = report.period, report.previous

    def compared(sentence: str, before: str) -> str:
        return f"{sentence}." if previous.is_empty else f"{sentence} (the period before: {before})."

    if period.is_empty:
        yield "No reset has run in this period, so there is nothing to report yet."
        return
    yield compared(f"recrawl made {counted(period.released, 'release')}", f"{previous.released:,}")
    if seen := period.finished + period.failed_again:
        outcomes = f"{period.finished:,} finished and {period.failed_again:,} failed again"
        yield compared(
            f"Of the {seen:,} whose outcome it saw, {outcomes}", f"{previous.finished:,} and {previous.failed_again:,}"
        )
    if period.median_seconds is not None:
        half, most = _duration(period.median_seconds), _duration(period.p90_seconds)
        before = f"{_duration(previous.median_seconds)} and {_duration(previous.p90_seconds)}"
        sentence = f"Half of the finished ones took up to {half} from their first release, and 9 in 10 up to {most}"
        yield compared(sentence, before if previous.finished else "none finished")
    if period.skipped_first is not None:
        backlog = f"The backlog is {counted(report.skipped_now, 'skipped URL')} now. Its daily peak {_movement(period)}"
        yield compared(backlog, f"it {_movement(previous)}")
    if report.hosts:
        first = report.hosts[0]
        yield f"{first.host} has the most skipped URLs: {first.skipped:,}."
    if not report.tracks_retries:
        yield "To see what becomes of the releases, set RECRAWL_RETRY_TRACK=true, or RECRAWL_RETRY=auto."


def _movement(period: Period) -> str:
    first, last = period.skipped_first, period.skipped_last
    if first is None or last is None:
        return "was not counted"
    return f"was {last:,}" if first == last else f"{'grew' if last > first else 'fell'} from {first:,} to {last:,}"


def _duration(seconds: int | None) -> str:
    return format_duration(timedelta(seconds=seconds or 0))
