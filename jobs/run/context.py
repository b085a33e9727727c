"""What a job is given for one try at a run: its checkpoint, its lease, and a place for its output."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import sqlalchemy as sa
import structlog

from config.errors import RecrawlError
from config.jobfiles.options import Options
from config.secrets import mask_logins
from config.times import format_duration
from jobs.db.database import Database, retry_on_lock
from jobs.db.dialect import commit
from jobs.db.liveness import Liveness, Watch
from jobs.errors import Contention, Interrupted, LeaseLost, TimedOut
from jobs.run.listener import Listener
from jobs.run.stop import Stop
from jobs.state.checkpoint import Checkpoint, Progress
from jobs.state.job_states import read_pause

MOST_LINES, _LONGEST_LINE = 20, 300
log = structlog.get_logger()

_RENEWALS_PER_LEASE = 3


class Output:
    """The end of what a job says, as history keeps it and as notifications send it."""

    def __init__(self) -> None:
        self._lines = deque[str](maxlen=MOST_LINES)

    def add(self, line: str) -> None:
        self._lines.append(line)

    @property
    def last_lines(self) -> tuple[str, ...]:
        """The lines as they leave the machine, with whatever looks like a login inside a URL masked."""
        lines = map(mask_logins, self._lines)
        return tuple(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)


class LeaseKeeper:
    """Renews a run's lease in the background, through long reads, long statements and throttles.

    A frozen process renews nothing. Nor does one whose job is stuck, so another can take over.
    """

    def __init__(self, checkpoint: Checkpoint, job_thread: Watch | None) -> None:
        self._checkpoint, self._job_thread = checkpoint, job_thread
        self._run_ended = threading.Event()
        self._lost: LeaseLost | None = None
        self._locked_out_at = 0.0

    def __enter__(self) -> "LeaseKeeper":
        threading.Thread(target=self._keep, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._run_ended.set()  # a renewal that is still under way cannot revive a lease that has been given back

    @property
    def is_lost(self) -> bool:
        return self._lost is not None

    @property
    def secure_at(self) -> float:
        """When nobody else could last have taken the lease: it was renewed then, or its table was locked."""
        return max(self._checkpoint.renewed_at, self._locked_out_at)

    def raise_if_lost(self) -> None:
        if self._lost:
            raise self._lost

    def _keep(self) -> None:
        interval = self._checkpoint.lease.duration.total_seconds() / _RENEWALS_PER_LEASE
        while not self._run_ended.wait(min(interval / 4, 0.5)):
            is_due = time.monotonic() - self._checkpoint.renewed_at > interval  # each batch renews it too
            if not is_due or (self._job_thread and self._job_thread.is_stuck):
                continue
            try:
                self._checkpoint.renew_lease()
            except Contention:
                self._locked_out_at = time.monotonic()
            except LeaseLost as lost:
                self._lost = lost
                return
            except RecrawlError as error:  # the job's own next statement reports it, if it lasts
                log.debug("lease not renewed", error=str(error))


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
        with state.database.connect() as conn:
            paused_until = read_pause(state, conn, self.job)
        self._pause_read_at = time.monotonic()
        if paused_until and paused_until > self.clock():
            raise Interrupted(f"The job was paused in mid-run. `recrawl resume {self.job}` ends the pause.")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.stop.wait(min(left, 0.2))
            self.check_in()
