"""What every job is. jobs/catalog.py lists them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime

from config.errors import RecrawlError, UsageError
from config.jobfiles.options import Options
from config.schedule import Schedule
from jobs.db.footprint import ANY_TABLE, Footprint
from jobs.result import Finding, Run, TryResult
from jobs.run.context import RunContext
from jobs.state.snapshot import Definition, JobState


class Job(ABC):
    """Anything that has a name and a schedule. The runner gives it one run for each time, under a lease."""

    name: str
    schedule: Schedule
    options = Options()  # as its file gives them
    is_built_in = False
    is_command = False
    # A local command runs on every host that has it. It needs no database, and so it has no stored lease.
    is_local = False
    # False for the jobs that release URLs: they share the queue's lease, so that they never overlap.
    has_own_lease = True
    # A digest of the user's SQL. A run is resumed only with the SQL that it began with, and one that was stopped in
    # the middle of its batches is finished before the next begins. A built-in job has none: any run does what is left.
    fingerprint: str | None = None
    # False if the settings have no use for this job. The daemon then starts without its tables.
    is_in_use = True

    @abstractmethod
    def run(self, ctx: RunContext) -> TryResult:
        """Do the work, going on from `ctx.checkpoint`."""

    def dry_run(self, ctx: RunContext) -> TryResult:
        """Count what a run would do. The sweep obeys `ctx.is_dry_run`, so most jobs need no code of their own."""
        return self.run(ctx)

    def footprint(self) -> Footprint:
        """Ask the database which tables a run may use. Jobs that share one take turns."""
        return Footprint()

    def known_footprint(self) -> Footprint:
        """The footprint, or every table if a bug hides it. The job's own run then fails, and holds up no other."""
        try:
            return self.footprint()
        except RecrawlError:
            raise
        except Exception:
            return Footprint(frozenset([ANY_TABLE]), changes_rows=True)

    def preflight(self) -> None:  # noqa: B027
        """Raise if the settings do not fit the database. It only reads."""

    def preflight_for_host(self) -> None:
        """Raise unless a run can be limited to one host, with `--host`."""
        raise UsageError("--host applies to `run reset` only. Drop it.")

    def verify_grants(self) -> None:  # noqa: B027
        """Raise if the account may not make this job's writes. It writes nothing."""

    def findings(self, now: datetime) -> Iterator[Finding]:
        """What `recrawl check` should say about this job. It writes nothing, and may raise."""
        return iter(())

    def rows_to_do(self) -> int | None:
        """The length of a progress bar, if that can be known."""
        return None

    def summary(self, run: Run) -> list[str]:
        """Sentences that tell a person what a run did."""
        return []

    def new_state(self, rank: int) -> JobState:
        """The job as its file defines it, before anything is known of its runs or its tables."""
        definition = Definition(
            when="off" if self.schedule.is_off else self.schedule.text,
            zone=str(self.schedule.zone),
            rank=rank,
            catch_up=self.is_built_in or self.options.catch_up,
            is_command=self.is_command,
            is_local=self.is_local,
            has_timeout=self.options.timeout is not None,
        )
        return JobState(name=self.name, definition=definition, fingerprint=self.fingerprint)
