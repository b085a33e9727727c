"""This daemon among the others: it records that it is alive, and notices one whose settings conflict with its own."""

import threading
import time
from collections.abc import Collection, Sequence
from datetime import timedelta
from importlib.metadata import version

import structlog

from config.errors import RecrawlError
from config.times import utc_now
from jobs.errors import Contention
from jobs.run.database_health import REGISTERING, DatabaseHealth
from jobs.run.settings_drift import CONFLICT_REMEDY, conflicts, describe
from jobs.state.daemons import DaemonRecord, record_alive, record_stopped
from jobs.state.leases import instance_name
from jobs.state.store import StateStore
from scheduler.daemon.job_list import JobList

log = structlog.get_logger()

_SHORTEST_LIFE, _LONGEST_LIFE = 6, 30  # seconds for which a record stands; between them, as long as a lease
_RECORDS_PER_LIFE = 3


class Registration:
    def __init__(self, job_list: JobList, store: StateStore, health: DatabaseHealth) -> None:
        self._job_list, self._store, self._health, self._version = job_list, store, health, version("recrawl")
        self._started, lease = time.monotonic(), job_list.config.settings.lease_duration
        self._life = min(max(lease.total_seconds(), _SHORTEST_LIFE), _LONGEST_LIFE)
        self.is_recorded = False
        self._in_conflict_with: set[str] = set()
        self._writing, self._has_stopped = threading.Lock(), False

    @property
    def has_conflict(self) -> bool:
        return bool(self._in_conflict_with)

    def record(self, failing_commands: Collection[str]) -> float:
        """Say that this daemon is alive, and return the seconds until that is due again.

        Between runs it is the daemon's only write, so it is what notices a read-only server.
        """
        now = utc_now()
        daemon = DaemonRecord(
            instance=instance_name(),
            version=self._version,
            started_at=now - timedelta(seconds=time.monotonic() - self._started),
            seen_at=now,
            settings=self._job_list.config.public_settings(),
            given=self._job_list.config.given_names,
            jobs=[job.name for job in self._job_list.jobs],
            failing_commands=failing_commands,
        )
        try:
            state = self._store.for_writing()
            with self._writing:
                if not self._has_stopped:
                    state.database.write(lambda conn: record_alive(state, conn, daemon, self._life))
        except Contention as error:  # on SQLite, any long write does this
            log.debug("daemon not recorded", error=str(error))
        except RecrawlError as error:
            self._health.failed(REGISTERING, error)
        else:
            self.is_recorded = True
            self._health.worked(REGISTERING)
            return self._life / _RECORDS_PER_LIFE
        return _SHORTEST_LIFE / _RECORDS_PER_LIFE

    def record_stop(self) -> None:
        with self._writing:
            self._has_stopped = True
            if self.is_recorded and not self._health.error_of(REGISTERING):
                state = self._store.for_writing()
                state.database.write(lambda conn: record_stopped(state, conn))

    def compare_with(self, daemons: Sequence[DaemonRecord]) -> None:
        ours = self._job_list.config.public_settings()
        others = [each for each in daemons if each.instance != instance_name()]
        found = {daemon.instance: how for daemon in others if (how := conflicts(ours, daemon.settings))}
        for instance in found.keys() - self._in_conflict_with:
            how_they_differ = "; ".join(describe(found[instance], "here", "there"))
            log.error("settings conflict", other=instance, error=f"{how_they_differ}. {CONFLICT_REMEDY}")
        self._in_conflict_with = set(found)
