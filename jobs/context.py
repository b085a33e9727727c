"""What a job is given."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from threading import Event

from jobs.crawl.hosts import Host
from jobs.errors import Interrupted
from jobs.queue import Queue
from jobs.result import Observer
from jobs.state.board import JobState, read_jobs
from jobs.state.ledger import Ledger


@dataclass(kw_only=True)
class RunContext:
    job: str
    queue: Queue
    ledger: Ledger
    clock: Callable[[], datetime]
    stop: Event
    observer: Observer
    dry_run: bool = False
    only_host: Host | None = None
    _pause_read_at: float = 0

    @property
    def as_of(self) -> datetime:
        """The time that waits are counted from: the scheduled time, or a manual run's start."""
        moment: datetime = self.ledger.at_claim.scheduled_at or self.ledger.at_claim.started_at
        return moment

    def pulse(self) -> None:
        """Call between pieces of work. It keeps the lease, and raises if the run should end here."""
        if self.stop.is_set():
            raise Interrupted(
                "Stopped by a signal after a whole batch. A scheduled run is resumed; repeat a manual one."
            )
        self.ledger.keep_alive()
        if self.ledger.at_claim.scheduled_at and time.monotonic() - self._pause_read_at > 1:
            self._pause_read_at = time.monotonic()
            with self.ledger.state.database.connect() as conn:
                if read_jobs(self.ledger.state, conn).get(self.job, JobState()).is_paused(self.clock()):
                    raise Interrupted(f"The job was paused in mid-run. `recrawl resume {self.job}` lets it go on.")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.stop.wait(min(left, 0.2))
            self.pulse()
