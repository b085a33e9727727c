"""The words of each notification."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Literal

from config.errors import mask_credentials
from config.settings import Settings
from config.times import format_instant
from jobs.state.leases import instance_name
from jobs.state.notices import Notice
from scheduler.notify.situation import DATABASE, AllClear, Trouble
from scheduler.observe.logs import printable

_LONGEST_LINE = 300  # characters of a line of output
_MOST_IN_A_DIGEST = 30
_STATES = {"failing": "failing", "overdue": "overdue", "stalled": "stalled", "down": "unavailable"}
# Chat services act on these even in plain text. A zero-width space after the first character makes them inert.
_MENTION = re.compile(r"(@(?=(?:everyone|here|channel|all|room)\b)|<(?=[@!#]))", re.IGNORECASE)


@dataclass(frozen=True)
class Message:
    title: str
    body: str
    tone: Literal["failure", "success", "info"]  # Apprise's word, which chooses a colour or an icon


@dataclass(frozen=True, kw_only=True)
class Origin:
    queue: str
    database: str | None  # its URL, without the password
    instance: str
    zone: tzinfo

    @classmethod
    def of(cls, settings: Settings) -> "Origin":
        """It needs no connection, because it must also name a database that is down."""
        database = str(settings.connection()) if settings.has_database else None
        return cls(queue=settings.urls_table, database=database, instance=instance_name(), zone=settings.timezone)

    def lines(self, instance: str | None = None) -> list[str]:
        database = [f"Database: {self.database}"] if self.database else []
        return [f"Queue: {self.queue}", *database, f"Instance: {instance or self.instance}"]

    def time(self, moment: datetime) -> str:
        return str(format_instant(moment, self.zone))


def about(subject: str, finding: Trouble | AllClear, notice: Notice, origin: Origin) -> Message:
    what, job = (subject, []) if subject == DATABASE else (f"job {subject}", [f"Job: {subject}"])
    began = f"Began: {origin.time(notice.since)}"
    if isinstance(finding, AllClear):
        state = "has been paused" if finding.is_paused else "works again"
        lines = [f"The trouble is over: {what} {state}.", "", *job, *origin.lines(), began]
        return _message(origin, f"{what} {state}", [*lines, f"Ended: {origin.time(notice.told_at)}"], "success")
    lines = [*finding.message.splitlines(), "", *job, *origin.lines(finding.instance), began]
    if finding.last_output:
        lines += ["", "Its last lines of output:", *(f"    {_shortened(line)}" for line in finding.last_output)]
    still = "still " if notice.kind == "reminder" else ""
    return _message(origin, f"{what} is {still}{_STATES[finding.kind]}", lines, "failure")


def digest(messages: Sequence[Message], origin: Origin) -> Message:
    """One message in the place of many, as when a full disk fails every crontab line."""
    lines = [message.title for message in messages[:_MOST_IN_A_DIGEST]]
    if more := len(messages) - len(lines):
        lines.append(f"There are {more} more.")
    lines += ["", "Run `recrawl status` to see them all. This is the first in full:", ""]
    is_bad = any(message.tone == "failure" for message in messages)
    lines += messages[0].body.split("\n")
    return _message(origin, f"news of {len(messages)} jobs", lines, "failure" if is_bad else "success")


def trial(origin: Origin) -> Message:
    lines = ["This is a test from `recrawl notify`. Messages about failing jobs will arrive in the same way.", ""]
    return _message(origin, "a test message", lines + origin.lines(), "info")


def _message(origin: Origin, title: str, lines: Sequence[str], tone: Literal["failure", "success", "info"]) -> Message:
    return Message(_inert(f"recrawl ({origin.queue}): {title}"), "\n".join(map(_inert, lines)), tone)


def _shortened(line: str) -> str:
    line = mask_credentials(line.expandtabs())  # before the cut, which might take the `@` that marks a password
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


def _inert(line: str) -> str:
    return _MENTION.sub("\\1\u200b", printable(line.replace("\u200b", "")))
