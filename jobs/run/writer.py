"""Every write of a run goes through its writer, so a dry run is the same code with another writer."""

import time
from collections.abc import Callable
from threading import Event
from typing import Protocol

import sqlalchemy as sa

from jobs.db.database import Database
from jobs.state.checkpoint import Checkpoint, Progress

Write = Callable[[sa.Connection], Progress]


class Writer(Protocol):
    def commit(self, write: Write, *, would: Callable[[], Progress] = Progress) -> None:
        """Call `write` in a transaction, and commit the progress that it returns along with it.

        A dry run notes the progress that `would` returns instead.
        """

    def commit_whole(self, write: Write, *, would: Callable[[], Progress], while_waiting: Callable[[], None]) -> None:
        """The same for a statement over a whole table, which may first have to wait for other such statements."""


class DatabaseWriter:
    def __init__(self, database: Database, checkpoint: Checkpoint, stop: Event) -> None:
        self._database, self._checkpoint, self._stop = database, checkpoint, stop

    def commit(self, write: Write, *, would: Callable[[], Progress] = Progress) -> None:
        began = time.monotonic()
        self._checkpoint.commit(self._database.transaction(), write)
        self._stop.wait(self._database.dialect.rest_after(time.monotonic() - began))

    def commit_whole(self, write: Write, *, would: Callable[[], Progress], while_waiting: Callable[[], None]) -> None:
        self._checkpoint.commit(self._database.long_transaction(while_waiting), write)


class DryRunWriter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """`checkpoint` is of a run in scratch state, which lives in memory."""
        self._checkpoint = checkpoint

    def commit(self, write: Write, *, would: Callable[[], Progress] = Progress) -> None:
        self._checkpoint.record(would())

    def commit_whole(self, write: Write, *, would: Callable[[], Progress], while_waiting: Callable[[], None]) -> None:
        self._checkpoint.record(would())
