"""Reads our tables in the background, so that a scrape, a probe or a crontab command never queries the database."""

import time
from collections.abc import Sequence
from dataclasses import replace
from threading import Event

import sqlalchemy as sa
import structlog

from config.errors import RecrawlError
from config.times import utc_now
from jobs.db.database import Database
from jobs.errors import Contention, Denied, NoSuchTable, Unreachable
from jobs.run.job import Job
from jobs.run.overview import Overview, read_overview
from jobs.state.job_states import JobState
from jobs.state.store import StateStore

log = structlog.get_logger()

_SILENT_AFTER = 5  # seconds without a reply, after which the database counts as down
_SILENCE = f"The database does not answer. {Unreachable.remedy}"


class Monitor:
    def __init__(self, database: Database, store: StateStore, is_prepared: Event) -> None:
        self._database, self._store, self._is_prepared = database, store, is_prepared
        self.overview = Overview()  # the last that could be read
        self.has_overview = False
        self._error: RecrawlError | None = None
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
        error = self._error
        return str(error) if error else _SILENCE if self._is_silent else None

    def is_paused(self, job: str) -> bool:
        """As last read. Just after the start it waits for the first reading, but never for a database that is down."""
        self._has_looked.wait(_SILENT_AFTER)
        self._has_looked.set()
        return self.overview.jobs.get(job, JobState()).is_paused(utc_now())

    def read(self, jobs: Sequence[Job]) -> bool:
        """Whether there is a new overview."""
        self._asking_since, is_prepared = time.monotonic(), self._is_prepared.is_set()
        try:
            if not (is_prepared and self._store.is_enabled):  # otherwise the overview itself asks the database
                with self._database.connect() as conn:
                    conn.execute(sa.select(1))
            if is_prepared:
                self.overview, self.has_overview = read_overview(self._store.for_writing(), jobs), True
                self._has_looked.set()
            self._answered, self._error = True, None
        except RecrawlError as error:
            self._answered, self._error = isinstance(error, Contention | Denied | NoSuchTable), error
            self.overview = replace(self.overview, running={})
            log.debug("state not read", error=str(error))  # the jobs report it
            self._has_looked.set()
            return False
        finally:
            self._asking_since = None
        return is_prepared

    @property
    def _is_silent(self) -> bool:
        since = self._asking_since
        return since is not None and time.monotonic() - since > _SILENT_AFTER
