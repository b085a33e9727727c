"""Renews a run's lease in the background, through long reads, long statements and throttles."""

import threading
import time

import structlog

from config.errors import RecrawlError
from jobs.db.liveness import Watch
from jobs.errors import Contention, LeaseLost
from jobs.state.checkpoint import Checkpoint

log = structlog.get_logger()

_RENEWALS_PER_LEASE = 3


class LeaseKeeper:
    """A frozen process renews nothing. Nor does one whose job is stuck, so another can take over."""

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
