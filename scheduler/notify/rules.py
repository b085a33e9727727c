"""When a notification is due. These functions are pure, and the time is an argument."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

from jobs.run.plan import LONGEST_WAIT
from jobs.state.notices import Kind, Notice
from scheduler.notify.trouble import DATABASE, AllClear, Trouble

# Just over a minute, so that the sixth retry, or the next run of a line that runs every minute, can cure it first.
GRACE = timedelta(seconds=65)
REMIND_AFTER = timedelta(days=1)
TOGETHER_WITHIN = timedelta(seconds=15)


def first_seen(
    before: Mapping[str, datetime], findings: Mapping[str, Trouble | AllClear], now: datetime
) -> dict[str, datetime]:
    """Since when each trouble has been seen without a break. The clock may have been put back."""
    troubled = (subject for subject, finding in findings.items() if isinstance(finding, Trouble))
    seen = {subject: min(before.get(subject, now), now) for subject in troubled}
    # A short outage hides the jobs but is no break, or a database that comes and goes would never be reported.
    if DATABASE in seen and now - seen[DATABASE] < GRACE:
        seen |= {subject: since for subject, since in before.items() if subject not in findings}
    return seen


def grace_begins(subject: str, seen_since: Mapping[str, datetime], now: datetime) -> datetime:
    """A trouble waits for those that followed it closely, so that jobs which one cause fails are told of together."""
    own = seen_since.get(subject, now)
    return max((other for other in seen_since.values() if other - own <= TOGETHER_WITHIN), default=own)


def due(
    finding: Trouble | AllClear, last: Notice | None, *, seen_since: datetime, senders: Collection[str], now: datetime
) -> Kind | None:
    """The message to send about one subject, if any. A notice is lost if its sender is not among the live `senders`."""
    is_lost = last is not None and last.sender is not None and last.sender not in senders
    if isinstance(finding, AllClear):
        if last is None:
            return None
        if last.kind == "over":
            return "over" if is_lost else None
        has_worked = finding.worked_at is not None and finding.worked_at >= last.since
        return "over" if has_worked or finding.is_paused or finding.is_gone else None
    if not finding.is_ours_to_tell:
        return None
    if last is None or last.kind == "over":
        return "began" if _has_lasted(finding, seen_since, now) else None
    if is_lost:
        return last.kind
    return "reminder" if now - last.told_at >= REMIND_AFTER else None


def _has_lasted(trouble: Trouble, seen_since: datetime, now: datetime) -> bool:
    """A long run that is going on after one lost connection needs nobody. One that keeps failing does."""
    keeps_failing = trouble.failed_at is not None and trouble.failed_at - seen_since >= GRACE / 2
    may_yet_succeed = trouble.is_being_retried and not keeps_failing
    return now - seen_since >= (LONGEST_WAIT if may_yet_succeed else GRACE)
