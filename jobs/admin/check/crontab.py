"""The crontab, and how its lines go together with the reset."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import takewhile

from config.jobfiles.crontab import Command, Crontab
from config.jobfiles.sql_script import Family
from config.settings import Settings
from config.wording import counted
from jobs.admin.moving.cron_line import contents_of
from jobs.admin.moving.old_reset import Unreadable, read_old_reset, statements_of
from jobs.admin.moving.shell import program_of
from jobs.db.table import split_name
from jobs.result import Finding

_LIKE_A_CRAWL = re.compile("(?i)crawl|spider|scrap")
_HALF_A_DAY = timedelta(hours=12)


def findings(settings: Settings, crontab: Crontab, family: Family | None, now: datetime) -> Iterator[Finding]:
    if settings.crontab:
        yield Finding("ok", "crontab", f"{settings.crontab} has {counted(len(crontab.commands), 'job')}.")
    resets_often = max(settings.reset_schedule.gaps(now, 3), default=_HALF_A_DAY) < _HALF_A_DAY
    for command in () if settings.reset_schedule.is_off else crontab.commands:
        line = f"Line {command.line} ({command.name})"
        is_rare = min(command.schedule.gaps(now, 3), default=_HALF_A_DAY) > _HALF_A_DAY
        if family and settings.has_retry_policy and _deletes_urls(command, settings, family):
            yield Finding(
                "warning",
                "crontab",
                f"{line} deletes from `{settings.urls_table}`. A retry rule leaves URLs skipped until their turn, so "
                "that line may delete some that never had their retry. Make it an SQL job, which waits for them.",
            )
        elif family and _resets(command, settings, family):
            yield Finding(
                "warning",
                "crontab",
                f"{line} makes URLs pending, as the reset does. It obeys no retry rule, cooldown or paused host. "
                "Remove the line, or set RECRAWL_RESET_SCHEDULE=off.",
            )
        elif resets_often and is_rare and _LIKE_A_CRAWL.search(f"{command.name} {program_of(command.script)}"):
            advice = "If it is the crawler, give it the schedule `@after reset`, so that each success earns more URLs."
            yield Finding("ok", "crontab", f"{line} runs far less often than the reset. {advice}")


def _resets(command: Command, settings: Settings, family: Family) -> bool:
    with suppress(Unreadable):
        if old := read_old_reset(contents_of(command).writes, family):
            is_the_column = old.column.casefold() == settings.urls_status_column.casefold()
            is_the_change = old.pending == settings.urls_status_pending and set(old.skipped) & set(
                settings.urls_status_skipped
            )
            return bool(_bare(old.table) == _bare(settings.urls_table) and is_the_column and is_the_change)
    return False


def _deletes_urls(command: Command, settings: Settings, family: Family) -> bool:
    with suppress(Unreadable):
        for tokens in statements_of(contents_of(command).writes, family):
            names = [_bare(token.text) for token in takewhile(lambda token: token.word != "WHERE", tokens)]
            if "delete" in names and _bare(settings.urls_table) in names:
                return True
    return False


def _bare(table: str) -> str:
    return split_name(table, None)[1].strip('`"').casefold()
