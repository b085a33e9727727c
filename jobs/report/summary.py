"""The sentences with which a report begins. The terminal, the page and the notification share them."""

from collections.abc import Iterator
from datetime import timedelta

from config.times import format_duration
from config.wording import counted
from jobs.report.rows import Review
from jobs.report.totals import Period

STATE_WORDS = {"up": "up", "down": "silent", "unknown": "unknown"}  # We see no more than that nothing finishes.
TERMS = (
    "A skipped URL is one that the crawler has put aside after a failure, and a release puts it back in the queue. "
    "Finished means that the crawler is done with it, as it also is after a 404. "
    "An outcome counts on the day on which recrawl sees it."
)
RANKING = (
    "They rank by their skipped URLs, plus how many more releases failed than finished. "
    "`recrawl explain HOST` tells why a host's URLs wait, and `recrawl urls` does so for every skipped URL."
)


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
    has_outcomes = review.tracks_retries or period.finished or period.failed_again
    if has_outcomes:
        finished = f"The crawler finished {counted(period.finished, 'URL')} that it had skipped before"
        yield compared(finished, f"{previous.finished:,}")
    if period.median_seconds is not None:
        half, most = _duration(period.median_seconds), _duration(period.p90_seconds)
        before = f"{_duration(previous.median_seconds)} and {_duration(previous.p90_seconds)}"
        sentence = f"Half of them were done within {half} of their first release, and 9 in 10 within {most}"
        yield compared(sentence, before if previous.finished else "none finished")
    releases, before = f"recrawl made {counted(period.released, 'release')}", f"{previous.released:,}"
    if has_outcomes:
        releases += f", and {period.failed_again:,} failed again"
        before += f" and {previous.failed_again:,}"
    yield compared(releases, before)
    if period.skipped_first is not None:
        yield _beside_cron(period)
        yield compared(
            f"At its daily peak, the backlog of skipped URLs {_movement(period)}", f"it {_movement(previous)}"
        )
    if review.skipped_on_down_hosts:
        waiting = review.skipped_on_down_hosts
        yield f"Of the {review.skipped_now:,} that are skipped now, {waiting:,} wait for hosts that are down."
    if review.hosts and (worst := review.hosts[0]).skipped:
        yield f"The worst host is {worst.host}, with {counted(worst.skipped, 'skipped URL')}."
    if not review.tracks_retries:
        yield "To see what becomes of the releases, set RECRAWL_RETRY_TRACK=true, or RECRAWL_RETRY=auto."


def _beside_cron(period: Period) -> str:
    sentence = f"On this backlog, a nightly cron line would have made {counted(period.cron_releases, 'release')}"
    spared = period.cron_releases - period.released
    return f"{sentence}, so the crawler was spared {spared:,}." if spared > 0 else f"{sentence}."


def _movement(period: Period) -> str:
    first, last = period.skipped_first, period.skipped_last
    if first is None or last is None:
        return "was not counted"
    return f"was {last:,}" if first == last else f"{'grew' if last > first else 'fell'} from {first:,} to {last:,}"


def _duration(seconds: int | None) -> str:
    return format_duration(timedelta(seconds=seconds or 0))
