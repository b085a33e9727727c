"""An SQL job: one statement of the user's, run in batches where that gives the same result, and otherwise whole."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from config.jobfiles.sql_script import SqlStatement, Whole
from jobs.db import verbatim
from jobs.db.database import Database, retry_on_lock
from jobs.errors import Contention, DatabaseError, Denied, LoginRefused, MappingError, ReadOnly, Unreachable
from jobs.result import Finding, Report, RunResult
from jobs.run.context import RunContext
from jobs.run.job import DatabaseJob
from jobs.statements.batching import as_change
from jobs.sweep.change import Change
from jobs.sweep.loop import sweep
from jobs.sweep.throttle import Throttles
from jobs.sweep.whole import run_whole


class SqlJob(DatabaseJob):
    def __init__(self, statement: SqlStatement, path: Path | None, database: Database, throttles: Throttles) -> None:
        self.name, self.schedule, self.fingerprint = statement.name, statement.schedule, statement.digest
        self._statement, self._database, self._throttles = statement, database, throttles
        self._place = f"RECRAWL_SQL_JOBS: {path}, line {statement.line} ({statement.name})"
        self._ran_whole: Whole | None = None

    def preflight(self) -> None:
        self._choose_way()

    def findings(self, now: datetime) -> Iterator[Finding]:
        way = self._choose_way()
        if isinstance(way, Whole):
            locks = "It holds its locks until it ends, as it did under cron."
            yield Finding("warning", self.name, f"It runs whole, because {way.reason}. {locks} {way.remedy}".rstrip())
            return
        keys = ", ".join(way.key.names)
        yield Finding("ok", self.name, f"It runs in batches, in the order of ({keys}), which gives the same result.")
        if way.table.has_row_security:
            hidden = "Rows that its policies hide from this account are left alone."
            yield Finding("warning", self.name, f"`{way.table.name}` has row-level security. {hidden}")

    def run(self, ctx: RunContext) -> Report:
        way = self._choose_way()
        self._ran_whole = way if isinstance(way, Whole) else None
        if isinstance(way, Whole):
            return run_whole(
                ctx, self._throttles, write=partial(verbatim.execute, sql=self._statement.text), would_change=lambda: 0
            )
        return sweep(ctx, self._throttles, way)

    def summary(self, result: RunResult) -> list[str]:
        if result.dry_run and self._ran_whole:
            why = f"It would run whole, because {self._ran_whole.reason}, so its rows cannot be counted."
            return ["The server has planned the statement.", why]
        count = result.counts.rows_affected
        return [f"{count} {'row' if count == 1 else 'rows'} {'would be ' if result.dry_run else ''}changed."]

    def _choose_way(self) -> Change | Whole:
        """Decided anew each time, so that a daemon follows changes to the table."""
        form = self._statement.form
        with self._database.connect():
            pass  # a failure to connect is no fault of the statement, and keeps its own message
        try:
            with suppress(ReadOnly):  # MySQL plans no write on a replica, where a dry run can still count
                retry_on_lock(lambda: verbatim.plan(self._database, self._statement.text))
            return form if isinstance(form, Whole) else retry_on_lock(lambda: as_change(self._database, form))
        except (Unreachable, Contention, LoginRefused):
            raise
        except Denied as error:
            raise Denied(f"{self._place}: {error.cause}", error.remedy) from None
        except DatabaseError as error:
            raise MappingError(f"{self._place}: {error.cause} Correct the statement.") from None
