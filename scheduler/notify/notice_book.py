"""What has been told so far: in our tables while they can be used, and in memory while they cannot."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime

from jobs.state.daemons import live_daemons
from jobs.state.notices import Notice, mark_delivered, read_notices, store_notice
from jobs.state.tables import State
from scheduler.notify.rules import GRACE
from scheduler.notify.trouble import DATABASE


class NoticeBook:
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
