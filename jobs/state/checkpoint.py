"""A claimed run's progress. Each batch commits together with its step, and only while the lease is still ours."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from jobs.result import Counts, RunResult
from jobs.state.history import prune
from jobs.state.job_states import note_success
from jobs.state.leases import Lease
from jobs.state.postponed_keys import add_list, delete_list, read_lists
from jobs.state.runs import advance_run, end_run, read_run

_LONGEST_RETRY_DELAY = 300


def retry_delay(tries: int) -> float:
    """Seconds to wait before trying again: 1, 2, 4 ... 300."""
    return float(min(2 ** min(tries - 1, 10), _LONGEST_RETRY_DELAY))


@dataclass(frozen=True, kw_only=True)
class Progress:
    counts: Counts = field(default_factory=Counts)
    position: str | None = None  # the new cursor, encoded
    postponed: Sequence[str] = ()  # lists of keys to come back to
    revisited: int | None = None  # the id of the list that this step came back to


class Checkpoint:
    def __init__(self, conn: sa.Connection, lease: Lease, run_id: int) -> None:
        self.state, self.lease = lease.state, lease
        self.run = read_run(self.state, conn, run_id)  # as it was when this try began
        self.counts, self.position = self.run.result.counts, self.run.position
        self.postponed = read_lists(self.state, conn, run_id)
        self.renewed_at = time.monotonic()
        self._updating = threading.Lock()

    def commit(
        self, transaction: AbstractContextManager[sa.Connection], work: Callable[[sa.Connection], Progress]
    ) -> None:
        """Do `work` in the crawler's database and note the step that it returns: both happen, or neither."""
        if self.state.database.is_in_memory:  # with STATE_ENABLED=false there is no transaction across both
            with transaction as conn:
                step = work(conn)
            self.record(step)
            return
        with transaction as conn:
            step = work(conn)
            postponed = self._write(conn, step)
        self._committed(step, postponed)

    def record(self, step: Progress) -> None:
        """Note a step that changed none of the crawler's rows. An empty step just renews the lease."""
        self._committed(step, self.state.database.write(lambda conn: self._write(conn, step)))

    def close(self, result: RunResult, history_limit: int) -> RunResult:
        """Record the end and give the lease back. Safe to repeat. The counts returned are the database's own."""
        state, run = self.state, self.run
        delay = retry_delay(run.tries) if result.status in ("failure", "partial") else 0

        def write(conn: sa.Connection) -> RunResult:
            self.lease.give_back(conn)
            end_run(state, conn, run, result, retry_after=delay)
            if result.status == "success" and not run.only_host:
                success = max(filter(None, (result.finished_at, result.scheduled_at)))  # our clock may be behind
                note_success(state, conn, result.job, success)
            stored = read_run(state, conn, run.id).result
            prune(state, conn, result.job, history_limit)
            return replace(result, counts=stored.counts, outcomes=stored.outcomes)

        return state.database.write(write)

    def _write(self, conn: sa.Connection, step: Progress) -> dict[int, str]:
        self.lease.renew(conn)
        advance_run(self.state, conn, self.run.id, step.counts, step.position)
        if step.revisited:
            delete_list(self.state, conn, step.revisited)
        return {add_list(self.state, conn, self.run.id, keys): keys for keys in step.postponed}

    def _committed(self, step: Progress, postponed: dict[int, str]) -> None:
        self.renewed_at = time.monotonic()
        with self._updating:  # two batches and a renewal may overlap
            self.counts += step.counts
            self.position = step.position or self.position
            if step.revisited or postponed:
                self.postponed.pop(step.revisited or 0, None)
                self.postponed |= postponed
