"""The list of jobs. docs/architecture.md says how to add a kind."""

from collections.abc import Sequence
from functools import partial

from config.errors import UsageError, suggest
from config.loading import Config
from config.secrets import masker
from jobs.assembly import Assembly
from jobs.commands.job import CommandJob
from jobs.queue.cooldown_expiry import CooldownJob
from jobs.queue.reset import ResetJob
from jobs.report.job import ReportJob
from jobs.run.job import Job

BUILT_IN_NAMES = (ResetJob.name, CooldownJob.name, ReportJob.name)  # which no crontab line or SQL job may take


def all_jobs(config: Config, assembly: Assembly) -> list[Job]:
    """Make the jobs, in the order in which they run when they are due at once. It needs no database."""
    settings, queue = config.settings, assembly.queue(config.retry_rules)
    jobs: list[Job] = [ResetJob(queue)]
    if settings.cooldown_enabled:
        jobs.append(CooldownJob(queue))
    if not settings.report_schedule.is_off:
        jobs.append(ReportJob(queue))
    if config.sql_jobs:
        from jobs.statements.job import SqlJob  # it brings in sqlglot, whose 17 MB other daemons do not need

        mask = partial(masker, settings, {})
        jobs += [
            SqlJob(script, settings.sql_jobs, assembly.database, assembly.throttles, queue.held_urls_in, mask)
            for script in config.sql_jobs
        ]
    return jobs + [CommandJob(command, settings) for command in config.crontab.commands]


def find_job(jobs: Sequence[Job], name: str) -> Job:
    if job := next((job for job in jobs if job.name == name), None):
        return job
    if name == CooldownJob.name:
        raise UsageError("The cooldown job is off. Set RECRAWL_COOLDOWN_ENABLED=true.")
    if name == ReportJob.name:
        raise UsageError("That job is off. Set RECRAWL_REPORT_SCHEDULE, or use `recrawl report`.")
    raise UsageError(f"There is no job `{name}`. {suggest(name, [job.name for job in jobs])}")
