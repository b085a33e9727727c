"""What a job is given for one try at a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from threading import Event

from config.times import format_duration
from jobs.db.liveness import Liveness
from jobs.errors import Interrupted, TimedOut
from jobs.run.lease_keeper import LeaseKeeper
from jobs.run.listener import Listener
from jobs.run.writer import Writer
from jobs.state.checkpoint import Checkpoint
from jobs.state.job_states import JobState, read_jobs


@dataclass(kw_only=True)
class RunContext:
    job: str
    checkpoint: Checkpoint
    writer: Writer
    listener: Listener
    clock: Callable[[], datetime]
    stop: Event
    lease_keeper: LeaseKeeper
    liveness: Liveness
    is_manual: bool
    timeout: timedelta | None
    _began: float = field(default_factory=time.monotonic)
    _pause_read_at: float = 0

    @property
    def as_of(self) -> datetime:
        """The time that waits are counted from: the scheduled time, or a manual run's start."""
        run = self.checkpoint.run.result
        return run.scheduled_at or run.started_at

    @property
    def seconds_left(self) -> float | None:
        """None if the job has no time limit."""
        return self.timeout.total_seconds() - (time.monotonic() - self._began) if self.timeout else None

    def check_timeout(self) -> None:
        if self.timeout and time.monotonic() - self._began >= self.timeout.total_seconds():
            raise TimedOut(
                f"It was stopped after {format_duration(self.timeout)}. Raise its `timeout` if it needs longer."
            )

    def check_in(self) -> None:
        """Call between pieces of work. It shows that the job is not stuck, and raises if the run should end here."""
        self.liveness.progress()
        if self.stop.is_set():
            raise Interrupted("Stopped by a signal, between two commits. The next try or the next run does the rest.")
        self.check_timeout()
        self.lease_keeper.raise_if_lost()
        if not self.is_manual and time.monotonic() - self._pause_read_at > 1:
            state = self.checkpoint.state
            with state.database.connect() as conn:
                if read_jobs(state, conn).get(self.job, JobState()).is_paused(self.clock()):
                    raise Interrupted(f"The job was paused in mid-run. `recrawl resume {self.job}` lets it go on.")
            self._pause_read_at = time.monotonic()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.stop.wait(min(left, 0.2))
            self.check_in()
