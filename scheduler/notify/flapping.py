"""A job that fails, works and fails again. No one trouble lasts long enough for a message, but cron would mail."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from scheduler.notify.trouble import AllClear, Trouble

AGAIN_WITHIN, OVER_AFTER = timedelta(hours=1), timedelta(minutes=10)


@dataclass
class _Record:
    trouble: Trouble
    seen_at: datetime
    has_worked_since: bool = False
    is_flapping: bool = False


class Flapping:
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
