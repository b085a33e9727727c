"""What the daemon knows at one moment. The gauges, the probes and the notifications all read this, and only this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jobs.result import Throttled
from jobs.run.job import Job
from jobs.state.snapshot import Snapshot
from scheduler.observe.queue_counter import QueueCounts


@dataclass(frozen=True, kw_only=True)
class DatabaseView:
    is_up: bool | None = None  # None until it has been asked
    trouble: str | None = None  # why no job can use it, and the remedy
    is_refused: bool = False  # The daemon has tried to prepare it, and could not.
    has_been_read: bool = False  # The snapshot comes from our tables.
    is_shared: bool = False  # The snapshot is fresh, and our tables can be written.
    has_settings_conflict: bool = False
    queue: QueueCounts = field(default_factory=QueueCounts)


@dataclass(frozen=True, kw_only=True)
class DaemonView:
    instance: str
    snapshot: Snapshot  # the last that was read, with what only this process knows
    jobs: Sequence[Job] = ()
    running: Mapping[str, Throttled | None] = field(default_factory=dict)  # here, with what each is waiting for
    is_alive: bool = True  # No thread of the daemon itself is stuck.
    database: DatabaseView | None = None  # None if the settings name none

    @property
    def is_shared(self) -> bool:
        return self.database is not None and self.database.is_shared

    @property
    def is_ready(self) -> bool:
        return self.database is None or (bool(self.database.is_up) and not self.database.is_refused)
