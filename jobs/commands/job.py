"""A crontab line as under cron: it runs on every host that has the line, needs no database, and is not caught up."""

import time
from dataclasses import replace
from datetime import datetime
from threading import Event

import structlog

from config.jobfiles.crontab import Command
from config.settings import Settings
from config.times import utc_now
from jobs.commands.overlap import running_here
from jobs.commands.shell import STOPPED, Ending, Shell
from jobs.result import Counts, Report, RunResult
from jobs.run.job import Job
from jobs.run.listener import Listener
from jobs.state.checkpoint import retry_delay
from jobs.state.leases import instance_name

log = structlog.get_logger()


class CommandJob(Job):
    is_command = True

    def __init__(self, command: Command, settings: Settings) -> None:
        self.name, self.schedule, self.at_start = command.name, command.schedule, command.at_start
        self.options, self._shell, self._crontab = command.options, Shell(command, settings), settings.crontab

    def run(
        self, *, stop: Event, listener: Listener, is_manual: bool, scheduled_at: datetime | None = None
    ) -> RunResult:
        """Raises Busy if it is running on this host already."""
        with running_here(self._crontab, self.name, is_manual=is_manual) as lock:
            began = time.monotonic()
            result = RunResult(
                job=self.name,
                status="running",
                scheduled_at=scheduled_at,
                started_at=utc_now(),
                instance=instance_name(),
            )
            listener.started(self.name)
            listener.command_started(result)
            report = self._tries(stop, lock, retries=0 if is_manual else self.options.retries or 0)
            result = replace(
                result,
                status=report.failure.status if report.failure else "success",
                finished_at=utc_now(),
                duration_seconds=time.monotonic() - began,
                report=report,
                error=report.failure,
            )
            listener.finished(result, Counts())
        return result

    def _tries(self, stop: Event, lock: int | None, *, retries: int) -> Report:
        """The report of the last one."""
        next_time, tries = self.schedule.next_after(utc_now()), 0
        while True:
            report, tries = self._shell.run(lambda: Ending(STOPPED) if stop.is_set() else None, lock=lock), tries + 1
            has_time = next_time is None or (next_time - utc_now()).total_seconds() > retry_delay(tries)
            if report.failure is None or report.failure is STOPPED or tries > retries or not has_time:
                return report
            log.warning("try failed", job=self.name, error=report.failure.message, action="retrying")
            if stop.wait(retry_delay(tries)):
                return report
