"""Looks at the daemon's view every few seconds, and puts what is due in the outbox."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

import structlog

from config.errors import RecrawlError
from jobs.result import Run
from jobs.state.daemons import live_daemons
from jobs.state.notices import Notice, mark_delivered, read_notices, store_notice
from jobs.state.tables import State
from scheduler.notify import messages, rules
from scheduler.notify.messages import Message, Origin
from scheduler.notify.outbox import Outbox
from scheduler.notify.rules import GRACE
from scheduler.notify.trouble import DATABASE, AllClear, Trouble, gone_jobs
from scheduler.observe.view import DaemonView

log = structlog.get_logger()

_WHILE_ALL_IS_CLEAR = 60  # seconds
_MOST_AT_ONCE = 5  # more messages than this become one digest


class NoticeBook:
    """What has been told so far: in our tables while they can be used, and in memory while they cannot."""

    def __init__(self, open_state: Callable[[], State]) -> None:
        self._open_state = open_state
        self.notices: dict[str, Notice] = {}
        self.unshared: set[str] = set()  # subjects whose last notice only this process knows
        self._delivered: deque[tuple[str, int]] = deque()

    @property
    def is_settled(self) -> bool:
        """Every trouble is over, and every message has been delivered and stored."""
        return not self.unshared and all(each.kind == "over" and not each.sender for each in self.notices.values())

    def synchronise(self, now: datetime) -> Collection[str]:
        """Share what we told meanwhile, and read what the others have. Returns the live daemons' names."""
        state = self._open_state()
        self.store_deliveries()
        with state.database.connect() as conn:
            stored, daemons = read_notices(state, conn), live_daemons(state, conn)
        for subject in list(self.unshared):
            ours, theirs = self.notices[subject], stored.get(subject)
            # Another replica's word that the database is back speaks for us too only if it is recent.
            if theirs is None or theirs.told_at < (now - GRACE if subject == DATABASE else ours.told_at):
                ours = replace(ours, serial=theirs.serial + 1 if theirs else 1)
                if store_notice(state, subject, ours):
                    stored[subject] = ours
            self.unshared.discard(subject)
        self.notices = stored
        return {daemon.instance for daemon in daemons}

    def claim(self, subject: str, notice: Notice) -> bool:
        """Whether we are the one to send it."""
        if is_ours := store_notice(self._open_state(), subject, notice):
            self.notices[subject] = notice
        return is_ours

    def keep(self, subject: str, notice: Notice) -> None:
        """Remember a notice that cannot be stored now. No other daemon could take over its delivery."""
        self.notices[subject] = replace(notice, sender=None)
        self.unshared.add(subject)

    def note_delivery(self, subject: str, notice: Notice) -> None:
        """It returns at once, and may be called from any thread."""
        self._delivered.append((subject, notice.serial))

    def store_deliveries(self) -> None:
        while self._delivered:
            mark_delivered(self._open_state(), *self._delivered[0])
            self._delivered.popleft()


@dataclass(frozen=True)
class _News:
    subject: str
    notice: Notice
    message: Message
    is_stored: bool


