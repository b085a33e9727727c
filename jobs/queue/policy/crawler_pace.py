"""How soon the crawler gets to released URLs, and whether it gets to them at all."""

from dataclasses import dataclass
from typing import NamedTuple

from jobs.queue.policy.host_state import HOUR

SLOW_AFTER = 4 * HOUR
_REMEMBERED_URLS = 200  # The past weighs as much as this many new outcomes.


@dataclass(slots=True)
class PaceReport:
    """What one look at the URL table showed of all hosts' open releases."""

    ended: int = 0
    ended_late: int = 0
    oldest_pending: int = 0  # the time of its release

    def add(self, released_at: int, now: int, *, ended: int, pending: int) -> None:
        self.ended += ended
        self.ended_late += ended if now - released_at > SLOW_AFTER else 0
        if pending:
            self.oldest_pending = min(released_at, self.oldest_pending or released_at)


class CrawlerPace(NamedTuple):
    """It is stored as JSON, so a new field needs only a default."""

    late_share: float = 0  # of the released URLs that have ended lately
    urls: int = 0  # on which that share rests
    touched_at: int = 0  # when a reset last found that a released URL had ended
    untouched_for: int = 0  # how long released URLs had been waiting since then, at the last reset

    @property
    def is_slow(self) -> bool:
        return self.late_share > 1 / 3

    def after(self, report: PaceReport, now: int) -> "CrawlerPace":
        pace = self._replace(touched_at=now if report.ended else min(self.touched_at, now))
        if report.ended:
            urls = self.urls + report.ended
            late_share = (self.late_share * self.urls + report.ended_late) / urls
            pace = pace._replace(late_share=late_share, urls=min(urls, _REMEMBERED_URLS))
        waiting_since = max(report.oldest_pending, pace.touched_at) if report.oldest_pending else now
        return pace._replace(untouched_for=now - waiting_since)
