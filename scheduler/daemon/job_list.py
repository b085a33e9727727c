"""The jobs that the daemon has now. SIGHUP reads their files again."""

from collections.abc import Sequence

import structlog

from config.errors import RecrawlError
from config.loading import Config
from jobs.assembly import Assembly
from jobs.catalog import all_jobs
from jobs.errors import TRANSIENT, TooSlow
from jobs.run.job import Job
from scheduler.daemon.database_jobs import preflight

log = structlog.get_logger()


class JobList:
    """Its attributes are replaced whole, so any thread may read them."""

    def __init__(self, config: Config, assembly: Assembly) -> None:
        self.config, self._assembly = config, assembly
        self.jobs: Sequence[Job] = all_jobs(config, assembly)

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
        known = {(job.name, job.fingerprint) for job in self.jobs}
        try:
            config = self.config.reloaded()
            jobs = all_jobs(config, self._assembly)
            for job in jobs:
                if (job.name, job.fingerprint) not in known:
                    preflight(job)
        except RecrawlError as error:
            if isinstance(error, (*TRANSIENT, TooSlow)):
                raise
            for problem in str(error).splitlines():
                log.error(f"{' and '.join(files)} not reloaded", error=problem, action="keeping the old ones")
            return []
        for warning in config.warnings[len(config.settings_warnings) :]:
            log.warning("check the settings", detail=warning)
        self.config, self.jobs = config, jobs
        counts = {
            "crontab": len(config.crontab.commands),
            "SQL jobs": len(config.sql_jobs),
            "retry rules": len(config.retry_rules),
        }
        return [(what, counts[what]) for what in files]
