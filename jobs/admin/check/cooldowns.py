"""The cooldown list, or the tables that may be one."""

import re
from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa

from config.errors import RecrawlError
from config.times import format_duration
from config.wording import counted
from jobs.admin.check.catalogue import column_types, table_names
from jobs.assembly import Assembly
from jobs.db.table import as_text
from jobs.queue.tables.cooldown_time import FOR_EVER
from jobs.queue.tables.cooldowns import CooldownTable
from jobs.queue.tables.hosts import covering
from jobs.queue.tables.urls import UrlTable
from jobs.result import Finding

_LIKE_A_LIST = re.compile(r"(?i)cool|block|ban|throttl|limit|backoff")
_LIKE_A_HOST = re.compile(r"(?i)domain|host")
_LIKE_AN_END = re.compile(r"(?i)until|expir|cool|retry|block|ban|end")


def findings(assembly: Assembly, now: datetime) -> Iterator[Finding]:
    if not assembly.settings.cooldown_enabled:
        yield from _lookalikes(assembly)
        return
    try:
        assembly.cooldowns()
    except RecrawlError as error:
        yield Finding("error", "cooldowns", str(error), error)
        yield from _lookalikes(assembly)
    else:
        yield from _of_the_list(assembly, now)


def _of_the_list(assembly: Assembly, now: datetime) -> Iterator[Finding]:
    cooldowns = assembly.cooldowns()
    cooldowns.verify()
    cooldowns.verify_requeue()
    yield from (Finding("warning", "cooldowns", warning) for warning in cooldowns.warnings())
    for entry in cooldowns.unreadable[:5]:
        yield Finding("warning", "cooldowns", f"{as_text(entry.stored_host)} is held for now. {entry.problem}")
    if more := len(cooldowns.unreadable[5:]):
        yield Finding("warning", "cooldowns", f"The same goes for {counted(more, 'more row')}.")
    entries = sorted(cooldowns.read(sa.true(), with_keys=False), key=lambda entry: entry.end, reverse=True)
    active = [entry for entry in entries if entry.end > now]
    counts = f"`{cooldowns.table.name}`: {len(active)} active, {len(entries) - len(active)} ended."
    with assembly.database.connect() as conn:
        if timeless := conn.scalar(sa.select(sa.func.count()).where(cooldowns.time.column.is_(None))):
            counts += f" The time is NULL in {counted(timeless, 'row')}, and such a row holds nothing."
    yield Finding("ok", "cooldowns", counts)
    for entry in [entry for entry in entries if not entry.problem][:5]:
        span = format_duration(entry.end - now)
        when = "never ends" if entry.end >= FOR_EVER else f"ends in {span}" if entry.end > now else f"ended {span} ago"
        yield Finding("ok", "cooldowns", f"{as_text(entry.stored_host)} {when} (stored as {entry.stored_time}).")
    if cooldowns.hazard:
        yield Finding("warning", "hazard", cooldowns.hazard)
    cooldowns.verify_grants()
    if strays := _matching_no_url(assembly.urls(), cooldowns, now):
        advice = "An entry must be a whole host name."
        if not cooldowns.subdomains:
            advice += " For parent domains, set RECRAWL_COOLDOWN_SUBDOMAINS=true."
        yield Finding(
            "warning",
            "cooldowns",
            f"No URL matches {counted(len(strays), 'cooling host')}: {', '.join(strays[:5])}. {advice}",
        )


def _matching_no_url(urls: UrlTable, cooldowns: CooldownTable, now: datetime) -> list[str]:
    entries = [entry for entry in cooldowns.read(cooldowns.time.may_end_after(now), with_keys=False) if entry.end > now]
    unmatched = {entry.host for entry in entries if entry.host}
    pages = urls.pages_of_every_row()
    while unmatched and (page := next(pages, None)):
        for host in filter(None, set(page.hosts)):
            unmatched.difference_update(covering(host, cooldowns.subdomains))
    return sorted({as_text(entry.stored_host) for entry in entries if entry.host is None or entry.host in unmatched})


def _lookalikes(assembly: Assembly) -> Iterator[Finding]:
    """Tables that may be the crawler's cooldown list."""
    schema = assembly.database.url.schema
    for table in table_names(assembly.database, schema):
        if not (_LIKE_A_LIST.search(table) or _LIKE_A_HOST.search(table)):
            continue
        columns = column_types(assembly.database, schema, table)
        host = next(filter(_LIKE_A_HOST.search, columns), None)
        end = next(filter(_LIKE_AN_END.search, sorted(columns, key=lambda name: "until" not in name.lower())), None)
        if host and end:
            is_a_number = isinstance(columns[end], sa.Integer | sa.Numeric)
            time = "TIME_FORMAT=epoch" if is_a_number else f"TIMEZONE={assembly.settings.timezone}"
            yield Finding(
                "ok",
                "cooldowns",
                f"`{table}` looks like a cooldown list. To use it: RECRAWL_COOLDOWN_ENABLED=true "
                f"RECRAWL_COOLDOWN_TABLE={table} RECRAWL_COOLDOWN_HOST_COLUMN={host} "
                f"RECRAWL_COOLDOWN_TIME_COLUMN={end} RECRAWL_COOLDOWN_{time} RECRAWL_COOLDOWN_EXPIRE=keep",
            )
