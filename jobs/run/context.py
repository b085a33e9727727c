"""What a job is given for one try at a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import sqlalchemy as sa

from config.jobfiles.options import Options
from config.times import format_duration
from jobs.db.database import Database, retry_on_lock
from jobs.db.dialect import commit
from jobs.db.liveness import Liveness
from jobs.errors import Interrupted, TimedOut
from jobs.run.lease_keeper import LeaseKeeper
from jobs.run.listener import Listener
from jobs.run.output import Output
from jobs.run.stop import Stop
from jobs.state.checkpoint import Checkpoint, Progress
from jobs.state.schema import JOB_STATES


@dataclass(kw_only=True)
class RunContext:
    job: str
    checkpoint: Checkpoint
    database: Database  # the crawler's
    is_dry_run: bool  # Then the checkpoint is in memory, and the job must write nothing.
    listener: Listener
    clock: Callable[[], datetime]
    stop: Stop
    lease_keeper: LeaseKeeper
    liveness: Liveness
    options: Options
    output: Output = field(default_factory=Output)
    _began: float = field(default_factory=time.monotonic)
    _pause_read_at: float = field(default_factory=time.monotonic)

    def write(self, work: Callable[[sa.Connection], Progress]) -> None:
        """Call `work` in a short transaction, and commit it with the progress that it returns. It outlasts locks."""
        assert not self.is_dry_run

        def once() -> None:
            began = time.monotonic()
            with self.database.transaction() as conn:
                saved = self.checkpoint.save(conn, work(conn))
                commit(conn)
            self.checkpoint.confirm(saved)
            self.rest_after(time.monotonic() - began)

        retry_on_lock(once)

    def rest_after(self, seconds: float) -> None:
        """On SQLite, let the crawler write after a transaction that took so long."""
        self.stop.wait(self.database.dialect.rest_after(seconds))

    @cached_property
    def as_of(self) -> datetime:
        """The one time by which this try judges every URL, and from which their next waits count."""
        return self.clock()

    @property
    def has_a_try_left(self) -> bool:
        """Whether the job's `retries` allow another try. A run by hand is tried once."""
        return not self.checkpoint.is_manual and self.options.has_a_try_left(self.checkpoint.run.tries)

    @property
    def seconds_left(self) -> float | None:
        """None if the job has no time limit."""
        timeout = self.options.timeout
        return timeout.total_seconds() - (time.monotonic() - self._began) if timeout else None

    def check_timeout(self) -> None:
        if (timeout := self.options.timeout) and time.monotonic() - self._began >= timeout.total_seconds():
            raise TimedOut(f"It was stopped after {format_duration(timeout)}. Raise its `timeout` if it needs longer.")

    def check_in(self) -> None:
        """Call between pieces of work. It shows that the job is not stuck, and raises if the run should end here."""
        self.liveness.progress()
        if self.stop.is_set():
            raise Interrupted("Stopped by a signal, between two commits. The next try or the next run does the rest.")
        self.check_timeout()
        self.lease_keeper.raise_if_lost()
        self.check_pause()

    def check_pause(self) -> None:
        """Raise if the job has been paused. It asks at most once a second. A run by hand ignores a pause."""
        if self.checkpoint.is_manual or time.monotonic() - self._pause_read_at < 1:
            return
        state = self.checkpoint.state
        jobs = state.table(JOB_STATES)
        with state.database.connect() as conn:
            paused_until = conn.scalar(sa.select(jobs.c.paused_until).where(state.ours(jobs, self.job)))
        self._pause_read_at = time.monotonic()
        if paused_until and paused_until > self.clock():
            raise Interrupted(f"The job was paused in mid-run. `recrawl resume {self.job}` ends the pause.")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.stop.wait(min(left, 0.2))
            self.check_in()