class Notifier:
    def __init__(self, book: NoticeBook, outbox: Outbox, origin: Origin, wake: Callable[[], None]) -> None:
        """`wake` asks for a call of `look`."""
        self._book, self._outbox, self._origin, self._wake = book, outbox, origin, wake
        self._seen_since: dict[str, datetime] = {}
        self._mailed: dict[str, Run] = {}  # by job, until the next look
        self._read_again_at = 0.0
        self._looking = threading.Lock()

    def note_output(self, run: Run) -> None:
        """Have the next look send what this run has printed, as cron would have mailed it."""
        if not self._was_told_today(_output_of(run), run.started_at):
            self._mailed.setdefault(run.job, run)
            self._wake()

    def look(self, view: DaemonView, findings: dict[str, Trouble | AllClear], now: datetime) -> None:
        with self._looking:
            if self._has_nothing_to_do(findings):
                self._seen_since = {}
                return
            senders = self._synchronise(now) if view.is_shared else None
            findings = findings | dict.fromkeys(gone_jobs(view, self._book.notices), AllClear(is_gone=True))
            before, self._seen_since = self._seen_since, rules.first_seen(self._seen_since, findings, now)
            for subject in self._seen_since.keys() - before.keys():
                log.debug("trouble seen", subject=subject)
            self._post(self._news(findings, senders, view.is_shared, now))
            self._post_output(view.is_shared)

    def finish(self) -> None:
        """Store what has just been delivered, or the next daemon would send it again."""
        with self._looking:
            self._book.store_deliveries()

    def _has_nothing_to_do(self, findings: Mapping[str, Trouble | AllClear]) -> bool:
        """While all is calm, the notices are read only now and then, for what a dead replica has left undone."""
        is_all_clear = all(isinstance(finding, AllClear) for finding in findings.values())
        return is_all_clear and not self._mailed and self._book.is_settled and time.monotonic() < self._read_again_at

    def _synchronise(self, now: datetime) -> Collection[str] | None:
        """The daemons that are alive, or None if our tables cannot be read."""
        before = self._book.notices
        try:
            senders = self._book.synchronise(now)
        except RecrawlError as error:
            log.debug("notices not read", error=str(error))
            return None
        self._read_again_at = time.monotonic() + _WHILE_ALL_IS_CLEAR
        for subject, notice in self._book.notices.items():
            # Our own view may be a few seconds behind that of the replica which said that it is over.
            if notice.kind == "over" and (subject not in before or before[subject].serial != notice.serial):
                self._seen_since.pop(subject, None)
        return senders

    def _news(
        self,
        findings: Mapping[str, Trouble | AllClear],
        senders: Collection[str] | None,
        is_shared: bool,
        now: datetime,
    ) -> list[_News]:
        book, news = self._book, []
        if is_shared and senders is None:  # it has failed just now, and the next situation will say whether that lasts
            return []
        for subject, finding in findings.items():
            last, seen_since = book.notices.get(subject), self._seen_since.get(subject, now)
            # Cut off from the others, we cannot know whether their trouble is over, or whether they are alive.
            if senders is None and isinstance(finding, AllClear) and subject not in book.unshared:
                continue
            alive = [last.sender] if senders is None and last and last.sender else senders or ()
            grace_began = rules.grace_begins(subject, self._seen_since, now)
            if not (kind := rules.due(finding, last, seen_since=grace_began, senders=alive, now=now)):
                continue
            since = last.since if last and (last.kind != "over" or kind == "over") else seen_since
            serial = last.serial + 1 if last else 1
            notice = Notice(kind=kind, since=since, told_at=now, sender=self._origin.instance, serial=serial)
            if not self._claim(subject, notice, is_shared):
                continue
            news.append(_News(subject, notice, messages.about(subject, finding, notice, self._origin), is_shared))
        return news

    def _post_output(self, is_shared: bool) -> None:
        for run in map(self._mailed.pop, list(self._mailed)):
            subject, time = _output_of(run), run.started_at
            last = self._book.notices.get(subject)
            notice = Notice(kind="over", since=time, told_at=time, serial=last.serial + 1 if last else 1)
            if not self._was_told_today(subject, time) and self._claim(subject, notice, is_shared):
                self._outbox.add(subject, messages.output(run, self._origin))

    def _was_told_today(self, subject: str, now: datetime) -> bool:
        """Whether it was sent on this calendar day. A daily job is then told of each time."""
        last, zone = self._book.notices.get(subject), self._origin.zone
        return last is not None and last.told_at.astimezone(zone).date() == now.astimezone(zone).date()

    def _claim(self, subject: str, notice: Notice, is_shared: bool) -> bool:
        """Whether we are the one to send it. A message too many is better than none."""
        try:
            if is_shared:
                return self._book.claim(subject, notice)
        except RecrawlError as error:
            log.warning("notification not recorded", error=str(error))
        self._book.keep(subject, notice)
        return True

    def _post(self, news: list[_News]) -> None:
        def send(message: Message, *covered: _News) -> None:
            def on_delivery() -> None:
                for each in covered:
                    if each.is_stored:
                        self._book.note_delivery(each.subject, each.notice)
                self._wake()

            self._outbox.add(" ".join(each.subject for each in covered), message, on_delivery)

        of_jobs = [each for each in news if each.subject != DATABASE]
        is_many = len(of_jobs) > _MOST_AT_ONCE
        for each in news:
            if not is_many or each.subject == DATABASE:
                send(each.message, each)
        if is_many:
            send(messages.digest([each.message for each in of_jobs], self._origin), *of_jobs)


def _output_of(run: Run) -> str:
    """The notice's subject for a job's output. It cannot clash with a job's name, which has no space."""
    return f"output of {run.job}"
