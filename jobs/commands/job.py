"""A crontab line. It runs on every host that has it, as under cron, or under a stored lease on one daemon."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial

import structlog

from config.jobfiles.crontab import Command
from config.settings import Settings
from config.times import utc_now
from jobs.commands.shell import KILL_AFTER, Ending, Shell, running_here
from jobs.errors import Busy, InDoubt, Interrupted, LeaseLost
from jobs.result import Failure, Run, StepResult, TryResult
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.run.stop import Stop
from jobs.state.checkpoint import Progress
from jobs.state.leases import instance_name

log = structlog.get_logger()
# Shares of the lease. A command whose lease is not renewed must be dead before another daemon can start it.
_TERM_AT, _KILL_WITHIN = 0.75, 0.15
_WITHOUT_LEASE = Failure(
    LeaseLost.code,
    "It was ended because its lease could not be renewed, so another daemon might have started it too. "
    "Check the database. To ride out longer outages, raise RECRAWL_LEASE_DURATION.",
    is_final=True,
)


class CommandJob(Job):
    """It takes turns with no job. The command may be the crawler, which the reset is made to run beside."""

    is_command = True

    def __init__(self, command: Command, settings: Settings) -> None:
        self.name, self.schedule, self.options = command.name, command.schedule, command.options
        self.is_local, self.at_start = not command.needs_a_lease, command.at_start
        self.command, self._shell, self._crontab = command, Shell(command, settings), settings.crontab

    def run(self, ctx: RunContext) -> TryResult:
        """The command is the run's one step. That is stored as in doubt before it starts, so it never starts twice."""
        if any(step.status == "in_doubt" for step in ctx.checkpoint.steps):
            raise InDoubt(
                "Its daemon was lost while it ran, so it is in doubt whether the command did its work. It is not "
                f"started again for this run. Look at what it did, and if need be use `recrawl run {self.name}`."
            )
        while True:
            try:
                with running_here(self._crontab, self.name, is_manual=False) as lock:
                    return self._run_as_a_step(ctx, lock)
            except Busy:  # A daemon that was killed has left a copy on this host.
                ctx.sleep(0.5)

    def run_locally(
        self,
        stop: Stop,
        on_start: Callable[[Run], None],
        *,
        is_manual: bool,
        scheduled_at: datetime | None = None,
        tries: int = 0,
    ) -> Run:
        """Run it under this host's own lock, with the `tries` that it has left. Raises Busy if it is running here."""
        with running_here(self._crontab, self.name, is_manual=is_manual) as lock:
            began, next_time = time.monotonic(), self.schedule.next_after(utc_now())
            run = Run(
                job=self.name,
                state="running",
                scheduled_at=scheduled_at,
                started_at=utc_now(),
                instance=instance_name(),
            )
            on_start(run)
            while True:
                tries += 1
                has_a_try_left = not is_manual and self.options.has_a_try_left(tries)
                result = self._try(partial(self._ending_at_stop, stop), lock, has_a_try_left)
                failure, delay = result.failure, self.options.wait_after(tries)
                has_time = next_time is None or (next_time - utc_now()).total_seconds() > delay
                if failure is None or failure.is_final or stop.is_set() or not has_time:
                    break
                log.warning("try failed", job=self.name, error=failure.message, action="retrying")
                if stop.wait(delay):
                    break
        # Nothing resumes a local run, so it is over. After a restart, a new one gets the tries that are left.
        failure = failure and failure._replace(is_final=True)
        return replace(
            run,
            state=failure.state if failure else "success",
            tries=tries,
            finished_at=utc_now(),
            duration_seconds=time.monotonic() - began,
            last_try=result,
            error=failure,
        )

    def _run_as_a_step(self, ctx: RunContext, lock: int | None) -> TryResult:
        checkpoint, began = ctx.checkpoint, time.monotonic()
        checkpoint.record(Progress(steps=[StepResult(line=self.command.line, status="in_doubt")]))
        result = self._try(partial(self._ending, ctx), lock, ctx.has_a_try_left)
        step = StepResult(
            line=self.command.line,
            status="failure" if result.failure else "success",
            duration_seconds=round(time.monotonic() - began, 3),
        )
        return replace(result, last_step=step)

    def _try(self, must_end: Callable[[], Ending | None], lock: int | None, has_a_try_left: bool) -> TryResult:
        result = self._shell.run(must_end, lock=lock)
        if result.failure and not has_a_try_left:
            return replace(result, failure=result.failure._replace(is_final=True))
        return result

    def _ending(self, ctx: RunContext) -> Ending | None:
        ctx.liveness.progress()
        lease = ctx.checkpoint.renewed_for.total_seconds()
        if ctx.lease_keeper.is_lost or time.monotonic() - ctx.lease_keeper.secure_at > _TERM_AT * lease:
            return Ending(_WITHOUT_LEASE, min(KILL_AFTER, _KILL_WITHIN * lease))
        return self._ending_at_stop(ctx.stop)

    def _ending_at_stop(self, stop: Stop) -> Ending | None:
        if not stop.time_is_up:
            return None
        message = (
            "It was cut off because recrawl was told to stop, and it outlasted RECRAWL_STOP_TIMEOUT. "
            f"To run it before its next time, use `recrawl run {self.name}`."
        )
        return Ending(Failure(Interrupted.code, message))
