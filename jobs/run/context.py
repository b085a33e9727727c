"""What a job is given for one try at a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from threading import Event

from jobs.db.liveness import Liveness
from jobs.errors import Interrupted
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
    _pause_read_at: float = 0

    @property
    def as_of(self) -> datetime:
        """The time that waits are counted from: the scheduled time, or a manual run's start."""
        run = self.checkpoint.run.result
        return run.scheduled_at or run.started_at

    def check_in(self) -> None:
        """Call between pieces of work. It shows that the job is not stuck, and raises if the run should end here."""
        self.liveness.progress()
        if self.stop.is_set():
            raise Interrupted(
                "Stopped by a signal after a whole batch. A scheduled run is resumed; repeat a manual one."
            )
        self.lease_keeper.raise_if_lost()
        if self.checkpoint.run.result.scheduled_at and time.monotonic() - self._pause_read_at > 1:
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
