"""The words of each notification."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Literal

from config.settings import Settings
from config.times import format_instant
from jobs.result import Run
from jobs.run.settings_drift import THE_DAEMONS
from jobs.state.leases import instance_name
from jobs.state.notices import Notice
from scheduler.notify.trouble import DATABASE, AllClear, Trouble
from scheduler.observe.logs import printable

_MOST_IN_A_DIGEST = 30
_SHORTEST_BODY = 80  # characters
_STATES = {"failing": "is {}failing", "overdue": "is {}overdue", "stalled": "is {}stalled"}
_STATES |= {"down": "is {}unavailable", "conflict": "are {}in conflict"}
# Chat services act on mentions, links and pictures even in plain text. A zero-width space after these makes them inert.
_MARKUP = re.compile(
    r"((?<![A-Za-z0-9*])@(?=\w)|@(?=(?:everyone|here|channel)\b)|<(?=[@!#]|https?:)|\](?=[(\[:]))", re.I
)


@dataclass(frozen=True)
class Message:
    title: str
    lines: Sequence[str]
    tone: Literal["failure", "success", "info"]  # Apprise's word, which chooses a colour or an icon
    output: Sequence[str] = ()  # a job's last lines

    def cut_to(self, length: int) -> str:
        """Its body. The output loses its first lines, and then the text and the output's last line lose their ends."""
        length, text = max(length, _SHORTEST_BODY), "\n".join(self.lines)
        for first in range(len(self.output)):
            output = "\n".join(f"    {line}" for line in self.output[first:])
            if len(body := f"{text}\n\nIts last lines of output:\n{output}") <= length:
                return body
        last_line = f"\n    {self.output[-1]}"[: length // 2] if self.output else ""
        return text[: length - len(last_line)] + last_line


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
    is_job = subject not in (DATABASE, THE_DAEMONS)
    what, job = (f"job {subject}", [f"Job: {subject}"]) if is_job else (subject, [])
    began = f"Began: {origin.time(notice.since)}"
    if isinstance(finding, AllClear):
        state = "agree again" if subject == THE_DAEMONS else "has been paused" if finding.is_paused else "works again"
        state = "has been edited or removed" if finding.is_gone else state
        lines = [f"The trouble is over: {what} {state}.", "", *job, *origin.lines(), began]
        return _message(origin, f"{what} {state}", [*lines, f"Ended: {origin.time(notice.told_at)}"], "success")
    lines = [*finding.message.splitlines(), "", *job, *origin.lines(finding.instance), began]
    state = _STATES[finding.kind].format("still " if notice.kind == "reminder" else "")
    return _message(origin, f"{what} {state}", lines, "failure", finding.last_output)


def digest(messages: Sequence[Message], origin: Origin) -> Message:
    """One message in the place of many, as when a full disk fails every crontab line."""
    lines = [message.title for message in messages[:_MOST_IN_A_DIGEST]]
    if more := len(messages) - len(lines):
        lines.append(f"There are {more} more.")
    lines += ["", "Run `recrawl status` to see them all. This is the first in full:", "", *messages[0].lines]
    is_bad = any(message.tone == "failure" for message in messages)
    title = f"news of {len(messages)} jobs"
    return _message(origin, title, lines, "failure" if is_bad else "success", messages[0].output)


def output(run: Run, origin: Origin) -> Message:
    ending = run.error.message if run.error else "It exited with status 0."
    lines = [f"Cron would have mailed this, because of MAILTO. {ending} Only one such message is sent a day.", ""]
    lines += [f"Job: {run.job}", *origin.lines(), f"Began: {origin.time(run.started_at)}"]
    return _message(origin, f"job {run.job} has printed something", lines, "info", run.last_try.last_output)


def report(lines: Sequence[str], origin: Origin) -> Message:
    return _message(origin, "report", [*lines, "", "Run `recrawl report` for more."], "info")


def trial(origin: Origin) -> Message:
    lines = ["This is a test from `recrawl notify`. Messages about failing jobs will arrive in the same way.", ""]
    return _message(origin, "a test message", lines + origin.lines(), "info")


def _message(
    origin: Origin,
    title: str,
    lines: Sequence[str],
    tone: Literal["failure", "success", "info"],
    output: Sequence[str] = (),
) -> Message:
    return Message(
        _inert(f"recrawl ({origin.queue}): {title}"), list(map(_inert, lines)), tone, list(map(_inert, output))
    )


def _inert(line: str) -> str:
    return _MARKUP.sub("\\1\u200b", printable(line.replace("\u200b", "").expandtabs()))
