"""A crontab line that runs on one daemon. It is claimed, leased and recorded like any other job."""

import time
from dataclasses import replace
from functools import partial

from config.jobfiles.crontab import Command
from config.settings import Settings
from jobs.commands.overlap import running_here
from jobs.commands.shell import KILL_AFTER, STOPPED, Ending, Shell
from jobs.db.footprint import Footprint
from jobs.errors import Busy, InDoubt, LeaseLost
from jobs.result import Failure, Report, StepResult
from jobs.run.context import RunContext
from jobs.run.job import DatabaseJob
from jobs.state.checkpoint import Progress

# Shares of the lease. A command whose lease is not renewed must be dead before another daemon can start it.
_TERM_AT, _KILL_WITHIN = 0.75, 0.15
_WITHOUT_LEASE = Failure(
    LeaseLost.code,
    "It was ended because its lease could not be renewed, so another daemon might have started it too. "
    "Check the database. To ride out longer outages, raise RECRAWL_LEASE_DURATION.",
    is_final=True,
)


class LeasedCommandJob(DatabaseJob):
    is_command = True

    def __init__(self, command: Command, settings: Settings) -> None:
        self.name, self.schedule, self.options = command.name, command.schedule, command.options
        self._line, self._shell, self._crontab = command.line, Shell(command, settings), settings.crontab

    @property
    def catch_up(self) -> bool:
        """A success that it is to follow stays owed, but a time that it has missed does not."""
        return self.schedule.after is not None if self.options.catch_up is None else self.options.catch_up

    def footprint(self) -> Footprint:
        """It takes turns with no job. The command may be the crawler, which the reset is made to run beside."""
        return Footprint()

    def preflight(self) -> None:
        """A command says nothing of the database."""

    def run(self, ctx: RunContext) -> Report:
        """The command is the run's one step. That is stored as in doubt before it starts, so it never starts twice."""
        if ctx.checkpoint.run.has_a_step_in_doubt:
            raise InDoubt(
                "Its daemon was lost while it ran, so it is in doubt whether the command did its work. It is not "
                f"started again for this run. Look at what it did, and if need be use `recrawl run {self.name}`."
            )
        while True:
            try:
                with running_here(self._crontab, self.name, is_manual=False) as lock:
                    return self._run_once(ctx, lock)
            except Busy:  # A daemon that was killed has left a copy on this host.
                ctx.sleep(0.5)

    def _run_once(self, ctx: RunContext, lock: int | None) -> Report:
        ctx.checkpoint.record(Progress(steps=[StepResult(line=self._line, status="in_doubt")]))
        began = time.monotonic()
        report = self._shell.run(partial(_must_end, ctx), lock=lock)
        step = StepResult(
            line=self._line,
            status="failure" if report.failure else "success",
            duration_seconds=round(time.monotonic() - began, 3),
        )
        failure = report.failure
        if failure and (ctx.is_manual or ctx.checkpoint.run.tries > (self.options.retries or 0)):
            failure = failure._replace(is_final=True)
        return replace(report, failure=failure, last_step=step)


def _must_end(ctx: RunContext) -> Ending | None:
    ctx.liveness.progress()
    lease = ctx.checkpoint.lease.duration.total_seconds()
    grace = min(KILL_AFTER, _KILL_WITHIN * lease)
    if ctx.lease_keeper.is_lost or time.monotonic() - ctx.checkpoint.renewed_at > _TERM_AT * lease:
        return Ending(_WITHOUT_LEASE, grace)
    return Ending(STOPPED) if ctx.stop.is_set() else None
