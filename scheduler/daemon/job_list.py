"""The jobs that the daemon has now. SIGHUP reads their files again."""

from collections.abc import Sequence
from datetime import datetime

import structlog

from config.errors import RecrawlError
from config.loading import Config
from config.times import utc_now
from jobs.assembly import Assembly
from jobs.catalog import all_jobs, database_jobs
from jobs.errors import PASSING, TooSlow
from jobs.run.job import Job
from scheduler.daemon.database_jobs import preflight

log = structlog.get_logger()


class JobList:
    """Its attributes are replaced whole, so any thread may read them."""

    def __init__(self, config: Config, assembly: Assembly) -> None:
        self.config, self._assembly = config, assembly
        self.jobs: Sequence[Job] = ()
        self.command_names: frozenset[str] = frozenset()  # also of lines that have gone, whose runs may yet end
        self.scheduled_since: dict[str, datetime] = {}  # when each job got its schedule in this process
        self._replace(all_jobs(config, assembly))

    def reload(self) -> list[tuple[str, int]]:
        """Returns what was reloaded, and how many jobs or rules it has. After a wrong edit that is nothing.

        Raises DatabaseError if the database cannot be asked about the edit just now.
        """
        settings = self.config.settings
        paths = {"crontab": settings.crontab, "SQL jobs": settings.sql_jobs, "retry rules": settings.retry_rules}
        if not (files := [what for what, path in paths.items() if path]):
            detail = "Only the files of jobs and of retry rules are reloaded. Restart to change a setting."
            log.info("nothing to reload", detail=detail)
            return []
        known = {(job.name, job.fingerprint) for job in database_jobs(self.jobs)}
        try:
            config = self.config.reloaded()
            jobs = all_jobs(config, self._assembly)
            preflight([job for job in database_jobs(jobs) if (job.name, job.fingerprint) not in known])
        except RecrawlError as error:
            if error.code in (*PASSING, TooSlow.code):
                raise
            for problem in str(error).splitlines():
                log.error(f"{' and '.join(files)} not reloaded", error=problem, action="keeping the old ones")
            return []
        for warning in config.warnings[len(config.settings_warnings) :]:
            log.warning("check the settings", detail=warning)
        self.config = config
        self._replace(jobs)
        counts = {
            "crontab": len(config.crontab.commands),
            "SQL jobs": len(config.sql_jobs),
            "retry rules": len(config.retry_rules),
        }
        return [(what, counts[what]) for what in files]

    def _replace(self, jobs: Sequence[Job]) -> None:
        schedules, now = {job.name: job.schedule for job in self.jobs}, utc_now()
        self.scheduled_since = {
            job.name: self.scheduled_since[job.name] if schedules.get(job.name) == job.schedule else now for job in jobs
        }
        names = self.command_names | {job.name for job in jobs}
        self.command_names = names - {job.name for job in database_jobs(jobs)}
        self.jobs = jobs
