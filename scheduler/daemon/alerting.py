"""Notifications and the heartbeat, as tasks. No job ever waits for them."""

from collections.abc import Callable
from functools import partial

from config.settings import Settings
from config.times import utc_now
from jobs.report.job import ReportJob
from jobs.result import Counts, Run
from jobs.run.listener import Listener
from jobs.state.store import StateStore
from scheduler.daemon.timetable import POLL_SECONDS, Task, Timetable
from scheduler.notify import messages
from scheduler.notify.heartbeat import Heartbeat
from scheduler.notify.messages import Origin
from scheduler.notify.notifier import NoticeBook, Notifier
from scheduler.notify.outbox import Outbox
from scheduler.notify.rules import Flapping
from scheduler.notify.trouble import DATABASE, Trouble, assess
from scheduler.observe.view import DaemonView

_LOOK, _HEARTBEAT = "look for trouble", "send heartbeat"


class Alerting(Listener):
    def __init__(
        self, settings: Settings, store: StateStore, timetable: Timetable, view: Callable[[], DaemonView]
    ) -> None:
        """Raises SettingsError if a URL cannot be used."""
        self._timetable, self._view, self._origin = timetable, view, Origin.of(settings)
        self._tasks: list[Task] = []
        self._notifier: Notifier | None = None
        self._outbox: Outbox | None = None
        self._flapping = Flapping()
        if settings.has_receivers:
            outbox, book = Outbox(settings), NoticeBook(store.for_writing)
            self._outbox = outbox
            self._notifier = Notifier(book, outbox, self._origin, partial(timetable.wake, _LOOK))
            self._tasks.append(Task(name=_LOOK, work=partial(self._look, self._notifier)))
        if settings.heartbeat_url or settings.heartbeat_url_file:
            heartbeat = Heartbeat(settings, self.is_all_well)
            self._tasks.append(Task(name=_HEARTBEAT, work=heartbeat.beat, is_watched=False))

    def start(self) -> None:
        for task in self._tasks:
            self._timetable.begin(task)

    def finished(self, run: Run, added: Counts) -> None:
        if self._outbox and run.job == ReportJob.name and run.status == "success":
            self._outbox.add("the report", messages.report(run.last_try.remarks, self._origin))
        if self._notifier and run.last_try.is_mailed and run.last_try.last_output:
            self._notifier.note_output(run)

    def wait_for_sends(self, seconds: float) -> None:
        if self._outbox:
            self._outbox.wait(seconds)

    def finish(self) -> None:
        if self._notifier:
            self._notifier.finish()

    def _look(self, notifier: Notifier) -> float:
        view, now = self._view(), utc_now()
        notifier.look(view, self._flapping.steadied(assess(view, now), now), now)
        return POLL_SECONDS

    def is_all_well(self) -> bool:
        view, now = self._view(), utc_now()
        findings = self._flapping.steadied(assess(view, now), now)
        is_known = DATABASE in findings or view.database is None
        return is_known and view.is_alive and not any(isinstance(each, Trouble) for each in findings.values())
