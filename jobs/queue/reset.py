"""The reset: the cron line's job. It puts skipped URLs back to pending."""

from collections.abc import Callable, Iterator
from datetime import datetime

import structlog

from config.schedule import Schedule
from jobs.db.footprint import Footprint
from jobs.queue.findings import policy_findings
from jobs.queue.releaser import Releaser, release_summary
from jobs.queue.tables.hosts import host_of_entry
from jobs.result import Finding, Report, Run
from jobs.run.context import RunContext
from jobs.run.job import Job
from jobs.state.snapshot import RESET

log = structlog.get_logger()


class ResetJob(Job):
    name = RESET
    is_built_in = True
    has_own_lease = False

    def __init__(
        self, schedule: Schedule, releaser: Releaser, trace: Callable[[], Footprint], *, is_in_use: bool
    ) -> None:
        self.schedule, self._releaser, self.is_in_use = schedule, releaser, is_in_use
        self._trace = trace

    def footprint(self) -> Footprint:
        return self._trace()

    def preflight(self) -> None:
        for warning in self._releaser.verified_urls().warnings():
            log.warning("check the settings", detail=warning)
        self._releaser.verify_cooldowns()

    def preflight_for_host(self) -> None:
        self._releaser.open_urls().reader()

    def verify_grants(self) -> None:
        self._releaser.open_urls().verify_grants()

    def findings(self, now: datetime) -> Iterator[Finding]:
        return policy_findings(self._releaser.retry_settings, self._releaser.policy.rules, self.schedule, now)

    def rows_to_do(self) -> int:
        return self._releaser.open_urls().count_matching()

    def run(self, ctx: RunContext) -> Report:
        releaser, hosts = self._releaser, ctx.checkpoint.run.only_host
        scope = releaser.host_list(map(host_of_entry, hosts.split())) if hosts else None
        return releaser.release(ctx, releaser.open_urls(), scope)

    def summary(self, run: Run) -> list[str]:
        return release_summary(run)
