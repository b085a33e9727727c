"""Opening a queue's state: in the database, or in memory when nothing may be stored."""

import threading
from collections.abc import Callable
from contextlib import suppress

from jobs.db.database import Database
from jobs.errors import MigrationDue, ReadOnly
from jobs.state.migrate import REVISIONS, create_tables, migrate, stored_revision, verify_grants
from jobs.state.tables import State


class StateStore:
    def __init__(
        self,
        database: Database,
        *,
        is_enabled: bool,
        find_schema: Callable[[], str | None],
        find_queue_name: Callable[[], str],
    ) -> None:
        self._database, self.is_enabled = database, is_enabled
        self._find_schema, self._find_queue_name = find_schema, find_queue_name
        self._in_memory: list[Database] = []
        self._opening = threading.Lock()
        self._open: State | None = None
        self._queue_name: str | None = None

    @property
    def schema(self) -> str | None:
        return self._find_schema()

    @property
    def has_one_writer(self) -> bool:
        return self._database.dialect.has_one_writer

    def queue_name(self) -> str:
        """Raises MappingError if the URL table is needed, and is not there."""
        self._queue_name = self._queue_name or self._find_queue_name()
        return self._queue_name

    def upgrade(self) -> None:
        """Migrate our tables if an earlier release made them. It creates none where there are none."""
        if self.is_enabled and stored_revision(self._database, self.schema):
            migrate(self._database, self.schema)

    def for_writing(self) -> State:
        """Open the state in the database that the settings name now, and migrate it if need be."""
        self._database.follow_settings()
        with self._opening:
            if self._open and self._open.is_outdated:
                self._open = self._queue_name = None
            self._open = self._open or (self._migrated() if self.is_enabled else self.scratch())
            return self._open

    def for_reading(self, queue_name: str | None = None) -> State:
        """It changes nothing in the database. Before the first migration, the state is empty."""
        if self._open or not self.is_enabled:
            return self._open or self.for_writing()
        name, revision = queue_name or self.queue_name(), stored_revision(self._database, self.schema)
        if revision not in (None, REVISIONS[-1]):
            raise MigrationDue(
                f"The recrawl_* tables are at version {revision}, and this release needs {REVISIONS[-1]}. "
                "Stop the daemons of the earlier release, and run `recrawl migrate` or start the new daemon."
            )
        return State(self._database, self.schema, name) if revision else self.scratch()

    def scratch(self) -> State:
        """Make the same tables in memory, for a dry run and for RECRAWL_STATE_ENABLED=false."""
        self._in_memory.append(database := Database.in_memory())
        create_tables(database, None)
        return State(database, None, "scratch")

    def close(self) -> None:
        for database in self._in_memory:
            database.close()

    def _migrated(self) -> State:
        self.upgrade()  # What they hold may be needed for the queue's name.
        state = State(self._database, self.schema, self.queue_name())
        migrate(self._database, self.schema)
        with suppress(ReadOnly):  # it is the writes that report this
            verify_grants(state)
        return state
