"""The crontab, and how its lines go together with the reset."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from config.jobfiles.crontab import Crontab
from config.settings import Settings
from config.wording import counted
from jobs.admin.cron_lines import deletes_urls, is_like_the_reset, program_of
from jobs.result import Finding

_LIKE_A_CRAWL = re.compile("(?i)crawl|spider|scrap")
_HALF_A_DAY = timedelta(hours=12)


def findings(settings: Settings, crontab: Crontab, now: datetime) -> Iterator[Finding]:
    if settings.crontab:
        yield Finding("ok", "crontab", f"{settings.crontab} has {counted(len(crontab.commands), 'job')}.")
    resets_often = max(settings.reset_schedule.gaps(now, 3), default=_HALF_A_DAY) < _HALF_A_DAY
    for command in () if settings.reset_schedule.is_off else crontab.commands:
        line = f"Line {command.line} ({command.name})"
        is_rare = min(command.schedule.gaps(now, 3), default=_HALF_A_DAY) > _HALF_A_DAY
        if settings.has_retry_policy and deletes_urls(command, settings):
            yield Finding(
                "warning",
                "crontab",
                f"{line} deletes from `{settings.urls_table}`. A retry rule leaves URLs skipped until their turn, so "
                "that line may delete some that never had their retry. Make it an SQL job, which waits for them.",
            )
        elif is_like_the_reset(command, settings):
            yield Finding(
                "warning",
                "crontab",
                f"{line} looks like the old reset script. If it puts skipped URLs back to pending, it defeats backoff "
                "and cooldowns: remove the line, or set RECRAWL_RESET_SCHEDULE=off.",
            )
        elif resets_often and is_rare and _LIKE_A_CRAWL.search(f"{command.name} {program_of(command)}"):
            advice = "If it is the crawler, give it the schedule `@after reset`, so that each success earns more URLs."
            yield Finding("ok", "crontab", f"{line} runs far less often than the reset. {advice}")
