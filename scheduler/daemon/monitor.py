"""Reads our tables in the background, so that a scrape, a probe or a crontab command never queries the database."""

import time
from dataclasses import replace
from threading import Event

import sqlalchemy as sa
import structlog

from config.errors import RecrawlError
from config.times import utc_now
from jobs.db.database import Database
from jobs.errors import Bug, Contention, Denied, NoSuchTable, Unreachable
from jobs.run.run_queue import RunQueue
from jobs.state.snapshot import JobState, Snapshot
from jobs.state.store import StateStore

log = structlog.get_logger()

_SILENT_AFTER = 5  # seconds without a reply, after which the database counts as down
_SILENCE = f"The database does not answer. {Unreachable.remedy}"


class Monitor:
    def __init__(self, database: Database, store: StateStore, is_prepared: Event) -> None:
        self._database, self._store, self._is_prepared = database, store, is_prepared
        self.snapshot = Snapshot()  # the last that could be read
        self.has_snapshot = False
        self._error: str | None = None
        self._answered: bool | None = None
        self._asking_since: float | None = None
        self._has_looked = Event()

    @property
    def is_up(self) -> bool | None:
        """None until the database has been asked."""
        return False if self._is_silent else self._answered

    @property
    def trouble(self) -> str | None:
        """Why our tables cannot be read, and what to do about it."""
        return self._error or (_SILENCE if self._is_silent else None)

    def is_paused(self, job: str) -> bool:
        """Whether it was paused when last read. It waits for the first reading, unless the database is down."""
        self._has_looked.wait(_SILENT_AFTER)
        self._has_looked.set()
        return self.snapshot.ours.get(job, JobState(name=job)).is_paused(utc_now())

    def read(self, run_queue: RunQueue) -> bool:
        """Read our tables, and return whether that gave a new snapshot."""
        self._asking_since, is_prepared = time.monotonic(), self._is_prepared.is_set()
        try:
            if not (is_prepared and self._store.is_enabled):  # otherwise the snapshot itself asks the database
                with self._database.connect() as conn:
                    conn.execute(sa.select(1))
            if is_prepared:
                self.snapshot, self.has_snapshot = run_queue.snapshot(), True
                self._has_looked.set()
            self._answered, self._error = True, None
        except RecrawlError as error:
            log.debug("state not read", error=str(error))  # the jobs report it
            return self._failed(str(error), has_answered=isinstance(error, Contention | Denied | NoSuchTable))
        except Exception as error:
            if self._error != (message := str(Bug(error))):
                log.exception("unexpected error", task="read state")
            return self._failed(message, has_answered=True)
        finally:
            self._asking_since = None
        return is_prepared

    def _failed(self, message: str, *, has_answered: bool) -> bool:
        self._answered, self._error = has_answered, message
        self.snapshot = replace(self.snapshot, jobs=[replace(job, holder=None) for job in self.snapshot.jobs])
        self._has_looked.set()
        return False

    @property
    def _is_silent(self) -> bool:
        since = self._asking_since
        return since is not None and time.monotonic() - since > _SILENT_AFTER
