"""Counts the queue's URLs and hosts in the background, for the gauges."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from config.errors import RecrawlError
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.queue.ledger.hosts import count_down
from jobs.queue.reset import ResetJob
from jobs.state.runs import last_complete_run
from jobs.state.snapshot import Snapshot

log = structlog.get_logger()

_SHARE = 0.01  # of the database's time
_SAVED_UP_FOR = 300  # seconds of which an unused share is kept
_TIMEOUT = 600  # seconds
_AGAIN_AFTER_A_FAILURE = 5  # seconds


def next_count_at(allowed_at: float, *, started: float, took: float) -> float:
    """The earliest time for the next count. What is saved up lets a count meet a lock without freezing the gauges."""
    return max(allowed_at, started - _SAVED_UP_FOR) + took / _SHARE


@dataclass
class QueueCounts:
    """The last counts. Each field is replaced whole, and is None or empty while it is not known."""

    urls: dict[str, int] = field(default_factory=dict)  # by state
    cooldowns: int | None = None
    hosts_down: int | None = None
    held: Mapping[str, int] | None = None  # by reason, at the last reset that looked at every skipped URL


class QueueCounter:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self.counts = QueueCounts(hosts_down=None if assembly.settings.tracks_retries else 0)
        self._may_count_at = float("-inf")
        self._resets_seen: int | None = None

    def count(self) -> float:
        """A task. However often it is woken, it takes at most its share of the database's time."""
        assembly, settings, started = self._assembly, self._assembly.settings, time.monotonic()
        if started < self._may_count_at:
            return self._may_count_at - started
        interval = settings.metrics_count_interval
        pause = interval.total_seconds() if interval else 60
        try:
            if settings.cooldown_enabled:
                self.counts.cooldowns = len(assembly.cooldowns().active(utc_now()))
            if settings.tracks_retries:
                state = assembly.store.for_writing()
                with state.database.connect() as conn:
                    self.counts.hosts_down = count_down(state, conn)
            if interval and settings.has_queue_jobs:
                self.counts.urls = assembly.urls().count(timeout=_TIMEOUT)
        except RecrawlError as error:
            self.counts.urls, self.counts.cooldowns = {}, None
            log.debug("queue not counted", error=str(error))
            return min(pause, max(_AGAIN_AFTER_A_FAILURE, (time.monotonic() - started) / _SHARE))
        self._may_count_at = next_count_at(self._may_count_at, started=started, took=time.monotonic() - started)
        return pause

    def note(self, snapshot: Snapshot) -> None:
        """Read the held counts again if a reset has ended since the last snapshot, on whichever daemon."""
        resets = snapshot.ours[ResetJob.name].tries.total()
        if resets != self._resets_seen:
            with suppress(RecrawlError):
                state = self._assembly.store.for_writing()
                with state.database.connect() as conn:
                    last = last_complete_run(state, conn, ResetJob.name)
                self.counts.held, self._resets_seen = last.counts.held if last else None, resets
