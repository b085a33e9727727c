"""What every job is. jobs/catalog.py lists them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa

from config.errors import UsageError
from config.jobfiles.options import Options
from config.schedule import Schedule
from jobs.db.footprint import Footprint
from jobs.result import Finding, Report, RunResult
from jobs.run.context import RunContext
from jobs.state.tables import State


class Job:
    """Anything that has a name and a schedule. It is a DatabaseJob, or a crontab line that runs on every host."""

    name: str
    schedule: Schedule
    options = Options()  # as its file gives them
    is_command = False

    def findings(self, now: datetime) -> Iterator[Finding]:
        """What `recrawl check` should say about this job. It writes nothing, and may raise."""
        return iter(())

    def preflight_for_host(self) -> None:
        """Raise unless a run can be limited to one host, with `--host`."""
        raise UsageError("--host applies to `run reset` only. Drop it.")

    def summary(self, result: RunResult) -> list[str]:
        """Sentences that tell a person what a run did."""
        return []


class DatabaseJob(Job, ABC):
    """A job that runs under a lease. The runner gives it one run for each time, and resumes an unfinished one."""

    # False for the jobs that release URLs: they share the queue's lease, so that they never overlap.
    has_own_lease = True
    # A digest of the user's SQL. A run is resumed only with the SQL that it began with, and one that was stopped in
    # the middle of its batches is finished before the next begins. A built-in job has none: any run does what is left.
    fingerprint: str | None = None
    # Whether a run looks at every skipped URL, so that its held counts describe the whole queue.
    counts_held_urls = False
    # False if the settings have no use for this job. The daemon then starts without its tables.
    is_in_use = True

    @property
    def catch_up(self) -> bool | None:
        """Whether a missed time is made up. With None it is, unless the job may remove rows that others use."""
        return self.options.catch_up if self.fingerprint else True

    @abstractmethod
    def footprint(self) -> Footprint:
        """The tables that a run may use. Jobs that share one take turns."""

    @abstractmethod
    def preflight(self) -> None:
        """Raise if the settings do not fit the database. It only reads."""

    def verify_grants(self) -> None:
        """Raise if the account may not make this job's writes. It writes nothing."""

    @abstractmethod
    def run(self, ctx: RunContext) -> Report:
        """Do the work through `ctx.writer`, going on from `ctx.checkpoint`."""

    def dry_run(self, ctx: RunContext) -> Report:
        """`ctx.writer` writes nothing here, so most jobs need no code of their own for this."""
        return self.run(ctx)

    def find_stall(self, state: State, conn: sa.Connection) -> str | None:
        """The cause and the remedy, if its runs succeed but nobody takes up their work. It reads only our tables."""
        return None

    def rows_to_do(self) -> int | None:
        """The length of a progress bar, if that can be known."""
        return None
