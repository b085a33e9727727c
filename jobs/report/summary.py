"""The sentences with which a report begins. The terminal, the page and the notification share them."""

from collections.abc import Iterator
from datetime import timedelta

from config.times import format_duration
from config.wording import counted
from jobs.report.rows import Review
from jobs.report.totals import Period


def title(review: Review) -> str:
    period = review.period
    return f"{counted(len(review.days), 'day')}, from {period.first_day} to {period.last_day} (UTC)"


def sentences(review: Review) -> Iterator[str]:
    period, previous = review.period, review.previous

    def compared(sentence: str, before: str) -> str:
        return f"{sentence}." if previous.is_empty else f"{sentence} (the period before: {before})."

    if period.is_empty:
        yield "No reset has run in this period, so there is nothing to report yet."
        return
    releases = f"recrawl made {counted(period.released, 'release')}, each of which put a skipped URL back in the queue"
    yield compared(releases, f"{previous.released:,}")
    if review.tracks_retries or period.finished or period.failed_again:
        outcomes = (
            f"The crawler finished {counted(period.finished, 'released URL')}, and {period.failed_again:,} failed again"
        )
        yield compared(outcomes, f"{previous.finished:,} and {previous.failed_again:,}")
    if period.median_seconds is not None:
        half, most = _duration(period.median_seconds), _duration(period.p90_seconds)
        before = f"{_duration(previous.median_seconds)} and {_duration(previous.p90_seconds)}"
        sentence = (
            f"Half of the finished ones were done within {half} of their first release, and 9 in 10 within {most}"
        )
        yield compared(sentence, before if previous.finished else "none finished")
    if period.skipped_first is not None:
        by_cron = counted(period.cron_releases, "release")
        yield f"A cron line that puts every skipped URL back each night would have made {by_cron} on this backlog."
        yield compared(f"The backlog of skipped URLs {_movement(period)}", f"it {_movement(previous)}")
    if review.skipped_on_down_hosts:
        waiting = review.skipped_on_down_hosts
        yield f"Of the {review.skipped_now:,} that are skipped now, {waiting:,} wait for hosts that are down."
    if not review.tracks_retries:
        yield "To see what becomes of the releases, set RECRAWL_RETRY_TRACK=true, or RECRAWL_RETRY=auto."


def _movement(period: Period) -> str:
    first, last = period.skipped_first, period.skipped_last
    if first is None or last is None:
        return "was not counted"
    return f"was {last:,}" if first == last else f"{'grew' if last > first else 'fell'} from {first:,} to {last:,}"


def _duration(seconds: int | None) -> str:
    return format_duration(timedelta(seconds=seconds or 0))
