"""When a notification is due. The time is always an argument."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from jobs.run.plan import LONGEST_WAIT
from jobs.state.notices import Kind, Notice
from scheduler.notify.trouble import DATABASE, AllClear, Trouble

# Just over a minute, so that the sixth retry, or the next run of a line that runs every minute, can cure it first.
GRACE = timedelta(seconds=65)
REMIND_AFTER = timedelta(days=1)
TOGETHER_WITHIN = timedelta(seconds=15)
AGAIN_WITHIN, OVER_AFTER = timedelta(hours=1), timedelta(minutes=10)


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


@dataclass
class _Record:
    trouble: Trouble
    seen_at: datetime
    has_worked_since: bool = False
    is_flapping: bool = False


class Flapping:
    """Notices a job that fails, works and fails again. No one trouble lasts long enough for a message."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._looking = threading.Lock()

    def steadied(self, findings: Mapping[str, Trouble | AllClear], now: datetime) -> dict[str, Trouble | AllClear]:
        """The same findings, but that such a job stays in trouble until it has not failed for a while."""
        with self._looking:
            return {subject: self._steadied(subject, finding, now) for subject, finding in findings.items()}

    def _steadied(self, subject: str, finding: Trouble | AllClear, now: datetime) -> Trouble | AllClear:
        record = self._records.get(subject)
        age = abs(now - record.seen_at) if record else AGAIN_WITHIN
        if isinstance(finding, Trouble):
            if finding.is_final:
                is_again = record is not None and (record.has_worked_since or record.is_flapping) and age < AGAIN_WITHIN
                self._records[subject] = _Record(finding, now, is_flapping=is_again)
            return finding
        if record is None:
            return finding
        record.has_worked_since = True
        if not record.is_flapping or finding.is_paused or age >= OVER_AFTER:
            return finding
        return replace(record.trouble, message=f"It fails now and then. {record.trouble.message}")
