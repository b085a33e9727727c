"""Opening a queue's state: in the database, or in memory when nothing may be stored."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from jobs.db.database import Database
from jobs.errors import ReadOnly
from jobs.state.migrate import REVISIONS, migrate, stored_revision, verify_grants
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

    @property
    def schema(self) -> str | None:
        return self._find_schema()

    @cached_property
    def queue_name(self) -> str:
        return self._find_queue_name()

    def migrate(self) -> bool:
        """Create or upgrade our tables. Returns whether there was anything to do."""
        return self.is_enabled and migrate(self._database, self.schema)

    def for_writing(self) -> State:
        """The version is looked at once. A later release only adds tables, so we can go on beside it."""
        with self._opening:
            self._open = self._open or (self._migrated() if self.is_enabled else self.scratch())
            return self._open

    def for_reading(self) -> State:
        """It changes nothing in the database. Before the first migration, the state is empty."""
        if self._open or not self.is_enabled:
            return self.for_writing()
        name, revision = self.queue_name, stored_revision(self._database, self.schema)
        return State(self._database, self.schema, name, revision) if revision else self.scratch()

    def scratch(self) -> State:
        """The same tables in memory, so that a dry run and STATE_ENABLED=false take the one path too."""
        self._in_memory.append(database := Database.in_memory())
        migrate(database, None)
        return State(database, None, "", REVISIONS[-1])

    def close(self) -> None:
        for database in self._in_memory:
            database.close()

    def _migrated(self) -> State:
        state = State(self._database, self.schema, self.queue_name, REVISIONS[-1])
        self.migrate()
        with suppress(ReadOnly):  # it is the writes that report this
            verify_grants(state)
        return state
