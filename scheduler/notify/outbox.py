"""Messages on their way. Each has a thread for each receiver, so nothing holds up anything else."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from config.errors import SettingsError
from config.settings import NotifySettings
from scheduler.notify.messages import Message
from scheduler.notify.receivers import read_receivers

log = structlog.get_logger()

WAITS = (0, 5, 60, 900, 4 * 3600)  # seconds before each try
_WHOLE_TRIES, _SHORT = 2, 500  # Later tries send only that many characters, in case the length is to blame.
_MOST_DELIVERIES = 300


class Outbox:
    def __init__(self, settings: NotifySettings) -> None:
        """Raises SettingsError if a URL cannot be used."""
        self._settings, self._receivers = settings, read_receivers(settings)
        self._room = threading.Semaphore(_MOST_DELIVERIES)
        self._latest: dict[str, Message] = {}  # by subject
        self._sending: set[threading.Thread] = set()

    def add(self, subject: str, message: Message, on_delivery: Callable[[], None] = lambda: None) -> None:
        """Send a message in place of any earlier one on the subject. Each delivery calls `on_delivery`."""
        self._latest[subject] = message
        for number in range(len(self._receivers)):
            try:
                if not self._room.acquire(blocking=False):
                    raise RuntimeError("too many messages are waiting")
                threading.Thread(
                    target=self._deliver, args=(subject, message, number, on_delivery), daemon=True
                ).start()
            except RuntimeError as error:
                log.warning("notification not sent", title=message.title, error=str(error), action="giving up")

    def wait(self, seconds: float) -> None:
        """Wait for the sends that are under way."""
        deadline = time.monotonic() + seconds
        while self._sending and time.monotonic() < deadline:
            time.sleep(0.02)

    def _deliver(self, subject: str, message: Message, number: int, on_delivery: Callable[[], None]) -> None:
        for tries, wait in enumerate(WAITS, start=1):
            threading.Event().wait(wait)
            if tries > 1 and self._latest[subject] is not message:
                break
            with suppress(SettingsError):  # The file may have a new URL. After a wrong edit, we keep the old ones.
                self._receivers = read_receivers(self._settings) or self._receivers
            receiver = self._receivers[min(number, len(self._receivers) - 1)]
            self._sending.add(threading.current_thread())
            if failure := receiver.send(message, None if tries <= _WHOLE_TRIES else _SHORT):
                action = "retrying" if tries < len(WAITS) else "giving up"
                log.warning("notification not sent", to=receiver.name, error=failure, action=action)
            else:
                on_delivery()
                log.info("notification sent", to=receiver.name, title=message.title)
            self._sending.remove(threading.current_thread())
            if not failure:
                break
        self._room.release()
