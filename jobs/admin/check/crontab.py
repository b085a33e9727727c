"""The crontab, and whether one of its lines does what the reset does."""

import re
from collections.abc import Iterator

from config.jobfiles.crontab import Crontab
from config.settings import Settings
from config.wording import counted
from jobs.db.table import split_name
from jobs.result import Finding

_UPDATE = re.compile(
    r"(?is)\bupdate\s+(?:(?:only|ignore|low_priority)\s+)*(?:\w+\.)?(?P<table>\w+)(?:\s+(?:as\s+)?\w+)?"
    r"\s+set\s(?P<assignments>[^;]*?)(?:\bwhere\b(?P<condition>[^;]*))?(?:;|\Z)"
)
# A program such as reset.js or bin/requeue-urls, and not reset-passwords.sh, reset.log or `git reset`.
_RESET_SCRIPT = re.compile(
    r"(?i)(?:^|/|\brun\s+|\s(?=\S+\.))(?:reset|requeue)(?:[-_]?(?:urls?|skipped|failed|visited|queue|flags?))*"
    r"(?:\.(?:[cm]?js|ts|sh|py|php|rb|pl|sql))?(?![\w./-])"
)


def findings(settings: Settings, crontab: Crontab) -> Iterator[Finding]:
    if settings.crontab:
        yield Finding("ok", "crontab", f"{settings.crontab} has {counted(len(crontab.commands), 'job')}.")
    for command in crontab.commands:
        if not settings.reset_schedule.is_off and _is_like_the_reset(f"{command.script}\n{command.stdin}", settings):
            yield Finding(
                "warning",
                "crontab",
                f"Line {command.line} ({command.name}) looks like the old reset script. If it puts skipped URLs back "
                "to pending, it defeats backoff and cooldowns: remove the line, or set RECRAWL_RESET_SCHEDULE=off.",
            )


def _is_like_the_reset(script: str, settings: Settings) -> bool:
    """A line that shows its SQL is judged by that. Otherwise there is only the program's name to go by."""
    bare = re.sub(r"""[`'"\\]""", "", script)
    if not (updates := list(_UPDATE.finditer(bare))):
        return _RESET_SCRIPT.search(bare) is not None
    _, table = split_name(settings.urls_table, None)
    column = re.escape(settings.urls_status_column)
    pending = re.escape(settings.urls_status_pending or "NULL")
    skipped = "|".join(re.escape(status or "NULL") for status in settings.urls_status_skipped)
    return any(
        update["table"].lower() == table.lower()
        and re.search(rf"(?i)\b{column}\s*=\s*{pending}(?!\w)", update["assignments"])
        and re.search(rf"(?i)\b{column}\s*(?:(?:=|is\s|in\s*\([^)]*?)\s*(?<![\w-])(?:{skipped})(?!\w)|<)", condition)
        for update in updates
        if (condition := update["condition"])
    )
